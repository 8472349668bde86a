"""Opens a checkpoint folder as a source of cells."""

import contextlib
import errno
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Chunk, Shape
from fnopt._storage import Location, is_vacant
from fnopt.checkpoint.entries import Entry, arrays_of
from fnopt.checkpoint.format import _cells, _folder, _manifest, _orbax_tree, _store
from fnopt.checkpoint.format._orbax_source import OrbaxSource

STALE = (
    "Its files for Orbax are stale, as its save ended just after the commit. fnopt does not "
    "need them. `fnopt convert`, or another save, writes them anew."
)


class Source(Protocol):
    """Named entries whose arrays can be read one cell at a time."""

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Each leaf's metadata."""

    @property
    def cells(self) -> Mapping[str, Shape]:
        """The shape of the tiles in which each array is read."""

    @property
    def is_remote(self) -> bool:
        """Whether a read has to cross a network."""

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits for its values."""


class FnoptSource:
    """A checkpoint with a manifest and checksums.

    Reads use the index that the manifest vouches for. Should the checkpoint be replaced
    meanwhile, they miss their files and fail, and never mix the values of two checkpoints.
    """

    def __init__(self, folder: Location, manifest: bytes) -> None:
        self.entries, self.cells, self._files, self.run, self._commit = _manifest.decode(manifest)
        self._arrays, self._folder = arrays_of(self.entries), folder
        self.is_remote = folder.is_remote
        if self._commit:
            root = self._commit.root
        else:
            root = self._checked_file(_store.INDEX) if _store.INDEX in self._files else None
        self._store = _store.Database(folder, root, _store.new_context(folder)).keys
        self._opened = time.time()
        with contextlib.suppress(DamageError):  # It is raised by the reads that it affects.
            folder.wait(self._store.read("", staleness_bound=self._opened))

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits and checks it."""
        cell, dtype = self.cells[name], self._arrays[name].dtype
        key = _cells.cell_key(name, box, cell)
        future = self._store.read(key, staleness_bound=self._opened)

        def values() -> np.ndarray:
            try:
                return _cells.decode(self._folder.wait(future).value, dtype, cell, box)
            except DamageError:
                if not self.is_remote:
                    raise
            # The fault may have been on the way, and damage makes a run give up a step.
            again = self._store.read(key, staleness_bound=self._opened)
            return _cells.decode(self._folder.wait(again).value, dtype, cell, box)

        return values

    def is_stale(self) -> bool:
        """Whether a save to a bucket ended after its commit, before it wrote Orbax's files."""
        # The mark is deleted first and written last. Before that, all is of the previous save.
        dated = {_orbax_tree.STEP, _store.INDEX} & self._files.keys()
        return self._commit is not None and (
            _orbax_tree.COMMITTED in self._mismatches or dated <= self._mismatches.keys()
        )

    def damaged_files(self) -> list[str]:
        """Checks the files of Orbax against the manifest."""
        return [] if self.is_stale() else list(self._mismatches.values())

    def damaged_index(self) -> list[str]:
        """Checks all of the index, of which some parts serve only Orbax."""
        try:
            self._folder.wait(self._store.list())
        except DamageError as error:
            return [f"The index cannot be read: {error}"]
        return []

    @functools.cached_property
    def _mismatches(self) -> dict[str, str]:
        problems = {}
        for name in self._files:
            try:
                self._checked_file(name)
            except DamageError as error:
                problems[name] = str(error)
        return problems

    def _checked_file(self, name: str) -> bytes:
        if (content := _folder.read(self._folder, name.rpartition("/")[2])) is None:
            raise DamageError(f"{name} is missing.")
        if _manifest.file_checksum(content) != self._files[name]:
            raise DamageError(f"{name} is damaged: it does not match its checksum.")
        return content


@contextlib.contextmanager
def reading(location: Location) -> Iterator[FnoptSource | OrbaxSource]:
    """Opens a checkpoint that fnopt or Orbax wrote, for the block.

    What looks like damage within it is reported as what it is, if a writer was the cause.
    """
    folder = location.current()
    manifest = _folder.read(folder, _manifest.FILE)
    if is_vacant(manifest):
        reason = "There is no checkpoint: a save or a deletion has begun there, and not finished."
        raise FileNotFoundError(errno.ENOENT, reason)
    opened = manifest or _folder.read(folder, _orbax_tree.STEP)
    try:
        if manifest is None and not folder.children():
            raise FileNotFoundError(errno.ENOENT, "There is no such folder, or it is empty.")
        yield OrbaxSource(folder) if manifest is None else FnoptSource(folder, manifest)
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, ValueError) as error:
        now = _folder.identity(location.current())
        if now == opened and location.current() == folder:
            raise
        if now is None:
            raise OSError(errno.ENOENT, f"{location} was deleted while it was read.") from error
        raise OSError(errno.ESTALE, f"{location} was replaced while it was read.") from error
