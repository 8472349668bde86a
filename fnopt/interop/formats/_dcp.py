"""A folder of `torch.distributed.checkpoint`.

`.metadata` is a pickle that lists each tensor's chunks, and where each chunk or other value
is stored. Each of those is a whole `torch.save` file within one of the `.distcp` files.
"""

import collections
import functools
import itertools
import math
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import decoding
from fnopt._common.lazy import LazyArray, verify
from fnopt._common.names import listing
from fnopt._common.paths import MAX_DEPTH, Level, nest
from fnopt._common.tiling import Chunk, coverage_faults, intersect
from fnopt.interop.formats import _files, _pickle, _torch
from fnopt.interop.formats._files import Span, checked_sizes, open_inside
from fnopt.interop.formats._pickle import SAFE_MAKERS, Call, Placeholder, build
from fnopt.interop.formats._trees import is_array

METADATA = ".metadata"
_DATA = "__0_0.distcp"
# DCP saves nothing of an empty dict, so a list may lack some positions.
_MAX_GAPS = 1000


def is_dcp(folder: Path) -> bool:
    """Whether a folder has DCP's metadata: one file, or one for each rank."""
    return (folder / METADATA).is_file() or any(folder.glob(f"__*{METADATA}"))


def load(folder: Path) -> Any:
    """Returns the state dict that was saved, with its tensors still on disk."""
    # With `use_collectives=False`, each rank lists its own chunks and its own copy of the rest.
    ranks = 0 if (folder / METADATA).exists() else len(list(folder.glob(f"__*{METADATA}")))
    entries: dict[str, list[Any]] = {}
    paths: dict[str, Any] = {}
    spans: dict[tuple[str, Any], Span] = {}
    steps = set()
    for file in [f"__{rank}{METADATA}" for rank in range(ranks)] or [METADATA]:
        with decoding(file):
            # Its classes stay placeholders, whose `state` has their fields.
            metadata = build(_torch.parse(open_inside(folder, file)), SAFE_MAKERS).state
        found = _spans(folder, metadata["storage_data"])
        # One of the optimizer's counts shows which step this rank's files are from.
        counts = (span for (name, _), span in found.items() if ranks and name.endswith(".step"))
        steps |= {np.asarray(_torch.load(span)).item() for span in itertools.islice(counts, 1)}
        spans |= {key: span for key, span in found.items() if key not in spans}
        paths |= metadata.get("planner_data") or {}
        for name, entry in metadata["state_dict_metadata"].items():
            entries.setdefault(name, []).append(entry)
    if len(steps) > 1:
        raise ValueError(f"Its ranks' files are from different steps: {listing(steps)}.")
    values = {}
    for name, listed in entries.items():
        with decoding(f"{name!r}, in the files of {ranks} ranks" if ranks else repr(name)):
            if listed[0].name.endswith(".BytesStorageMetadata"):
                values[name] = _torch.load(spans[name, None])
            else:
                chunks = [chunk for entry in listed for chunk in entry.state["chunks"]]
                values[name] = _tensor(name, listed[0].state | {"chunks": chunks}, spans)
    return _nested(values, paths)


