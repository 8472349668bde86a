"""Writes a tree in any of the formats, atomically, from one process or from a whole job."""

import errno
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from fnopt._common.errors import naming
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, from_slices, intersect, slices, whole
from fnopt._common.transfers import summed_over_processes, to_host
from fnopt._storage import Kind, PathLike, on_disk
from fnopt.interop.formats import _dcp, _safetensors, _torch
from fnopt.interop.formats._files import DTYPES
from fnopt.interop.formats._read import open_tree
from fnopt.interop.formats._trees import is_array, map_leaves, plain

# For each format, the function that writes plain data at a path.
FORMATS: dict[str, Callable[[Any, Path], None]] = {
    "torch": _torch.save,
    "dcp": _dcp.save,
    "safetensors": _safetensors.save,
}
FILE = Kind("file", False, lambda taken: taken.path.is_file())
_WEIGHTS = "{}.safetensors", "{}-*-of-*.safetensors", "{}.safetensors.index.json"
_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300  # JSON needs at most 12 bytes for a character.


def folder_kind(noun: str, is_one: Callable[[Path], bool], written: Sequence[str]) -> Kind:
    """Returns a kind of folder, of which an overwrite replaces the files that match `written`."""

    def written_files(_: object, files: set[str]) -> set[str]:
        return {name for name in files if any(fnmatchcase(name, x) for x in written)}

    return Kind(noun, True, lambda taken: is_one(taken.path), written_files=written_files)


_DCP = folder_kind("DCP folder", _dcp.is_dcp, ("*.distcp", "*.metadata"))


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
        path: The file to write, or the folder for DCP. For safetensors it may be a model's
            folder, which gets the weights for `from_pretrained` and keeps its other files. A
            folder with an `adapter_config.json` gets them as PEFT's adapter.
        tree: A pytree of arrays, numbers, strings and bytes. For safetensors, only arrays.
        format: For `torch.load`, `torch.distributed.checkpoint.load` or safetensors. By
            default, `"safetensors"` for a path with that suffix, and otherwise `"torch"`.
        overwrite: Whether to replace a file, a DCP checkpoint or a folder's weights at `path`.
        max_shard_size: Bytes, or a size such as `"5GB"`. Makes `path` a model's folder, with
            safetensors files of at most this size and their index.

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
        max_bytes = math.inf if max_shard_size is None else _byte_count(max_shard_size)
        tree, location = plain(tree), on_disk(path)
        map_leaves(_check_leaf, tree)
        _check_order(tree)

        is_folder = max_shard_size is not None or str(path).endswith("/")
        kind, save = _DCP if format == "dcp" else FILE, FORMATS[format]
        folder = location.current().path
        if format == "safetensors" and (is_folder or folder.is_dir()):
            # PEFT loads an adapter only from a single file.
            is_adapter = (folder / "adapter_config.json").is_file()
            stem, most = ("adapter_model", math.inf) if is_adapter else ("model", max_bytes)
            save = functools.partial(_safetensors.save_shards, max_bytes=most, stem=stem)
            weights = [pattern.format(stem) for pattern in _WEIGHTS]
            kind = folder_kind("folder of one model", _is_model, weights)
            overwrite |= not any(any(folder.glob(pattern)) for pattern in weights)

        def publish(tree: Any) -> None:
            with location.stage(kind, overwrite=overwrite) as draft:
                save(tree, draft.path)
                with naming("It could not be read again"):
                    open_tree(draft.path)
                draft.publish()

        if _is_spread(tree):
            on_first_process(publish, tree)
        else:
            publish(tree)


def _is_model(folder: Path) -> bool:
    """A folder with subfolders, such as a run's output, is too much to copy and replace."""
    marks = "config.json", "adapter_config.json", *(name.format("model") for name in _WEIGHTS)
    has_subfolders = any(path.is_dir() for path in folder.glob("[!.]*"))
    return not has_subfolders and any(any(folder.glob(pattern)) for pattern in marks)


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
        if leaf.dtype.name not in DTYPES:
            raise ValueError(f"{name!r} is {leaf.dtype}, which PyTorch lacks.")
    elif leaf is not None and type(leaf) not in (bool, int, float, complex, str, bytes):
        raise ValueError(
            f"{name!r} is a {type(leaf).__name__}, not a NumPy or JAX array of numbers, a number "
            "or a string. For a PRNG key, write `jax.random.key_data(key)`."
        )


