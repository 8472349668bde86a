"""Reads a checkpoint that plain Orbax wrote."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorstore as ts

from fnopt._common import optimizer_state, paths
from fnopt._common.errors import DamageError, naming
from fnopt._common.names import flatten, listing
from fnopt._common.optimizer_state import vector_names
from fnopt._common.tiling import Chunk, Grid, Shape, slices, whole
from fnopt._storage import Location
from fnopt.checkpoint.entries import ArrayMetadata, Entry, ValueMetadata
from fnopt.checkpoint.format import _folder, _manifest, _store

_EMPTY_TYPES = _manifest.EMPTY_TYPES | {"NamedTuple": tuple}
# The handlers that always write files. Another may leave its item empty.
_KNOWN_HANDLER = re.compile(r"(PyTree|Standard|Json)(Checkpoint)?Handler$|^fnopt\.")


class OrbaxSource:
    """An Orbax pytree, in Zarr version 2 or 3, with or without OCDBT. It has no checksums."""

    def __init__(self, folder: Location) -> None:
        self.entries: dict[str, Entry] = {}
        self.cells: dict[str, Shape] = {}
        self._arrays: dict[str, ts.TensorStore] = {}
        self.is_remote, self._wait = folder.is_remote, folder.wait
        try:
            self._index(folder)
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise DamageError(f"Orbax's metadata is malformed: {error!r}.") from error

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits for its values."""
        array = self._arrays[name]
        future = array[slices(box, whole(array.shape))].read()
        return lambda: self._wait(future)

    def _index(self, folder: Location) -> None:
        tree = _read_json(folder, _manifest.TREE)
        tree.setdefault("use_ocdbt", _folder.read(folder, _store.INDEX) is not None)
        leaves = {
            tuple(map(_level, leaf["key_metadata"])): leaf["value_metadata"]
            for leaf in tree["tree_metadata"].values()
        }
        context = _store.new_context(folder)
        opening = {
            path: _open_array(folder, paths.name_of(path), tree, context)
            for path, leaf in leaves.items()
            if not leaf["skip_deserialize"] and leaf["value_type"] != "string"
        }
        has_strings = any(leaf["value_type"] == "string" for leaf in leaves.values())
        strings = _read_json(folder, _manifest.STRINGS) if has_strings else {}
        arrays = {}
        for path, future in opening.items():
            with naming(repr(paths.name_of(path))):
                arrays[path] = self._wait(future)
        vectors, prngs = _vector_names(arrays), _prng_names(folder)
        coded = optimizer_state.coded_names({paths.name_of(path): x for path, x in arrays.items()})

        for path, leaf in leaves.items():
            name, kind = paths.name_of(path), leaf["value_type"]
            if name in self.entries:
                raise ValueError(f"Two leaves have the name {name!r}, and Orbax kept only one.")
            if kind == "string":
                self.entries[name] = ValueMetadata(strings[name], path)
            elif kind in _EMPTY_TYPES:
                self.entries[name] = ValueMetadata(_EMPTY_TYPES[kind](), path)
            elif path not in arrays:
                raise ValueError(
                    f"{name!r} is in Orbax's old msgpack format. Save it anew with Orbax."
                )
            elif kind == "scalar":
                self.entries[name] = ValueMetadata(self._wait(arrays[path].read()).item(), path)
            else:
                array = self._arrays[name] = arrays[path]
                shape, layout = array.shape, array.chunk_layout
                self.cells[name] = layout.read_chunk.shape or ()
                self.entries[name] = ArrayMetadata(
                    shape,
                    array.dtype.numpy_dtype,
                    Grid(shape, tuple(map(min, shape, layout.write_chunk.shape or ()))),
                    path=path,
                    prng=prngs.get(name),
                    elements=vectors.get(name),
                    encoding=optimizer_state.CODE_NAME if name in coded else None,
                )


def orbax_metrics(folder: Location) -> dict[str, float]:
    """The numbers among the metrics that Orbax saved with a step. It may have saved none."""
    try:
        found = flatten(json.loads(_folder.read(folder, _manifest.METRICS) or b"{}"))
    except (RecursionError, ValueError):
        return {}
    return {name: float(x) for name, x in found.items() if isinstance(x, int | float)}


