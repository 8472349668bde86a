"""Tells a checkpoint's folder from any other, and one checkpoint from the next in its place."""

import itertools
import re
from collections.abc import Mapping
from typing import Literal

from fnopt._storage import Kind, Location, Views, is_vacant
from fnopt.checkpoint.entries import Entry
from fnopt.checkpoint.format import _manifest, _orbax_tree, _store

# A file of the user's may have one of these names, so its first bytes count too.
_ORBAX_SIGNS = {_orbax_tree.STEP: b"", _orbax_tree.TREE: b'"tree_metadata"'}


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


def condition(folder: Location) -> Literal["finished", "unfinished", "other"]:
    """Whether a save to `folder` was committed, was only begun, or never happened.

    A finished checkpoint may since have been damaged. Orbax leaves an unfinished one where it
    writes in place. Its older versions mark a commit only by its time, and the oldest not at all.
    """
    if is_vacant(manifest := read(folder, _manifest.FILE)):
        return "unfinished"
    if is_manifest(manifest):
        return "finished"
    if (step := read(folder, _orbax_tree.STEP)) is None:
        if _has_orbax_sign(folder):
            return "finished"
        return "unfinished" if _has_data(folder) else "other"
    is_open = re.search(rb'"commit_timestamp_nsecs":\s*null', step)
    return "unfinished" if is_open and read(folder, _orbax_tree.COMMITTED) is None else "finished"


def _shows(content: bytes | None, sign: bytes) -> bool:
    return content is not None and sign in content[:64]


def _has_orbax_sign(folder: Location) -> bool:
    return any(_shows(read(folder, name), sign) for name, sign in _ORBAX_SIGNS.items())


def _has_data(folder: Location) -> bool:
    """Whether a save has begun to write arrays in `folder`, or in that of an item within it."""

    def children(location: Location) -> list[str]:
        try:
            return location.children()
        except NotADirectoryError:
            return []

    items = {name: children(folder / name) for name in children(folder)}
    is_tree = any(_orbax_tree.TREE in names and _store.INDEX in names for names in items.values())
    names = itertools.chain(items, *items.values())
    return not is_tree and any(re.fullmatch(r"ocdbt\.process_\d+", name) for name in names)


def identity(folder: Location) -> bytes | None:
    """Bytes that no two saves share, since both files depend on the time of the commit."""
    manifest = read(folder, _manifest.FILE)
    return None if is_vacant(manifest) else manifest or read(folder, _orbax_tree.STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES)


def orbax_files(entries: Mapping[str, Entry], commit: _manifest.Commit) -> dict[str, bytes]:
    """All the files beside the manifest, at the top of the folder."""
    index = {_store.INDEX: commit.root} if commit.root else {}
    return index | _orbax_tree.files(entries, commit.time)


def _views(record: bytes | None) -> dict[str, bytes | None]:
    tree = _orbax_tree
    absent = dict.fromkeys([_store.INDEX, tree.TREE, tree.STRINGS, tree.STEP, tree.COMMITTED])
    if record is None or is_vacant(record):
        return absent
    manifest = _manifest.decode(record)
    if manifest.commit is None:
        raise ValueError("A checkpoint from a disk was copied over it.")
    return absent | orbax_files(manifest.entries, manifest.commit)


def _is_whole_for_orbax(folder: Location) -> bool:
    return not is_marked_as_ours(folder) and condition(folder) == "finished"


CHECKPOINT = Kind("checkpoint", True, is_checkpoint, Views(_views, _is_whole_for_orbax))
