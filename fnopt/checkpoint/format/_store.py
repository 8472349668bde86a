"""The array data: Zarr version 3 keys and values, in Orbax's key-value store (OCDBT).

A chunk, which is what a device holds, is stored as cells. A cell is small enough to stay in the
processor's cache while it is copied and checked, and lets a reader skip what it does not want.
Cells are encoded here, since TensorStore takes longer to open a small array than to read it.

Each process writes a database of its own, and then their indexes are merged. A database's root,
which TensorStore would rewrite at each batch, stays in memory. The merged root is published with
the manifest, and a reader hands it back to TensorStore once it has passed its checksum.
"""

import contextlib
import functools
import json
import math
from collections.abc import Iterable
from typing import Any

import google_crc32c
import numpy as np
import tensorstore as ts

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Chunk, Grid, Shape, slices, tile_shape
from fnopt._storage import SCRATCH, Location
from fnopt.checkpoint.entries import ArrayMetadata

CELL_BYTES = 2**20
PART = "ocdbt.process_"  # With a number, the folder of one process's database.
INDEX = "manifest.ocdbt"
BATCH_BYTES = 64 * 2**20
OBJECT_BYTES = 16 * 2**20
OBJECTS_AT_ONCE = 5
INLINE_BYTES = 1024  # A value up to this size is kept in the index.

# A bucket takes objects in parallel, each at a modest speed, and charges for every request.
_REMOTE_OPTIONS = {
    "target_data_file_size": OBJECT_BYTES,
    # The reads of an object that pile up during one request are merged into the next.
    "experimental_read_coalescing_threshold_bytes": 64 * 2**10,
    "experimental_read_coalescing_merged_bytes": 8 * 2**20,
}

# The narrow types that TensorStore's Zarr driver knows. Any other is declared as bytes.
_NARROW_TYPES = {
    *("bool", "int8", "uint8", "int2", "int4", "float4_e2m1fn", "float8_e3m4", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}


def cell_shape(array: ArrayMetadata) -> Shape:
    """Chooses cells that each lie within one chunk, so that each has one writer."""
    return _cell_shape(array.chunks, CELL_BYTES // array.dtype.itemsize)


@functools.lru_cache(maxsize=1024)
def _cell_shape(grid: Grid, most: int) -> Shape:
    periods = tuple(m if m < n else 0 for n, m in zip(grid.shape, grid.tile, strict=True))
    return tile_shape(grid.shape, most, periods)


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
    if dtype.itemsize == 2:
        # NumPy has no fast loops for 16-bit floats, but a NaN's bits exceed infinity's.
        positive, negative = np.array([np.inf, -np.inf], dtype).view(np.uint16)
        return values.view(np.int16).max() > positive or values.view(np.uint16).max() > negative
    if dtype.itemsize > 2 and dtype.kind == "f":
        return math.isnan(values.min())
    return np.isnan(values).any().item()


def _prefix(name: str) -> str:
    return f"{name}/" if name else ""  # A tree that is one leaf has the empty name.


def spec(folder: Location, **options: Any) -> dict[str, Any]:
    """Describes the database in `folder` to TensorStore."""
    return {
        "driver": "ocdbt",
        "base": folder.kvstore(),
        "cache_pool": "cache_pool#index",
        **(_REMOTE_OPTIONS if folder.is_remote else {}),
        **options,
    }


def new_context(folder: Location) -> ts.Context:
    """A context that caches a database's index, and none of its data, and holds roots."""
    resources = {"cache_pool#index": {"total_bytes_limit": 2**30}, "memory_key_value_store": {}}
    return ts.Context(resources, parent=folder.context())


class Database:
    """The database in `folder`, with its root in memory. `keys` reads and writes it."""

    def __init__(
        self, folder: Location, root: bytes | None, context: ts.Context, **options: Any
    ) -> None:
        in_memory = {"driver": "memory", "path": f"{id(self)}/"}
        self._roots = ts.KvStore.open(in_memory, context=context).result()
        if root is not None:
            self._roots[INDEX] = root
        described = spec(folder, manifest=in_memory, **options)
        self.keys: ts.KvStore = folder.wait(ts.KvStore.open(described, context=context))

    def root(self) -> bytes:
        """The root of the index, which is empty while nothing is written."""
        return self._roots.read(INDEX).result().value


def write(
    folder: Location,
    process: int,
    values: Iterable[tuple[str, bytes]],
    links: Iterable[tuple[str, str]],
) -> bytes:
    """Writes one process's values, and a second key for each `(written, new)` link.

    Returns the root of that process's database.
    """
    # The index lies apart from the values, so that it can be dropped after the merge.
    # Its nodes are small, since each batch rewrites those that it touches.
    options = write_options(f"d/{folder.stamp}", f"nodes/{folder.stamp}{SCRATCH}", 2**16)
    part = folder / f"{PART}{process}"
    database = Database(part, None, new_context(folder), **options)
    store, batch, size, files = database.keys, ts.Transaction(atomic=True), 0, 0
    # A batch ends where a file is full. TensorStore would hold a rest back until the others end.
    file_bytes, at_once = (OBJECT_BYTES, OBJECTS_AT_ONCE) if folder.is_remote else (BATCH_BYTES, 1)
    previous, wait = ts.Transaction().commit_async(), folder.wait
    try:
        for key, value in values:
            store.with_transaction(batch)[key] = value
            if (size := size + len(value)) >= file_bytes:
                size, files = 0, files + 1
            if files == at_once:
                # One batch is written while the next is filled, which bounds the memory.
                wait(previous)
                previous, batch, files = batch.commit_async(), ts.Transaction(atomic=True), 0
        wait(previous)
        wait(previous := batch.commit_async())
    except BaseException as error:
        if not isinstance(error, TimeoutError):  # It has been waited for in vain already.
            with contextlib.suppress(OSError, ValueError):
                wait(previous)  # Nothing may still be writing when a failed draft is deleted.
        raise

    batch, only = ts.Transaction(atomic=True), ts.KvStore.KeyRange("", "\0")
    for written, new in links:
        destination = store.with_transaction(batch) + new
        wait((store + written).experimental_copy_range_to(destination, only))
    wait(batch.commit_async())
    part.sync()
    return database.root()


def write_options(
    values: str, nodes: str, node_bytes: int, compression: Any = None
) -> dict[str, Any]:
    """The options of a new database, whose files' names start with `values` and `nodes`."""
    sizes = {"max_inline_value_bytes": INLINE_BYTES, "max_decoded_node_bytes": node_bytes}
    return {
        "assume_config": True,
        "config": sizes | {"compression": compression},
        "value_data_prefix": values,
        "btree_node_data_prefix": nodes,
        "version_tree_node_data_prefix": nodes,
    }
