"""Writes a tree in any of the formats, whole or not at all."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fnopt._common.errors import naming
from fnopt._storage import DiskLocation, Kind, PathLike, on_disk
from fnopt.interop.formats import _dcp, _dtypes, _safetensors, _torch
from fnopt.interop.formats._gather import is_spread, on_first_process
from fnopt.interop.formats._trees import is_array, map_leaves, plain

_FILE = Kind("file", False, lambda taken: taken.path.is_file())
_DCP = Kind("DCP folder", True, lambda taken: (taken.path / _dcp.METADATA).is_file())
_MODEL = Kind("folder of one model", True, lambda taken: _is_model(taken))
_WEIGHTS = "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"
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
    max_shard_size: int | str | None = None,
) -> None:
    """Writes a checkpoint that PyTorch can load, one array at a time and without torch.

    It appears whole and synced, or not at all. Arrays become tensors, and nodes other
    than lists and tuples become dicts. Prepare an optimizer's state dict with
    `ParamMap.optimizer_to_torch`.

    If an array is split over several processes, all of them must call this, and the first
    writes. Otherwise each process that calls it writes by itself.

    Args:
        path: The file to write, or the folder for DCP and for shards.
        tree: A pytree of arrays, numbers, strings and bytes. For safetensors, only arrays.
        format: For `torch.load`, `torch.distributed.checkpoint.load` or safetensors. By
            default, `"safetensors"` for a path with that suffix, and otherwise `"torch"`.
        overwrite: Whether to replace a file, a DCP folder or a folder's shards at `path`.
        max_shard_size: Bytes, or a size such as `"5GB"`. Writes safetensors files and their
            index for `from_pretrained`, and keeps the folder's other files.

    Raises:
        ValueError: If the format cannot hold a leaf, or `path` is a URL.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    with naming(f"Cannot write {path}"):
        if format is None:
            is_safetensors = Path(path).suffix.lower() == ".safetensors"
            format = "safetensors" if is_safetensors or max_shard_size is not None else "torch"
        if format not in FORMATS:
            raise ValueError(f"The format must be one of {tuple(FORMATS)}, but it is {format!r}.")
        if max_shard_size is not None and format != "safetensors":
            raise ValueError(f"max_shard_size is for safetensors, but the format is {format!r}.")
        max_bytes = None if max_shard_size is None else _byte_count(max_shard_size)
        tree, location = plain(tree), on_disk(path)
        map_leaves(_check_leaf, tree)
        _check_order(tree)

        def publish(tree: Any) -> None:
            if max_bytes is not None:
                _publish_shards(tree, location, max_bytes, overwrite=overwrite)
                return
            kind, save = FORMATS[format]
            with location.stage(kind, overwrite=overwrite) as draft:
                save(tree, draft.path)
                draft.publish()

        if is_spread(tree):
            on_first_process(publish, tree)
        else:
            publish(tree)


def _publish_shards(tree: Any, location: DiskLocation, max_bytes: int, *, overwrite: bool) -> None:
    """Replaces the whole folder, so that no reader sees shards of two writes."""
    old = location.current().path
    # Weights may join a config, with or without `overwrite`.
    with location.stage(_MODEL, overwrite=overwrite or not _has_weights(old)) as draft:
        _safetensors.save_shards(tree, draft.path, max_bytes)
        if location.path.is_dir():
            weights = shutil.ignore_patterns(*_WEIGHTS)
            shutil.copytree(location.path, draft.path, True, weights, dirs_exist_ok=True)
        draft.publish()


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _is_model(taken: DiskLocation) -> bool:
    """A folder with others in it, such as a run's output, is too much to copy and replace."""
    folders = [path for path in taken.path.glob("[!.]*") if path.is_dir()]
    return not folders and (_has_weights(taken.path) or (taken.path / "config.json").is_file())


def _byte_count(size: int | str) -> int:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*) *(?:([kKMGT])(i?)B|B?)", str(size))
    if not found or not float(found[1]):
        raise ValueError(f"max_shard_size must be bytes or a size such as '5GB', not {size!r}.")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper()))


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
