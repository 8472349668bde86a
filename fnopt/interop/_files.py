"""Ranges of bytes in files, checked against the file's size when they are made."""

import errno
import mmap
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fnopt._storage import PathLike, on_disk


class Span(NamedTuple):
    """`size` bytes of a file, from `start`."""

    path: Path
    start: int
    size: int

    def part(self, start: int, size: int) -> "Span":
        """A range within this one."""
        start, size = naturals((start, size))
        if start + size > self.size:
            raise ValueError(
                f"It is truncated or damaged: bytes {start:,} to {start + size:,} are needed, "
                f"and there are {self.size:,}."
            )
        return Span(self.path, self.start + start, size)

    def head(self, most: int) -> bytes:
        """The first bytes."""
        return self.part(0, min(most, self.size)).read()

    def read(self) -> bytes:
        """All the bytes."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.size)
        if len(data) < self.size:
            raise ValueError(f"{self.path.name!r} was cut short while it was being read.")
        return data


def located(path: PathLike) -> Path:
    """Where to read what was last written to `path`."""
    current = on_disk(path).current().path
    # In a model hub's cache a file is a link, and only the link has its suffix and neighbours.
    return current if current.is_dir() else Path(path).expanduser().absolute()


def whole(path: Path) -> Span:
    """All of a file, which must hold data of its own."""
    span = Span(path, 0, path.stat().st_size)
    if not path.is_file():
        raise OSError(errno.EINVAL, "It is not a regular file.")
    if span.head(24) == b"version https://git-lfs.":
        raise ValueError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return span


def inside(folder: Path, name: str) -> Span:
    """The file that a checkpoint refers to as `name`."""
    # Links are not resolved, since a model hub's cache is made of links that lead outside.
    relative = PureWindowsPath(name)  # It knows both kinds of separator.
    if relative.anchor or ".." in relative.parts:
        raise ValueError("The path leaves the checkpoint's folder.")
    return whole(folder.joinpath(*relative.parts))


def map_file(path: Path) -> mmap.mmap:
    """Maps a file so that a write to the memory never reaches the disk."""
    with path.open("rb") as file:
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # Linux refuses a writable map that is larger than its memory.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def naturals(values: tuple[int, ...] | list[int]) -> tuple[int, ...]:
    """Returns sizes or offsets that a file states, if they can be such."""
    if len(values) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("It is damaged: a size or an offset is not a whole number in range.")
    return tuple(values)
