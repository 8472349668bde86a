"""Reads a folder of `torch.distributed.checkpoint`.

`.metadata` is a pickle that lists each tensor's chunks, and where each chunk or other value
lies. What lies there is a whole `torch.save` file.
"""

import collections
import functools
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnopt._common.errors import decoding
from fnopt.interop import _dcp_structure, _dtypes, _torch_file
from fnopt.interop._files import Span, inside, naturals
from fnopt.interop._objects import PLAIN, build
from fnopt.interop._stored import Chunked, Strided, checked_shape

METADATA = ".metadata"


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: Span


def load(folder: Path) -> Any:
    """Returns the state dict that was saved, with its tensors still on disk."""
    with decoding(METADATA):
        # Its classes stay placeholders, whose `state` has their fields.
        metadata = build(_torch_file.parse(inside(folder, METADATA)), PLAIN).state
    spans = _spans(folder, metadata["storage_data"])
    values = {}
    for name, entry in metadata["state_dict_metadata"].items():
        with decoding(repr(name)):
            if entry.name.endswith(".BytesStorageMetadata"):
                values[name] = _torch_file.load(spans[name, None])
            else:
                values[name] = _tensor(name, entry.state, spans)
    return _dcp_structure.restore(values, metadata.get("planner_data") or {})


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


def _tensor(name: str, fields: dict[str, Any], spans: dict[tuple[str, Any], Span]) -> Chunked:
    properties = fields["properties"].state
    dtype = _dtypes.from_torch(properties["dtype" if isinstance(properties, dict) else 0])
    shape = checked_shape(fields["size"], dtype)
    boxes = [(naturals(c.state["offsets"]), naturals(c.state["sizes"])) for c in fields["chunks"]]
    chunks = [
        _Chunk(offsets, sizes, spans[name, offsets]) for offsets, sizes in boxes if all(sizes)
    ]
    if not _cover_once(chunks, shape):
        raise ValueError(f"Its chunks overlap, leave a gap or exceed its shape {shape}.")
    overheads = [chunk.span.size - math.prod(chunk.sizes) * dtype.itemsize for chunk in chunks]
    if min(overheads, default=0) < 0:
        raise ValueError("It is damaged: a chunk is larger than the bytes that hold it.")
    if 0 in overheads:  # The only trace of that format: a `torch.save` file has a header.
        raise ValueError("It was saved with `SerializationFormat.SAFETENSORS`. Use the default.")
    return Chunked(shape, dtype, functools.partial(_open_chunks, name, dtype, chunks))


def _cover_once(chunks: list[_Chunk], shape: tuple[int, ...]) -> bool:
    """Whether the chunks tile the array, in time that is linear in their number.

    Volumes that add up prove little. But give every edge a random coordinate, and they
    still add up only for a true tiling, save for a chance of about 2**-60.
    """
    draw = functools.partial(random.Random(0).getrandbits, 64)
    moved: dict[tuple[int, int], int] = collections.defaultdict(draw)

    def volume(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> int:
        axes = zip(range(len(shape)), offsets, sizes, strict=True)
        return math.prod(moved[axis, i + size] - moved[axis, i] for axis, i, size in axes)

    return sum(volume(c.offsets, c.sizes) for c in chunks) == volume((0,) * len(shape), shape)


def _open_chunks(
    name: str, dtype: np.dtype, chunks: list[_Chunk]
) -> Iterator[tuple[tuple[int, ...], Strided]]:
    for offsets, sizes, span in chunks:
        with decoding(f"Cannot read {name!r} from {span.path}"):
            chunk = _torch_file.load(span)
            if not isinstance(chunk, Strided) or (chunk.shape, chunk.dtype) != (sizes, dtype):
                raise ValueError(f"A chunk is not the {dtype}{list(sizes)} that {METADATA} lists.")
        yield offsets, chunk
