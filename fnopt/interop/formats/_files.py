"""Ranges of bytes in files and the arrays that lie in them, checked when they are made."""

import dataclasses
import errno
import math
import mmap
import operator
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from fnopt._common.errors import decoding
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape
from fnopt._common.transfers import to_host
from fnopt._storage import PathLike, on_disk

# Small enough to be copied on while it is still in the processor's cache.
_BLOCK_BYTES = 2**20
_PAGE_BYTES = 4096
MAX_EXPANSION_BYTES = 2**30


class Span(NamedTuple):
    """`size` bytes of a file, from `start`."""

    path: Path
    start: int
    size: int

    def part(self, start: int, size: int) -> "Span":
        """A range within this one."""
        start, size = naturals((start, size))
        if start + size > self.size:
            raise ValueError(
                f"It is truncated or damaged: bytes {start:,} to {start + size:,} are needed, "
                f"and there are {self.size:,}."
            )
        return Span(self.path, self.start + start, size)

    def head(self, most: int) -> bytes:
        """The first bytes."""
        return self.part(0, min(most, self.size)).read()

    def read(self) -> bytes:
        """All the bytes."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            return self._complete(file.read(self.size), self.size)

    def read_runs(self, length: int, stride: int) -> bytes:
        """The first `length` of every `stride` bytes, end to end."""
        starts = range(self.start, self.start + self.size, stride)
        with self.path.open("rb", buffering=0) as file:
            runs = [os.pread(file.fileno(), length, start) for start in starts]
        return self._complete(b"".join(runs), length * len(starts))

    def _complete(self, data: bytes, size: int) -> bytes:
        if len(data) < size:
            raise ValueError(f"{self.path.name!r} was cut short while it was being read.")
        return data


@dataclasses.dataclass(frozen=True)
class View:
    """Fills a `LazyArray` from one range of a file, a block at a time. `strides` count bytes.

    PyTorch notes a conjugation or negation beside a tensor and does not apply it:
    those are the `pending` functions.
    """

    span: Span
    dtype: np.dtype
    strides: Shape
    pending: tuple[np.ufunc, ...] = ()

    def __call__(self, chunk: Chunk, out: np.ndarray) -> None:
        with decoding(f"Cannot read {self.span.path}"):
            self._copy_block(out, sum(map(operator.mul, chunk.offsets, self.strides)))
        for function in self.pending:
            function(out, out=out)

    def _copy_block(self, out: np.ndarray, start: int) -> None:
        size = _extent(out.shape, self.strides, self.dtype)
        axis = max(range(out.ndim), key=lambda i: self.strides[i] * (out.shape[i] > 1), default=0)
        if size <= _BLOCK_BYTES:
            span, strides = self.span.part(start, size), list(self.strides)
            row = size - (out.shape[axis] - 1) * strides[axis] if out.ndim else size
            if row < size and strides[axis] - row >= _PAGE_BYTES:  # Some columns of wide rows.
                block, strides[axis] = span.read_runs(row, strides[axis]), row
            else:
                block = span.read()
            out[...] = np.ndarray(out.shape, self.dtype, block, 0, strides)
            return
        # Halving the outermost axis gives two ranges that do not interleave.
        first, second = np.array_split(out, 2, axis)
        self._copy_block(first, start)
        self._copy_block(second, start + first.shape[axis] * self.strides[axis])


def located(path: PathLike) -> Path:
    """Where to read what was last written to `path`."""
    current = on_disk(path).current().path
    # In a model hub's cache a file is a link, and only the link has its suffix and neighbours.
    return current if current.is_dir() else Path(path).expanduser().absolute()


def open_file(path: Path) -> Span:
    """All of a file, which must hold data of its own."""
    span = Span(path, 0, path.stat().st_size)
    if not path.is_file():
        raise OSError(errno.EINVAL, "It is not a regular file.")
    if span.head(24) == b"version https://git-lfs.":
        raise ValueError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return span


def inside(folder: Path, name: str) -> Span:
    """The file that a checkpoint refers to as `name`."""
    # Links are not resolved, since a model hub's cache is made of links that lead outside.
    relative = PureWindowsPath(name)  # It knows both kinds of separator.
    if relative.anchor or ".." in relative.parts:
        raise ValueError("The path leaves the checkpoint's folder.")
    return open_file(folder.joinpath(*relative.parts))


def map_file(path: Path) -> mmap.mmap:
    """Maps a file so that a write to the memory never reaches the disk."""
    with path.open("rb") as file:
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # Linux refuses a writable map that is larger than its memory.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def naturals(values: Sequence[int]) -> Shape:
    """Returns sizes or offsets that a file states, if they can be such."""
    if len(values) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("It is damaged: a size or an offset is not a whole number in range.")
    return tuple(values)


def strided(
    storage: Span,
    dtype: np.dtype,
    offset: int,
    shape: Shape,
    strides: Sequence[int],
    pending: tuple[np.ufunc, ...] = (),
) -> LazyArray:
    """Checks a view against its storage. As in PyTorch, `offset` and `strides` count elements."""
    shape, (offset, *strides) = checked_shape(shape, dtype), naturals((offset, *strides))
    if not math.prod(shape):
        return LazyArray(shape, dtype, View(storage.part(0, 0), dtype, (0,) * len(shape)))
    steps = tuple(dtype.itemsize * s * (n > 1) for n, s in zip(shape, strides, strict=True))
    span = storage.part(offset * dtype.itemsize, _extent(shape, steps, dtype))
    if math.prod(shape) * dtype.itemsize - span.size > MAX_EXPANSION_BYTES:
        raise ValueError(f"A tensor expands {span.size:,} bytes to {shape}, past the 1 GiB limit.")
    return LazyArray(shape, dtype, View(span, dtype, steps, pending))


def checked_shape(shape: Shape, dtype: np.dtype) -> Shape:
    """Returns a shape that a file states, if NumPy can hold it."""
    shape = naturals(shape)
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"It is damaged: no array has the shape {shape}.")
    return shape


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def raw_bytes(array: Any) -> memoryview:
    """The elements of any array in row-major order and this machine's byte order."""
    values = np.ascontiguousarray(to_host(array), array.dtype.newbyteorder("="))
    return values.reshape(-1).view(np.uint8).data


def _extent(shape: Shape, strides: Shape, dtype: np.dtype) -> int:
    """The bytes from a view's first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return last + dtype.itemsize if all(shape) else 0