def _spans(folder: Path, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Span]:
    """Where each item lies, by its name and its offsets."""
    open_file = functools.cache(functools.partial(open_inside, folder))
    used: collections.Counter[str] = collections.Counter()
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
    dtype = _files.dtype_from_torch(properties["dtype" if isinstance(properties, dict) else 0])
    shape = _files.checked_shape(fields["size"], dtype)
    places = ((chunk.state["offsets"], chunk.state["sizes"]) for chunk in fields["chunks"])
    listed = dict.fromkeys(Chunk(*map(checked_sizes, place)) for place in places)
    boxes = [box for box in listed if all(box.sizes)]
    if faults := coverage_faults(shape, boxes):
        raise ValueError(f"It {faults[0]}.")
    overheads = [spans[name, x.offsets].size - math.prod(x.sizes) * dtype.itemsize for x in boxes]
    if min(overheads, default=0) < 0:
        raise ValueError("It is damaged: a chunk is larger than the bytes that hold it.")
    if 0 in overheads:  # A `torch.save` file has a header, so this chunk is not one.
        raise ValueError("It was saved with `SerializationFormat.SAFETENSORS`. Use the default.")

    @functools.cache
    def opened(box: Chunk) -> LazyArray:
        span = spans[name, box.offsets]
        with decoding(f"Cannot read {name!r} from {span.path}"):
            saved = _torch.load(span)
            if (saved.shape, saved.dtype) != (box.sizes, dtype):
                raise ValueError(f"A chunk is not the tensor that {METADATA} lists.")
        return saved

    def fill(wanted: Chunk, out: np.ndarray) -> None:
        for box in boxes:
            # Most chunks are other processes', and their files are never opened.
            if min(intersect(box, wanted).sizes, default=1) > 0:
                opened(box).fill_overlap(box.offsets, wanted, out)

    def check(box: Chunk) -> None:
        verify([opened(box)])

    return LazyArray(shape, dtype, fill, tuple(functools.partial(check, box) for box in boxes))


def _nested(values: dict[str, Any], paths: dict[str, tuple[Any, ...]]) -> Any:
    """Nests `values` by their paths, in the order in which the state dict had them."""

    def levels(path: tuple[Any, ...]) -> tuple[Level, ...]:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"It is nested past the limit of {MAX_DEPTH} levels.")
        if not all(isinstance(key, str) or 0 <= key < len(values) + _MAX_GAPS for key in path):
            raise ValueError("It is damaged: a position in a list is out of range.")
        return tuple(Level("dict" if isinstance(key, str) else "list", key) for key in path)

    names = (name for name in paths | values if name in values)
    return _as_optimizers(nest((levels(paths.get(n, (n,))), values[n]) for n in names))


def _as_optimizers(node: Any) -> Any:
    """Gives each optimizer's state dict its usual form, as DCP makes strings of its keys."""
    if not isinstance(node, dict):
        return list(map(_as_optimizers, node)) if isinstance(node, list) else node
    node = {key: _as_optimizers(child) for key, child in node.items()}
    if is_flattened(node):
        return nest_optimizer(node)
    groups = node.get("param_groups")
    if node.keys() <= {"state", "param_groups"} and isinstance(groups, list):
        listed = (group.get("params", ()) for group in groups if isinstance(group, dict))
        keys = {str(key): key for params in listed for key in params}
        state = {keys.get(key, key): entry for key, entry in node.get("state", {}).items()}
        return {"state": state, "param_groups": groups}
    return node


def is_flattened(node: Any) -> bool:
    """Whether `node` is an optimizer's state dict under `flatten_optimizer_state_dict`.

    The keys of such a dict are "state.<name>.<field>" and "param_groups.<name>.<setting>".
    """
    if not isinstance(node, Mapping):
        return False
    sections = {str(key).partition(".")[:2] for key in node}
    return sections - {("state", ".")} == {("param_groups", ".")}


def nest_optimizer(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a flattened state dict in the usual form. Equal settings make one group."""
    sections: dict[str, Any] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        sections[section].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in sections["param_groups"].items():
        values = {k: np.asarray(v).tolist() if is_array(v) else v for k, v in settings.items()}
        groups.setdefault(repr(values), {**settings, "params": []})["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}


def flatten_optimizer(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Reverses `nest_optimizer`."""
    settings = {name: group for group in nested["param_groups"] for name in group["params"]}
    return {
        f"{section}.{name}.{field}": value
        for section, entries in (("state", nested["state"]), ("param_groups", settings))
        for name, entry in entries.items()
        for field, value in entry.items()
        if field != "params"
    }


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
    return Call(f"torch.distributed.checkpoint.{cls}", (), fields, call_opcode=pickle.NEWOBJ)
