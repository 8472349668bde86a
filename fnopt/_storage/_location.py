"""What every storage provides: read, list, stage, publish and delete."""

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


class Location(Protocol):
    """A place that may hold a file or a folder. `str` gives its path."""

    @property
    def name(self) -> str:
        """The last part of the path."""

    def __truediv__(self, name: str) -> Self: ...

    def current(self) -> Self:
        """Where to read what was last published here."""

    def read(self, most: int) -> bytes | None:
        """A file's bytes, or `None` if there is no such file. Over `most` is a `ValueError`."""

    def children(self) -> list[str]:
        """The names within a folder, which are none if there is no such folder."""

    def kvstore(self) -> dict[str, Any]:
        """Describes a folder to TensorStore."""

    def stage(self, kind: "Kind", *, overwrite: bool) -> AbstractContextManager["Draft"]:
        """Starts to build what will appear here. A draft that is not published is deleted."""

    def join(self, token: str) -> Self:
        """The folder of the draft that another process has staged here."""

    def delete(self) -> None:
        """Deletes a folder, such that a kill never leaves half of it to be read."""

    def clear_leftovers(self, names: str) -> None:
        """Deletes the drafts that dead writers left for the children matching a regex."""


class Draft(Protocol):
    """A result under construction, which no reader sees."""

    @property
    def token(self) -> str:
        """Tells it from every other draft."""

    @property
    def published(self) -> bool:
        """Whether it is in place, even if `publish` went on to raise."""

    def publish(self, files: Mapping[str, bytes] | None = None) -> None:
        """Adds `files` to the draft, and puts it in place: whole and durably, or not at all."""


class Kind(NamedTuple):
    """What a writer makes. Only one of the same kind is ever replaced."""

    noun: str
    is_folder: bool
    found_at: Callable[[Any], bool]  # Takes a `Location` that has some content.

    def check_replaceable(self, taken: Location, *, overwrite: bool) -> None:
        """Raises unless what is at `taken` may be replaced."""
        if not self.found_at(taken):
            reason = f"It exists and is no {self.noun}. Choose another path."
            raise FileExistsError(errno.EEXIST, reason)
        if not overwrite:
            reason = f"A {self.noun} exists there. `overwrite=True` replaces it."
            raise FileExistsError(errno.EEXIST, reason)
