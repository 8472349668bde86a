"""The files from which Orbax learns the structure of the tree."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fnopt._common.tiling import Shape, whole
from fnopt.checkpoint.entries import ArrayMetadata, Entry
from fnopt.checkpoint.format import _cells

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
COMMITTED = "commit_success.txt"

SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY_TYPES: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}

# What Orbax records for a pytree. To ask it would cost every save the import of Orbax.
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_TYPE_NAMES = {str: "string"} | {kind: name for name, kind in EMPTY_TYPES.items()}


def store_values(
    entries: Mapping[str, Entry], cells: Mapping[str, Shape]
) -> Iterator[tuple[str, bytes]]:
    """Yields what Orbax needs in the store beside the cells: headers, and Python numbers."""
    for name, entry in entries.items():
        if isinstance(entry, ArrayMetadata):
            yield _cells.header_key(name), _cells.header(entry.shape, entry.dtype, cells[name])
        elif _is_scalar(entry.value):
            scalar = np.asarray(entry.value)
            yield _cells.header_key(name), _cells.header((), scalar.dtype, ())
            yield _cells.cell_key(name, whole(()), ()), _cells.encode(scalar, scalar.dtype, ())


def tree_files(entries: Mapping[str, Entry]) -> dict[str, bytes]:
    """Describes the tree to Orbax, which sees `None` for a value that it has no type for."""
    tree, strings = {}, {}
    for name, entry in entries.items():
        kind = _type_name(entry)
        keys = [
            {"key": str(key), "key_type": DICT_KEY if container == "dict" else SEQUENCE_KEY}
            for container, key in entry.path
        ]
        tree[str(tuple(key["key"] for key in keys))] = {
            "key_metadata": keys,
            "value_metadata": {"value_type": kind, "skip_deserialize": kind in EMPTY_TYPES},
        }
        if not isinstance(entry, ArrayMetadata) and kind == "string":
            strings[name] = entry.value
    # With the last of these, Orbax reports a missing cell and does not fill it in.
    options = {"use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    contents = {TREE: {"tree_metadata": tree, **options}, STRINGS: strings}
    return {name: json.dumps(fields).encode() for name, fields in contents.items()}


def commit_files(time_ns: int) -> dict[str, bytes]:
    """Orbax's marks of a finished checkpoint."""
    step = {
        "item_handlers": _HANDLER,
        "commit_timestamp_nsecs": time_ns,
        # Keeps a checkpoint that lost its manifest from passing for one of plain Orbax.
        "custom_metadata": {"fnopt": True},
    }
    return {STEP: json.dumps(step).encode(), COMMITTED: b""}


def _type_name(entry: Entry) -> str:
    # As "jax.Array", Orbax would want the devices of the save back.
    if isinstance(entry, ArrayMetadata):
        return "np.ndarray"
    return "scalar" if _is_scalar(entry.value) else _TYPE_NAMES.get(type(entry.value), "None")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)
