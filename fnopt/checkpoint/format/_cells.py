"""Arrays as Zarr version 3 keys and values.

A chunk is what one process holds. It is stored as cells, which Zarr calls chunks:
small enough to stay in the processor's cache while they are copied and checked, and
to let a reader skip what it does not want. Coding them here spares TensorStore's
cost of opening each array, which for a small one far exceeds that of its data.
"""

import functools
import json
import math

import google_crc32c
import numpy as np

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Chunk, Chunks, Shape, slices, tile_shape
from fnopt.checkpoint.entries import ArrayMetadata

CELL_BYTES = 2**20

# The narrow types that TensorStore's Zarr driver knows. Any other is declared as bytes.
_NARROW_TYPES = {
    *("bool", "int8", "uint8", "int2", "int4", "float4_e2m1fn", "float8_e3m4", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}


def cell_shape(array: ArrayMetadata) -> Shape:
    """Chooses cells that each lie within one chunk, so that each has one writer."""
    periods = (0,) * len(array.shape)
    if len(array.chunks) > 1:
        offsets = Chunks.of(array.chunks, len(array.shape)).table[:, 0]
        periods = tuple(np.gcd.reduce(offsets).tolist())
    return tile_shape(array.shape, CELL_BYTES // array.dtype.itemsize, periods)


def header_key(name: str) -> str:
    """The key of an array's Zarr metadata."""
    return f"{_prefix(name)}zarr.json"


def cell_key(name: str, box: Chunk, cell: Shape) -> str:
    """The key of the cell that starts where `box` does."""
    position = (f"/{start // size}" for start, size in zip(box.offsets, cell, strict=True))
    return f"{_prefix(name)}c{''.join(position)}"


@functools.lru_cache(maxsize=256)
def header(shape: Shape, dtype: np.dtype, cell: Shape) -> bytes:
    """An array's Zarr metadata."""
    known = dtype.itemsize > 1 or dtype.name in _NARROW_TYPES
    fields = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name if known else "uint8",
        "fill_value": {"b": False, "c": [1, 0]}.get(dtype.kind, 1),  # Not every type has a zero.
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return json.dumps(fields).encode()


def encode(values: np.ndarray, dtype: np.dtype, cell: Shape) -> bytes:
    """The bytes of a cell, then their checksum. A cell at the array's edge is padded."""
    if values.shape != cell:
        padded = np.zeros(cell, dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    raw = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8)
    return b"".join([raw.data, google_crc32c.value(raw).to_bytes(4, "little")])


def decode(stored: bytes, dtype: np.dtype, cell: Shape, box: Chunk) -> np.ndarray:
    """A view of the values in `box`, once they have passed their checksum."""
    if len(stored) != math.prod(cell) * dtype.itemsize + 4:
        raise DamageError("its data is missing or has the wrong size.")
    raw = np.frombuffer(stored, np.uint8)[:-4]
    if google_crc32c.value(raw) != int.from_bytes(stored[-4:], "little"):
        raise DamageError("its data does not match its checksum.")
    values = raw.view(dtype).reshape(cell)
    return values if box.sizes == cell else values[slices(box, box)]


def has_nan(stored: bytes, dtype: np.dtype) -> bool:
    """Whether an encoded cell holds a NaN. It is quick while the cell is still in the cache."""
    values = np.frombuffer(stored, dtype, (len(stored) - 4) // dtype.itemsize)
    if dtype.kind in "biu":
        return False
    if (
        dtype.itemsize == 2
    ):  # NumPy has no fast loops for these, but a NaN's bits exceed infinity's.
        positive, negative = np.array([np.inf, -np.inf], dtype).view(np.uint16)
        return values.view(np.int16).max() > positive or values.view(np.uint16).max() > negative
    if dtype.itemsize > 2 and dtype.kind == "f":
        return math.isnan(values.min())
    return np.isnan(values).any().item()


def _prefix(name: str) -> str:
    return f"{name}/" if name else ""  # A tree that is one leaf has the empty name.
