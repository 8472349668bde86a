"""Checks that chunks cover their array exactly once."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fnopt._common.tiling import Chunk, Grid, Shape

_MOST_FAULTS_SHOWN = 20
_MOST_FAULTS_COUNTED = 10_000


def coverage_faults(shape: Shape, boxes: Sequence[Chunk]) -> list[str]:
    """Says where the chunks leave the array's bounds, overlap or leave a gap."""
    if any(size < 0 for size in shape):
        return [f"has the negative shape {shape}"]
    if isinstance(boxes, Grid) and boxes.shape == shape:
        return []
    try:
        table = np.asarray(boxes, np.int64).reshape(len(boxes), 2, len(shape))
    except (ValueError, OverflowError):
        return [f"has a chunk that is not {len(shape)} offsets and {len(shape)} sizes"]
    if len(table) == 1 and not table[0, 0].any() and tuple(table[0, 1]) == shape:
        return []  # It is by far the commonest case.
    starts, stops, limit = table[:, 0], table[:, 0] + table[:, 1], np.array(shape, np.int64)
    outside = np.flatnonzero(((starts < 0) | (stops < starts) | (stops > limit)).any(axis=1))
    faults = itertools.chain(
        (f"has a chunk out of bounds: {_box(starts[i], stops[i])} in {shape}" for i in outside),
        _region_faults(starts, stops, np.zeros_like(limit), limit) if all(shape) else (),
    )
    shown = list(itertools.islice(faults, _MOST_FAULTS_SHOWN))
    # Chunks that cross each other have quadratically many faults.
    if rest := sum(1 for _ in itertools.islice(faults, _MOST_FAULTS_COUNTED)):
        shown.append(f"has {'at least ' * (rest == _MOST_FAULTS_COUNTED)}{rest} more faults")
    return shown


def _region_faults(
    starts: np.ndarray, stops: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Iterator[str]:
    """Finds the parts of the region from `low` to `high` that are not in exactly one chunk.

    The edges of the chunks cut the region into a grid, and each cell of it is in a
    fixed number of chunks. Shards give a grid with one cell per chunk. Ragged chunks
    give a far larger one, so the region is halved until its grid is small. Unlike a
    sweep along one axis, this does not depend on which axis is split.
    """
    starts, stops = np.maximum(starts, low), np.minimum(stops, high)
    inside = (starts < stops).all(axis=1)
    starts, stops = starts[inside], stops[inside]
    edges = [np.unique(axis) for axis in np.vstack([low, high, starts, stops]).T]
    if math.prod(len(axis) - 1 for axis in edges) > 8 * len(starts) + 4096:
        axis = max(range(len(edges)), key=lambda axis: len(edges[axis]))
        middle, on_axis = edges[axis][len(edges[axis]) // 2], np.arange(len(edges)) == axis
        yield from _region_faults(starts, stops, low, np.where(on_axis, middle, high))
        yield from _region_faults(starts, stops, np.where(on_axis, middle, low), high)
        return
    depth = _depth(starts, stops, edges)
    for cell in np.argwhere(depth != 1):
        box = _box(
            *([axis[i + end] for axis, i in zip(edges, cell, strict=True)] for end in (0, 1))
        )
        count = depth[tuple(cell)]
        yield (
            f"has an overlap: {count} chunks cover {box}"
            if count
            else f"has a gap: no chunk covers {box}"
        )


def _depth(starts: np.ndarray, stops: np.ndarray, edges: list[np.ndarray]) -> np.ndarray:
    """Counts the chunks over each cell, as the running sum of +1 and -1 at their corners."""
    grid = tuple(len(axis) - 1 for axis in edges)
    chunk = np.arange(len(starts))
    corner, sign = np.zeros_like(chunk), np.ones_like(chunk)
    for axis, size in enumerate(grid):
        first = np.searchsorted(edges[axis], starts[chunk, axis])
        last = np.searchsorted(edges[axis], stops[chunk, axis])
        ends = last < size  # A corner past the grid's end changes no cell.
        corner = np.concatenate([corner * size + first, (corner * size + last)[ends]])
        chunk, sign = np.concatenate([chunk, chunk[ends]]), np.concatenate([sign, -sign[ends]])
    depth = np.bincount(corner, sign, math.prod(grid)).astype(np.int64).reshape(grid)
    for axis in range(len(grid)):
        depth = depth.cumsum(axis)
    return depth


def _box(starts: Iterable[int], stops: Iterable[int]) -> str:
    return "[" + ", ".join(f"{a}:{b}" for a, b in zip(starts, stops, strict=True)) + "]"
