"""Writes a tree in any of the formats, whole or not at all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fnopt._common.errors import naming
from fnopt._storage import Kind, PathLike, on_disk
from fnopt.interop.formats import _dcp, _dtypes, _safetensors, _torch
from fnopt.interop.formats._trees import is_array, map_leaves, plain

_FILE = Kind("file", False, lambda taken: taken.path.is_file())
_DCP = Kind("DCP folder", True, lambda taken: (taken.path / _dcp.METADATA).is_file())
# What each format makes, and the function that writes plain data at a path.
FORMATS: dict[str, tuple[Kind, Callable[[Any, Path], None]]] = {
    "torch": (_FILE, _torch.save),
    "dcp": (_DCP, _dcp.save),
    "safetensors": (_FILE, _safetensors.save),
}


def write(
    path: PathLike,
    tree: Any,
    format: Literal["torch", "dcp", "safetensors"] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Writes a checkpoint that PyTorch can load, one array at a time and without torch.

    It appears whole and synced, or not at all. Arrays become tensors, and nodes other
    than lists and tuples become dicts. Prepare an optimizer's state dict with
    `ParamMap.optimizer_to_torch`.

    Args:
        path: The file to write, or the folder for DCP.
        tree: A pytree of arrays, numbers, strings and bytes. For safetensors, only arrays.
        format: For `torch.load`, `torch.distributed.checkpoint.load` or safetensors. By
            default, `"safetensors"` for a path with that suffix, and otherwise `"torch"`.
        overwrite: Whether to replace a file, or for DCP a DCP folder, at `path`.

    Raises:
        ValueError: If the format cannot hold a leaf, or `path` is a URL.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    with naming(f"Cannot write {path}"):
        if format is None:
            format = "safetensors" if Path(path).suffix.lower() == ".safetensors" else "torch"
        if format not in FORMATS:
            raise ValueError(f"The format must be one of {tuple(FORMATS)}, but it is {format!r}.")
        tree = plain(tree)
        map_leaves(_check_leaf, tree)
        _check_order(tree)
        kind, save = FORMATS[format]
        with on_disk(path).stage(kind, overwrite=overwrite) as draft:
            save(tree, draft.path)
            draft.publish()


def _check_leaf(name: str, leaf: Any) -> None:
    if isinstance(leaf, np.ma.MaskedArray):
        raise ValueError(f"{name!r} is a masked array. Write its `data` and its `mask` apart.")
    if is_array(leaf):
        if leaf.dtype.name not in _dtypes.SHARED:
            raise ValueError(f"{name!r} is {leaf.dtype}, which PyTorch lacks.")
    elif leaf is not None and type(leaf) not in (bool, int, float, complex, str, bytes):
        raise ValueError(
            f"{name!r} is a {type(leaf).__name__}, not a NumPy or JAX array of numbers, a number "
            "or a string. For a PRNG key, write `jax.random.key_data(key)`."
        )


def _check_order(node: Any) -> None:
    """Refuses a state dict of fnopt, which is known by the `count` in its groups."""
    match node:
        case {"state": _, "param_groups": [{"count": _, "params": [str(), *_]}, *_]}:
            raise ValueError(
                "This optimizer state dict is in fnopt's order, and PyTorch would pair it with "
                "its parameters by position. Pass it through `ParamMap.optimizer_to_torch`."
            )
        case dict() | list() | tuple():
            for child in node.values() if isinstance(node, dict) else node:
                _check_order(child)
