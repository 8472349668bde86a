"""Decides which saved entry fills each leaf of a template, and finds every mismatch. No I/O."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnopt._common import optimizer_state
from fnopt._common.errors import raise_all
from fnopt._common.names import Pattern, PyTree, index, listing, select
from fnopt._common.optimizer_state import vector_names
from fnopt._common.paths import LeafPath, is_empty, name_of, nest
from fnopt._common.tiling import Shape
from fnopt._common.transfers import sharding_of
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of, is_empty_entry, summary
from fnopt.checkpoint.leaves import (
    Restorable,
    TorchArray,
    as_tree,
    is_array,
    is_key,
    is_stateful,
    is_value,
    key_data,
    per_process_prefixes,
)

_MOMENT_FIELDS = {fields[0] for fields in optimizer_state.MOMENT_FIELDS}
_KINDS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


class LoadPlanner:
    """Subclass it to change values on the way in."""

    def expect(self, name: str, leaf: Any) -> Any:  # noqa: ARG002
        """Returns the template by which to read a leaf of `like`.

        Override it where the saved array has another shape or dtype than the leaf.
        """
        return leaf

    def transform(self, name: str, value: Any) -> Any:  # noqa: ARG002
        """Returns what to put in the tree in place of a value that was loaded."""
        return value


class Target(NamedTuple):
    """An array to be built. For PRNG keys, the shape and dtype are those of their data."""

    form: Literal["jax", "numpy", "numpy scalar", "python", "value"]
    shape: Shape
    dtype: np.dtype
    sharding: Any = None
    prng: str | None = None
    weak_type: bool = False
    layout: Any = None  # Only where the template asks for one.


_AS_SAVED = Target("value", (), np.dtype(object))  # A Python value, which is taken as it is.


class SavedEntry(NamedTuple):
    """An entry, and the name under which it is stored."""

    name: str
    entry: Entry


class Fill(NamedTuple):
    """How one leaf is loaded.

    An optimizer's step counts are a vector with an element for each parameter. For such a leaf,
    `positions` has the saved position of each wanted element, or `None` where the template's stays.
    """

    saved: SavedEntry
    target: Target
    positions: tuple[int | None, ...] | None = None


class LoadPlan:
    """What one load reads. It takes the options of `load`, and raises with every mismatch.

    Attributes:
        fills: How to load each leaf, by its name in the result.
        leaves: The leaves of the template.
        unread: The saved names that `keys` pick and the template lacks.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        like: PyTree,
        *,
        keys: Pattern | Iterable[Pattern] | None = None,
        rename: Callable[[str], str] | None = None,
        allow_partial: bool = False,
        strict: bool = False,
        cast: bool = False,
        planner: LoadPlanner | None = None,
    ) -> None:
        if like is None and (allow_partial or strict or cast):
            raise ValueError("`allow_partial`, `strict` and `cast` need a template. Pass `like`.")
        self.planner, self._is_renamed = planner or LoadPlanner(), rename is not None
        self.fills, self.leaves, self.unread = dict[str, Fill](), dict[str, Any](), list[str]()
        self._saved = saved = _renamed(entries, rename or str)
        self._chosen, self._problems, self._structure = set(saved), list[str](), None
        if keys is not None:
            keys = [keys] if isinstance(keys, str) or callable(keys) else list(keys)
            known = {name: item.entry for name, item in saved.items()}
            self._chosen, self._problems = choose(keys, known | _nodes(like, _is_none))
        if like is None:
            self._fill_all()
            raise_all(self._problems)
            return
        self._restorables: dict[int, Restorable] = {}  # By position among the leaves.
        like = self._with_saved_states(self._with_saved_containers(like))
        self.leaves, self._structure = _nodes(like, _is_none), jax.tree.structure(like, _is_none)
        if keys is None:
            self._chosen.update(self.leaves)
        has_counts = any(name.endswith("steps") for name in self.leaves)  # The search is slow.
        self._fill_template(vector_names(like) if has_counts else {}, allow_partial, cast)
        self._check_process_count(per_process_prefixes(like))
        problems = self._problems + self._unplaced_leaf_errors()
        if strict and self.unread:
            problems += [f"Unexpected key in checkpoint: {name}." for name in self.unread]
            problems[-1] += " To drop what the template lacks, pass `strict=False`."
        if keys and not problems:  # Each key must match in the template as well.
            _, problems = choose(keys, _nodes(like, is_empty), " in `like`")
        if not self.fills and (self.unread or jax.tree.leaves(like)):
            problems = problems or ["The checkpoint fills no leaf of `like`."]
            problems[-1] += _prefix_hint(saved, self.leaves)
        raise_all(problems)

    def assemble(self, loaded: dict[str, Any], confirm: Callable[[], Any] = lambda: None) -> PyTree:
        """Builds the result from the value of each of `fills`, and sets the objects' states.

        If that fails, or `confirm` raises afterwards, every object gets its old state back.
        """
        if self._structure is None:
            confirm()
            paths = ((self._saved[name].entry.path, leaf) for name, leaf in loaded.items())
            return loaded if self._is_renamed else nest(paths)
        for name in loaded if self._restorables else ():
            if isinstance(self.leaves[name], TorchArray):
                loaded[name] = np.asarray(loaded[name]).view(TorchArray)
        tree = jax.tree.unflatten(self._structure, (self.leaves | loaded).values())
        with contextlib.ExitStack() as undo:
            if self._restorables:
                leaves = self._outer.flatten_up_to(tree)
                for position, restorable in self._restorables.items():
                    undo.enter_context(restorable.setting(leaves[position]))
                    leaves[position] = restorable.stateful
                tree = jax.tree.unflatten(self._outer, leaves)
            confirm()
        return tree

    def _with_saved_states(self, like: PyTree) -> PyTree:
        """Replaces each stateful leaf by a template of its saved state, whatever that holds."""
        leaves, self._outer = jax.tree.flatten(like, _is_none)
        if not any(map(is_stateful, leaves)):
            return like
        names = sorted(self._saved)
        order = {item.entry.path: i for i, item in enumerate(self._saved.values())}
        for position, (name, leaf) in enumerate(_nodes(like, _is_none).items()):
            if is_stateful(leaf) and (members := self._members(name, names)):
                restorable = self._restorables[position] = Restorable(leaf)
                members.sort(key=lambda member: order[member[1].path])  # A dict keeps its order.
                state = nest(
                    (path, _template(entry, restorable.arrays.get(name_of(path))))
                    for path, entry in members
                )
                leaves[position] = as_tree(state)
        return jax.tree.unflatten(self._outer, leaves)

    def _members(self, prefix: str, names: list[str]) -> list[tuple[LeafPath, Entry]]:
        """The entries at or under `prefix`, with their paths from there, if all are chosen."""
        members = []
        for name in [prefix] if prefix in self._saved else _below(prefix, names):
            entry, rest = self._saved[name].entry, name[len(prefix) + bool(prefix) :]
            # After `rename`, only the end of the saved path is still that of the name.
            tails = (entry.path[i:] for i in range(len(entry.path) + 1))
            path = () if name == prefix else next((x for x in tails if name_of(x) == rest), None)
            if name not in self._chosen or path is None:
                return []
            members.append((path, entry))
        return members

    def _with_saved_containers(self, like: PyTree) -> PyTree:
        """Resizes the template's containers of Python values to those that were saved.

        Such a list is one value, whose length nobody can know in advance. It replaces a list or
        tuple of another length, an empty container and `None`. A dict with keys is read by name.
        """
        names = sorted(self._saved)

        def saved_container(prefix: str, takes_scalars: bool) -> PyTree:
            # NumPy's scalars count too in a list, since `list(array)` is made of them.
            members = self._members(prefix, names)
            arrays = [entry for _, entry in members if isinstance(entry, ArrayMetadata)]
            if not members or any(array.shape or not takes_scalars for array in arrays):
                return None
            found = nest((path, _template(entry, None)) for path, entry in members)
            return found if isinstance(found, list | tuple | dict) else None

        def resize(node: Any, prefix: str) -> Any:
            found = saved_container(prefix, isinstance(node, list | tuple))
            if isinstance(found, list | tuple) and isinstance(node, list | tuple):
                if len(found) != len(node):
                    return type(node)(found)
            elif not node:
                return node if found is None or not jax.tree.leaves(found) else found
            items = (within(x, f"{prefix}.{i}" if prefix else str(i)) for i, x in enumerate(node))
            return type(node)(items)

        def within(tree: PyTree, prefix: str) -> PyTree:
            leaves, structure = jax.tree.flatten(tree, _is_resizable_container)
            if not any(map(_is_resizable_container, leaves)):
                return tree
            nodes = (
                resize(x, ".".join(filter(None, (prefix, name))))
                if _is_resizable_container(x)
                else x
                for name, (_, x) in index(tree, _is_resizable_container).items()
            )
            return jax.tree.unflatten(structure, nodes)

        return within(like, "")

    def _check_process_count(self, prefixes: tuple[str, ...]) -> None:
        """Checks that each `PerProcess` was saved by as many processes as there are now."""
        for prefix in prefixes:
            names = [name for name in self._chosen & self._saved.keys() if name.startswith(prefix)]
            count = len({name[len(prefix) :].partition(".")[0] for name in names})
            if count not in (0, jax.process_count()):
                raise ValueError(
                    f"{prefix[:-1]!r} was saved by {count} processes, and this job has "
                    f"{jax.process_count()}. Leave it out of the template, and resume with "
                    f"`strict=False`. `load(keys={prefix[:-1]!r})` gives each process's old value."
                )
        here = tuple(f"{prefix}{jax.process_index()}." for prefix in prefixes)
        self.unread = [
            n for n in self.unread if not n.startswith(prefixes) or f"{n}.".startswith(here)
        ]

    def _fill_all(self) -> None:
        """Plans a load without a template: the chosen entries, as they were saved."""
        for name, item in self._saved.items():
            if name in self._chosen:
                positions = None
                if elements := getattr(item.entry, "elements", None):
                    positions = _positions(elements, sorted(self._taken(elements)), set(elements))
                self.fills[name] = Fill(item, _natural_target(item.entry, positions), positions)
        self._problems += unpaired_code_errors(dict(fill.saved for fill in self.fills.values()))

    def _fill_template(
        self, vectors: Mapping[str, Sequence[str]], allow_partial: bool, cast: bool
    ) -> None:
        leaves = {n: x if x is None else self.planner.expect(n, x) for n, x in self.leaves.items()}
        problems, matched, coded = self._problems, set(), optimizer_state.coded_names(leaves)
        for name, leaf in leaves.items():
            item, elements = self._saved.get(name), vectors.get(name)
            # A parameter's count comes along with its moments.
            if name not in self._chosen and not (item and self._chosen & set(elements or ())):
                continue
            if leaf is None:
                # It may stand for a value that is yet to come, but never for an array.
                if item and not isinstance(item.entry, ArrayMetadata):
                    self.fills[name] = Fill(item, _AS_SAVED)
            elif item is None or (is_empty_entry(item.entry) and not is_value(leaf)):
                if not allow_partial:
                    lone = "`like` is a single leaf, but a tree was saved."
                    missing = f"Missing key in checkpoint state_dict: {name}."
                    problems.append(missing if name else lone)
            else:
                matched.add(name)
                try:
                    _check_codes(item.entry, leaf, name in coded)
                    self.fills[name] = self._fill(item, leaf, elements, cast)
                except ValueError as error:
                    problems.append(f"{name!r}: {error}")
        unpaired = unpaired_code_errors(dict(self._saved[name] for name in matched))
        problems += unpaired or optimizer_state.unpaired_moment_errors(coded & matched, matched)
        rest = self._chosen.difference(matched, self.fills)
        self.unread = [
            n for n, x in self._saved.items() if n in rest and not is_empty_entry(x.entry)
        ]

    def _fill(
        self, item: SavedEntry, leaf: Any, elements: Sequence[str] | None, cast: bool
    ) -> Fill:
        target, entry, positions = _target_of(leaf, item.entry), item.entry, None
        if isinstance(entry, ArrayMetadata) and entry.elements is not None:
            if elements is not None:
                positions = _positions(entry.elements, elements, self._taken(elements))
                entry = dataclasses.replace(entry, shape=(*entry.shape[:-1], target.shape[-1]))
            elif entry.elements:
                positions = _positions(entry.elements, sorted(entry.elements), set(entry.elements))
        if problem := _mismatch(entry, target, cast=cast):
            raise ValueError(problem)
        return Fill(item, target, positions)

    def _taken(self, elements: Sequence[str]) -> set[str]:
        """Which step counts to load: those whose moments are chosen, or all if none is."""
        return self._chosen.intersection(elements) or set(elements)

    def _unplaced_leaf_errors(self) -> list[str]:
        """Refuses to load a sharded array onto one device, if the template is on a mesh."""
        bare = (n for n, (_, x, _) in self.fills.items() if x.form == "jax" and not x.sharding)
        unplaced = [n for n in bare if len(getattr(self._saved[n].entry, "chunks", ())) > 1]
        shardings = (getattr(leaf, "sharding", None) for leaf in self.leaves.values())
        if not unplaced or not any(getattr(s, "num_devices", 1) > 1 for s in shardings):
            return []
        return [
            f"{listing(unplaced)}: saved sharded, and without a sharding in a template that is on "
            "a mesh, so one device would get all of it. Give it a sharding. "
            "`sharding.init_optimizer(tx, params)` shards an optimizer's state like its parameters."
        ]


