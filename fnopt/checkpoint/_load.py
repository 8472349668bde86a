"""`load`, and looking into a checkpoint without loading it: `metadata` and `verify`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnopt._common import paths
from fnopt._common.errors import naming, raise_all, warn
from fnopt._common.names import PyTree, index
from fnopt._common.optimizer_state import vector_names
from fnopt._common.patterns import Pattern
from fnopt._common.tiling import slices, whole
from fnopt._common.transfers import to_host
from fnopt._storage import PathLike, locate
from fnopt.checkpoint import plan
from fnopt.checkpoint.entries import ArrayMetadata, Metadata, ValueMetadata, is_empty_entry
from fnopt.checkpoint.format import STALE, FnoptSource, Read, Source, check, read, reading
from fnopt.checkpoint.plan import Buffers, Fill, LoadPlanner, Target, build, wanted_chunks


def load(
    path: PathLike,
    like: PyTree = None,
    *,
    keys: Pattern | Iterable[Pattern] | None = None,
    rename: Callable[[str], str] | None = None,
    allow_partial: bool = False,
    strict: bool = False,
    cast: bool = False,
    planner: LoadPlanner | None = None,
) -> PyTree:
    """Loads a checkpoint that fnopt or plain Orbax wrote.

    Each process reads only what its shards need, and waits for no other.

    Args:
        path: The checkpoint's folder, or its gs:// or s3:// URL.
        like: A template, which gives the result its structure, dtypes and shardings.
            It holds arrays, `jax.ShapeDtypeStruct`s or Python values. Without it, the
            result is plain containers of NumPy arrays.
        keys: Names, prefixes or patterns to load. Other leaves of `like` stay as they are.
        rename: Maps a saved name to the wanted one, before `keys` applies. Without
            `like` the result is then a flat dict, as a name says nothing of structure.
        allow_partial: Whether a leaf of `like` that was not saved stays as it is.
        strict: Whether a saved name that `like` lacks is an error.
        cast: Whether to convert an array that was saved in another dtype.
        planner: May transform the leaves that are loaded.

    Raises:
        ValueError: With every mismatch between checkpoint and template, before any
            data is read; if the template would stay untouched; if a cast
            overflows; or on damage.
        OSError: If the checkpoint cannot be read.
    """
    if like is None and (allow_partial or strict or cast):
        raise ValueError("`allow_partial`, `strict` and `cast` need a template. Pass `like`.")
    options = {"allow_partial": allow_partial, "strict": strict, "cast": cast}
    with naming(f"Cannot load {path}"), reading(locate(path)) as source:
        return Load(source, like, keys=keys, rename=rename, planner=planner, **options).run()


class Load:
    """One load, with the arguments of `load`. Making it checks the template, and reads no data.

    Attributes:
        unread: The saved names that `keys` pick and the template lacks.
    """

    def __init__(
        self,
        source: Source,
        like: PyTree,
        *,
        keys: Pattern | Iterable[Pattern] | None = None,
        rename: Callable[[str], str] | None = None,
        allow_partial: bool = False,
        strict: bool = False,
        cast: bool = False,
        planner: LoadPlanner | None = None,
    ) -> None:
        self._source, self._planner, self._is_flat = source, planner or LoadPlanner(), bool(rename)
        saved = plan.renamed(source.entries, rename or str)
        self._like, self._leaves, self.unread = like, _leaves_of(like), []
        patterns = [keys] if isinstance(keys, str) or callable(keys) else keys
        patterns = None if patterns is None else list(patterns)
        known = {name: item.entry for name, item in saved.items()} | self._leaves
        chosen, problems = (set(known), []) if patterns is None else plan.choose(patterns, known)
        if like is None:
            raise_all(problems)
            self._fills, self._has_template = plan.plan_all(saved, chosen), False
            return

        self._like, self._has_template = plan.with_saved_containers(like, saved, chosen), True
        if self._like is not like:
            self._leaves = {name: leaf for name, (_, leaf) in index(self._like, _is_none).items()}
        expected = {
            n: x if x is None else self._planner.expect(n, x) for n, x in self._leaves.items()
        }
        self._fills, more = plan.plan_into(
            saved,
            chosen,
            expected,
            vector_names(self._like),
            allow_partial=allow_partial,
            cast=cast,
        )
        unread = (n for n in saved if n in chosen and expected.get(n) is None)
        self.unread = [
            n for n in unread if n not in self._fills and not is_empty_entry(saved[n].entry)
        ]
        problems += more + [
            f"Unexpected key in checkpoint: {name}." for name in self.unread if strict
        ]
        if not problems and patterns:
            nodes = {name: node for name, (_, node) in index(self._like, paths.is_empty).items()}
            _, problems = plan.choose(patterns, nodes, " in `like`")
        if not self._fills and (self.unread or jax.tree.leaves(self._like)):
            problems = problems or ["The checkpoint fills no leaf of `like`."]
            problems[-1] += plan.prefix_hint(saved, self._leaves)
        raise_all(problems)

    def run(self) -> PyTree:
        """Reads the data, and returns the tree."""
        loaded = _run(self._source, self._fills, self._leaves, self._planner)
        if self._has_template:
            structure = jax.tree.structure(self._like, _is_none)
            return jax.tree.unflatten(structure, (self._leaves | loaded).values())
        if self._is_flat:
            return loaded
        return paths.nest((self._fills[name].saved.entry.path, x) for name, x in loaded.items())


def _leaves_of(like: PyTree) -> dict[str, Any]:
    return {} if like is None else {name: leaf for name, (_, leaf) in index(like, _is_none).items()}


def metadata(path: PathLike) -> Metadata:
    """Returns each entry of a checkpoint by name, and reads no array data.

    An array's entry is an `ArrayMetadata`. That of a Python value has it as `value`.
    """
    with naming(f"Cannot read {path}"), reading(locate(path)) as source:
        return Metadata(source.entries)


def verify(path: PathLike) -> None:
    """Reads all of a checkpoint, in bounded memory, and checks it against its checksums.

    A checkpoint of plain Orbax has none, so it is only checked to be readable. If a
    save to a bucket was cut short after its commit, this warns that Orbax's files are stale.

    Raises:
        ValueError: With every entry and file that is damaged.
        OSError: If the checkpoint cannot be opened.
    """
    with naming(f"{path} fails verification"), reading(locate(path)) as source:
        check(source, lambda _: None)
        if isinstance(source, FnoptSource) and source.is_stale():
            warn(f"{path} is intact. {STALE}")


def _run(
    source: Source, fills: Mapping[str, Fill], leaves: Mapping[str, Any], planner: LoadPlanner
) -> dict[str, Any]:
    arrays = build(_parts(source, fills, leaves))
    loaded = {}
    for name, ((_, entry), target, _) in fills.items():
        if isinstance(entry, ValueMetadata) and target.form == "value":
            leaf = entry.value
        else:
            leaf = next(arrays)
        loaded[name] = leaf if is_empty_entry(entry) else planner.transform(name, leaf)
    return loaded


def _parts(
    source: Source, fills: Mapping[str, Fill], leaves: Mapping[str, Any]
) -> Iterator[tuple[Target, Buffers]]:
    """Yields the values for each leaf that has to be built."""
    reads = []
    for (name, entry), target, positions in fills.values():
        if isinstance(entry, ArrayMetadata):
            chunks = wanted_chunks(target) if positions is None else (whole(entry.shape),)
            reads.append(Read(name, chunks, target.dtype))
    results = read(source, reads)
    for name, ((_, entry), target, positions) in fills.items():
        if isinstance(entry, ValueMetadata):
            if target.form != "value":
                yield target, _cut(np.array(entry.value, target.dtype), target)
        elif positions is None:
            yield target, next(results)
        else:
            [vector] = next(results).values()
            yield target, _cut(_remap(vector, positions, leaves.get(name), target), target)


def _remap(
    saved: np.ndarray, positions: tuple[int | None, ...], template: Any, target: Target
) -> np.ndarray:
    """Moves elements to their wanted positions. The rest are the template's, or else 0."""
    vector = np.zeros(target.shape, target.dtype)
    if None in positions and not isinstance(template, jax.ShapeDtypeStruct):
        vector[:] = to_host(template)
    for wanted, position in enumerate(positions):
        if position is not None:
            vector[..., wanted] = saved[..., position]
    return vector


def _cut(values: np.ndarray, target: Target) -> Buffers:
    return {chunk: values[slices(chunk, whole(target.shape))] for chunk in wanted_chunks(target)}


def _is_none(node: Any) -> bool:
    return node is None
