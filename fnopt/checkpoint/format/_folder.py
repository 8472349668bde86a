"""Tells a checkpoint's folder from any other, and one checkpoint from the next in its place."""

import re
from typing import Literal

from fnopt._storage import Kind, Location
from fnopt.checkpoint.format import _manifest, _orbax_tree, _store

# A file of the user's may have one of these names, so its first bytes count too.
_SIGNS = {_orbax_tree.STEP: b"", _manifest.FILE: b'"crc32c":', _orbax_tree.TREE: b'"tree_metadata"'}


def is_checkpoint(folder: Location) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    contents = ((sign, read(folder, name)) for name, sign in _SIGNS.items())
    return any(content is not None and sign in content[:64] for sign, content in contents)


def condition(folder: Location) -> Literal["finished", "unfinished", "other"]:
    """Whether a save to `folder` was committed, was only begun, or never happened.

    A finished checkpoint may since have been damaged. Orbax leaves an unfinished one where it
    writes in place. Its older versions mark a commit only by its time, and the oldest not at all.
    """
    step = read(folder, _orbax_tree.STEP)
    if step is None:
        return (
            "finished" if is_checkpoint(folder) else "unfinished" if _has_data(folder) else "other"
        )
    is_open = re.search(rb'"commit_timestamp_nsecs":\s*null', step)
    return "unfinished" if is_open and read(folder, _orbax_tree.COMMITTED) is None else "finished"


def _has_data(folder: Location) -> bool:
    """Whether Orbax has begun to write arrays in `folder`, or in that of an item within it."""

    def children(location: Location) -> list[str]:
        try:
            return location.children()
        except NotADirectoryError:
            return []

    items = {name: children(folder / name) for name in children(folder)}
    is_tree = any(_orbax_tree.TREE in names and _store.INDEX in names for names in items.values())
    return not is_tree and any("ocdbt.process_0" in names for names in (items, *items.values()))


def identity(folder: Location) -> bytes | None:
    """Bytes that no two saves share, since both files depend on the time of the commit."""
    return read(folder, _manifest.FILE) or read(folder, _orbax_tree.STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES)


CHECKPOINT = Kind("checkpoint", is_folder=True, found_at=is_checkpoint)
