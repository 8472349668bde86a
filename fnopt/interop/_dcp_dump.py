"""Writes a folder that `torch.distributed.checkpoint.load` reads on any number of ranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnopt.interop import _pickle, _torch_file
from fnopt.interop._dcp_load import METADATA
from fnopt.interop._pickle import Placeholder
from fnopt.interop._trees import is_array

_DATA = "__0_0.distcp"


def dump(tree: Any, folder: Path) -> None:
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
            _torch_file.dump(value, file)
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
