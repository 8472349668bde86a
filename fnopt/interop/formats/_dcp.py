"""A folder of `torch.distributed.checkpoint`.

`.metadata` is a pickle that lists each tensor's chunks, and where each chunk or other value
lies. What lies there is a whole `torch.save` file.
"""

import collections
import functools
import math
import operator
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import decoding
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape, intersect, slices
from fnopt.interop.formats import _dtypes, _pickle, _torch, flattened
from fnopt.interop.formats._files import Span, checked_shape, inside, naturals
from fnopt.interop.formats._objects import MAX_DEPTH, PLAIN, build
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._trees import is_array

METADATA = ".metadata"
_DATA = "__0_0.distcp"
# DCP saves nothing of an empty dict, so a list may lack some positions.
_MAX_GAPS = 1000


def load(folder: Path) -> Any:
    """Returns the state dict that was saved, with its tensors still on disk."""
    with decoding(METADATA):
        # Its classes stay placeholders, whose `state` has their fields.
        metadata = build(_torch.parse(inside(folder, METADATA)), PLAIN).state
    spans = _spans(folder, metadata["storage_data"])
    values = {}
    for name, entry in metadata["state_dict_metadata"].items():
        with decoding(repr(name)):
            if entry.name.endswith(".BytesStorageMetadata"):
                values[name] = _torch.load(spans[name, None])
            else:
                values[name] = _tensor(name, entry.state, spans)
    return _restore(values, metadata.get("planner_data") or {})


def _spans(folder: Path, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Span]:
    """Where each item lies, by its name and its offsets."""
    open_file = functools.cache(functools.partial(inside, folder))
    used: dict[str, int] = collections.defaultdict(int)
    spans = {}
    for index, info in storage_data.items():
        name, offset, length = (info.state[key] for key in ("relative_path", "offset", "length"))
        with decoding(repr(name)):
            if transforms := info.state.get("transform_descriptors"):
                raise ValueError(f"It is encoded with {transforms!r}, which is not supported.")
            file = open_file(name)
            spans[index.state["fqn"], index.state.get("offset")] = file.part(offset, length)
            used[name] += length
            if used[name] > file.size:
                raise ValueError("It is damaged: its items overlap.")
    return spans


def _tensor(name: str, fields: dict[str, Any], spans: dict[tuple[str, Any], Span]) -> LazyArray:
    properties = fields["properties"].state
    dtype = _dtypes.from_torch(properties["dtype" if isinstance(properties, dict) else 0])
    shape = checked_shape(fields["size"], dtype)
    states = (chunk.state for chunk in fields["chunks"])
    boxes = [Chunk(naturals(state["offsets"]), naturals(state["sizes"])) for state in states]
    chunks = [(box, spans[name, box.offsets]) for box in boxes if all(box.sizes)]
    if not _cover_once([box for box, _ in chunks], shape):
        raise ValueError(f"Its chunks overlap, leave a gap or exceed its shape {shape}.")
    overheads = [span.size - math.prod(box.sizes) * dtype.itemsize for box, span in chunks]
    if min(overheads, default=0) < 0:
        raise ValueError("It is damaged: a chunk is larger than the bytes that hold it.")
    if 0 in overheads:  # The only trace of that format: a `torch.save` file has a header.
        raise ValueError("It was saved with `SerializationFormat.SAFETENSORS`. Use the default.")

    def fill(wanted: Chunk, out: np.ndarray) -> None:
        for box, span in chunks:
            part = intersect(box, wanted)
            if min(part.sizes, default=1) > 0:
                with decoding(f"Cannot read {name!r} from {span.path}"):
                    saved = _open_chunk(span, box.sizes, dtype)
                offsets = tuple(map(operator.sub, part.offsets, box.offsets))
                saved.fill(Chunk(offsets, part.sizes), out[slices(part, wanted)])

    return LazyArray(shape, dtype, fill)


def _cover_once(chunks: list[Chunk], shape: Shape) -> bool:
    """Whether the chunks tile the array, in time that is linear in their number.

    Volumes that add up prove little. But give every edge a random coordinate, and they
    still add up only for a true tiling, save for a chance of about 2**-60.
    """
    draw = functools.partial(random.Random(0).getrandbits, 64)
    moved: dict[tuple[int, int], int] = collections.defaultdict(draw)

    def volume(offsets: Shape, sizes: Shape) -> int:
        axes = zip(range(len(shape)), offsets, sizes, strict=True)
        return math.prod(moved[axis, i + size] - moved[axis, i] for axis, i, size in axes)

    return sum(volume(c.offsets, c.sizes) for c in chunks) == volume((0,) * len(shape), shape)


