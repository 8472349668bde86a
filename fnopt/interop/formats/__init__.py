"""Reads and writes PyTorch's file formats. Nothing here knows about models or training runs.

Reading tells the formats apart by their content. Writing is atomic, from one process or a job.
"""

import errno
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from fnopt._common.errors import decoding, naming, warn
from fnopt._common.lazy import LazyArray
from fnopt._common.names import Pattern, listing
from fnopt._common.tiling import Chunk, from_slices, intersect, slices, whole
from fnopt._common.transfers import summed_over_processes, to_host
from fnopt._storage import Kind, PathLike, on_disk
from fnopt.interop.formats import _dcp, _files, _safetensors, _torch
from fnopt.interop.formats._files import DTYPES, Span, View, located, open_file, open_inside
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._trees import is_array, map_leaves, named_leaves, plain, select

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
# For each format, the function that writes plain data at a path.
FORMATS: dict[str, Callable[[Any, Path], None]] = {
    "torch": _torch.save,
    "dcp": _dcp.save,
    "safetensors": _safetensors.save,
}
FILE = Kind("file", False, lambda taken: taken.path.is_file())
# The files of a model's folder that hold its weights. The stem is "model" or "adapter_model".
_WEIGHTS = "{}.safetensors", "{}-*-of-*.safetensors", "{}.safetensors.index.json"
_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300  # JSON needs at most 12 bytes for a character.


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
        mapped = functools.cache(_files.map_file)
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
        return parse_tree(located(path))


def parse_tree(path: Path) -> Any:
    """Like `open_tree`, for a caller that names the path in errors itself."""
    if not path.is_dir():
        file = open_file(path)
        return _open_index(file) if path.suffix == ".json" else _open_data(file)
    if not (found := entry_points(path)):
        raise ValueError(
            "The folder has no .metadata, which DCP writes last, and no safetensors file. "
            "For torch.save, name the file."
        )
    if _dcp.is_dcp(path):
        return _dcp.load(path)
    if len(found) > 1:
        raise ValueError(f"The folder has {listing(p.name for p in found)}. Name one file.")
    return open_part(found[0])


def open_part(path: Path) -> Any:
    """Opens one of a checkpoint's files or subfolders. An error has only its last name."""
    with decoding(repr(path.name)):
        return parse_tree(path)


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

        arrays = (leaf for _, leaf in named_leaves(tree) if isinstance(leaf, jax.Array))
        if all(x.is_fully_addressable or x.is_fully_replicated for x in arrays):
            publish(tree)
        else:
            on_first_process(publish, tree)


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
        # Arrays are numbered by position: two that are one object here may be two elsewhere.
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
    cut on its own device. Each process has zeros for the others' parts, and their bytes are summed.
    """
    if chunk == whole(array.shape):
        return to_host(array)
    out = np.zeros(chunk.sizes, array.dtype)
    for shard in array.addressable_shards:
        box = from_slices(shard.index, array.shape)
        if shard.replica_id == 0 and min((part := intersect(box, chunk)).sizes) > 0:
            # An offloaded array cannot be cut in the host's memory.
            on_device = shard.data.sharding.with_memory_kind(shard.device.default_memory().kind)
            starts = tuple(np.subtract(part.offsets, box.offsets).tolist())
            with jax.set_mesh(None):
                cut = _slice(jax.device_put(shard.data, on_device), starts, part.sizes)
            out[slices(part, chunk)] = to_host(cut)
    if array.is_fully_addressable:
        return out
    return summed_over_processes(out.view(np.uint8)).view(array.dtype)


_slice = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
