"""Ranges of bytes in files, and the arrays that lie in them.

Every size and offset that a file states is checked here before it is used.
"""

import contextlib
import dataclasses
import errno
import math
import mmap
import operator
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fnopt._common.errors import decoding, naming, warn
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape, slices, whole
from fnopt._common.transfers import to_host
from fnopt._storage import PathLike, on_disk

_BLOCK_BYTES = 2**20  # A block this small stays in the processor's cache while it is copied.
_PAGE_BYTES = 4096
MAX_EXPANSION_BYTES = 2**30


class DtypeNames(NamedTuple):
    """How the formats spell a dtype."""

    safetensors: str | None
    storage: str | None = None  # The class in `torch.save`, which only the older dtypes have.


# The dtypes that NumPy, with JAX's additions, and PyTorch both have under these names.
DTYPES = {
    "bool": DtypeNames("BOOL", "torch.BoolStorage"),
    "uint8": DtypeNames("U8", "torch.ByteStorage"),
    "uint16": DtypeNames("U16"),
    "uint32": DtypeNames("U32"),
    "uint64": DtypeNames("U64"),
    "int8": DtypeNames("I8", "torch.CharStorage"),
    "int16": DtypeNames("I16", "torch.ShortStorage"),
    "int32": DtypeNames("I32", "torch.IntStorage"),
    "int64": DtypeNames("I64", "torch.LongStorage"),
    "float8_e4m3fn": DtypeNames("F8_E4M3"),
    "float8_e4m3fnuz": DtypeNames("F8_E4M3FNUZ"),
    "float8_e5m2": DtypeNames("F8_E5M2"),
    "float8_e5m2fnuz": DtypeNames("F8_E5M2FNUZ"),
    "float8_e8m0fnu": DtypeNames("F8_E8M0"),
    "bfloat16": DtypeNames("BF16", "torch.BFloat16Storage"),
    "float16": DtypeNames("F16", "torch.HalfStorage"),
    "float32": DtypeNames("F32", "torch.FloatStorage"),
    "float64": DtypeNames("F64", "torch.DoubleStorage"),
    "complex32": DtypeNames(None),
    "complex64": DtypeNames("C64", "torch.ComplexFloatStorage"),
    "complex128": DtypeNames(None, "torch.ComplexDoubleStorage"),
}
# NumPy has no dtype for these, so they are read as their bits.
PACKED_DTYPES = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), "uint8"),
    "bits16": "uint16",
}


class Checksum:
    """The CRC-32 of a zip's record. Reads that cover the record in order verify it as they go."""

    def __init__(self, name: str, record: "Span", expected: int) -> None:
        self._name, self._record, self._expected = name, record, expected
        # How far the record has been read, and the CRC so far. They are one tuple, so that
        # threads never see half of an update.
        self._progress = 0, 0
        self._is_verified = False

    def update(self, start: int, data: Any) -> None:
        """Takes note of the bytes that were read at the file's offset `start`."""
        offset = start - self._record.start
        position, crc = self._progress if offset else (0, 0)
        if offset == position:
            self._progress = position, crc = position + len(data), zlib.crc32(data, crc)
            if position == self._record.size:
                self._accept(crc)

    def verify(self) -> None:
        """Reads whatever is still needed to verify the record, a block at a time."""
        if not self._is_verified:
            (position, crc), record = self._progress, self._record
            with naming(f"Cannot read {record.path}"):
                for start in range(position, record.size, _BLOCK_BYTES):
                    block = record.part(start, min(_BLOCK_BYTES, record.size - start))
                    crc = zlib.crc32(block.read().data, crc)
                self._accept(crc)

    def _accept(self, crc: int) -> None:
        if crc != self._expected:
            raise ValueError(f"It is damaged: the record {self._name!r} fails its checksum.")
        self._is_verified = True


class Span(NamedTuple):
    """`size` bytes of a file, from `start`."""

    path: Path
    version: tuple[int, int]  # The file's size and time of modification when it was opened.
    start: int
    size: int
    checksum: Checksum | None = None

    def part(self, start: int, size: int) -> "Span":
        """Returns a range within this one."""
        start, size = checked_sizes((start, size))
        if start + size > self.size:
            raise ValueError(
                f"It is truncated or damaged: bytes {start:,} to {start + size:,} are needed, "
                f"and there are {self.size:,}."
            )
        return self._replace(start=self.start + start, size=size)

    def head(self, most: int) -> bytes:
        """Returns the first bytes."""
        return self.part(0, min(most, self.size)).read().tobytes()

    def read(self) -> np.ndarray:
        """Returns all the bytes, in a new buffer."""
        data = np.empty(self.size, np.uint8)
        with self._opened() as file:
            file.seek(self.start)
            for offset in range(0, self.size, _BLOCK_BYTES):
                file.readinto(block := data[offset : offset + _BLOCK_BYTES])  # type: ignore[attr-defined]
                if self.checksum:
                    self.checksum.update(self.start + offset, block)
        return data

    def read_rows(self, length: int, stride: int) -> bytes:
        """Returns the first `length` of every `stride` bytes, joined."""
        starts = range(self.start, self.start + self.size, stride)
        with self._opened() as file:
            return b"".join(os.pread(file.fileno(), length, start) for start in starts)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Opens the file, and raises afterwards unless it is still the one that was parsed."""
        with self.path.open("rb") as file:
            try:
                yield file
            finally:
                if _version(os.fstat(file.fileno())) != self.version:
                    raise ValueError(f"{self.path.name!r} has changed since it was opened.")


@dataclasses.dataclass(frozen=True)
class View:
    """Fills a `LazyArray` from a storage, a block at a time. `offset` and `strides` count bytes.

    PyTorch can record a conjugation or a negation beside a tensor without applying it. Those
    are the `pending` functions.
    """

    storage: Span
    dtype: np.dtype
    offset: int
    strides: Shape
    pending: tuple[np.ufunc, ...] = ()

    def __call__(self, chunk: Chunk, out: np.ndarray) -> None:
        with decoding(f"Cannot read {self.storage.path}"):
            self._copy_block(out, self.offset + sum(map(operator.mul, chunk.offsets, self.strides)))
        for function in self.pending:
            function(out, out=out)

    def _copy_block(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the elements from the storage's byte `start` on."""
        size = _extent(out.shape, self.strides, self.dtype)
        axis = max(range(out.ndim), key=lambda i: self.strides[i] * (out.shape[i] > 1), default=0)
        if size <= _BLOCK_BYTES:
            span, strides = self.storage.part(start, size), list(self.strides)
            row = size - (out.shape[axis] - 1) * strides[axis] if out.ndim else size
            # Where only some columns of wide rows are wanted, the gaps are not worth reading.
            if row < size and strides[axis] - row >= _PAGE_BYTES:
                block: Any = span.read_rows(row, strides[axis])
                strides[axis] = row
            else:
                block = span.read()
            out[...] = np.ndarray(out.shape, self.dtype, block, 0, strides)
            return
        # Halving the outermost axis gives two ranges that do not interleave.
        first, second = np.array_split(out, 2, axis)
        self._copy_block(first, start)
        self._copy_block(second, start + first.shape[axis] * self.strides[axis])


