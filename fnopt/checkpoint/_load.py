"""`load`, and looking into a checkpoint without loading it: `metadata` and `verify`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnopt._common import paths
from fnopt._common.errors import naming, raise_all, warn
from fnopt._common.names import PyTree, index
from fnopt._common.patterns import Pattern
from fnopt._common.tiling import slices, whole
from fnopt._common.transfers import to_host
from fnopt._common.vectors import vector_names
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
            data is read; or on damage.
        OSError: If the checkpoint cannot be read.
    """
    if like is None and (allow_partial or strict or cast):
        raise ValueError("`allow_partial`, `strict` and `cast` need a template. Pass `like`.")
    planner = planner or LoadPlanner()
    with naming(f"Cannot load {path}"), reading(locate(path)) as source:
        saved = plan.renamed(source.entries, rename or str)
        leaves = {} if like is None else {n: x for n, (_, x) in index(like, _is_none).items()}
        known = {name: item.entry for name, item in saved.items()} | leaves
        chosen, problems = set(known), list[str]()
        if keys is not None:
            patterns = [keys] if isinstance(keys, str) or callable(keys) else keys
            chosen, problems = plan.choose(patterns, known)

        if like is None:
            raise_all(problems)
            loaded = _run(source, plan.plan_all(saved, chosen), leaves, planner)
            if rename:
                return loaded
            return paths.nest((saved[name].entry.path, leaf) for name, leaf in loaded.items())

        like = plan.with_saved_containers(like, saved, chosen)
        leaves = {name: leaf for name, (_, leaf) in index(like, _is_none).items()}
        expected = {n: x if x is None else planner.expect(n, x) for n, x in leaves.items()}
        options = {"allow_partial": allow_partial, "strict": strict, "cast": cast}
        fills, more = plan.plan_into(saved, chosen, expected, vector_names(like), **options)
        raise_all(problems + more)
        loaded = _run(source, fills, leaves, planner)
        return jax.tree.unflatten(jax.tree.structure(like, _is_none), (leaves | loaded).values())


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
