"""Tells a checkpoint's folder from any other, and one checkpoint from the next in its place."""

from fnopt._storage import Kind, Location
from fnopt.checkpoint.format import _manifest, _orbax_tree

# A file of the user's may have one of these names, so its first bytes count too.
_SIGNS = {_orbax_tree.STEP: b"", _manifest.FILE: b'"crc32c":', _orbax_tree.TREE: b'"tree_metadata"'}


def is_checkpoint(folder: Location) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    contents = ((sign, read(folder, name)) for name, sign in _SIGNS.items())
    return any(content is not None and sign in content[:64] for sign, content in contents)


def identity(folder: Location) -> bytes | None:
    """Bytes that no two saves share, since both files depend on the time of the commit."""
    return read(folder, _manifest.FILE) or read(folder, _orbax_tree.STEP)


def read(folder: Location, name: str) -> bytes | None:
    """One of the files that describe a checkpoint, or `None` if it is not there."""
    return (folder / name).read(_manifest.MAX_BYTES)


CHECKPOINT = Kind("checkpoint", is_folder=True, found_at=is_checkpoint)
