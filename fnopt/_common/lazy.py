"""Arrays whose values stay where they are until a part of them is needed."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from fnopt._common.tiling import Chunk, Shape, whole


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array that `np.asarray` reads whole, and `read` in part.

    `fill(chunk, out)` assigns the chunk's values to `out`, which may have any strides. So
    arrays that are made of others need no memory besides the result.
    """

    shape: Shape
    dtype: np.dtype
    fill: Callable[[Chunk, np.ndarray], None] = dataclasses.field(repr=False)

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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.read(whole(self.shape))
