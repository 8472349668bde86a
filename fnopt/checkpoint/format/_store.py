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
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
import tensorstore as ts

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Chunk, Grid, Shape, slices, tile_shape, tiles, whole
from fnopt._storage import SCRATCH, Location
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of

CELL_BYTES = 2**20
PART = "ocdbt.process_"  # With a number, the folder of one process's database.
INDEX = "manifest.ocdbt"
BATCH_BYTES = 64 * 2**20
OBJECT_BYTES = 16 * 2**20
OBJECTS_AT_ONCE = 5
INLINE_BYTES = 1024  # A value up to this size is kept in the index.
_MASK_BITS = 1024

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


def cell_key(name: str, box: Chunk, cell: Shape) -> str:
    """The key of the cell that starts where `box` does."""
    position = (f"/{start // size}" for start, size in zip(box.offsets, cell, strict=True))
    return f"{_prefix(name)}c{''.join(position)}"


@functools.lru_cache(maxsize=256)
def _header(shape: Shape, dtype: np.dtype, cell: Shape) -> bytes:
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


def _encode(values: np.ndarray, dtype: np.dtype, cell: Shape) -> bytes:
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


def _is_finite(stored: bytes, dtype: np.dtype) -> bool:
    """Whether a cell has no NaN or infinity. It is quick while the cell is still in the cache."""
    if dtype.kind in "biu":
        return True
    # NumPy has no fast loops for narrow floats, so their bits are searched.
    if dtype.itemsize == 1:
        codes = np.flatnonzero(~np.isfinite(np.arange(256, dtype=np.uint8).view(dtype)))
        return all(stored.find(code, 0, -4) < 0 for code in codes.tolist())
    values = np.frombuffer(stored, dtype, (len(stored) - 4) // dtype.itemsize)
    if dtype.itemsize == 2:  # With either sign, the bits of a finite value are below infinity's.
        positive, negative = np.array([np.inf, -np.inf], dtype).view(np.uint16)
        return values.view(np.int16).max() < positive and values.view(np.uint16).max() < negative
    return np.isfinite(values).all().item()


def is_scalar(value: Any) -> bool:
    """Whether Orbax keeps a Python value in the store, as an array without axes."""
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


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

    def __init__(self, folder: Location, root: bytes | None, **options: Any) -> None:
        self.folder, self._options = folder, options
        self._open(root)

    def root(self) -> bytes:
        """The root of the index, which is empty while nothing is written."""
        return self._roots.read(INDEX).result().value

    def request(self, start: Callable[[ts.KvStore], Any]) -> Callable[[], Any]:
        """Starts an operation on `keys`, and returns the function that waits for its result.

        If the credentials are renewed before that has come, the operation is started again.
        """
        future = start(keys := self._current_keys())

        def result() -> Any:
            return self.folder.wait(future if self._current_keys() is keys else start(self.keys))

        return lambda: self.folder.retrying(result)

    def _current_keys(self) -> ts.KvStore:
        if self._connection is not self.folder.context():
            self._open(self.root())
        return self.keys

    def _open(self, root: bytes | None) -> None:
        self._connection, context = self.folder.context(), new_context(self.folder)
        self._roots = ts.KvStore.open("memory://", context=context).result()
        if root:
            self._roots[INDEX] = root
        described = spec(self.folder, manifest="memory://", **self._options)
        self.keys: ts.KvStore = self.folder.wait(ts.KvStore.open(described, context=context))


def write_part(
    folder: Location,
    process: int,
    entries: Mapping[str, Entry],
    writes: Mapping[str, list[Chunk]],
    chunks: Iterator[np.ndarray],
) -> tuple[bytes, int]:
    """Writes one process's `chunks`, which are the values of `writes` in turn.

    Returns the root of its index, which is empty if it had nothing to write, and a mask of the
    arrays that have a NaN or an infinity. Each name picks a bit, so the mask stays small.
    """
    arrays, non_finite = arrays_of(entries), set[int]()

    def cells() -> Iterator[tuple[str, bytes]]:
        for name, chunk in ((name, x) for name, boxes in writes.items() for x in boxes):
            if (values := next(chunks)).shape != chunk.sizes:
                raise ValueError(f"{name!r} claims the shape {chunk.sizes} and has {values.shape}.")
            cell = cell_shape(array := arrays[name])
            for box in tiles(chunk, cell, array.shape):
                stored = _encode(values[slices(box, chunk)], array.dtype, cell)
                if not _is_finite(stored, array.dtype):
                    non_finite.add(1 << zlib.crc32(name.encode()) % _MASK_BITS)
                yield cell_key(name, box, cell), stored
            del values  # Or two fetched arrays would be in memory at once.

    def links() -> Iterator[tuple[str, str]]:
        for alias, array in arrays.items():
            if (name := array.same_as) is not None:
                cell = cell_shape(array)
                for chunk in writes.get(name, ()):
                    for box in tiles(chunk, cell, array.shape):
                        yield cell_key(name, box, cell), cell_key(alias, box, cell)

    values = itertools.chain(cells(), _values_for_orbax(entries if process == 0 else {}))
    return write(folder, process, values, list(links())), sum(non_finite)


def _values_for_orbax(entries: Mapping[str, Entry]) -> Iterator[tuple[str, bytes]]:
    """Yields what Orbax needs in the store beside the cells: headers, and Python numbers."""
    for name, entry in entries.items():
        key = f"{_prefix(name)}zarr.json"
        if isinstance(entry, ArrayMetadata):
            yield key, _header(entry.shape, entry.dtype, cell_shape(entry))
        elif is_scalar(entry.value):
            scalar = np.asarray(entry.value)
            yield key, _header((), scalar.dtype, ())
            yield cell_key(name, whole(()), ()), _encode(scalar, scalar.dtype, ())


def write(
    folder: Location,
    process: int,
    values: Iterable[tuple[str, bytes]],
    links: list[tuple[str, str]],
) -> bytes:
    """Writes one process's values, and a second key for each `(written, new)` link.

    Returns the root of that process's database.
    """
    # The index lies apart from the values, so that it can be dropped after the merge.
    # Its nodes are small, since each batch rewrites those that it touches.
    options = write_options(f"d/{folder.stamp}", f"nodes/{folder.stamp}{SCRATCH}", 2**16)
    database = Database(folder / f"{PART}{process}", None, **options)
    wait: Callable[[], Any] = lambda: None  # noqa: E731
    try:
        for batch in _batches(iter(values), folder.is_remote):
            # One batch is written while the next is gathered, which bounds the memory.
            commit = _gather(database, batch)
            wait()
            wait = database.request(commit)
        wait()
    except BaseException as error:
        if not isinstance(error, TimeoutError):  # It has been waited for in vain already.
            with contextlib.suppress(OSError, ValueError):
                wait()  # Nothing may still be writing when a failed draft is deleted.
        raise

    def link(keys: ts.KvStore) -> ts.Future:
        transaction, only = ts.Transaction(atomic=True), ts.KvStore.KeyRange("", "\0")
        for written, new in links:
            destination = keys.with_transaction(transaction) + new
            folder.wait((keys + written).experimental_copy_range_to(destination, only))
        return transaction.commit_async()

    folder.retrying(lambda: database.request(link)())
    database.folder.sync()
    return database.root()


def _batches(
    values: Iterator[tuple[str, bytes]], is_remote: bool
) -> Iterator[Iterator[tuple[str, bytes]]]:
    """Ends each batch where a file is full, as TensorStore would hold a rest back until the end."""
    file_bytes, files = (OBJECT_BYTES, OBJECTS_AT_ONCE) if is_remote else (BATCH_BYTES, 1)

    def batch(first: tuple[str, bytes]) -> Iterator[tuple[str, bytes]]:
        size = full = 0
        for key, value in itertools.chain([first], values):
            yield key, value
            if (size := size + len(value)) >= file_bytes:
                size, full = 0, full + 1
            if full == files:
                return

    return map(batch, values)


def _gather(database: Database, batch: Iterable[tuple[str, bytes]]) -> Callable[[ts.KvStore], Any]:
    """Takes in a batch, and returns the function that starts to write it."""

    def fill(keys: ts.KvStore) -> ts.Transaction:
        transaction = ts.Transaction(atomic=True)
        for key, value in batch:
            keys.with_transaction(transaction)[key] = value
        return transaction

    if database.folder.is_remote:
        batch = list(batch)  # It may have to be sent again, with other credentials.
        return lambda keys: fill(keys).commit_async()
    transaction = fill(database.keys)
    return lambda _: transaction.commit_async()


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
