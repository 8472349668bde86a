"""`load`, and looking into a checkpoint without loading it: `metadata` and `verify`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnopt._common.errors import naming, warn
from fnopt._common.names import Pattern, PyTree
from fnopt._common.tiling import slices, whole
from fnopt._common.transfers import to_host
from fnopt._storage import PathLike, locate
from fnopt.checkpoint.entries import ArrayMetadata, Metadata, ValueMetadata, is_empty_entry
from fnopt.checkpoint.format import STALE, FnoptSource, Read, Source, check, read, reading
from fnopt.checkpoint.leaves import Buffers, Target, build, wanted_chunks
from fnopt.checkpoint.load_plan import Fill, LoadPlan, LoadPlanner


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
            It holds arrays, `jax.ShapeDtypeStruct`s, Python values or stateful objects, whose
            states are set once all has been read. Without it, the result is plain
            containers of NumPy arrays.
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
    options: dict[str, Any] = {"allow_partial": allow_partial, "strict": strict, "cast": cast}
    with naming(f"Cannot load {path}"), reading(locate(path)) as source:
        plan = LoadPlan(source.entries, like, keys=keys, rename=rename, planner=planner, **options)
        return plan.assemble(read_leaves(source, plan, plan.fills))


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


def read_leaves(source: Source, plan: LoadPlan, fills: Mapping[str, Fill]) -> dict[str, Any]:
    """Reads some of the plan's `fills`, and returns each as the planner transforms it."""
    arrays = build(_parts(source, fills, plan.leaves))
    loaded = {}
    for name, ((_, entry), target, _) in fills.items():
        if isinstance(entry, ValueMetadata) and target.form == "value":
            leaf = entry.value
        else:
            leaf = next(arrays)
        loaded[name] = leaf if is_empty_entry(entry) else plan.planner.transform(name, leaf)
    return loaded


def _parts(
    source: Source, fills: Mapping[str, Fill], leaves: Mapping[str, Any]
) -> Iterator[tuple[Target, Buffers]]:
    """Yields the values for each leaf that has to be built."""
    reads = []
    for (name, entry), target, positions in fills.values():
        if isinstance(entry, ArrayMetadata):
            layout = (target.sharding, target.shape) if positions is None else (None, entry.shape)
            reads.append(Read(name, wanted_chunks(*layout), target.dtype))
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
    chunks = wanted_chunks(target.sharding, target.shape)
    return {chunk: values[slices(chunk, whole(target.shape))] for chunk in chunks}
