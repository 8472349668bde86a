"""The small files that describe a checkpoint.

The manifest, `fnopt.json`, has a format version, a checksum, and all that is known of each entry.
The others follow from it. From those, Orbax learns the tree and sees that the save has finished.
"""

import base64
import functools
import json
import operator
import re
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from fnopt._common.errors import DamageError
from fnopt._common.paths import MAX_DEPTH, LeafPath, Level, name_of
from fnopt._common.tiling import Grid, Shape
from fnopt._storage import RECORD, Location, is_vacant
from fnopt.checkpoint.entries import ArrayMetadata, Entry, ValueMetadata, is_storable, validate
from fnopt.checkpoint.format import _store

FILE = RECORD
VERSION = 2
ITEM = "state"  # The subfolder in which a step of a run keeps its tree.
MAX_BYTES = 256 * 2**20

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
COMMITTED = "commit_success.txt"
METRICS = "metrics/metrics"

SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY_TYPES: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}

# The names of Orbax's handlers. To ask for them would cost every save the import of Orbax.
_PYTREE, _STANDARD, _JSON = (
    f"orbax.checkpoint._src.handlers.{name.lower()}_checkpoint_handler.{name}CheckpointHandler"
    for name in ("PyTree", "Standard", "Json")
)
# It keeps a checkpoint that has lost its manifest from passing for one of plain Orbax.
_MARK = {"custom_metadata": {"fnopt": True}}
_TYPE_NAMES = {str: "string"} | {kind: name for name, kind in EMPTY_TYPES.items()}

_VERSION = re.compile(rb'\{"version":(\d{1,9}),')
_ENVELOPE = re.compile(rb'\{"version":[12],"crc32c":(\d{1,10}),"content":(.*)\}\n', re.DOTALL)

_DTYPE_NAME = functools.cache(operator.attrgetter("name"))  # NumPy works it out anew each time.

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


class Description:
    """The small files of one save. Process 0 encodes nearly all of them before any data is written.

    Raises:
        ValueError: If a file would be larger than a reader accepts.
    """

    def __init__(self, entries: Mapping[str, Entry], item: str = "") -> None:
        records = [encode_entry(entry) for entry in entries.values()]
        for record, entry in zip(records, entries.values(), strict=True):
            if isinstance(entry, ArrayMetadata):
                record["cell"] = _store.cell_shape(entry)
        self._records, self._tree_files, self._item = _compact(records), _tree_files(entries), item
        _check_sizes({FILE: self._records} | self._tree_files)

    def finish(self, folder: Location, root: bytes, run: dict[str, Any]) -> dict[str, bytes]:
        """Returns the files to publish with the data, whose merged index has this root."""
        commit = Commit(time.time_ns(), root or None)
        files = _orbax_files(self._tree_files, commit, run, self._item)
        checksums = {name: file_checksum(files[name]) for name in sorted(files)}
        fields: dict[str, Any] = {"files": checksums, "run": run, "item": self._item}
        if folder.is_remote:
            token, text = folder.stamp.rstrip("-"), base64.b64encode(root).decode() or None
            fields["commit"] = {"token": token, "time": str(commit.time), "root": text}
        rest = _compact({name: value for name, value in fields.items() if value})
        content = b'{"entries":%b,%b' % (self._records, rest.removeprefix(b"{"))
        checksum = google_crc32c.value(content)
        files[FILE] = b'{"version":%d,"crc32c":%d,"content":%b}\n' % (VERSION, checksum, content)
        _check_sizes(files)
        return files


def views(record: bytes | None) -> dict[str, bytes]:
    """Orbax's files for the manifest that a bucket holds, which are none if it is vacant."""
    if record is None or is_vacant(record):
        return {}
    manifest = decode(record)
    if manifest.commit is None:
        raise ValueError("A checkpoint from a disk was copied over it.")
    return _orbax_files(_tree_files(manifest.entries), manifest.commit, manifest.run, manifest.item)


def _orbax_files(
    tree_files: dict[str, bytes], commit: Commit, run: dict[str, Any], item: str
) -> dict[str, bytes]:
    """All the small files but the manifest. The mark of the commit comes last."""
    files = ({_store.INDEX: commit.root} if commit.root else {}) | tree_files
    handlers: Any = _PYTREE
    if item:
        files = {f"{item}/{name}": content for name, content in (files | {COMMITTED: b""}).items()}
        handlers = {item: _STANDARD}
        if metrics := {name: float(text) for name, text in run.get("metrics", {}).items()}:
            files |= {METRICS: json.dumps(metrics).encode(), f"metrics/{COMMITTED}": b""}
            handlers["metrics"] = _JSON
    step = {"item_handlers": handlers, "commit_timestamp_nsecs": commit.time, **_MARK}
    return files | {STEP: json.dumps(step).encode(), COMMITTED: b""}


def _tree_files(entries: Mapping[str, Entry]) -> dict[str, bytes]:
    """Describes the tree to Orbax, which sees `None` for a value that it has no type for."""
    tree, strings = {}, {}
    for name, entry in entries.items():
        kind = _type_name(entry)
        keys = [
            {"key": str(key), "key_type": DICT_KEY if container == "dict" else SEQUENCE_KEY}
            for container, key in entry.path
        ]
        tree[str(tuple(key["key"] for key in keys))] = {
            "key_metadata": keys,
            "value_metadata": {"value_type": kind, "skip_deserialize": kind in EMPTY_TYPES},
        }
        if not isinstance(entry, ArrayMetadata) and kind == "string":
            strings[name] = entry.value
    # With the last of these, Orbax reports a missing cell and does not fill it in.
    options = {"use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    contents = {TREE: {**_MARK, "tree_metadata": tree, **options}, STRINGS: strings}
    return {name: json.dumps(fields).encode() for name, fields in contents.items()}


def _type_name(entry: Entry) -> str:
    # For the type "jax.Array", Orbax would need the devices on which it was saved.
    if isinstance(entry, ArrayMetadata):
        return "np.ndarray"
    return "scalar" if _store.is_scalar(entry.value) else _TYPE_NAMES.get(type(entry.value), "None")


def _check_sizes(files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if len(content) > MAX_BYTES:
            raise ValueError(
                f"{name} would take {len(content):,} bytes, past the limit of {MAX_BYTES:,}. Save "
                "large data as arrays, not as Python values."
            )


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
        commit = Commit(int(commit["time"]), root)
    files, item = dict(fields["files"]), fields.get("item", "")
    if item not in ("", ITEM) or any(name.startswith("/") or ".." in name for name in files):
        raise ValueError("it names a file outside the checkpoint")
    return Manifest(entries, cells, files, dict(fields.get("run", {})), commit, item)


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
        "dtype": _DTYPE_NAME(entry.dtype),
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
    if not is_storable(dtype):
        raise ValueError(f"an array has the dtype {name!r}")
    return dtype
