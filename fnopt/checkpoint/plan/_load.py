"""Decides which saved entry fills each wanted leaf, and finds every mismatch. No I/O."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnopt._common import optimizer_state
from fnopt._common.errors import raise_all
from fnopt._common.names import PyTree, index, listing
from fnopt._common.paths import is_empty, name_of, nest
from fnopt._common.patterns import Pattern, select
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of, is_empty_entry, summary
from fnopt.checkpoint.plan._leaves import is_value
from fnopt.checkpoint.plan._targets import AS_SAVED, Target, mismatch, natural_target, target_of

_MOMENT_FIELDS = {fields[0] for fields in optimizer_state.MOMENT_FIELDS}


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


class Saved(NamedTuple):
    """An entry, and the name under which it is stored."""

    name: str
    entry: Entry


class Fill(NamedTuple):
    """How one leaf is loaded.

    For a vector with an element per leaf, `positions` has the saved position of each
    wanted element, or `None` where the template's element stays.
    """

    saved: Saved
    target: Target
    positions: tuple[int | None, ...] | None = None


def renamed(entries: Mapping[str, Entry], rename: Callable[[str], str]) -> dict[str, Saved]:
    """Returns the entries by wanted name, with the names behind vectors renamed too."""
    saved: dict[str, Saved] = {}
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
        elif saved.setdefault(new, Saved(old, entry)).name != old:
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


def with_saved_containers(like: PyTree, saved: Mapping[str, Saved], chosen: set[str]) -> PyTree:
    """Gives the template room for the containers of Python values that were saved.

    Such a list is one value, whose length nobody can know in advance. It replaces a list or
    tuple of another length, an empty container and `None`. A dict with keys is read by name.
    """
    names = sorted(saved)

    def widen(node: Any, prefix: str) -> Any:
        members = _below(prefix, names) if prefix else names
        found = _saved_container(prefix, saved, members, chosen, isinstance(node, list | tuple))
        if isinstance(found, list | tuple) and isinstance(node, list | tuple):
            if len(found) != len(node):
                return type(node)(found)
        elif not node:
            return node if found is None or not jax.tree.leaves(found) else found
        items = (within(x, f"{prefix}.{i}" if prefix else str(i)) for i, x in enumerate(node))
        return type(node)(items)

    def within(tree: PyTree, prefix: str) -> PyTree:
        nodes = [
            widen(node, ".".join(filter(None, (prefix, name)))) if _has_room(node) else node
            for name, (_, node) in index(tree, _has_room).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(tree, _has_room), nodes)

    return within(like, "")


def _has_room(node: Any) -> bool:
    def is_plain(x: Any) -> bool:
        if type(x) in (list, tuple, dict):
            return all(map(is_plain, x.values() if isinstance(x, dict) else x))
        return x is None or (is_value(x) and not is_empty(x))

    if type(node) in (list, tuple):
        return is_plain(node)
    return node is None or (type(node) is dict and not node)


def _saved_container(
    prefix: str, saved: Mapping[str, Saved], members: list[str], chosen: set[str], scalars: bool
) -> PyTree:
    """What was saved under `prefix`, if it is a container with only chosen Python values.

    With `scalars`, those of NumPy count too, since `list(array)` is made of them.
    """
    if prefix in saved:
        entry = saved[prefix].entry
        return entry.value if prefix in chosen and is_empty_entry(entry) else None  # type: ignore[union-attr]
    leaves = []
    for name in members:
        entry, rest = saved[name].entry, name[len(prefix) + bool(prefix) :]
        # After `rename`, only the end of the saved path is still that of the name.
        tails = (entry.path[i:] for i in range(len(entry.path)))
        path = next((tail for tail in tails if name_of(tail) == rest), None)
        if name not in chosen or path is None:
            return None
        if not isinstance(entry, ArrayMetadata):
            leaves.append((path, entry.value))
        elif scalars and not entry.shape:
            leaves.append((path, np.zeros((), entry.dtype)[()]))
        else:
            return None
    return nest(leaves) if leaves else None


def _below(prefix: str, names: list[str]) -> list[str]:
    """Those of the sorted `names` that lie within the subtree `prefix`."""
    # "/" follows "." in order, so the names with this prefix lie between the two.
    low, high = (bisect.bisect_left(names, prefix + end) for end in "./")
    return names[low:high]


def plan_all(saved: Mapping[str, Saved], chosen: set[str]) -> dict[str, Fill]:
    """Plans a load without a template: the chosen entries, as they were saved."""
    fills = {}
    for name, item in saved.items():
        if name in chosen:
            positions = None
            if elements := _elements(item):
                positions = _positions(elements, sorted(_followed(elements, chosen)), set(elements))
            fills[name] = Fill(item, natural_target(item.entry, positions), positions)
    raise_all(unpaired_code_errors({fill.saved.name: fill.saved.entry for fill in fills.values()}))
    return fills


def plan_into(
    saved: Mapping[str, Saved],
    chosen: set[str],
    leaves: Mapping[str, Any],
    vectors: Mapping[str, Sequence[str]],
    *,
    allow_partial: bool,
    cast: bool,
) -> tuple[dict[str, Fill], list[str]]:
    """Plans a load into the leaves of a template. Returns the plan and all its problems."""
    fills, problems, matched, coded = {}, [], set(), optimizer_state.coded_names(leaves)
    for name, leaf in leaves.items():
        item, wanted = saved.get(name), vectors.get(name)
        # A parameter's count comes along with its moments.
        if name not in chosen and not (item and chosen.intersection(wanted or ())):
            continue
        if leaf is None:
            # It may stand for a value that is yet to come, but never for an array.
            if item and not isinstance(item.entry, ArrayMetadata):
                fills[name] = Fill(item, AS_SAVED)
        elif item is None or (is_empty_entry(item.entry) and not is_value(leaf)):
            if not allow_partial:
                lone = "`like` is a single leaf, but a tree was saved."
                problems.append(f"Missing key in checkpoint state_dict: {name}." if name else lone)
        else:
            matched.add(name)
            try:
                _check_codes(item.entry, leaf, name in coded)
                fills[name] = _fill(item, leaf, wanted, chosen, cast)
            except ValueError as error:
                problems.append(f"{name!r}: {error}")
    taken = {saved[name].name: saved[name].entry for name in matched}
    problems += unpaired_code_errors(taken) or optimizer_state.unpaired_moment_errors(
        coded & matched, matched
    )
    problems += _unplaced_leaf_errors(fills, leaves)
    return fills, problems


def prefix_hint(saved: Collection[str], wanted: Collection[str]) -> str:
    """A sentence for an error, if all the wanted names were saved under one prefix."""
    first = next(iter(wanted), "")
    for prefix in (name.removesuffix(first) for name in saved if name.endswith(f".{first}")):
        if all(prefix + name in saved for name in wanted):
            return (
                f" All its names are saved under {prefix[:-1]!r}. Nest the template there too, "
                f"or pass `rename=lambda name: name.removeprefix({prefix!r})` without `keys`."
            )
    return ""


def _unplaced_leaf_errors(fills: Mapping[str, Fill], leaves: Mapping[str, Any]) -> list[str]:
    """Refuses to load a sharded array onto one device, if the rest of the template has a mesh."""
    unplaced = [
        name
        for name, ((_, entry), target, _) in fills.items()
        if target.form == "jax"
        and target.sharding is None
        and len(getattr(entry, "chunks", ())) > 1
    ]
    shardings = (getattr(leaf, "sharding", None) for leaf in leaves.values())
    if not unplaced or not any(getattr(s, "num_devices", 1) > 1 for s in shardings):
        return []
    return [
        f"{listing(unplaced)}: saved sharded, and without a sharding in a template that is on a "
        "mesh, so one device would get all of it. Give it a sharding. "
        "`sharding.init_optimizer(tx, params)` gives an optimizer's state those of its parameters."
    ]


def unpaired_code_errors(taken: Mapping[str, Entry]) -> list[str]:
    """The problems of taking just these entries, if that parts a parameter's two codes."""
    arrays = arrays_of(taken).items()
    return optimizer_state.unpaired_moment_errors(
        (name for name, x in arrays if x.encoding == optimizer_state.CODE_NAME), taken
    )


