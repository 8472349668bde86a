"""Tells the formats apart by their content, and reads any of them."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import decoding, naming
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.patterns import Pattern
from fnopt._storage import PathLike
from fnopt.interop.formats import _dcp, _safetensors, _torch
from fnopt.interop.formats._files import Span, View, inside, located, map_file, open_file
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._trees import map_leaves, select

# What stands for a folder, in order of preference.
_ENTRY_POINTS = (
    _dcp.METADATA,
    "*.safetensors.index.json",
    "*.safetensors",
    "*.index.json",
    "pytorch_model.bin",
    "adapter_model.bin",
)


def read(path: PathLike, *, keys: Pattern | Iterable[Pattern] | None = None) -> Any:
    """Reads a PyTorch checkpoint as plain containers of NumPy arrays, without torch.

    No code from the file is run. An object of an unknown class becomes a placeholder
    with its `name`, `args` and `state`, and causes a warning.

    The tensors of a `torch.save` or safetensors file are mapped, and read when they are
    first touched. Changing one never changes the file, but the file must not be
    rewritten in place while they are in use.

    Args:
        path: A `torch.save` file, a DCP folder, a safetensors file, an index of
            shards, or a folder with one such index or safetensors file.
        keys: Names, prefixes or patterns to read. The result keeps its nesting.

    Raises:
        ValueError: If the checkpoint is damaged or past a limit, or a key matches nothing.
        OSError: If one of its files is missing or cannot be read.
    """
    tree = open_tree(path)
    if keys is not None:
        with naming(f"Cannot read {path}"):
            tree = select(tree, keys)
    return in_memory(tree, path)


def in_memory(tree: Any, path: PathLike) -> Any:
    """Maps or reads the arrays of what `open_tree` returned for `path`."""
    mapped = functools.cache(map_file)
    unknown = set()

    @functools.cache  # Tied weights come back as one array.
    def load(array: LazyArray) -> np.ndarray:
        if isinstance(view := array.fill, View) and not view.pending:
            file, start = mapped(view.span.path), view.span.start
            return np.ndarray(array.shape, array.dtype, file, start, view.strides)
        return np.asarray(array)

    def visit(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Placeholder):
            unknown.add(leaf.name)
            return Placeholder(leaf.name, *map_leaves(visit, (leaf.args, leaf.state, leaf.items)))
        return load(leaf) if isinstance(leaf, LazyArray) else leaf

    result = map_leaves(visit, tree)
    # `visit` refers to itself, so these would keep the file open until the next collection.
    load.cache_clear()
    mapped.cache_clear()
    if unknown:
        warnings.warn(
            f"{path} refers to {listing(unknown)}. Each is a placeholder, since no code is run.",
            stacklevel=3,
        )
    return result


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
        if found[0].name == _dcp.METADATA:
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
    if file.path.suffix == ".distcp" or file.path.name == _dcp.METADATA:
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
                shards[shard] = _open_data(inside(file.path.parent, shard))
            if name not in shards[shard]:
                raise ValueError(f"It lacks {name!r}, which the index lists.")
            arrays[name] = shards[shard][name]
    return arrays
