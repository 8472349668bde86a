"""`write`."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from fnopt._common.errors import naming
from fnopt.interop import _dcp_dump, _dcp_load, _dtypes, _safetensors, _torch_file
from fnopt.interop._files import PathLike
from fnopt.interop._trees import is_array, map_leaves, plain

FORMATS = ("torch", "dcp", "safetensors")


def write(
    path: PathLike,
    tree: Any,
    format: Literal["torch", "dcp", "safetensors"] = "torch",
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
        format: For `torch.load`, `torch.distributed.checkpoint.load` or safetensors.
        overwrite: Whether to replace a file, or for DCP a DCP folder, at `path`.

    Raises:
        ValueError: If the format cannot hold a leaf.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    with naming(f"Cannot write {path}"):
        if format not in FORMATS:
            raise ValueError(f"The format must be one of {FORMATS}, but it is {format!r}.")
        tree = plain(tree)
        map_leaves(_check_leaf, tree)
        _check_order(tree)
        target = Path(path).expanduser().resolve()
        with _staged(target, is_folder=format == "dcp", overwrite=overwrite) as draft:
            if format == "dcp":
                _dcp_dump.dump(tree, draft)
            else:
                with draft.open("wb") as file:
                    (_torch_file if format == "torch" else _safetensors).dump(tree, file)


def _check_leaf(name: str, leaf: Any) -> None:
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


@contextlib.contextmanager
def _staged(target: Path, *, is_folder: bool, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write at, and then moves what is there to `target`."""
    _check_target(target, is_folder=is_folder, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fnopt-", dir=target.parent) as scratch:
        draft, previous = Path(scratch, "new"), Path(scratch, "previous")
        yield draft
        for path in (*draft.glob("*"), draft):
            _sync(path)
        # Again, as writing may have taken minutes.
        _check_target(target, is_folder=is_folder, overwrite=overwrite)
        try:
            if target.is_dir():  # A rename replaces a file, but no folder that has content.
                target.rename(previous)
            draft.replace(target)
        finally:
            if previous.exists() and not target.exists():
                previous.rename(target)
        _sync(target.parent)


def _check_target(target: Path, *, is_folder: bool, overwrite: bool) -> None:
    if not target.exists() or (is_folder and target.is_dir() and not any(target.iterdir())):
        return
    if not (target / _dcp_load.METADATA if is_folder else target).is_file():
        kind = "DCP folder" if is_folder else "file"
        raise OSError(errno.EEXIST, f"It exists and is no {kind}. Choose another path.")
    if not overwrite:
        raise OSError(errno.EEXIST, "It exists. `overwrite=True` replaces it.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
