"""Arrays whose values stay where they are until a part of them is needed."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fnopt._common.tiling import Chunk, Shape, intersect, slices, tile_shape, tiles, whole


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array that `np.asarray` reads whole, and `read` in part.

    `fill(chunk, out)` assigns the chunk's values to `out`, which may have any strides. So
    arrays that are made of others need no memory besides the result.

    `checks` has a function for each checksummed record that holds some of the values. It raises
    if the record is damaged. `read` does not call them, since a record may be far larger than
    the chunk: call `verify` after reading an array in parts.
    """

    shape: Shape
    dtype: np.dtype
    fill: Callable[[Chunk, np.ndarray], None] = dataclasses.field(repr=False)
    checks: tuple[Callable[[], None], ...] = dataclasses.field(
        default=(), compare=False, repr=False
    )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, chunk: Chunk) -> np.ndarray:
        """The chunk's values, in a new buffer."""
        out = np.empty(chunk.sizes, self.dtype)
        if out.size:
            self.fill(chunk, out)
        return out

    def fill_overlap(self, offsets: Shape, chunk: Chunk, out: np.ndarray) -> None:
        """Fills its own part of `chunk` in a larger array, within which it starts at `offsets`."""
        part = intersect(Chunk(offsets, self.shape), chunk)
        if all(size > 0 for size in part.sizes):
            within = tuple(map(operator.sub, part.offsets, offsets))
            self.fill(Chunk(within, part.sizes), out[slices(part, chunk)])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        values = self.read(whole(self.shape))
        verify([self])
        return values


def checks_of(arrays: Iterable[Any]) -> tuple[Callable[[], None], ...]:
    """Returns the checks of all the lazy ones among `arrays`, each once."""
    return tuple(dict.fromkeys(check for x in arrays for check in getattr(x, "checks", ())))


def verify(arrays: Iterable[Any]) -> None:
    """Checks each record behind `arrays` that has not been read whole, in bounded memory."""
    for check in checks_of(arrays):
        check()


def blocks(shape: Shape, elements: int = 2**20) -> Iterator[Chunk]:
    """Cuts an array into chunks of about that many elements."""
    return tiles(whole(shape), tile_shape(shape, elements, (0,) * len(shape)), shape)


def equal(a: LazyArray, b: LazyArray) -> bool:
    """Whether two arrays have the same shape and values. It reads a block at a time."""
    same = (np.array_equal(a.read(x), b.read(x), equal_nan=True) for x in blocks(a.shape))
    return a == b or (a.shape == b.shape and all(same))
