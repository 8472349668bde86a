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
class Chunks(Sequence[Chunk]):
    """Chunks packed as integers: a large job has millions, too many for an object each."""

    length: int
    ndim: int
    packed: bytes

    @classmethod
    def of(cls, chunks: Sequence[Any] | np.ndarray, ndim: int) -> "Chunks":
        """Packs pairs of offsets and sizes."""
        if isinstance(chunks, Chunks):
            return chunks
        table = np.asarray(chunks, np.int64).reshape(len(chunks), 2, ndim)
        return cls(len(chunks), ndim, table.tobytes())

    @property
    def table(self) -> np.ndarray:
        """The offsets of chunk `i` at `[i, 0]`, and its sizes at `[i, 1]`."""
        return np.frombuffer(self.packed, np.int64).reshape(self.length, 2, self.ndim)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Chunks.of(self.table[index], self.ndim)
        return Chunk(*map(tuple, self.table[index].tolist()))

    def __iter__(self) -> Iterator[Chunk]:
        return (Chunk(tuple(offsets), tuple(sizes)) for offsets, sizes in self.table.tolist())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Chunks):
            return (self.length, self.packed) == (other.length, other.packed)
        return isinstance(other, Sequence) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(self.packed)

    def __repr__(self) -> str:
        return repr(list(self))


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