def located(path: PathLike) -> Path:
    """Returns the local path at which to read what was last written to `path`."""
    current = on_disk(path).current().path
    # In a model hub's cache a file is a link, and only the link has its suffix and neighbours.
    return current if current.is_dir() else Path(path).expanduser().absolute()


def open_file(path: Path) -> Span:
    """Returns all of a regular file."""
    status = path.stat()
    span = Span(path, _version(status), 0, status.st_size)
    if not path.is_file():
        raise OSError(errno.EINVAL, "It is not a regular file.")
    if span.head(24) == b"version https://git-lfs.":
        raise ValueError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return span


def open_inside(folder: Path, name: str) -> Span:
    """Opens the file that a checkpoint refers to as `name`, unless it lies outside `folder`."""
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


def checked_sizes(values: Sequence[int]) -> Shape:
    """Returns the sizes or offsets that a file states, unless one is negative or too large."""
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
    """Returns a view that must fit its storage. `offset` and `strides` count elements."""
    shape, (offset, *strides) = checked_shape(shape, dtype), checked_sizes((offset, *strides))
    if not math.prod(shape):
        return LazyArray(shape, dtype, View(storage.part(0, 0), dtype, 0, (0,) * len(shape)))
    steps = _in_bytes(shape, strides, dtype)
    span = storage.part(offset * dtype.itemsize, _extent(shape, steps, dtype))
    if math.prod(shape) * dtype.itemsize - span.size > MAX_EXPANSION_BYTES:
        raise ValueError(f"A tensor expands {span.size:,} bytes to {shape}, past the 1 GiB limit.")
    return LazyArray(shape, dtype, View(storage, dtype, offset * dtype.itemsize, steps, pending))


def reshaped(array: LazyArray, start: int, shape: Shape) -> LazyArray:
    """Returns the elements from `start` on, in row-major order, as an array of `shape`."""
    if start + math.prod(shape) > math.prod(array.shape):
        raise ValueError("It is damaged: a buffer is shorter than the tensors that it holds.")
    view, dtype, size = array.fill, array.dtype, math.prod(shape)
    contiguous = _in_bytes(array.shape, row_major(array.shape), dtype)
    if isinstance(view, View) and view.strides == contiguous:
        offset = view.offset // dtype.itemsize + start
        return strided(view.storage, dtype, offset, shape, row_major(shape), view.pending)

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        if array.ndim == 1:
            values = array.read(Chunk((start,), (size,)))
        else:
            values = np.asarray(array).ravel()[start : start + size]
        out[...] = values.reshape(shape)[slices(chunk, whole(shape))]

    return LazyArray(shape, dtype, fill)


def checked_shape(shape: Shape, dtype: np.dtype) -> Shape:
    """Returns a shape that a file states, if NumPy can hold it."""
    shape = checked_sizes(shape)
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"It is damaged: no array has the shape {shape}.")
    return shape


def dtype_from_torch(qualified: str) -> np.dtype:
    """Returns the dtype for a name such as "torch.float32"."""
    name = qualified.removeprefix("torch.")
    if name in PACKED_DTYPES:
        warn(f"NumPy lacks {qualified}, so it is read as {PACKED_DTYPES[name]}.")
    elif name not in DTYPES:
        raise ValueError(f"The dtype {qualified!r} is not supported.")
    return np.dtype(PACKED_DTYPES.get(name, name))


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def byte_size(array: Any) -> int:
    """The bytes of any array's elements. Not every kind of array has `nbytes`."""
    return math.prod(array.shape) * array.dtype.itemsize


def raw_bytes(array: Any) -> memoryview:
    """The elements of any array in row-major order and this machine's byte order."""
    values = np.ascontiguousarray(to_host(array), array.dtype.newbyteorder("="))
    return values.reshape(-1).view(np.uint8).data


def _in_bytes(shape: Shape, strides: Sequence[int], dtype: np.dtype) -> Shape:
    """Converts strides to bytes. That of an axis of size 1 means nothing, and becomes 0."""
    return tuple(dtype.itemsize * s * (n > 1) for n, s in zip(shape, strides, strict=True))


def _extent(shape: Shape, strides: Shape, dtype: np.dtype) -> int:
    """The bytes from a view's first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return last + dtype.itemsize if all(shape) else 0


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
