"""A POSIX file system. A result is built beside its place, synced, and renamed into it.

    NAME                                 the result, a file or a folder
    NAME.orbax-checkpoint-tmp-TOKEN/     a writer's scratch folder
        lock                             locked for as long as the writer lives
        new                              the draft, and after a swap the old result
    NAME.orbax-checkpoint-tmp-previous   the old result, between two renames

By that suffix, Orbax's own tools also take such a folder for unfinished.
"""

import contextlib
import ctypes
import dataclasses
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import tensorstore as ts

from fnopt._common.errors import DamageError, NotSyncedError
from fnopt._storage._location import Kind, Location, cause_of

_MARK = ".orbax-checkpoint-tmp-"
_SCRATCH = re.compile(rf"(.+){re.escape(_MARK)}[0-9a-f]{{16}}", re.DOTALL)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# The default of one thread per core is too few for a slow mount.
_CONTEXT = ts.Context({"file_io_concurrency": {"limit": 128}})


@dataclasses.dataclass(frozen=True)
class DiskLocation(Location):
    """A `Location` on a local or mounted disk."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "DiskLocation":
        return DiskLocation(self.path / name)

    def current(self) -> "DiskLocation":
        """Finds the old result under its other name, if an overwrite died between two renames."""
        aside = _sibling(self.path, "previous")
        return DiskLocation(aside) if aside.exists() and not _has_content(self.path) else self

    def read(self, most: int) -> bytes | None:
        try:
            with self.path.open("rb") as file:
                return file.read(min(most, os.fstat(file.fileno()).st_size))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def children(self) -> list[str]:
        try:
            names = os.listdir(self.path)  # noqa: PTH208  `iterdir` is many times slower.
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise NotADirectoryError(errno.ENOTDIR, "It is a file, not a folder.") from None
        return sorted({name.removesuffix(f"{_MARK}previous") for name in names} - {".DS_Store"})

    def kvstore(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self.path}/"}

    def context(self) -> ts.Context:
        return _CONTEXT

    def wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise _translated(str(error)) from error

    @contextlib.contextmanager
    def stage(self, kind: Kind, *, overwrite: bool) -> Iterator["DiskDraft"]:
        if (current := self.current()) != self:
            _move(current.path, self.path)
        if _is_taken(self.path, kind):
            kind.check_replaceable(self, overwrite=overwrite)
        _make_folders(self.path.parent)
        DiskLocation(self.path.parent).clear_leftovers(re.escape(_short_name(self.path)))
        with _scratch(self.path) as scratch:
            if (aside := _sibling(self.path, "previous")).exists():
                aside.rename(scratch / "older")
            yield DiskDraft(self, scratch, kind, overwrite)

    def join(self, token: str) -> "DiskLocation":
        if not (draft := _sibling(self.path, token) / "new").is_dir():
            raise OSError(errno.ENOENT, "All processes must save to one path on a shared disk.")
        return DiskLocation(draft)

    def sync(self) -> None:
        _sync_all(self.path)

    def delete(self) -> None:
        for path in (_sibling(self.path, "previous"), self.path):
            with contextlib.suppress(FileNotFoundError):
                doomed = path.rename(_sibling(self.path, secrets.token_hex(8)))
                _sync(self.path.parent)
                _remove(doomed)

    def clear_leftovers(self, names: str) -> None:
        for name in self.children():
            if (found := _SCRATCH.fullmatch(name)) and re.fullmatch(names, found[1]):
                with contextlib.suppress(OSError):  # Its writer is alive, or may be.
                    _remove(_seize(self.path / name, found[1]))


class DiskDraft:
    """A `Draft` whose writer fills the folder `path`, or makes the file `path`."""

    def __init__(self, target: DiskLocation, scratch: Path, kind: Kind, overwrite: bool) -> None:
        self._target, self._kind, self._overwrite = target, kind, overwrite
        self._identity: os.stat_result | None = None
        self.path, self.token = scratch / "new", scratch.name.rpartition("-")[2]
        if kind.is_folder:
            _try_folder_rename(scratch)
            self.path.mkdir()

    @property
    def published(self) -> bool:
        target = self._target.path
        if self._identity is None or not target.exists():
            return False
        return not self.path.exists() or os.path.samestat(self._identity, target.stat())

    def publish(self, files: Mapping[str, bytes] | None = None) -> None:
        for name, content in (files or {}).items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_bytes(content)
        _sync_all(self.path, self._kind.synced_prefixes)
        if not self.path.with_name("lock").exists():
            raise OSError(errno.ENOLCK, "Another writer took this one for dead, and cleared it.")
        target = self._target.path
        if taken := _is_taken(target, self._kind):  # It may have changed during the writing.
            self._kind.check_replaceable(self._target, overwrite=self._overwrite)
        self._identity = self.path.stat()
        if self._kind.is_folder and (taken or target.is_symlink()):
            if not target.is_symlink():  # Only a link is replaced, and its target stays as it is.
                self._keep_other_files()
            _replace_folder(self.path, target)
        else:
            _move(self.path, target)
        try:
            _sync(target.parent)
        except OSError as error:
            raise NotSyncedError(
                error.errno,
                f"The new {self._kind.noun} is in place at {target}, but its folder could not "
                f"be synced, so a power cut may undo it: {error.strerror}",
            ) from error
        with contextlib.suppress(OSError):  # If this fails, the next writer deletes it.
            _sibling(target, "previous").rename(self.path)

    def _keep_other_files(self) -> None:
        """Links into the draft each file of the old folder that the old writer did not make."""
        old = self._target.path
        found = (p for p in old.rglob("*") if p.is_symlink() or not p.is_dir())
        files = {path.relative_to(old).as_posix() for path in found if path.name != ".DS_Store"}
        others = files - self._kind.written_files(self._target, files)
        for name in others:
            if os.path.lexists(link := self.path / name):
                reason = f"It has a file {name} that no save wrote, and that is in the way."
                raise FileExistsError(errno.EEXIST, f"{reason} Move that file.")
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(old / name, link, follow_symlinks=False)
            except OSError:  # Not every file system has hard links.
                shutil.copy2(old / name, link, follow_symlinks=False)
        if others:
            _sync_all(self.path)


def _translated(text: str) -> DamageError | OSError:
    """Turns one of TensorStore's errors, all long `ValueError`s, into one of the right kind."""
    if code := re.search(r"os_error_code='(\d+)'", text):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if re.search(r"Requested byte range .* is not valid|Unexpected EOF", text):
        file = re.search(r'local file "(.*?)"', text)
        return DamageError(f"{file[1] if file else 'a data file'} is truncated.")
    cause = cause_of(text)
    return OSError(errno.EIO, cause) if "retry attempts failed" in text else DamageError(cause)


