"""Reads a checkpoint that plain Orbax wrote."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from fnopt._common.errors import DamageError, naming
from fnopt._common.names import listing
from fnopt._common.tiling import Chunk, Chunks, Shape, slices, tiles, whole
from fnopt._common.vectors import vector_names
from fnopt.checkpoint import _commit, _manifest, _orbax_tree, _paths, _store
from fnopt.checkpoint._entries import ArrayMetadata, Entry, ValueMetadata
from fnopt.checkpoint._store import wait

_EMPTY_TYPES = _orbax_tree.EMPTY_TYPES | {"NamedTuple": tuple}


class OrbaxSource:
    """An Orbax pytree, in Zarr version 2 or 3, with or without OCDBT. It has no checksums."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self.cells: dict[str, Shape] = {}
        self._arrays: dict[str, ts.TensorStore] = {}
        try:
            self._index(_find_tree(folder))
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"Orbax's metadata is malformed: {error!r}.") from error

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits for its values."""
        array = self._arrays[name]
        future = array[slices(box, whole(array.shape))].read()
        return lambda: wait(future)

    def _index(self, folder: Path) -> None:
        tree = _read_json(folder / _orbax_tree.TREE)
        if (folder / _orbax_tree.STEP).is_file():
            custom = _read_json(folder / _orbax_tree.STEP).get("custom_metadata") or {}
            if "fnopt" in custom:
                raise DamageError(f"{_manifest.FILE} is missing.")
        leaves = {
            tuple(map(_step, leaf["key_metadata"])): leaf["value_metadata"]
            for leaf in tree["tree_metadata"].values()
        }
        context = _store.new_context()
        opening = {
            path: _open_array(folder, _paths.name_of(path), tree, context)
            for path, leaf in leaves.items()
            if not leaf["skip_deserialize"] and leaf["value_type"] != "string"
        }
        has_strings = any(leaf["value_type"] == "string" for leaf in leaves.values())
        strings = _read_json(folder / _orbax_tree.STRINGS) if has_strings else {}
        arrays = {}
        for path, future in opening.items():
            with naming(repr(_paths.name_of(path))):
                arrays[path] = wait(future)
        vectors, prngs = _vector_names(arrays), _prng_names(folder)

        for path, leaf in leaves.items():
            name, kind = _paths.name_of(path), leaf["value_type"]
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
                self.entries[name] = ValueMetadata(wait(arrays[path].read()).item(), path)
            else:
                array = self._arrays[name] = arrays[path]
                shape, layout = array.shape, array.chunk_layout
                chunks = list(tiles(whole(shape), layout.write_chunk.shape or (), shape))
                self.cells[name] = layout.read_chunk.shape or ()
                self.entries[name] = ArrayMetadata(
                    shape,
                    array.dtype.numpy_dtype,
                    Chunks.of(chunks, len(shape)),
                    path=path,
                    prng=prngs.get(name),
                    elements=vectors.get(name),
                )


def _find_tree(folder: Path) -> Path:
    """Orbax keeps a tree in the checkpoint's folder, or in a folder per item."""
    if (folder / _orbax_tree.TREE).is_file():
        return folder
    trees = [path for path in folder.iterdir() if (path / _orbax_tree.TREE).is_file()]
    if _commit.is_checkpoint(folder) and len(trees) == 1:
        return trees[0]
    if inner := sorted(filter(_commit.is_checkpoint, folder.iterdir())):
        names = listing(path.name for path in inner)
        raise ValueError(f"It is no single checkpoint. Name one of its folders: {names}.")
    raise ValueError(
        f"It is no checkpoint: it has neither {_manifest.FILE} nor {_orbax_tree.TREE}."
    )


def _open_array(folder: Path, name: str, tree: dict[str, Any], context: ts.Context) -> ts.Future:
    store: dict[str, Any] = {"driver": "file", "path": f"{folder / name}"}
    if tree.get("use_ocdbt", (folder / _store.INDEX).exists()):
        store = _store.spec(folder, path=name)
    spec = {
        "driver": "zarr3" if tree.get("use_zarr3") else "zarr",
        "kvstore": store,
        "fill_missing_data_reads": not tree.get("store_array_data_equal_to_fill_value"),
    }
    return ts.open(spec, read=True, context=context)


def _vector_names(arrays: dict[_paths.Path, ts.TensorStore]) -> dict[str, tuple[str, ...]]:
    """Also finds the vectors among NNX variables, to whose paths Orbax adds `value`."""
    variables = [(path[:-1], x) for path, x in arrays.items() if path[-1:] == (("dict", "value"),)]
    return vector_names(_paths.nest(arrays.items())) | {
        f"{name}.value": tuple(f"{element}.value" for element in elements)
        for name, elements in vector_names(_paths.nest(variables)).items()
    }


def _prng_names(folder: Path) -> dict[str, str]:
    names = {}
    for path in folder.glob("array_metadatas/process_*"):
        for record in _read_json(path)["array_metadatas"]:
            array = record["array_metadata"]
            if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
                names[array["param_name"]] = impl
    return names


def _step(key: dict[str, Any]) -> _paths.Step:
    if key["key_type"] == _orbax_tree.SEQUENCE_KEY:
        return _paths.Step("list", int(key["key"]))
    return _paths.Step("dict", key["key"])


def _read_json(path: Path) -> Any:
    if path.stat().st_size > _manifest.MAX_BYTES:
        raise ValueError(f"{path.name} is past the limit of {_manifest.MAX_BYTES:,} bytes.")
    with naming(f"{path.name} is damaged"):
        return json.loads(path.read_bytes())
