"""The small files that describe a checkpoint, and what they say about a folder.

Beside fnopt's manifest there are the files from which Orbax learns the tree and sees the commit.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from fnopt._common.tiling import whole
from fnopt._storage import Kind, Location, Views, is_draft_file, is_vacant
from fnopt.checkpoint.entries import ArrayMetadata, Entry
from fnopt.checkpoint.format import _manifest, _store

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
COMMITTED = "commit_success.txt"

SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY_TYPES: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}

METRICS = "metrics/metrics"

# The names of Orbax's handlers. To ask for them would cost every save the import of Orbax.
_PYTREE, _STANDARD, _JSON = (
    f"orbax.checkpoint._src.handlers.{name.lower()}_checkpoint_handler.{name}CheckpointHandler"
    for name in ("PyTree", "Standard", "Json")
)
# It keeps a checkpoint that has lost its manifest from passing for one of plain Orbax.
_MARK = {"custom_metadata": {"fnopt": True}}
_TYPE_NAMES = {str: "string"} | {kind: name for name, kind in EMPTY_TYPES.items()}


_Condition: TypeAlias = Literal["finished", "unfinished", "other"]

# A file of the user's may have one of these names, so its first bytes count too.
_ORBAX_SIGNS = {STEP: b"", TREE: b'"tree_metadata"'}

_FILE_OF_A_SAVE = re.compile(
    r"(state/)?(fnopt\.json|_(CHECKPOINT_)?METADATA|_strings\.json|_sharding|commit_success\.txt"
    r"|manifest\.ocdbt|d/[0-9a-f-]{32,}|(array_metadatas|ocdbt\.process_\d+)/.*)"
    r"|metrics/(metrics|commit_success\.txt)"
)


def store_values(entries: Mapping[str, Entry]) -> Iterator[tuple[str, bytes]]:
    """Yields what Orbax needs in the store beside the cells: headers, and Python numbers."""
    for name, entry in entries.items():
        if isinstance(entry, ArrayMetadata):
            cell = _store.cell_shape(entry)
            yield _store.header_key(name), _store.header(entry.shape, entry.dtype, cell)
        elif _is_scalar(entry.value):
            scalar = np.asarray(entry.value)
            yield _store.header_key(name), _store.header((), scalar.dtype, ())
            yield _store.cell_key(name, whole(()), ()), _store.encode(scalar, scalar.dtype, ())


def tree_files(entries: Mapping[str, Entry]) -> dict[str, bytes]:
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
    return "scalar" if _is_scalar(entry.value) else _TYPE_NAMES.get(type(entry.value), "None")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def is_checkpoint(folder: Location) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    manifest = read(folder, _manifest.FILE)
    return not is_vacant(manifest) and (is_manifest(manifest) or _has_orbax_sign(folder))


def is_manifest(content: bytes | None) -> bool:
    """Whether a file starts like a manifest, however damaged its rest may be."""
    return _starts_with(content, b'"crc32c":')


def may_record(folder: Location, field: str) -> bool:
    """False if a checkpoint surely lacks that field of `run`. It is quicker than opening it."""
    return f'"{field}":'.encode() in (read(folder, _manifest.FILE) or b"")


def expects_manifest(folder: Location) -> bool:
    """Whether Orbax's files say that there should be a manifest beside them."""
    is_marked = b'"fnopt": true' in (read(folder, STEP) or b"")
    return is_marked or is_item_of_a_step(folder) or is_item_of_a_step(folder / _manifest.ITEM)


def is_item_of_a_step(folder: Location) -> bool:
    """Whether fnopt wrote the tree in `folder`, and its other files are not there."""
    return _starts_with((folder / TREE).read(64), b'"fnopt": true') and not read(folder, STEP)


def condition(folder: Location) -> _Condition:
    """Whether a save to `folder` was committed, was only begun, or never happened.

    A finished checkpoint may since have been damaged. Orbax leaves an unfinished one where it
    writes in place. Its older versions mark a commit only by its time, and the oldest not at all.
    """
    if is_vacant(manifest := read(folder, _manifest.FILE)):
        return "unfinished"
    if is_manifest(manifest):
        return "finished"
    if (step := read(folder, STEP)) is None:
        return "finished" if _has_orbax_sign(folder) else _condition_of_data(folder)
    is_open = re.search(rb'"commit_timestamp_nsecs":\s*null', step)
    return "unfinished" if is_open and read(folder, COMMITTED) is None else "finished"


