"""Opens fnopt's, Orbax's and PyTorch's checkpoints alike."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fnopt._common import paths
from fnopt._common.errors import naming
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Grid
from fnopt._storage import Location, locate, on_disk
from fnopt.checkpoint.entries import ArrayMetadata, Entry, ValueMetadata, arrays_of
from fnopt.checkpoint.format import Read, Source, is_checkpoint, read, reading
from fnopt.checkpoint.run import RunFolder
from fnopt.interop.formats import entry_points, is_array, located, open_tree, plain

SUFFIXES = {".pt": "torch", ".pth": "torch", ".bin": "torch", ".safetensors": "safetensors"}


class ForeignSource:
    """A checkpoint of PyTorch as a source in which each array is one cell."""

    is_remote = False

    def __init__(self, path: str) -> None:
        tree = open_tree(path)
        with naming(f"Cannot read {path}"):
            self._leaves = paths.flatten(sortable(plain(tree)))
        self.entries = {name: _entry(*item) for name, item in self._leaves.items()}
        arrays = arrays_of(self.entries).items()
        self.cells = {name: tuple(max(n, 1) for n in array.shape) for name, array in arrays}

    def request(self, name: str, _: Chunk, /) -> Callable[[], np.ndarray]:
        """Returns the function that reads an array."""
        return functools.partial(np.asarray, self._leaves[name][1])


def is_foreign(path: str) -> bool:
    """Whether `path` is for `interop` to open, and not for `checkpoint`."""
    with naming(f"Cannot read {path}"):
        if (place := locate(path)).is_remote and not _looks_foreign(place):
            return False
        location = located(path)  # It refuses a URL.
    if location.is_dir() and not is_checkpoint(on_disk(location)):
        return bool(entry_points(location)) or any(location.glob("*.distcp"))
    return location.is_file()


def _looks_foreign(place: Location) -> bool:
    if is_checkpoint(place):
        return False
    suffixes = (*SUFFIXES, ".ckpt", ".distcp")
    return any(name.lower().endswith(suffixes) for name in (place.name, *place.children()))


def run_at(path: str) -> RunFolder | None:
    """The run at `path`, if that is a folder of steps and no checkpoint of any format."""
    with naming(f"Cannot read {path}"):
        run = RunFolder(locate(path))
        if is_checkpoint(run.location):
            return None
    if not run.location.is_remote and is_foreign(path):
        return None
    has_steps = any(run.condition(n) != "other" for n in run.numbers())
    return run if has_steps else None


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

    def fill(name: str, chunk: Chunk, out: np.ndarray) -> None:
        with naming(subject):
            list(read(source, [Read(name, (chunk,), out.dtype)], lambda *_: out))

    lazy = {
        name: LazyArray(array.shape, array.dtype, functools.partial(fill, name))
        for name, array in arrays_of(source.entries).items()
    }
    return paths.nest(
        (e.path, e.value if isinstance(e, ValueMetadata) else lazy[e.same_as or name])
        for name, e in source.entries.items()
    )


def _entry(path: paths.LeafPath, leaf: Any) -> Entry:
    if is_array(leaf):
        return ArrayMetadata(leaf.shape, leaf.dtype, Grid(leaf.shape, leaf.shape), path=path)
    return ValueMetadata(leaf, path)


@contextlib.contextmanager
def open_path(path: str) -> Iterator[Source]:
    """Opens a checkpoint in fnopt's format, Orbax's or one of PyTorch's."""
    with contextlib.ExitStack() as stack:
        if is_foreign(path):
            source: Source = ForeignSource(path)
        else:
            with naming(f"Cannot read {path}"):
                source = stack.enter_context(reading(locate(path)))
        yield source