@contextlib.contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """Makes and locks a scratch folder. Whatever it holds at the end is deleted."""
    lock = None
    while lock is None:
        folder = _sibling(target, secrets.token_hex(8))
        try:
            folder.mkdir()
            if lock := _claim(folder):
                with lock:
                    yield folder
        finally:
            _remove(folder)


def _claim(scratch: Path) -> BinaryIO | None:
    """Locks a new scratch folder. `None` if another writer has seized it in the meantime."""
    with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as stack:
        lock = stack.enter_context((scratch / "lock").open("ab", buffering=0))
        try:
            _lock(lock)
        except BlockingIOError:
            raise
        except OSError:
            lock.write(b"The writer could not lock this file, so it may still be alive.\n")
        (scratch / "lock").stat()
        stack.pop_all()
        return lock
    return None


def _seize(scratch: Path, name: str) -> Path:
    """Takes a dead writer's folder away, under a new name. Raises if the writer may be alive."""
    if scratch.is_symlink():
        return scratch
    if not os.access(scratch, os.W_OK):
        scratch.chmod(0o700)
    with (scratch / "lock").open("ab", buffering=0) as lock:
        _lock(lock)
        if lock.tell():
            raise OSError(errno.ENOLCK, "Its writer could not lock it.")
        return scratch.rename(_sibling(scratch.with_name(name), secrets.token_hex(8)))


def _lock(file: BinaryIO) -> None:
    # NFS and Lustre share the lock of a regular file between hosts, but not that of a folder.
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _try_folder_rename(scratch: Path) -> None:
    """Finds out now, and not after all is written, that a mount cannot rename folders."""
    (scratch / "probe").mkdir()
    (scratch / "probe" / "file").touch()
    _move(scratch / "probe", scratch / "probed")


def _replace_folder(new: Path, target: Path) -> None:
    if _exchange(new, target):
        return
    aside = _sibling(target, "previous")
    _move(target, aside)
    try:
        _move(new, target)
    except OSError:
        with contextlib.suppress(OSError):  # If it stays aside, `current` finds it there.
            aside.rename(target)
        raise


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically, where the system can. NFS and macOS cannot."""
    libc = ctypes.CDLL(None)
    paths = _AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b)
    return hasattr(libc, "renameat2") and libc.renameat2(*paths, _RENAME_EXCHANGE) == 0


def _move(source: Path, target: Path) -> None:
    """Renames. The system replaces a file or an empty folder, and never a folder with content."""
    if target.is_dir():
        (target / ".DS_Store").unlink(missing_ok=True)
    try:
        source.rename(target)
    except OSError as error:
        # gcsfuse reports an unsupported rename as "too many open files".
        if error.errno not in (errno.EMFILE, errno.ENOTSUP):
            raise
        raise OSError(
            errno.ENOTSUP,
            "This file system cannot rename folders, so nothing can be put in place atomically. "
            "If it is a mounted bucket, such as with gcsfuse, save to its gs:// or s3:// URL.",
        ) from error


def _is_taken(target: Path, kind: Kind) -> bool:
    return _has_content(target) if kind.is_folder else target.exists()


def _has_content(path: Path) -> bool:
    return any(p.name != ".DS_Store" for p in path.iterdir()) if path.is_dir() else path.exists()


def _sibling(target: Path, suffix: str) -> Path:
    return target.parent / f"{_short_name(target)}{_MARK}{suffix}"


def _short_name(target: Path) -> str:
    """Leaves room for a suffix within the 255 bytes of a name."""
    name = os.fsencode(target.name)
    return target.name if len(name) <= 217 else f"{target.name[:40]}-{zlib.crc32(name):08x}"


def _make_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _remove(scratch: Path) -> None:
    """Deletes a scratch folder, and only logs a failure: NFS cannot delete an open file."""
    try:
        if scratch.is_symlink():
            return scratch.unlink()
        for inner, _, _ in os.walk(scratch):
            if not os.access(inner, os.W_OK):
                Path(inner).chmod(0o700)
        shutil.rmtree(scratch)
    except FileNotFoundError:
        pass  # Another writer has seized it.
    except OSError as error:
        logging.getLogger("fnopt.checkpoint").warning("Cannot delete %s: %s", scratch, error)


def _sync_all(path: Path, skipped: tuple[str, ...] = ()) -> None:
    """Syncs a file or a folder and all in it, except what has a name that starts as `skipped`."""
    if not path.is_symlink() and (path.is_file() or path.is_dir()):
        for inner in path.iterdir() if path.is_dir() else ():
            if not inner.name.startswith(skipped):
                _sync_all(inner, skipped)
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
