"""Tells what a folder holds: a finished save, an unfinished one, or something else."""

import errno
import json
import re
from typing import Literal, TypeAlias

from fnopt._storage import Kind, Location, is_draft_file, is_vacant
from fnopt.checkpoint.format import _manifest, _store
from fnopt.checkpoint.format._manifest import COMMITTED, FILE, ITEM, STEP, TREE

_Condition: TypeAlias = Literal["finished", "unfinished", "other"]

# A file of the user's may have one of these names, so its first bytes count too.
_ORBAX_SIGNS = {STEP: b"", TREE: b'"tree_metadata"'}

_FILE_OF_A_SAVE = re.compile(
    r"(state/)?(fnopt\.json|_(CHECKPOINT_)?METADATA|_strings\.json|_sharding|commit_success\.txt"
    r"|manifest\.ocdbt|d/[0-9a-f-]{32,}|(array_metadatas|ocdbt\.process_\d+)/.*)"
    r"|metrics/(metrics|commit_success\.txt)"
)


def is_checkpoint(folder: Location) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    manifest = read(folder, FILE)
    return not is_vacant(manifest) and (is_manifest(manifest) or _has_orbax_sign(folder))


def is_manifest(content: bytes | None) -> bool:
    """Whether a file starts like a manifest, however damaged its rest may be."""
    return _starts_with(content, b'"crc32c":')


def may_record(folder: Location, field: str) -> bool:
    """False if a checkpoint surely lacks that field of `run`. It is quicker than opening it."""
    return f'"{field}":'.encode() in (read(folder, FILE) or b"")


def expects_manifest(folder: Location) -> bool:
    """Whether Orbax's files say that there should be a manifest beside them."""
    is_marked = b'"fnopt": true' in (read(folder, STEP) or b"")
    return is_marked or is_item_of_a_step(folder) or is_item_of_a_step(folder / ITEM)


def is_item_of_a_step(folder: Location) -> bool:
    """Whether fnopt wrote the tree in `folder`, and its other files are not there."""
    return _starts_with((folder / TREE).read(64), b'"fnopt": true') and not read(folder, STEP)


def condition(folder: Location) -> _Condition:
    """Whether a save to `folder` was committed, was only begun, or never happened.

    A finished checkpoint may since have been damaged. Orbax leaves an unfinished one where it
    writes in place. Its older versions mark a commit only by its time, and the oldest not at all.
    """
    if is_vacant(manifest := read(folder, FILE)):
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
    has_bare_item = ITEM in items and FILE not in items[ITEM]
    if has_bare_item and expects_manifest(folder):
        return "finished"  # A manager's step has lost the files at its top.
    if any({FILE, STEP, TREE}.intersection(names) for names in items.values()):
        return "other"  # It holds checkpoints, but is not one.
    levels = [names for names in (list(items), *items.values()) if _has_parts(names)]
    # The indexes are merged just before the commit, so the files that described it were lost.
    if any("d" in names or _store.INDEX in names for names in levels):
        return "finished"
    return "unfinished" if levels or (items and all(map(is_draft_file, items))) else "other"


def inner_checkpoints(folder: Location) -> list[str]:
    """The subfolders that have the files of a checkpoint."""
    signs = {FILE, STEP, TREE}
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
    manifest = read(folder, FILE)
    return None if is_vacant(manifest) else manifest or read(folder, STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES + 1)


def _written_files(folder: Location, files: set[str]) -> set[str]:
    """The files that a save wrote, and not those that a user or another save put beside them."""

    def folders_with(*names: str) -> tuple[str, ...]:
        split = (file.rpartition("/") for file in files)
        return tuple(f"{parent}/" for parent, _, name in split if parent and name in names)

    nested = folders_with(FILE, STEP)
    written = {f for f in files if _FILE_OF_A_SAVE.fullmatch(f) and not f.startswith(nested)}
    if FILE in files or expects_manifest(folder):
        return written
    # Orbax makes a folder for each item, and without OCDBT one for each array.
    items = folders_with(".zarray", "zarr.json") + tuple(f"{x}/" for x in item_handlers(folder))
    return written | {file for file in files if file.startswith(items)}


def item_handlers(folder: Location) -> dict[str, str]:
    """The items that Orbax has listed for a step, each with its handler. A single tree has none."""
    try:
        handlers = json.loads(read(folder, STEP) or b"")["item_handlers"]
        return {item: str(handler) for item, handler in handlers.items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}


def _can_be_overwritten(folder: Location) -> bool:
    if not is_checkpoint(folder):
        return False
    is_foreign = folder.is_remote and read(folder, FILE) is None and not expects_manifest(folder)
    if is_foreign and condition(folder) == "finished":
        # Orbax ignores the manifest, so no single write could replace what it reads.
        reason = "A checkpoint of Orbax's cannot be replaced safely in a bucket."
        raise FileExistsError(errno.EEXIST, f"{reason} Delete it, or choose another path.")
    return True


CHECKPOINT = Kind(
    "checkpoint", True, _can_be_overwritten, _manifest.views, _written_files, (_store.PART,)
)
