"""Boxes within an array, and regular grids of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]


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
