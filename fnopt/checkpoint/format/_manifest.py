"""The file `fnopt.json`: a format version, a checksum, and all that is known of each entry."""

import base64
import functools
import json
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from fnopt._common.errors import DamageError
from fnopt._common.paths import MAX_DEPTH, LeafPath, Level, name_of
from fnopt._common.tiling import Grid, Shape
from fnopt._storage import RECORD
from fnopt.checkpoint.entries import (
    ArrayMetadata,
    Entry,
    ValueMetadata,
    is_numeric,
    validate,
)

FILE = RECORD
VERSION = 2
ITEM = "state"  # The subfolder in which a step of a run keeps its tree.
MAX_BYTES = 256 * 2**20

_VERSION = re.compile(rb'\{"version":(\d{1,9}),')
_ENVELOPE = re.compile(rb'\{"version":[12],"crc32c":(\d{1,10}),"content":(.*)\}\n', re.DOTALL)

# Numbers are text, as JSON has no NaN and its readers round long integers.
_VALUES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "NoneType": (lambda _: None, lambda _: None),
    "bool": (bool, bool),
    "int": (hex, lambda text: int(text, 16)),
    "float": (repr, float),
    "complex": (repr, complex),
    "str": (str, str),
    "bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "dict": (lambda _: None, lambda _: {}),
    "list": (lambda _: None, lambda _: []),
    "tuple": (lambda _: None, lambda _: ()),
}


class Commit(NamedTuple):
    """What a manifest needs to stand without Orbax's files, which a bucket writes later."""

    token: str
    time: int  # In nanoseconds.
    root: bytes | None  # The index, unless the store is empty.


class Manifest(NamedTuple):
    """The entries, the cell shape of each array, and the checksums of Orbax's files."""

    entries: dict[str, Entry]
    cells: dict[str, Shape]
    files: dict[str, int]
    run: dict[str, Any]  # What a manager records with a step. It is empty for any other save.
    commit: Commit | None
    item: str  # `ITEM` in a step. Otherwise it is empty, and the tree is in the folder itself.


def encode_records(entries: Mapping[str, Entry], cells: Mapping[str, Shape]) -> bytes:
    """The manifest's field `entries`, which is nearly all of it."""
    extra = {name: {"cell": cell} for name, cell in cells.items()}
    return _compact([encode_entry(entry) | extra.get(name, {}) for name, entry in entries.items()])


def encode(
    records: bytes, files: dict[str, int], run: dict[str, Any], commit: Commit | None, item: str
) -> bytes:
    """Returns the file's bytes, around the result of `encode_records`."""
    fields: dict[str, Any] = {"files": files} | {
        k: x for k, x in [("run", run), ("item", item)] if x
    }
    if commit:
        root = commit.root and base64.b64encode(commit.root).decode()
        fields["commit"] = {"token": commit.token, "time": str(commit.time), "root": root}
    content = b'{"entries":%b,%b' % (records, _compact(fields)[1:])
    checksum = google_crc32c.value(content)
    return b'{"version":%d,"crc32c":%d,"content":%b}\n' % (VERSION, checksum, content)


def _compact(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def decode(text: bytes) -> Manifest:
    """Reads the manifest, and checks its version, checksum and chunks."""
    if (version := _VERSION.match(text)) and int(version[1]) > VERSION:
        raise ValueError(
            f"{FILE} has format version {int(version[1])}, and this fnopt reads "
            f"up to version {VERSION}. Upgrade fnopt."
        )
    if len(text) > MAX_BYTES:
        raise DamageError(f"{FILE} is damaged: it has grown past the limit of {MAX_BYTES:,} bytes.")
    envelope = _ENVELOPE.fullmatch(text)
    if not envelope or int(envelope[1]) != google_crc32c.value(envelope[2]):
        raise DamageError(f"{FILE} is damaged: it does not match its checksum.")
    try:
        return _parse(envelope[2])
    except RecursionError:
        raise ValueError(f"{FILE} is nested too deeply.") from None
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{FILE} is malformed: {error!r}.") from error


def file_checksum(content: bytes) -> int:
    """The checksum by which the manifest knows one of Orbax's files."""
    # Not CRC-32C: an index ends in its own, which gives every index the same one.
    return zlib.crc32(content)


def _parse(content: bytes) -> Manifest:
    fields = json.loads(content)
    entries, cells = {}, {}
    for record in fields["entries"]:
        entry = decode_entry(record)
        entries[name := name_of(entry.path)] = entry
        if isinstance(entry, ArrayMetadata):
            cell = cells[name] = tuple(record["cell"])
            if len(cell) != len(entry.shape) or any(size < 1 for size in cell):
                raise ValueError(f"{name!r} has cells of shape {cell}")
    if commit := fields.get("commit"):
        root = commit["root"] and base64.b64decode(commit["root"])
        commit = Commit(commit["token"], int(commit["time"]), root)
    files, item = dict(fields["files"]), fields.get("item", "")
    if item not in ("", ITEM) or any(name.startswith("/") or ".." in name for name in files):
        raise ValueError("it names a file outside the checkpoint")
    return Manifest(entries, cells, files, dict(fields.get("run", {})), commit, item)


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out anew each time."""
    return dtype.name


def encode_entry(entry: Entry) -> dict[str, Any]:
    """An entry as JSON data. Its name follows from its path."""
    if isinstance(entry, ValueMetadata):
        kind = type(entry.value).__name__
        return {"path": entry.path, "type": kind, "value": _VALUES[kind][0](entry.value)}
    optional = {key: getattr(entry, key) for key in ("prng", "elements", "same_as", "encoding")}
    return {
        "path": entry.path,
        "type": "array",
        "shape": entry.shape,
        "dtype": _dtype_name(entry.dtype),
        "shard": entry.chunks.tile,  # type: ignore[attr-defined]
        **{field: value for field, value in optional.items() if value is not None},
        **{flag: True for flag in ("weak_type", "from_torch") if getattr(entry, flag)},
    }


def decode_entry(record: dict[str, Any]) -> Entry:
    """The inverse of `encode_entry`."""
    if len(record["path"]) > MAX_DEPTH:
        raise ValueError(f"an entry is nested more than {MAX_DEPTH} levels deep")
    path = tuple(Level(*level) for level in record["path"])
    if record["type"] != "array":
        return ValueMetadata(_VALUES[record["type"]][1](record["value"]), path)
    return ArrayMetadata(
        tuple(record["shape"]),
        _dtype(record["dtype"]),
        _grid(path, record),
        path=path,
        prng=record.get("prng"),
        elements=tuple(record["elements"]) if "elements" in record else None,
        same_as=record.get("same_as"),
        weak_type=record.get("weak_type") is True,
        encoding=record.get("encoding"),
        from_torch=record.get("from_torch") is True,
    )


def _grid(path: LeafPath, record: dict[str, Any]) -> Grid:
    shape = tuple(record["shape"])
    if (chunks := record.get("chunks")) is not None:  # Version 1 lists the chunks of the grid.
        validate({name_of(path): ArrayMetadata(shape, None, chunks)})
        return Grid(shape, tuple(chunks[0][1]) if chunks else shape)
    shard = tuple(record["shard"])
    if not all(0 < m <= n or m == n == 0 for n, m in zip(shape, shard, strict=True)):
        raise ValueError(f"{name_of(path)!r} has the shape {shape}, and shards of shape {shard}")
    return Grid(shape, shard)


@functools.cache
def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(name)
    if not is_numeric(dtype):
        raise ValueError(f"an array has the dtype {name!r}")
    return dtype
