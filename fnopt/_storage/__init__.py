"""Where bytes live, and how a result is published there. Every writer goes through here."""

import os
import re
from pathlib import Path

from fnopt._storage._bucket import BucketLocation, is_draft_file, is_vacant  # noqa: F401
from fnopt._storage._disk import DiskLocation
from fnopt._storage._location import RECORD, SCRATCH, Draft, Kind, Location, PathLike  # noqa: F401

_URL = re.compile(r"[a-z][a-z0-9]+:/|[A-Z][A-Z0-9]+://")  # `Path` drops the second slash.
_MANGLED = re.compile(r"(.*\W)?(gs|s3):(?=(/+))")


def locate(path: PathLike) -> Location:
    """The location of a checkpoint, on whichever storage `path` names."""
    text = os.fspath(path)
    if text.startswith(("gs://", "s3://")):
        return BucketLocation.parsed(text)
    # Made absolute, such a path names a local folder `gs:`, which serves only if it exists.
    if (mangled := _MANGLED.match(text)) and not (mangled[1] and Path(mangled[0]).is_dir()):
        if mangled[3] != "/":
            raise ValueError(f"It has text before {mangled[2]}://, so it is no URL. Remove that.")
        raise ValueError(
            f"It is a URL that lost a slash of {mangled[2]}://, as happens in `pathlib` and "
            "`os.path.abspath`. Pass it as a string or an `epath.Path`."
        )
    if _URL.match(text):
        raise ValueError("It is a URL, and a checkpoint needs gs://, s3:// or a local path.")
    return on_disk(path)


def on_disk(path: PathLike) -> DiskLocation:
    """Resolves a local path at once, so that a later change of directory cannot move it."""
    if _URL.match(os.fspath(path)):
        raise ValueError("It is a URL, and PyTorch's formats need a local or mounted file system.")
    return DiskLocation(Path(os.path.realpath(Path(path).expanduser())))