def _starts_with(content: bytes | None, sign: bytes) -> bool:
    return content is not None and sign in content[:64]


def _has_orbax_sign(folder: Location) -> bool:
    return any(_starts_with(read(folder, name), sign) for name, sign in _ORBAX_SIGNS.items())


def _condition_of_data(folder: Location) -> _Condition:
    """The condition of a folder without metadata, judged by its data files and its items."""
    items = contents(folder)
    has_bare_item = _manifest.ITEM in items and _manifest.FILE not in items[_manifest.ITEM]
    if has_bare_item and expects_manifest(folder):
        return "finished"  # A manager's step has lost the files at its top.
    if any({_manifest.FILE, STEP, TREE}.intersection(names) for names in items.values()):
        return "other"  # It holds checkpoints, but is not one.
    levels = [names for names in (list(items), *items.values()) if _has_parts(names)]
    # The indexes are merged just before the commit, so the files that described it were lost.
    if any("d" in names or _store.INDEX in names for names in levels):
        return "finished"
    return "unfinished" if levels or (items and all(map(is_draft_file, items))) else "other"


def inner_checkpoints(folder: Location) -> list[str]:
    """The subfolders that have the files of a checkpoint."""
    signs = {_manifest.FILE, STEP, TREE}
    return [name for name, names in contents(folder).items() if signs.intersection(names)]


def contents(folder: Location) -> dict[str, list[str]]:
    """The names in a folder, each with the names within it."""

    def children(location: Location) -> list[str]:
        try:
            return location.children()
        except NotADirectoryError:
            return []

    return {name: children(folder / name) for name in children(folder)}


def has_lost_its_tree(folder: Location, names: list[str]) -> bool:
    """Whether Orbax's arrays are among `names`, and the file that describes them is not whole."""
    has_arrays = _has_parts(names) or not {"array_metadatas", "_sharding"}.isdisjoint(names)
    # Old versions of Orbax describe the tree in the file `checkpoint` instead.
    if not has_arrays or "checkpoint" in names:
        return False
    return not _starts_with(read(folder, TREE), _ORBAX_SIGNS[TREE])


def _has_parts(names: list[str]) -> bool:
    return any(re.fullmatch(r"ocdbt\.process_\d+", name) for name in names)


def identity(folder: Location) -> bytes | None:
    """Bytes that differ for every save: the manifest, or else Orbax's record of the commit."""
    manifest = read(folder, _manifest.FILE)
    return None if is_vacant(manifest) else manifest or read(folder, STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES + 1)


def _written_files(folder: Location, files: set[str]) -> set[str]:
    """The files that a save wrote, and not those that a user or another save put beside them."""

    def folders_with(*names: str) -> tuple[str, ...]:
        split = (file.rpartition("/") for file in files)
        return tuple(f"{parent}/" for parent, _, name in split if parent and name in names)

    nested = folders_with(_manifest.FILE, STEP)
    written = {f for f in files if _FILE_OF_A_SAVE.fullmatch(f) and not f.startswith(nested)}
    if _manifest.FILE in files or expects_manifest(folder):
        return written
    # Orbax makes a folder for each item, and without OCDBT one for each array.
    items = folders_with(".zarray", "zarr.json") + tuple(f"{x}/" for x in item_names(folder))
    return written | {file for file in files if file.startswith(items)}


def item_names(folder: Location) -> list[str]:
    """The items that Orbax has listed for a step. A single tree has none."""
    try:
        return [*json.loads(read(folder, STEP) or b"")["item_handlers"].keys()]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def orbax_files(
    tree_files: dict[str, bytes], commit: _manifest.Commit, run: dict[str, Any], item: str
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


def _views(record: bytes | None) -> dict[str, bytes]:
    if record is None or is_vacant(record):
        return {}
    manifest = _manifest.decode(record)
    if manifest.commit is None:
        raise ValueError("A checkpoint from a disk was copied over it.")
    return orbax_files(tree_files(manifest.entries), manifest.commit, manifest.run, manifest.item)


def _is_finished_by_orbax(folder: Location) -> bool:
    return not expects_manifest(folder) and condition(folder) == "finished"


CHECKPOINT = Kind(
    "checkpoint",
    True,
    is_checkpoint,
    Views(_views, _is_finished_by_orbax),
    _written_files,
    (_store.PART,),
)
