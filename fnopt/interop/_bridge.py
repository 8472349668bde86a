"""Lets the command line treat fnopt's checkpoints and PyTorch's alike.

It imports `fnopt.checkpoint`, and with it Orbax, so the package itself leaves it out.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import naming
from fnopt._common.tiling import Chunk, whole
from fnopt._storage import on_disk
from fnopt.checkpoint import _folder, _paths
from fnopt.checkpoint._entries import ArrayMetadata, Entry, ValueMetadata, arrays_of
from fnopt.checkpoint._read import Read, read
from fnopt.checkpoint._source import Source
from fnopt.interop._formats import entry_points, open_tree
from fnopt.interop._trees import is_array, plain


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """An array whose values `load` returns."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.load()


class ForeignSource:
    """A checkpoint of PyTorch as a source in which each array is one cell."""

    def __init__(self, path: str) -> None:
        tree = open_tree(path)
        with naming(f"Cannot read {path}"):
            self._leaves = _paths.flatten(sortable(plain(tree)))
        self.entries = {name: _entry(*item) for name, item in self._leaves.items()}
        arrays = arrays_of(self.entries).items()
        self.cells = {name: tuple(max(n, 1) for n in array.shape) for name, array in arrays}

    def request(self, name: str, _: Chunk, /) -> Callable[[], np.ndarray]:
        """Returns the function that reads an array."""
        return functools.partial(np.asarray, self._leaves[name][1])


def is_foreign(path: str) -> bool:
    """Whether `path` is for `interop` to open, and not for `checkpoint`."""
    location = Path(path).expanduser()
    if location.is_dir() and not _folder.is_checkpoint(on_disk(location)):
        return bool(entry_points(location)) or any(location.glob("*.distcp"))
    return location.is_file()


def sortable(tree: Any) -> Any:
    """Makes strings of a dict's keys if their types are mixed, as JAX has to sort them."""
    if isinstance(tree, list | tuple):
        return type(tree)(map(sortable, tree))
    if not isinstance(tree, dict):
        return tree
    respell = len(set(map(type, tree))) > 1 and len(set(map(str, tree))) == len(tree)
    return {str(key) if respell else key: sortable(child) for key, child in tree.items()}


def tree_of(source: Source, subject: str) -> Any:
    """What a checkpoint holds, with each array still on disk. `subject` starts its errors."""

    def load(name: str, array: ArrayMetadata) -> np.ndarray:
        with naming(subject):
            [buffers] = read(source, [Read(name, (whole(array.shape),), array.dtype)])
        return buffers[whole(array.shape)]

    arrays = arrays_of(source.entries)
    deferred = {
        name: Deferred(array.shape, array.dtype, functools.partial(load, name, array))
        for name, array in arrays.items()
    }
    return _paths.nest(
        (e.path, e.value if isinstance(e, ValueMetadata) else deferred[e.same_as or name])
        for name, e in source.entries.items()
    )


def _entry(path: _paths.Path, leaf: Any) -> Entry:
    if is_array(leaf):
        return ArrayMetadata(leaf.shape, leaf.dtype, [whole(leaf.shape)], path=path)
    return ValueMetadata(leaf, path)