def _open_chunk(span: Span, shape: Shape, dtype: np.dtype) -> LazyArray:
    chunk = _torch.load(span)
    if not isinstance(chunk, LazyArray) or (chunk.shape, chunk.dtype) != (shape, dtype):
        raise ValueError(f"A chunk is not the {dtype}{list(shape)} that {METADATA} lists.")
    return chunk


def _restore(values: dict[str, Any], paths: dict[str, tuple[Any, ...]]) -> Any:
    """Nests `values` by their paths, in the order in which the state dict had them."""
    leaves = [(paths.get(name, (name,)), values[name]) for name in paths | values if name in values]
    if any(len(path) > MAX_DEPTH for path, _ in leaves):
        raise ValueError(f"It is nested past the limit of {MAX_DEPTH} levels.")
    return _nest(leaves)


def _nest(leaves: list[tuple[tuple[Any, ...], Any]]) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    branches = collections.defaultdict(list)
    for path, value in leaves:
        branches[path[0]].append((path[1:], value))
    children = {key: _nest(branch) for key, branch in branches.items()}
    if all(isinstance(key, str) for key in children):
        return _as_optimizer(children)
    if not 0 <= min(children) <= max(children) < len(children) + _MAX_GAPS:
        raise ValueError("It is damaged: a position in a list is out of range.")
    return [children.get(i) for i in range(max(children) + 1)]


def _as_optimizer(node: dict[str, Any]) -> dict[str, Any]:
    """Gives an optimizer's state dict its usual form. Any other dict is returned as it is."""
    if flattened.is_flattened(node):
        return flattened.nest(node)
    groups = node.get("param_groups")
    if node.keys() <= {"state", "param_groups"} and isinstance(groups, list):
        listed = (group.get("params", ()) for group in groups if isinstance(group, dict))
        keys = {str(key): key for params in listed for key in params}
        state = {keys.get(key, key): entry for key, entry in node.get("state", {}).items()}
        return {"state": state, "param_groups": groups}
    return node


def save(tree: Any, folder: Path) -> None:
    """Writes a dict of plain data as one rank would, with each tensor in one chunk."""
    if not isinstance(tree, dict):
        raise ValueError(f"DCP holds a dict, but this is a {type(tree).__name__}.")
    paths: dict[str, tuple[Any, ...]] = {}
    entries, places = {}, {}
    with (folder / _DATA).open("wb") as file:
        for path, value in _items(tree, ()):
            name, start = ".".join(map(str, path)), file.tell()
            if name in paths:
                raise ValueError(f"Two leaves have the name {name!r}: {paths[name]} and {path}.")
            _torch.dump(value, file)
            entries[name], index = _describe(name, value)
            paths[name] = path
            place = {"relative_path": _DATA, "offset": start, "length": file.tell() - start}
            places[index] = _record("filesystem._StorageInfo", **place)
    fields = {"state_dict_metadata": entries, "planner_data": paths, "storage_data": places}
    metadata = _record("metadata.Metadata", **fields, version="1.0.0")
    (folder / METADATA).write_bytes(_pickle.dumps(metadata))


def _items(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Flattens as DCP flattens the template that it loads into, or the names would differ."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _items(child, (*path, str(key)))
    elif isinstance(node, list) and _is_split(node):
        for i, child in enumerate(node):
            yield from _items(child, (*path, i))
    else:
        yield path, node


def _is_split(node: Any) -> bool:
    if isinstance(node, list):
        return any(map(_is_split, node))
    return isinstance(node, dict) or is_array(node)


def _describe(name: str, value: Any) -> tuple[Placeholder, Placeholder]:
    """An item's entry in the metadata, and the key under which its place is listed."""
    if not is_array(value):
        return _record("metadata.BytesStorageMetadata"), _record("metadata.MetadataIndex", fqn=name)
    size = Placeholder("torch.Size", (tuple(value.shape),))
    origin = Placeholder("torch.Size", ((0,) * len(value.shape),))
    properties = _record("metadata.TensorProperties")
    contiguous = Placeholder("torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING", (0,))
    layout = Placeholder("torch.serialization._get_layout", ("torch.strided",))
    properties.state = Placeholder(f"torch.{value.dtype.name}"), layout, False, contiguous, False
    chunk = _record("metadata.ChunkStorageMetadata", offsets=origin, sizes=size)
    return (
        _record("metadata.TensorStorageMetadata", properties=properties, size=size, chunks=[chunk]),
        _record("metadata.MetadataIndex", fqn=name, offset=origin, index=0),
    )


def _record(cls: str, **fields: Any) -> Placeholder:
    return Placeholder(f"torch.distributed.checkpoint.{cls}", (), fields)
