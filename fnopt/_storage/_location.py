"""What every storage provides: read, list, stage, publish and delete."""

import errno
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import tensorstore as ts

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]

RECORD = "fnopt.json"  # In a bucket, the one file whose replacement publishes a folder.
SCRATCH = "tmp-"  # After a draft's stamp, it marks a file that the bucket drops at the commit.


class Location(Protocol):
    """A place that may hold a file or a folder. `str` gives its path.

    Attributes:
        is_remote: Whether each access is a request, and only `RECORD` is published atomically.
        stamp: Within a draft's folder, how the name of every file that is written must start.
    """

    is_remote: bool = False
    stamp: str = ""

    @property
    def name(self) -> str:
        """The last part of the path."""
        return str(self).rpartition("/")[2]

    def __truediv__(self, name: str) -> Self: ...

    def current(self) -> Self:
        """Where to read what was last published here."""
        return self

    def read(self, most: int) -> bytes | None:
        """The first `most` bytes of a file, or `None` if there is no such file."""

    def children(self) -> list[str]:
        """The names within a folder, which are none if there is no such folder."""

    def confirm_empty(self) -> None:
        """Raises if a folder may look empty only because the storage refuses to list it."""
        return

    def kvstore(self) -> dict[str, Any]:
        """Describes a folder to TensorStore."""

    def context(self) -> ts.Context:
        """The connections and threads with which TensorStore should open that."""

    def wait(self, future: Any) -> Any:
        """The result of TensorStore's work here. It raises only `DamageError` and `OSError`."""

    def retrying(self, work: Callable[[], T]) -> T:
        """Runs `work`. If the credentials are refused, it runs once more in a new `context`."""
        return work()

    def stage(self, kind: "Kind", *, overwrite: bool) -> AbstractContextManager["Draft"]:
        """Starts to build what will appear here. A draft that is not published is deleted."""

    def join(self, token: str) -> Self:
        """The folder of the draft that another process has staged here."""

    def sync(self) -> None:
        """Makes what has been written in a draft's subfolder outlast a power cut."""
        return

    def delete(self) -> None:
        """Deletes a folder, such that a kill never leaves half of it to be read."""

    def clear_leftovers(self, names: str, /) -> None:  # noqa: ARG002
        """Deletes the drafts of the children matching a regex, if their writers are surely dead."""
        return


class Draft(Protocol):
    """A result under construction, which no reader sees."""

    token: str  # It is random, and so distinguishes this draft from every other.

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
    # Derives from `RECORD` the files that only other programs need, which a bucket writes after
    # the commit. The last marks the others as complete. Only a kind with views can go in a bucket.
    views: Callable[[bytes | None], dict[str, bytes]] | None = None
    # Given a `Location` and the relative paths of its files, those that its writer made. An
    # overwrite keeps the others. By default it replaces the whole folder.
    written_files: Callable[[Any, set[str]], set[str]] = lambda _, files: files
    # How the names of those subfolders start that their own writers sync, and `publish` need not.
    synced_prefixes: tuple[str, ...] = ()

    def check_replaceable(self, taken: Location, *, overwrite: bool) -> None:
        """Raises unless what is at `taken` may be replaced."""
        if not self.found_at(taken):
            raise self.wrong_kind_error()
        if not overwrite:
            reason = f"A {self.noun} exists there. `overwrite=True` replaces it."
            raise FileExistsError(errno.EEXIST, reason)

    def wrong_kind_error(self) -> FileExistsError:
        """The error for a place that holds something else."""
        reason = f"It exists and is no {self.noun}. Choose another path."
        return FileExistsError(errno.EEXIST, reason)


def cause_of(text: str) -> str:
    """The text of one of TensorStore's errors, without its status and its long details."""
    return re.sub(r"^[A-Z_]+: ", "", re.split(r" \[[a-z_ ]+(\[\d+\])?='", text)[0])
