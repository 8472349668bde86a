"""A safetensors file: the length of a JSON header, the header, and the arrays end to end."""

import json
import math
from pathlib import Path
from typing import Any

from fnopt._common.errors import decoding
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt.interop.formats import _files
from fnopt.interop.formats._files import Span, byte_size, checked_sizes
from fnopt.interop.formats._trees import is_array, named_leaves

MAX_JSON_BYTES = 100_000_000
CODES = {name: x.safetensors for name, x in _files.DTYPES.items() if x.safetensors}
_NAMES = {code: name for name, code in CODES.items()} | {"F4": "float4_e2m1fn_x2"}
_METADATA = "__metadata__"


def load(file: Span) -> dict[str, LazyArray]:
    """Returns the arrays by name, still on disk."""
    length = int.from_bytes(file.part(0, 8).read(), "little")
    header = load_json(file.part(8, length))
    data = file.part(8 + length, file.size - 8 - length)
    arrays = {}
    for name, entry in header.items():
        if name != _METADATA:
            with decoding(repr(name)):
                arrays[name] = _array(entry, data)
    end = 0
    for start, stop in sorted(header[name]["data_offsets"] for name in arrays):
        if start != end:
            raise ValueError("It is damaged: its arrays overlap or leave a gap.")
        end = stop
    return arrays


def load_json(text: Span) -> Any:
    """Parses a header or an index that is within the limit of size."""
    if text.size > MAX_JSON_BYTES:
        raise ValueError(f"Its JSON has {text.size:,} bytes, past the limit of 100 MB.")
    return json.loads(text.read().tobytes())


def save(tree: Any, path: Path) -> None:
    """Writes a tree of arrays under their dotted names, one at a time."""
    # With the widest dtypes first, every array is aligned.
    arrays = sorted(_arrays(tree).items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    end = 0
    for name, array in arrays:
        start, end = end, end + byte_size(array)
        code = CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in arrays:
            file.write(_files.raw_bytes(array))


def save_shards(tree: Any, folder: Path, max_bytes: float, stem: str) -> None:
    """Writes the files that transformers loads. Each has at most `max_bytes`, or one array."""
    shards: list[dict[str, Any]] = [{}]
    sizes = [0]
    for name, leaf in _arrays(tree).items():
        if shards[-1] and sizes[-1] + byte_size(leaf) > max_bytes:
            shards.append({})
            sizes.append(0)
        shards[-1][name] = leaf
        sizes[-1] += byte_size(leaf)
    if len(shards) == 1:
        save(shards[0], folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        save(shard, path := folder / f"{stem}-{i:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(shard, path.name)
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _arrays(tree: Any) -> dict[str, Any]:
    """Returns the leaves by name, if a file can hold them all."""
    arrays, unfit = {}, []
    for name, leaf in named_leaves(tree):
        if name in arrays:
            raise ValueError(f"Two leaves have the name {name!r}. Rename one of the keys.")
        if is_array(leaf) and leaf.dtype.name in CODES and name != _METADATA:
            arrays[name] = leaf
        elif leaf is not None:
            unfit.append(name)
    if unfit:
        raise ValueError(
            f"safetensors cannot hold {listing(unfit)}: it takes only arrays, and no complex128. "
            "Select the weights, or choose another format."
        )
    return arrays


def _array(entry: dict[str, Any], data: Span) -> LazyArray:
    if entry["dtype"] not in _NAMES:
        raise ValueError(f"The dtype {entry['dtype']!r} is not supported.")
    dtype = _files.dtype_from_torch(_NAMES[entry["dtype"]])
    shape, (start, stop) = checked_sizes(entry["shape"]), checked_sizes(entry["data_offsets"])
    if entry["dtype"] == "F4":  # The header counts half bytes.
        shape = (*shape[:-1], shape[-1] // 2)
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"It is damaged: {dtype}{list(shape)} is not {stop - start:,} bytes.")
    return _files.strided(data.part(start, stop - start), dtype, 0, shape, _files.row_major(shape))
