"""Tells a checkpoint's folder from any other, and one checkpoint from the next in its place."""

import contextlib
import json
import re
from typing import Literal, TypeAlias

from fnopt._common.names import flatten
from fnopt._storage import Kind, Location, Views, is_draft_file, is_vacant
from fnopt.checkpoint.format import _manifest, _orbax_tree, _store

_Condition: TypeAlias = Literal["finished", "unfinished", "other"]

# A file of the user's may have one of these names, so its first bytes count too.
_ORBAX_SIGNS = {_orbax_tree.STEP: b"", _orbax_tree.TREE: b'"tree_metadata"'}

_FILE_OF_A_SAVE = re.compile(
    r"(state/)?(fnopt\.json|_(CHECKPOINT_)?METADATA|_strings\.json|_sharding|commit_success\.txt"
    r"|manifest\.ocdbt|d/[0-9a-f-]{32,}|(array_metadatas|ocdbt\.process_\d+)/.*)"
    r"|metrics/(metrics|commit_success\.txt)"
)


def is_checkpoint(folder: Location) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    manifest = read(folder, _manifest.FILE)
    return not is_vacant(manifest) and (is_manifest(manifest) or _has_orbax_sign(folder))


def is_manifest(content: bytes | None) -> bool:
    """Whether a file starts like a manifest, however damaged its rest may be."""
    return _shows(content, b'"crc32c":')


def may_record(folder: Location, field: str) -> bool:
    """False if a checkpoint surely lacks that field of `run`. It is quicker than opening it."""
    return f'"{field}":'.encode() in (read(folder, _manifest.FILE) or b"")


def is_marked_as_ours(folder: Location) -> bool:
    """Whether Orbax's files say that there should be a manifest beside them."""
    return b'"fnopt": true' in (read(folder, _orbax_tree.STEP) or b"")


def condition(folder: Location) -> _Condition:
    """Whether a save to `folder` was committed, was only begun, or never happened.

    A finished checkpoint may since have been damaged. Orbax leaves an unfinished one where it
    writes in place. Its older versions mark a commit only by its time, and the oldest not at all.
    """
    if is_vacant(manifest := read(folder, _manifest.FILE)):
        return "unfinished"
    if is_manifest(manifest):
        return "finished"
    if (step := read(folder, _orbax_tree.STEP)) is None:
        return "finished" if _has_orbax_sign(folder) else _condition_of_data(folder)
    is_open = re.search(rb'"commit_timestamp_nsecs":\s*null', step)
    return "unfinished" if is_open and read(folder, _orbax_tree.COMMITTED) is None else "finished"


def _shows(content: bytes | None, sign: bytes) -> bool:
    return content is not None and sign in content[:64]


def _has_orbax_sign(folder: Location) -> bool:
    return any(_shows(read(folder, name), sign) for name, sign in _ORBAX_SIGNS.items())


def _condition_of_data(folder: Location) -> _Condition:
    """Judges a folder that no file describes by its arrays, and those of the items in it."""
    items = contents(folder)
    if any(map(has_metadata, items.values())):
        return "other"  # It holds checkpoints, and is none.
    levels = [names for names in (list(items), *items.values()) if _has_parts(names)]
    # The indexes are merged just before the commit, so the files that described it were lost.
    if any("d" in names or _store.INDEX in names for names in levels):
        return "finished"
    return "unfinished" if levels or (items and all(map(is_draft_file, items))) else "other"


def has_metadata(names: list[str]) -> bool:
    """Whether the names in a folder are those of a checkpoint of its own."""
    return _manifest.FILE in names or _orbax_tree.STEP in names or _orbax_tree.TREE in names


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
    return not _shows(read(folder, _orbax_tree.TREE), _ORBAX_SIGNS[_orbax_tree.TREE])


def _has_parts(names: list[str]) -> bool:
    return any(re.fullmatch(r"ocdbt\.process_\d+", name) for name in names)


def identity(folder: Location) -> bytes | None:
    """Bytes that no two saves share, since both files depend on the time of the commit."""
    manifest = read(folder, _manifest.FILE)
    return None if is_vacant(manifest) else manifest or read(folder, _orbax_tree.STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES + 1)


def orbax_metrics(folder: Location) -> dict[str, float]:
    """The numbers among the metrics that Orbax saved with a step. It may have saved none."""
    try:
        found = flatten(json.loads(read(folder, "metrics/metrics") or b"{}"))
    except (RecursionError, ValueError):
        return {}
    return {name: float(x) for name, x in found.items() if isinstance(x, int | float)}


def _written_files(folder: Location, files: set[str]) -> set[str]:
    """The files that a save wrote, and not those that a user or another save put beside them."""

    def folders_with(*names: str) -> tuple[str, ...]:
        split = (file.rpartition("/") for file in files)
        return tuple(f"{parent}/" for parent, _, name in split if parent and name in names)

    nested = folders_with(_manifest.FILE, _orbax_tree.STEP)
    written = {f for f in files if _FILE_OF_A_SAVE.fullmatch(f) and not f.startswith(nested)}
    if _manifest.FILE in files or is_marked_as_ours(folder):
        return written
    # Orbax makes a folder for each item, and without OCDBT one for each array.
    items = folders_with(".zarray", "zarr.json")
    with contextlib.suppress(AttributeError, LookupError, ValueError):
        handlers = json.loads(read(folder, _orbax_tree.STEP) or b"")["item_handlers"]
        items += tuple(f"{name}/" for name in handlers.keys())  # noqa: SIM118
    return written | {file for file in files if file.startswith(items)}


def orbax_files(tree_files: dict[str, bytes], commit: _manifest.Commit) -> dict[str, bytes]:
    """All the files beside the manifest, at the top of the folder."""
    index = {_store.INDEX: commit.root} if commit.root else {}
    return index | tree_files | _orbax_tree.commit_files(commit.time)


def _views(record: bytes | None) -> dict[str, bytes | None]:
    tree = _orbax_tree
    absent = dict.fromkeys([_store.INDEX, tree.TREE, tree.STRINGS, tree.STEP, tree.COMMITTED])
    if record is None or is_vacant(record):
        return absent
    manifest = _manifest.decode(record)
    if manifest.commit is None:
        raise ValueError("A checkpoint from a disk was copied over it.")
    return absent | orbax_files(tree.tree_files(manifest.entries), manifest.commit)


def _is_whole_for_orbax(folder: Location) -> bool:
    return not is_marked_as_ours(folder) and condition(folder) == "finished"


CHECKPOINT = Kind(
    "checkpoint", True, is_checkpoint, Views(_views, _is_whole_for_orbax), _written_files
)
