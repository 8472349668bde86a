"""Reads parts of arrays from a source, with a bounded number of bytes in flight."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnopt.checkpoint._chunks import Chunk, Chunks, Shape, intersect, slices, tiles
from fnopt.checkpoint._entries import ArrayMetadata, arrays_of
from fnopt.checkpoint._errors import naming
from fnopt.checkpoint._source import Source

WINDOW_BYTES = 16 * 2**20
WINDOW_CELLS = 256

_ALIGNMENT = 64


class ReadItem(NamedTuple):
    """The `region` that a saved chunk shares with a wanted one."""

    saved: Chunk
    wanted: Chunk
    region: Chunk


class Read(NamedTuple):
    """Asks for some chunks of a saved array, in a dtype."""

    name: str
    chunks: Sequence[Chunk]
    dtype: np.dtype


def read_items(array: ArrayMetadata, wanted: Iterable[Chunk]) -> Iterator[ReadItem]:
    """Intersects the saved chunks with the wanted ones. Nothing else has to be read."""
    saved = Chunks.of(array.chunks, len(array.shape))
    for chunk in wanted:
        touched: Iterable[Chunk] = saved
        if len(saved) > 1:
            starts, sizes, low = saved.table[:, 0], saved.table[:, 1], np.array(chunk.offsets)
            meets = np.maximum(starts, low) < np.minimum(starts + sizes, low + chunk.sizes)
            touched = Chunks.of(saved.table[meets.all(axis=1)], saved.ndim)
        yield from (ReadItem(other, chunk, intersect(other, chunk)) for other in touched)


def read(source: Source, reads: Sequence[Read]) -> Iterator[dict[Chunk, np.ndarray]]:
    """Yields the values of each read's chunks, while the next reads are under way."""
    arrays = arrays_of(source.entries)
    plans = [_cells_to_read(arrays[r.name], source.cells[r.name], r.chunks) for r in reads]
    cells = ((r.name, box) for r, plan in zip(reads, plans, strict=True) for box in plan)
    results = prefetch(source, cells)
    for (name, chunks, dtype), plan in zip(reads, plans, strict=True):
        buffers = {chunk: _aligned_empty(chunk.sizes, dtype) for chunk in chunks}
        with naming(f"{name!r} cannot be read"):
            for box, items in plan.items():
                values = next(results)()
                for item in items:
                    part = intersect(box, item.region)
                    buffers[item.wanted][slices(part, item.wanted)] = values[slices(part, box)]
        yield buffers


def prefetch(
    source: Source, cells: Iterable[tuple[str, Chunk]]
) -> Iterator[Callable[[], np.ndarray]]:
    """Yields, for each cell, a function that waits for it. Later cells are requested ahead."""
    arrays = arrays_of(source.entries)
    window: collections.deque[tuple[int, Any]] = collections.deque()
    in_flight = 0
    for name, box in cells:
        size = math.prod(box.sizes) * arrays[name].dtype.itemsize
        window.append((size, source.request(name, box)))
        in_flight += size
        while in_flight > WINDOW_BYTES or len(window) > WINDOW_CELLS:
            size, result = window.popleft()
            in_flight -= size
            yield result
    while window:
        yield window.popleft()[1]


def _cells_to_read(
    array: ArrayMetadata, cell: Shape, wanted: Sequence[Chunk]
) -> dict[Chunk, list[ReadItem]]:
    """Groups the read items by cell, so that a cell is read once for all who want it."""
    cells: dict[Chunk, list[ReadItem]] = {}
    for item in read_items(array, wanted):
        for box in tiles(item.region, cell, array.shape):
            cells.setdefault(box, []).append(item)
    return cells


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """On the CPU, JAX adopts an aligned buffer where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
