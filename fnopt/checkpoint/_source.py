"""Opens a checkpoint folder as a source of cells."""

import errno
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Chunk, Shape
from fnopt.checkpoint import _cells, _commit, _manifest, _store
from fnopt.checkpoint._entries import Entry, arrays_of
from fnopt.checkpoint._orbax_source import OrbaxSource
from fnopt.checkpoint._store import wait


class Source(Protocol):
    """Named entries whose arrays can be read one cell at a time."""

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Each leaf's metadata."""

    @property
    def cells(self) -> Mapping[str, Shape]:
        """The shape of the tiles in which each array is read."""

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits for its values."""


class FnoptSource:
    """A checkpoint with a manifest and checksums."""

    def __init__(self, folder: Path) -> None:
        self.entries, self.cells, self._files = _manifest.read(folder)
        self._arrays, self._folder = arrays_of(self.entries), folder
        # Reads use the index as it is now. Should the checkpoint be replaced meanwhile,
        # they miss their files and fail, and never mix the values of two checkpoints.
        self._store, self._opened = _store.open_store(folder), time.time()
        self._store.read("", staleness_bound=self._opened).exception()
        if damage := self.damaged_files(self._files.keys() & {_store.INDEX}):
            raise DamageError(damage[0])

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits and checks it."""
        cell = self.cells[name]
        future = self._store.read(_cells.cell_key(name, box, cell), staleness_bound=self._opened)
        return lambda: _cells.decode(wait(future).value, self._arrays[name].dtype, cell, box)

    def damaged_files(self, names: Iterable[str] | None = None) -> list[str]:
        """Checks the named files of Orbax, or all, against the manifest."""
        problems = []
        for name in self._files if names is None else names:
            path = self._folder / Path(name).name
            if not path.is_file():
                problems.append(f"{name} is missing.")
            elif _manifest.file_checksum(path) != self._files[name]:
                problems.append(f"{name} is damaged: it does not match its checksum.")
        return problems

    def damaged_index(self) -> list[str]:
        """Checks all of the index, of which some parts serve only Orbax."""
        try:
            wait(self._store.list())
        except (OSError, ValueError) as error:
            return [f"The index cannot be read: {error}"]
        return []


def open_source(path: _commit.PathLike) -> FnoptSource | OrbaxSource:
    """Opens a checkpoint that fnopt or Orbax wrote."""
    folder = _commit.current(_commit.local_path(path))
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder.")
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, and a checkpoint is a folder.")
    return FnoptSource(folder) if (folder / _manifest.FILE).exists() else OrbaxSource(folder)
