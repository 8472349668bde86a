"""Tells the formats apart by their content, and opens any of them."""

from pathlib import Path
from typing import Any

from fnopt._common.errors import decoding
from fnopt._common.names import listing
from fnopt._storage import PathLike
from fnopt.interop import _dcp_load, _safetensors, _torch_file, _torch_legacy
from fnopt.interop._files import Span, inside, located, whole

# What stands for a folder, in order of preference.
_ENTRY_POINTS = (
    _dcp_load.METADATA,
    "*.safetensors.index.json",
    "*.safetensors",
    "*.index.json",
    "pytorch_model.bin",
)


def open_tree(path: PathLike) -> Any:
    """Returns what a checkpoint holds, with each tensor as a `Stored`."""
    with decoding(f"Cannot read {path}"):
        location = located(path)
        if not location.is_dir():
            return _open_file(whole(location))
        if not (found := entry_points(location)):
            raise ValueError(
                "The folder has no .metadata, which DCP writes last, and no safetensors file. "
                "For torch.save, name the file."
            )
        if found[0].name == _dcp_load.METADATA:
            return _dcp_load.load(location)
        if len(found) > 1:
            raise ValueError(f"The folder has {listing(p.name for p in found)}. Name one file.")
        with decoding(repr(found[0].name)):
            return _open_file(whole(found[0]))


def entry_points(folder: Path) -> list[Path]:
    """The files from which a folder could be read."""
    for pattern in _ENTRY_POINTS:
        # macOS leaves a "._" file beside each one that it copies to a foreign disk.
        if found := [path for path in folder.glob(pattern) if not path.name.startswith("._")]:
            return found
    return []


def _open_file(file: Span) -> Any:
    return _open_index(file) if file.path.suffix == ".json" else _open_data(file)


def _open_data(file: Span) -> Any:
    head = file.head(32)
    if file.path.suffix == ".distcp" or file.path.name == _dcp_load.METADATA:
        raise ValueError("It is one part of a DCP checkpoint. Name its folder.")
    if head.startswith(_torch_file.MAGIC):
        return _torch_file.load(file)
    if head[8:9] == b"{":
        return _safetensors.load(file)
    if any(magic in head for magic in _torch_legacy.MAGICS):
        return _torch_legacy.load(file)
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
                shards[shard] = _open_data(inside(file.path.parent, shard))
            if name not in shards[shard]:
                raise ValueError(f"It lacks {name!r}, which the index lists.")
            arrays[name] = shards[shard][name]
    return arrays
