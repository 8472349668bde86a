"""Where bytes live, and how a result is published there. Every writer goes through here."""

import os
import re

from fnopt._storage._disk import DiskLocation
from fnopt._storage._location import Draft, Kind, Location, PathLike
from fnopt._storage._tensorstore import wait

__all__ = ["DiskLocation", "Draft", "Kind", "Location", "PathLike", "locate", "on_disk", "wait"]


def locate(path: PathLike) -> Location:
    """The location of a checkpoint, on whichever storage `path` names."""
    return on_disk(path)


def on_disk(path: PathLike) -> DiskLocation:
    """Resolves a local path at once, so that a later change of directory cannot move it."""
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)):  # `Path` drops the second slash.
        raise ValueError("It is a URL, and this needs a local or mounted file system.")
    return DiskLocation.resolved(path)
