"""Boxes within an array: regular grids of them, and whether a list of them covers the array."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]

_MOST_FAULTS_SHOWN = 20
_MOST_FAULTS_COUNTED = 10_000


class Chunk(NamedTuple):
    """A box within an array: where it starts on each axis, and how far it extends."""

    offsets: Shape
    sizes: Shape


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Grid(Sequence[Chunk]):
    """The chunks of an array that is cut into equal tiles, in row-major order.

    It stores only the two shapes, since a large job has millions of chunks.
    """

    shape: Shape
    tile: Shape

    @property
    def counts(self) -> Shape:
        """The number of tiles along each axis. An axis of size 0 has one."""
        return tuple(-(-n // m) if n else 1 for n, m in zip(self.shape, self.tile, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[i] for i in position]
        if self.tile == self.shape:
            return whole(self.shape)
        axes = zip(np.unravel_index(position, self.counts), self.tile, strict=True)
        return intersect(Chunk(tuple(int(i) * n for i, n in axes), self.tile), whole(self.shape))

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Grid):
            return (self.shape, self.tile) == (other.shape, other.tile)
        return isinstance(other, Sequence) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.tile))

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 16 else f"<{len(self):,} chunks of {self.tile}>"


def whole(shape: Shape) -> Chunk:
    """The chunk that is all of an array."""
    return Chunk((0,) * len(shape), shape)


def from_slices(index: Iterable[slice], shape: Shape) -> Chunk:
    """The chunk that an index selects from an array of `shape`."""
    spans = [range(size)[part] for part, size in zip(index, shape, strict=True)]
    return Chunk(tuple(span.start for span in spans), tuple(map(len, spans)))


def slices(inner: Chunk, outer: Chunk) -> tuple[Any, ...]:
    """The index that selects `inner` from an array that holds `outer`."""
    axes = zip(*inner, outer.offsets, strict=True)
    # The ellipsis makes NumPy return a view, and not a scalar, where there are no axes.
    return (*(slice(start - base, start - base + size) for start, size, base in axes), ...)


def intersect(a: Chunk, b: Chunk) -> Chunk:
    """The part that two overlapping chunks share."""
    if a == b:
        return a
    starts = tuple(map(max, a.offsets, b.offsets))
    axes = zip(starts, *a, *b, strict=True)
    return Chunk(starts, tuple(min(i + m, j + n) - start for start, i, m, j, n in axes))


def tiles(region: Chunk, tile: Shape, shape: Shape) -> Iterator[Chunk]:
    """Cuts an array of `shape` into tiles, and yields those that `region` touches."""
    if not math.prod(region.sizes):
        return
    axes = zip(*region, tile, strict=True)
    starts = [range(start - start % step, start + size, step) for start, size, step in axes]
    for offsets in itertools.product(*starts):
        limits = zip(offsets, tile, shape, strict=True)
        yield Chunk(offsets, tuple(min(step, size - start) for start, step, size in limits))


def tile_shape(shape: Shape, most: int, periods: Shape) -> Shape:
    """Chooses a tile of about `most` elements, cutting the leading axes first.

    On an axis whose period is not 0, the tile's size divides that period.
    """
    tile = [period or max(size, 1) for size, period in zip(shape, periods, strict=True)]
    for axis, (size, period) in enumerate(zip(tile, periods, strict=True)):
        if math.prod(tile) <= most:
            break
        wanted = max(1, most * size // math.prod(tile))
        # Parts of equal size leave the least padding in the last one.
        tile[axis] = _divisor_near(size, wanted) if period else -(-size // -(-size // wanted))
    return tuple(tile)


def _divisor_near(size: int, wanted: int) -> int:
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    divisors = small + [size // d for d in small]
    below = max(d for d in divisors if d <= wanted)
    # A size with no fitting divisor must not shatter into tiny tiles.
    return below if 4 * below >= wanted else min(d for d in divisors if d > wanted)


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
    is_outside = ((starts < 0) | (stops < starts) | (stops > limit)).any(axis=1)
    outside = np.stack([starts, stops], axis=-1)[is_outside]
    faults = itertools.chain(
        (f"has a chunk out of bounds: {_box(spans)} in {shape}" for spans in outside),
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
        spans = [axis[i : i + 2] for axis, i in zip(edges, cell, strict=True)]
        box, count = _box(spans), depth[*cell]
        fault = f"an overlap: {count} chunks cover" if count else "a gap: no chunk covers"
        yield f"has {fault} {box}"


def _depth(starts: np.ndarray, stops: np.ndarray, edges: list[np.ndarray]) -> np.ndarray:
    """Counts the chunks over each cell of the grid that `edges` cut."""
    depth = np.zeros([len(axis) - 1 for axis in edges], np.int64)
    corners = np.stack([starts, stops], axis=-1)
    for axis, cuts in enumerate(edges):
        corners[:, axis] = np.searchsorted(cuts, corners[:, axis])
    for spans in corners.tolist():
        depth[*itertools.starmap(slice, spans)] += 1
    return depth


def _box(spans: Iterable[Iterable[int]]) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in spans) + "]"