def _check_order(node: Any) -> None:
    """Refuses a state dict that is still in fnopt's order. Only fnopt's groups have a `count`."""
    match node:
        case {"state": _, "param_groups": [{"count": _, "params": [str(), *_]}, *_]}:
            raise ValueError(
                "This optimizer state dict is in fnopt's order, and PyTorch would pair it with "
                "its parameters by position. Pass it through `ParamMap.optimizer_to_torch`."
            )
        case dict() | list() | tuple():
            for child in node.values() if isinstance(node, dict) else node:
                _check_order(child)


def on_first_process(work: Callable[[Any], None], tree: Any) -> None:
    """Calls `work(tree)` on process 0, with each JAX array replaced by a lazy one.

    Every process must call this. Only process 0 knows which chunk it needs next, so it announces
    each one, and the others help to gather it. A last message tells them that `work` has
    returned, or carries its error, which they raise too.
    """
    arrays: list[jax.Array] = []
    lazy: dict[int, LazyArray] = {}

    def fill(number: int, chunk: Chunk, out: np.ndarray) -> None:
        if not arrays[number].is_fully_addressable:
            _broadcast({"array": number, "chunk": chunk})
        out[...] = _gather(arrays[number], chunk)

    def deferred(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        # Each name counts, since processes may differ in which arrays are one object.
        arrays.append(leaf)
        read = functools.partial(fill, len(arrays) - 1)
        return lazy.setdefault(id(leaf), LazyArray(leaf.shape, leaf.dtype, read))

    tree = map_leaves(deferred, tree)
    if jax.process_index() > 0:
        return _help_to_gather(arrays)
    try:
        work(tree)
    except BaseException as error:
        number = getattr(error, "errno", None if isinstance(error, ValueError) else errno.ECANCELED)
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        _broadcast({"errno": number, "error": f"On process 0: {text[:_ERROR_CHARACTERS]}"})
        raise
    _broadcast({})
    return None


def _help_to_gather(arrays: list[jax.Array]) -> None:
    while "array" in (message := _broadcast({})):
        _gather(arrays[message["array"]], Chunk(*map(tuple, message["chunk"])))
    if message.get("errno"):
        raise OSError(message["errno"], message["error"])
    if message:
        raise ValueError(message["error"])


def _broadcast(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the first process's message."""
    if jax.process_count() == 1:
        return message
    sent = np.frombuffer(json.dumps(message).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return json.loads(summed_over_processes(sent * (jax.process_index() == 0)).tobytes())


def _gather(array: jax.Array, chunk: Chunk) -> np.ndarray:
    """Brings one chunk to the host, such as one layer of a stack.

    A slice of the global array would gather all of it on each device first. So each shard is
    cut on its own device, to a window of a common size that covers its part of the chunk.
    """
    if chunk == whole(array.shape):
        return to_host(array)
    shard_shape = np.array(array.sharding.shard_shape(array.shape))
    sizes = np.minimum(shard_shape, chunk.sizes)

    def window(shard: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Where a shard begins, and where its window begins within it."""
        origin = np.array(shard.offsets)
        return origin, np.clip(chunk.offsets - origin, 0, shard_shape - sizes)

    def at(offsets: np.ndarray) -> Chunk:
        return Chunk(tuple(offsets.tolist()), tuple(sizes.tolist()))

    # An offloaded array cannot be cut in the host's memory.
    memory = array.addressable_shards[0].device.default_memory().kind
    cuts = []
    with jax.set_mesh(None):
        for local in array.addressable_shards:
            data = jax.device_put(local.data, local.data.sharding.with_memory_kind(memory))
            cuts.append(_slice(data, *at(window(from_slices(local.index, array.shape))[1])))
    shape = tuple((array.shape // shard_shape * sizes).tolist())
    sharding = array.sharding.with_memory_kind(memory)
    windows = to_host(jax.make_array_from_single_device_arrays(shape, sharding, cuts))
    out = np.empty(chunk.sizes, array.dtype)
    indices = array.sharding.devices_indices_map(array.shape).values()
    for shard in {from_slices(index, array.shape) for index in indices}:
        origin, start = window(shard)
        if min((part := intersect(at(origin + start), chunk)).sizes) > 0:
            own = windows[slices(at(origin // shard_shape * sizes), whole(windows.shape))]
            out[slices(part, chunk)] = own[slices(part, at(origin + start))]
    return out


_slice = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def _is_spread(tree: Any) -> bool:
    """Whether some array in plain data is split over several processes."""
    leaves: list[Any] = []
    map_leaves(lambda _, leaf: leaves.append(leaf), tree)
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return not all(x.is_fully_addressable or x.is_fully_replicated for x in arrays)