def find_items(folder: Location) -> dict[str, list[str]]:
    """The items of a folder without a manifest, each with its files. A lone tree is the item ""."""
    if _folder.expects_manifest(folder):
        raise DamageError(f"{_manifest.FILE} is missing.")
    if _manifest.TREE in (children := folder.children()):
        return {"": children}
    contents = _folder.contents(folder)
    if _folder.condition(folder) == "finished":
        for name, names in {"": children, **contents}.items():
            if _manifest.FILE not in names and _folder.has_lost_its_tree(folder / name, names):
                file = f"{name}/{_manifest.TREE}".lstrip("/")
                raise DamageError(f"It has array data, but {file} is missing or damaged.")
    inner = [name for name in children if _folder.is_checkpoint(folder / name)]
    if _folder.is_checkpoint(folder):
        items = {}
        for name, handler in (_folder.item_handlers(folder) or dict.fromkeys(inner, "")).items():
            if name == "metrics":
                continue
            if {*contents.get(name, ())} - {_manifest.COMMITTED}:
                items[name] = contents[name]
            elif name not in contents or _KNOWN_HANDLER.search(handler):
                raise DamageError(
                    f"Its item {name!r} is missing. Any other item still loads from its own folder."
                )
        if items:
            return items
    if inner and all(map(str.isdecimal, inner)):
        raise ValueError(
            f"It is a run. Name one of its steps, such as {folder / max(inner, key=int)}."
        )
    if inner:
        raise ValueError(f"It is no single checkpoint. Name one of its folders: {listing(inner)}.")
    raise ValueError(f"It is no checkpoint: it has neither {_manifest.FILE} nor {_manifest.TREE}.")


def json_entries(folder: Location, files: list[str]) -> dict[str, Entry] | None:
    """The values in an item of one of Orbax's JSON handlers, or `None` if it is another item."""
    for file in {"metadata", "data.json"}.intersection(files):
        flat = paths.flatten(_read_json(folder, file))
        return {name: ValueMetadata(value, path) for name, (path, value) in flat.items()}
    return None


def _open_array(
    folder: Location, name: str, tree: dict[str, Any], context: ts.Context
) -> ts.Future:
    store: dict[str, Any] = (folder / name).kvstore()
    if tree["use_ocdbt"]:
        store = _store.spec(folder, path=name)
    spec = {
        "driver": "zarr3" if tree.get("use_zarr3") else "zarr",
        "kvstore": store,
        "fill_missing_data_reads": not tree.get("store_array_data_equal_to_fill_value"),
    }
    return ts.open(spec, read=True, context=context)


def _vector_names(arrays: dict[paths.LeafPath, ts.TensorStore]) -> dict[str, tuple[str, ...]]:
    """Also finds the vectors among NNX variables, to whose paths Orbax adds `value`."""
    variables = [(path[:-1], x) for path, x in arrays.items() if path[-1:] == (("dict", "value"),)]
    return vector_names(paths.nest(arrays.items())) | {
        f"{name}.value": tuple(f"{element}.value" for element in elements)
        for name, elements in vector_names(paths.nest(variables)).items()
    }


def _prng_names(folder: Location) -> dict[str, str]:
    names = {}
    folder /= "array_metadatas"
    for file in (name for name in folder.children() if name.startswith("process_")):
        for record in _read_json(folder, file)["array_metadatas"]:
            array = record["array_metadata"]
            if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
                names[array["param_name"]] = impl
    return names


def _level(key: dict[str, Any]) -> paths.Level:
    if key["key_type"] == _manifest.SEQUENCE_KEY:
        return paths.Level("list", int(key["key"]))
    return paths.Level("dict", key["key"])


def _read_json(folder: Location, name: str) -> Any:
    if (content := _folder.read(folder, name)) is None:
        raise DamageError(f"{name} is missing.")
    try:
        return json.loads(content)
    except ValueError as error:
        raise DamageError(f"{name} is damaged: {error}") from error
