"""Tells the formats apart by their content, and reads any of them."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import decoding, naming, warn
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.patterns import Pattern
from fnopt._storage import PathLike
from fnopt.interop.formats import _dcp, _safetensors, _torch
from fnopt.interop.formats._files import Span, View, located, map_file, open_file, open_inside
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._trees import map_leaves, select

_READING_THREADS = 4
# The files from which a folder is read, in order of preference.
_ENTRY_POINTS = (
    _dcp.METADATA,
    f"__*{_dcp.METADATA}",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.index.json",
    "pytorch_model.bin",
    "adapter_model.bin",
)


def read(
    path: PathLike, *, keys: Pattern | Iterable[Pattern] | None = None, mmap: bool = False
) -> Any:
    """Reads a PyTorch checkpoint as plain containers of NumPy arrays, without torch.

    No code from the file is run. An object of an unknown class becomes a placeholder
    with its `name`, `args` and `state`, and causes a warning.

    The arrays own their memory, and those of a `torch.save` file are verified against the
    file's checksums. Tensors that shared a storage still share their memory.

    Args:
        path: A `torch.save` file, a DCP folder, a safetensors file, an index of
            shards, or a folder with one such index or safetensors file.
        keys: Names, prefixes or patterns to read. The result keeps its nesting.
        mmap: Whether to map a `torch.save` or safetensors file, so that each array is read when
            it is first used. Nothing is verified then, and rewriting the file in place, as
            `torch.save` does, changes the arrays or crashes the process.

    Raises:
        ValueError: If the checkpoint is damaged or past a limit, or a key matches nothing.
        OSError: If one of its files is missing or cannot be read.
    """
    tree = open_tree(path)
    with naming(f"Cannot read {path}"):
        tree = tree if keys is None else select(tree, keys)
    leaves: list[Any] = []
    _map_all(leaves.append, tree)
    if unknown := {leaf.name for leaf in leaves if isinstance(leaf, Placeholder)}:
        warn(f"{path} refers to {listing(unknown)}. Each is a placeholder, since no code is run.")
    lazy = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, LazyArray))
    views = {x: x.fill for x in lazy if isinstance(x.fill, View) and not x.fill.pending}
    with naming(f"Cannot read {path}"):
        buffers = _buffers({view.storage for view in views.values()}, mmap=mmap)
    arrays = {x: np.asarray(x) for x in lazy if x not in views}
    for x, view in views.items():
        arrays[x] = np.ndarray(x.shape, x.dtype, buffers[view.storage], view.offset, view.strides)
    return _map_all(lambda leaf: arrays[leaf] if isinstance(leaf, LazyArray) else leaf, tree)


def _buffers(storages: set[Span], *, mmap: bool) -> dict[Span, Any]:
    """Reads or maps each storage once, however many tensors are views of it."""
    if mmap:
        mapped = functools.cache(map_file)
        return {s: np.frombuffer(mapped(s.path), np.uint8, s.size, s.start) for s in storages}
    # Checksums take as long as reading, so the storages are dealt out to several threads.
    by_size = sorted(storages, key=lambda storage: storage.size)
    shares = [by_size[i::_READING_THREADS] for i in range(_READING_THREADS)]
    with ThreadPoolExecutor(_READING_THREADS) as threads:
        found = threads.map(lambda share: {storage: storage.read() for storage in share}, shares)
        return {storage: data for share in found for storage, data in share.items()}


def _map_all(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_leaves`, but it also reaches the leaves within each placeholder."""

    def visit(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Placeholder):
            leaf = Placeholder(leaf.name, *_map_all(function, (leaf.args, leaf.state, leaf.items)))
        return function(leaf)

    return map_leaves(visit, tree)


def open_tree(path: PathLike) -> Any:
    """Returns what a checkpoint holds, with each tensor as a `LazyArray`."""
    with decoding(f"Cannot read {path}"):
        location = located(path)
        if not location.is_dir():
            return _open_any(open_file(location))
        if not (found := entry_points(location)):
            raise ValueError(
                "The folder has no .metadata, which DCP writes last, and no safetensors file. "
                "For torch.save, name the file."
            )
        if _dcp.is_dcp(location):
            return _dcp.load(location)
        if len(found) > 1:
            raise ValueError(f"The folder has {listing(p.name for p in found)}. Name one file.")
        with decoding(repr(found[0].name)):
            return _open_any(open_file(found[0]))


def read_json(path: Path) -> Any:
    """Parses a JSON file that is within the limit of size."""
    with decoding(repr(path.name)):
        return _safetensors.load_json(open_file(path))


def entry_points(folder: Path) -> list[Path]:
    """The files from which a folder could be read."""
    for pattern in _ENTRY_POINTS:
        # macOS leaves a "._" file beside each one that it copies to a foreign disk.
        if found := [path for path in folder.glob(pattern) if not path.name.startswith("._")]:
            return found
    return []


def _open_any(file: Span) -> Any:
    return _open_index(file) if file.path.suffix == ".json" else _open_data(file)


def _open_data(file: Span) -> Any:
    head = file.head(32)
    if file.path.suffix == ".distcp" or file.path.name.endswith(_dcp.METADATA):
        raise ValueError("It is one part of a DCP checkpoint. Name its folder.")
    if head.startswith(_torch.MAGIC):
        return _torch.load(file)
    if head[8:9] == b"{":
        return _safetensors.load(file)
    if any(magic in head for magic in _torch.LEGACY_MAGICS):
        return _torch.load_legacy(file)
    raise ValueError("It is neither from torch.save nor safetensors." if head else "It is empty.")


def _open_index(file: Span) -> dict[str, Any]:
    """Joins the shards of a model, given the JSON file that says which has each array."""
    index = _safetensors.load_json(file)
    if "weight_map" not in index:
        raise ValueError("It is JSON without a 'weight_map', so it is no index of shards.")
    shards, arrays = {}, {}
    for name, shard in index["weight_map"].items():
        with decoding(repr(shard)):
            if shard not in shards:
                shards[shard] = _open_data(open_inside(file.path.parent, shard))
            if name not in shards[shard]:
                raise ValueError(f"It lacks {name!r}, which the index lists.")
            arrays[name] = shards[shard][name]
    return arrays
