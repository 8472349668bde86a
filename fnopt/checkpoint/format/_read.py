"""Reads parts of arrays from a source, with a bounded number of bytes in flight."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.tiling import Chunk, Chunks, Shape, intersect, slices, tiles, whole
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format._source import FnoptSource, Source

# The bytes and the cells that may be in flight.
LOCAL_WINDOW = 16 * 2**20, 256
REMOTE_WINDOW = 128 * 2**20, 4096

_ALIGNMENT = 64


class Read(NamedTuple):
    """Asks for some chunks of a saved array, in a dtype."""

    name: str
    chunks: tuple[Chunk, ...]
    dtype: np.dtype


class ReadItem(NamedTuple):
    """The `region` that a saved chunk shares with a wanted one."""

    saved: Chunk
    wanted: Chunk
    region: Chunk


class Copy(NamedTuple):
    """The part `source` of a cell goes to the part `destination` of a wanted chunk."""

    source: tuple[Any, ...]
    wanted: Chunk
    destination: tuple[Any, ...]


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """On the CPU, JAX adopts an aligned buffer where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def read(
    source: Source,
    reads: Sequence[Read],
    allocate: Callable[[Shape, np.dtype], np.ndarray] = _aligned_empty,
) -> Iterator[dict[Chunk, np.ndarray]]:
    """Yields the values of each read's chunks, while the next reads are under way."""
    arrays = arrays_of(source.entries)
    plan_once = functools.cache(copies_by_cell)  # A model has many arrays and few layouts.
    plans = []
    for name, chunks, _ in reads:
        shape = arrays[name].shape
        saved = Chunks.of(arrays[name].chunks, len(shape))
        plans.append(plan_once(shape, source.cells[name], saved, chunks))
    cells = ((r.name, box) for r, plan in zip(reads, plans, strict=True) for box in plan)
    results = prefetch(source, cells)
    for (name, chunks, dtype), plan in zip(reads, plans, strict=True):
        buffers = {chunk: allocate(chunk.sizes, dtype) for chunk in chunks}
        with naming(f"{name!r} cannot be read"):
            for copies in plan.values():
                values = next(results)()
                for copy in copies:
                    part = values[copy.source]
                    part = part if part.dtype == dtype else _cast(part, dtype)
                    buffers[copy.wanted][copy.destination] = part
        yield buffers


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts with rounding, and raises if a value lies outside the range of `dtype`."""
    # Not every pair of narrow types has a cast, but float32 holds each of them exactly.
    wide = values if values.dtype.kind in "biufc" else values.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        result = wide.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        fits = limits.min - 1 < wide.min().item() and wide.max().item() < limits.max + 1
    else:
        fits = dtype.kind == "b" or np.array_equal(np.isfinite(result), np.isfinite(wide))
    if not fits:
        raise ValueError(f"it has a value outside the range of {dtype}. Load it in a wider dtype.")
    return result


def prefetch(
    source: Source, cells: Iterable[tuple[str, Chunk]]
) -> Iterator[Callable[[], np.ndarray]]:
    """Yields, for each cell, a function that waits for it. Later cells are requested ahead."""
    arrays = arrays_of(source.entries)
    window: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
    in_flight = 0
    most_bytes, most_cells = REMOTE_WINDOW if source.is_remote else LOCAL_WINDOW
    # Only the reads that start together are merged into one request, so they start in bursts.
    refill = 0.5 if source.is_remote else 1
    for name, box in cells:
        size = math.prod(box.sizes) * arrays[name].dtype.itemsize
        window.append((size, source.request(name, box)))
        in_flight += size
        if in_flight > most_bytes or len(window) > most_cells:
            while in_flight > refill * most_bytes or len(window) > refill * most_cells:
                size, result = window.popleft()
                in_flight -= size
                yield result
    while window:
        yield window.popleft()[1]


def read_items(saved: Chunks, wanted: Iterable[Chunk]) -> Iterator[ReadItem]:
    """Intersects the saved chunks with the wanted ones. Nothing else has to be read."""
    table = saved.table
    starts, stops = table[:, 0], table[:, 0] + table[:, 1]
    for chunk in wanted:
        low = np.array(chunk.offsets, np.int64)
        meets = (np.maximum(starts, low) < np.minimum(stops, low + chunk.sizes)).all(axis=1)
        for other in Chunks.of(table[meets], saved.ndim):
            yield ReadItem(other, chunk, intersect(other, chunk))


def copies_by_cell(
    shape: Shape, cell: Shape, saved: Chunks, wanted: Iterable[Chunk]
) -> dict[Chunk, list[Copy]]:
    """Cuts the read items along cells, so that each cell is read once for all who want it."""
    copies: dict[Chunk, list[Copy]] = {}
    for item in read_items(saved, wanted):
        for box in tiles(item.region, cell, shape):
            part = intersect(box, item.region)
            copy = Copy(slices(part, box), item.wanted, slices(part, item.wanted))
            copies.setdefault(box, []).append(copy)
    return copies


def check(source: Source, advance: Callable[[int], None]) -> None:
    """Raises with a line per damaged entry or file. `advance` is told of the bytes read."""
    cells = [
        (name, box)
        for name, array in arrays_of(source.entries).items()
        for box in tiles(whole(array.shape), source.cells[name], array.shape)
    ]
    damage: dict[str, str] = {}
    for (name, _), result in zip(cells, prefetch(source, cells), strict=True):
        try:
            advance(result().nbytes)
        except DamageError as error:
            damage.setdefault(name, f"{name!r} cannot be read: {error}")
    problems = [*damage.values()]
    if isinstance(source, FnoptSource):
        problems = [*(problems or source.damaged_index()), *source.damaged_files()]
    raise_all(problems, DamageError)
