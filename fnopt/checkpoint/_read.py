"""Reads parts of arrays from a source, with a bounded number of bytes in flight."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnopt._common.errors import naming
from fnopt._common.tiling import Chunk, Chunks, Shape
from fnopt.checkpoint._entries import arrays_of
from fnopt.checkpoint._read_plan import copies_by_cell
from fnopt.checkpoint._source import Source

WINDOW_BYTES = 16 * 2**20
WINDOW_CELLS = 256

_ALIGNMENT = 64


class Read(NamedTuple):
    """Asks for some chunks of a saved array, in a dtype."""

    name: str
    chunks: tuple[Chunk, ...]
    dtype: np.dtype


def read(source: Source, reads: Sequence[Read]) -> Iterator[dict[Chunk, np.ndarray]]:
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
        buffers = {chunk: _aligned_empty(chunk.sizes, dtype) for chunk in chunks}
        with naming(f"{name!r} cannot be read"):
            for copies in plan.values():
                values = next(results)()
                for copy in copies:
                    buffers[copy.wanted][copy.destination] = values[copy.source]
        yield buffers


def prefetch(
    source: Source, cells: Iterable[tuple[str, Chunk]]
) -> Iterator[Callable[[], np.ndarray]]:
    """Yields, for each cell, a function that waits for it. Later cells are requested ahead."""
    arrays = arrays_of(source.entries)
    window: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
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


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """On the CPU, JAX adopts an aligned buffer where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
