"""Builds a checkpoint beside its place, and puts it there in one synced step."""

import contextlib
import ctypes
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import orbax.checkpoint as ocp

from fnopt.checkpoint import _manifest, _orbax_tree

PathLike: TypeAlias = str | os.PathLike[str]

# By Orbax's suffix, its own tools also take such a folder for unfinished.
_MARK = f"{ocp.step.TMP_DIR_SUFFIX}-"
_SCRATCH = re.compile(rf"(.+){re.escape(_MARK)}[0-9a-f]{{16}}", re.DOTALL)
# A file of the user's may have one of these names, so its first bytes count too.
_SIGNS = {_manifest.FILE: b'"crc32c":', _orbax_tree.TREE: b'"tree_metadata"', _orbax_tree.STEP: b""}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def local_path(path: PathLike) -> Path:
    """Resolves `path` at once, so that a later change of directory cannot move it."""
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)):  # `Path` drops the second slash.
        raise ValueError(f"{path} is a URL. Checkpoints need a local or mounted file system.")
    return Path(os.path.realpath(Path(path).expanduser()))


def is_checkpoint(folder: Path) -> bool:
    """Whether fnopt or Orbax wrote `folder`."""
    return any(_shows(folder / name, sign) for name, sign in _SIGNS.items())


def current(target: Path) -> Path:
    """Where the checkpoint of `target` lies: aside, if an overwrite died between two renames."""
    return _aside(target) if _aside(target).exists() and not _has_content(target) else target


def scratch(target: Path, token: str) -> Path:
    """The folder in which a checkpoint for `target` is built or taken apart."""
    return target.with_name(f"{target.name}{_MARK}{token}")


@contextlib.contextmanager
def staging(target: Path, *, overwrite: bool) -> Iterator[str]:
    """Makes a scratch folder and yields its token. Whatever it holds at the end is deleted."""
    if current(target) != target:
        _move(_aside(target), target)
    _check_target(target, overwrite=overwrite)
    _delete(_aside(target))
    _make_folders(target.parent)
    clear_leftovers(target.parent, re.escape(target.name))
    token = secrets.token_hex(8)
    folder = scratch(target, token)
    folder.mkdir()
    try:
        with _locked(folder):
            yield token
    finally:
        _delete_scratch(folder)


def publish(folder: Path, target: Path, *, overwrite: bool) -> None:
    """Syncs `folder` and moves it to `target`, leaving any old checkpoint in its stead."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)
    _check_target(target, overwrite=overwrite)  # Again, as writing may have taken minutes.
    if not (overwrite and _has_content(target)):
        _move(folder, target)
    elif not _exchange(folder, target):
        target.rename(_aside(target))
        folder.rename(target)
        _sync(target.parent)
        _aside(target).rename(folder)
    _sync(target.parent)


def discard(checkpoint: Path) -> None:
    """Deletes a checkpoint such that a kill never leaves half of it under its name."""
    doomed = checkpoint.rename(scratch(checkpoint, secrets.token_hex(8)))
    _sync(checkpoint.parent)
    _delete_scratch(doomed)


def clear_leftovers(parent: Path, names: str) -> None:
    """Deletes the scratch folders that dead saves left for targets matching `names`."""
    for path in parent.iterdir():
        if (found := _SCRATCH.fullmatch(path.name)) and re.fullmatch(names, found[1]):
            # A save that is alive holds its lock, and may finish at any moment.
            with contextlib.suppress(OSError), _locked(path):
                _delete_scratch(path)


def _check_target(target: Path, *, overwrite: bool) -> None:
    if not _has_content(target):
        return
    if not is_checkpoint(target):
        raise FileExistsError(errno.EEXIST, "It exists and is no checkpoint. Choose another path.")
    if not overwrite:
        raise FileExistsError(errno.EEXIST, "A checkpoint is there. `overwrite=True` replaces it.")


def _has_content(path: Path) -> bool:
    return any(p.name != ".DS_Store" for p in path.iterdir()) if path.is_dir() else path.exists()


def _shows(path: Path, sign: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return sign in file.read(64)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def _move(folder: Path, target: Path) -> None:
    """Renames a folder, which the system refuses if `target` has any content."""
    (target / ".DS_Store").unlink(missing_ok=True)
    folder.rename(target)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically, where the system can. NFS and macOS cannot."""
    libc = ctypes.CDLL(None)
    paths = _AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b)
    return hasattr(libc, "renameat2") and libc.renameat2(*paths, _RENAME_EXCHANGE) == 0


def _aside(target: Path) -> Path:
    return target.with_name(f"{target.name}{_MARK}previous")


def _make_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _delete_scratch(folder: Path) -> None:
    """Never fails a save: NFS keeps files that are open, and a later save tries again."""
    try:
        _delete(folder)
    except OSError as error:
        logging.getLogger("fnopt.checkpoint").warning("Cannot delete %s: %s", folder, error)


def _delete(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        for inner, _, _ in os.walk(folder):
            if not os.access(inner, os.W_OK):
                Path(inner).chmod(0o700)
        shutil.rmtree(folder)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