def _natural_target(entry: Entry, positions: Sequence[Any] | None) -> Target:
    """The target of a load without a template."""
    if not isinstance(entry, ArrayMetadata):
        return _AS_SAVED
    shape = entry.shape if positions is None else (*entry.shape[:-1], len(positions))
    return Target("jax" if entry.prng else "numpy", shape, entry.dtype, prng=entry.prng)


def _target_of(leaf: Any, entry: Entry) -> Target:
    """The target that a template's leaf stands for."""
    if not is_array(leaf):
        if not isinstance(entry, ArrayMetadata):
            return _AS_SAVED
        if type(leaf) not in _KINDS:
            raise ValueError(f"saved as {summary(entry)}, wanted as a {type(leaf).__name__}.")
        # A Python number has no width, such as the 0 that a fresh TrainState has as its step.
        same_kind = jnp.issubdtype(entry.dtype, _KINDS[type(leaf)])
        return Target("python", (), entry.dtype if same_kind else np.dtype(type(leaf)))
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        form: Any = "numpy scalar" if isinstance(leaf, np.generic) else "numpy"
        return Target(form, tuple(leaf.shape), leaf.dtype.newbyteorder("="))
    sharding, prng = sharding_of(leaf), None
    layout = None if sharding is None else _layout_of(leaf)
    if is_key(leaf):
        leaf, prng = key_data(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise ValueError(f"JAX would round {leaf.dtype}. Enable `jax_enable_x64`, or use NumPy.")
    # As it was saved, and not as the template is: a resumed run must promote as before.
    weak_type = isinstance(entry, ArrayMetadata) and entry.weak_type and entry.dtype == leaf.dtype
    return Target("jax", leaf.shape, leaf.dtype, sharding, prng, weak_type, layout)


def _mismatch(entry: Entry, target: Target, *, cast: bool) -> str | None:
    """Says why an entry cannot fill a target, if it cannot."""
    if target.form == "value":
        return None
    if isinstance(entry, ArrayMetadata):
        fits = (entry.shape, entry.prng) == (target.shape, target.prng)
        same_dtype, is_complex = entry.dtype == target.dtype, entry.dtype.kind == "c"
    else:
        kind = type(entry.value)
        fits = kind in _KINDS and target.shape == () and _in_range(entry.value, target.dtype)
        same_dtype, is_complex = (
            fits and jnp.issubdtype(target.dtype, _KINDS[kind]),
            kind is complex,
        )
    fits = fits and (target.dtype.kind == "c" or not is_complex)
    if fits and (same_dtype or cast):
        return None
    wanted = summary(ArrayMetadata(target.shape, target.dtype, (), prng=target.prng))
    remedy = " `cast=True` converts it." if fits else ""
    return f"saved as {summary(entry)}, wanted as {wanted}.{remedy}"


def _layout_of(leaf: Any) -> Any:
    is_deleted = isinstance(leaf, jax.Array) and leaf.is_deleted()
    return None if is_deleted or is_key(leaf) else leaf.format.layout


def _in_range(number: Any, dtype: np.dtype) -> bool:
    if jnp.issubdtype(dtype, jnp.inexact):
        largest = float(jnp.finfo(dtype).max)
        return not any(largest < abs(part) < math.inf for part in (number.real, number.imag))
    return dtype.kind == "b" or jnp.iinfo(dtype).min <= number.real <= jnp.iinfo(dtype).max


def _is_none(node: Any) -> bool:
    return node is None


def _nodes(like: PyTree, is_leaf: Callable[[Any], bool]) -> dict[str, Any]:
    return {} if like is None else {name: node for name, (_, node) in index(like, is_leaf).items()}


def _renamed(entries: Mapping[str, Entry], rename: Callable[[str], str]) -> dict[str, SavedEntry]:
    """Returns the entries by wanted name, with the names behind vectors renamed too."""
    saved: dict[str, SavedEntry] = {}
    problems = []
    for old, entry in entries.items():
        new = rename(old)
        if isinstance(entry, ArrayMetadata) and entry.elements:
            # Version 1 also listed elements for some vectors that were not an optimizer's.
            is_counts = not _MOMENT_FIELDS.isdisjoint(entry.elements[0].split("."))
            elements = tuple(map(rename, entry.elements)) if is_counts else None
            entry = dataclasses.replace(entry, elements=elements)
        if not isinstance(new, str):
            problems.append(f"`rename` must return a name, and gave {new!r} for {old!r}.")
        elif saved.setdefault(new, SavedEntry(old, entry)).name != old:
            problems.append(f"`rename` gives both {saved[new].name!r} and {old!r} as {new!r}.")
    raise_all(problems)
    return saved


def choose(
    keys: Iterable[Pattern], leaves: Mapping[str, Any], where: str = ""
) -> tuple[set[str], list[str]]:
    """Returns the names that `keys` pick by name, prefix or pattern, and any problems."""
    chosen: set[str] = set()
    names, problems = sorted(leaves), []
    for key in keys:
        found = select(key, leaves)
        if isinstance(key, str):
            found += _below(key, names)
        if not found:
            within = isinstance(key, str) and select(f"{key}.*", leaves)
            hint = f" A glob must match whole names, as {f'{key}.*'!r} does." if within else ""
            problems.append(f"The key {key!r} matches nothing{where}.{hint}")
        chosen.update(found)
    return chosen, problems


def _is_resizable_container(node: Any) -> bool:
    def is_plain(x: Any) -> bool:
        if type(x) in (list, tuple, dict):
            return all(map(is_plain, x.values() if isinstance(x, dict) else x))
        return x is None or (is_value(x) and not is_empty(x))

    if type(node) in (list, tuple):
        return is_plain(node)
    return node is None or (type(node) is dict and not node)


def _template(entry: Entry, current: jax.Array | None) -> Any:
    """A leaf that loads `entry` as it was saved, and onto the devices of `current` if that fits."""
    if not isinstance(entry, ArrayMetadata):
        return entry.value
    blank: Any = np.broadcast_to(np.zeros((), entry.dtype), entry.shape)
    if entry.prng:
        return jax.random.wrap_key_data(blank, impl=entry.prng) if current is None else current
    if current is not None and (current.shape, current.dtype) == (entry.shape, entry.dtype):
        return current
    return blank.view(TorchArray) if entry.from_torch else blank[()]


def _below(prefix: str, names: list[str]) -> list[str]:
    """Those of the sorted `names` that lie within the subtree `prefix`."""
    if not prefix:
        return names
    # "/" follows "." in order, so the names with this prefix lie between the two.
    low, high = (bisect.bisect_left(names, prefix + end) for end in "./")
    return names[low:high]


def _prefix_hint(saved: Collection[str], wanted: Collection[str]) -> str:
    """A sentence for an error, if all the wanted names were saved under one prefix."""
    first, names = next(iter(wanted), ""), sorted(saved)
    prefixes = {name[: i + 1] for name in saved if (i := f"{name}.".find(f".{first}.")) >= 0}
    for prefix in sorted(prefixes):
        # A stateful leaf of the template was saved as the names below it.
        if all(prefix + name in saved or _below(prefix + name, names) for name in wanted):
            return (
                f" All its names are saved under {prefix[:-1]!r}. Nest the template there too, "
                f"or pass `rename=lambda name: name.removeprefix({prefix!r})` without `keys`."
            )
    return ""


def unpaired_code_errors(taken: Mapping[str, Entry]) -> list[str]:
    """An error's text for each eight-bit moment that is taken without its partner."""
    arrays = arrays_of(taken).items()
    return optimizer_state.unpaired_moment_errors(
        (name for name, x in arrays if x.encoding == optimizer_state.CODE_NAME), taken
    )


def _check_codes(entry: Entry, leaf: Any, wants_codes: bool) -> None:
    """Refuses to cast to or from the codes in which eight-bit moments are stored."""
    has_codes = isinstance(entry, ArrayMetadata) and entry.encoding is not None
    dtype = getattr(leaf, "dtype", type(leaf).__name__)
    if (has_codes or wants_codes) and getattr(entry, "dtype", None) != dtype:
        raise ValueError(
            f"saved as {summary(entry)}, wanted as {dtype}{' codes' * wants_codes}. No cast turns "
            "one into the other. Load it into the state of an optimizer with the saved "
            "state_dtype, and pass that through `state_dict` and `load_state_dict`."
        )


def _positions(
    saved: Sequence[str], wanted: Sequence[str], taken: set[str]
) -> tuple[int | None, ...]:
    index = {name: position for position, name in enumerate(saved) if name in taken}
    return tuple(index.get(name) for name in wanted)
