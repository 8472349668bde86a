"""Arrays that stay on disk until their values are needed."""

import dataclasses
import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fnopt._common.errors import decoding
from fnopt.interop._files import Span, naturals

# Small enough to be copied on while it is still in the processor's cache.
_BLOCK_BYTES = 2**20
MAX_EXPANSION_BYTES = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An array that `np.asarray` reads, with no more memory than the result and one block."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.copy_into(out)
        return out

    def copy_into(self, out: np.ndarray) -> None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Strided(Stored):
    """A view of one range of a file. `strides` count bytes.

    PyTorch notes a conjugation or negation beside a tensor and does not apply it:
    those are the `pending` functions.
    """

    strides: tuple[int, ...]
    span: Span
    pending: tuple[np.ufunc, ...] = ()

    def copy_into(self, out: np.ndarray) -> None:
        with decoding(f"Cannot read {self.span.path}"):
            self._copy_block(out, 0)
        for function in self.pending:
            function(out, out=out)

    def view(self, file: mmap.mmap) -> np.ndarray:
        """The array within a map of its whole file, without what is `pending`."""
        return np.ndarray(self.shape, self.dtype, file, self.span.start, self.strides)

    def _copy_block(self, out: np.ndarray, start: int) -> None:
        size = _extent(out.shape, self.strides, self.dtype)
        if size <= _BLOCK_BYTES:
            block = self.span.part(start, size).read()
            out[...] = np.ndarray(out.shape, self.dtype, block, 0, self.strides)
            return
        # Halving the outermost axis gives two ranges that do not interleave.
        axis = max(range(out.ndim), key=lambda i: self.strides[i] * (out.shape[i] > 1))
        first, second = np.array_split(out, 2, axis)
        self._copy_block(first, start)
        self._copy_block(second, start + first.shape[axis] * self.strides[axis])


@dataclasses.dataclass(frozen=True, eq=False)
class Chunked(Stored):
    """Boxes that cover an array. `chunks()` finds them, and yields each with its offsets."""

    chunks: Callable[[], Iterable[tuple[tuple[int, ...], Stored]]]

    def copy_into(self, out: np.ndarray) -> None:
        for offsets, chunk in self.chunks():
            box: Any = (slice(i, i + size) for i, size in zip(offsets, chunk.shape, strict=True))
            chunk.copy_into(out[*box, ...])  # The ellipsis keeps a scalar a view.


def strided(storage: Span, dtype: np.dtype, offset: int, shape: Any, strides: Any) -> Strided:
    """Checks a view against its storage. As in PyTorch, `offset` and `strides` count elements."""
    shape, (offset, *strides) = checked_shape(shape, dtype), naturals((offset, *strides))
    if not math.prod(shape):
        return Strided(shape, dtype, (0,) * len(shape), storage.part(0, 0))
    steps = tuple(dtype.itemsize * s * (n > 1) for n, s in zip(shape, strides, strict=True))
    span = storage.part(offset * dtype.itemsize, _extent(shape, steps, dtype))
    if math.prod(shape) * dtype.itemsize - span.size > MAX_EXPANSION_BYTES:
        raise ValueError(f"A tensor expands {span.size:,} bytes to {shape}, past the 1 GiB limit.")
    return Strided(shape, dtype, steps, span)


def checked_shape(shape: Any, dtype: np.dtype) -> tuple[int, ...]:
    """Returns a shape that a file states, if NumPy can hold it."""
    shape = naturals(shape)
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"It is damaged: no array has the shape {shape}.")
    return shape


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def raw_bytes(array: Any) -> memoryview:
    """The elements of any array in row-major order and this machine's byte order."""
    values = np.ascontiguousarray(np.asarray(array), array.dtype.newbyteorder("="))
    return values.reshape(-1).view(np.uint8).data


def _extent(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> int:
    """The bytes from a view's first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return last + dtype.itemsize if all(shape) else 0