def _check_codes(entry: Entry, leaf: Any, wants_codes: bool) -> None:
    """Refuses to cast to or from codes."""
    has_codes = isinstance(entry, ArrayMetadata) and entry.encoding is not None
    dtype = getattr(leaf, "dtype", type(leaf).__name__)
    if (has_codes or wants_codes) and getattr(entry, "dtype", None) != dtype:
        raise ValueError(
            f"saved as {summary(entry)}, wanted as {dtype}{' codes' * wants_codes}. No cast turns "
            "one into the other. Load it into the state of an optimizer with the saved "
            "state_dtype, and pass that through `state_dict` and `load_state_dict`."
        )


def _fill(
    item: Saved, leaf: Any, wanted: Sequence[str] | None, chosen: set[str], cast: bool
) -> Fill:
    target, entry, positions = target_of(leaf, item.entry), item.entry, None
    if isinstance(entry, ArrayMetadata) and entry.elements is not None:
        if wanted is not None:
            positions = _positions(entry.elements, wanted, _followed(wanted, chosen))
            entry = dataclasses.replace(entry, shape=(*entry.shape[:-1], target.shape[-1]))
        elif entry.elements:
            positions = _positions(entry.elements, sorted(entry.elements), set(entry.elements))
    if problem := mismatch(entry, target, cast=cast):
        raise ValueError(problem)
    return Fill(item, target, positions)


def _elements(item: Saved) -> tuple[str, ...] | None:
    return item.entry.elements if isinstance(item.entry, ArrayMetadata) else None


def _followed(elements: Sequence[str], chosen: set[str]) -> set[str]:
    """The elements of the chosen leaves. A vector that is chosen alone keeps them all."""
    return chosen.intersection(elements) or set(elements)


def _positions(
    saved: Sequence[str], wanted: Sequence[str], taken: set[str]
) -> tuple[int | None, ...]:
    index = {name: position for position, name in enumerate(saved) if name in taken}
    return tuple(index.get(name) for name in wanted)
