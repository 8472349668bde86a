"""Writes entries as JSON data and reads them back, for the manifest and between processes."""

import base64
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fnopt._common.tiling import Chunks
from fnopt.checkpoint._entries import ArrayMetadata, Entry, ValueMetadata
from fnopt.checkpoint._leaves import is_numeric
from fnopt.checkpoint._paths import MAX_DEPTH, Step, name_of

# Numbers are text, as JSON has no NaN and its readers round long integers.
_VALUES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "NoneType": (lambda _: None, lambda _: None),
    "bool": (bool, bool),
    "int": (hex, lambda text: int(text, 16)),
    "float": (repr, float),
    "complex": (repr, complex),
    "str": (str, str),
    "bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "dict": (lambda _: None, lambda _: {}),
    "list": (lambda _: None, lambda _: []),
    "tuple": (lambda _: None, lambda _: ()),
}


def encode_entries(entries: Mapping[str, Entry]) -> list[dict[str, Any]]:
    """Returns one record per entry. Its name follows from its path."""
    return [{"path": entry.path, **_encode(entry)} for entry in entries.values()]


def decode_entries(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `encode_entries`."""
    return {name_of(entry.path): entry for entry in map(_decode, records)}


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out anew each time."""
    return dtype.name


def _encode(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, ValueMetadata):
        kind = type(entry.value).__name__
        return {"type": kind, "value": _VALUES[kind][0](entry.value)}
    optional = {"prng": entry.prng, "elements": entry.elements, "same_as": entry.same_as}
    return {
        "type": "array",
        "shape": entry.shape,
        "dtype": dtype_name(entry.dtype),
        "chunks": list(entry.chunks),
        **{field: value for field, value in optional.items() if value is not None},
        **({"weak_type": True} if entry.weak_type else {}),
    }


def _decode(record: dict[str, Any]) -> Entry:
    if len(record["path"]) > MAX_DEPTH:
        raise ValueError(f"an entry is nested more than {MAX_DEPTH} levels deep")
    path = tuple(Step(*step) for step in record["path"])
    if record["type"] != "array":
        return ValueMetadata(_VALUES[record["type"]][1](record["value"]), path)
    return ArrayMetadata(
        tuple(record["shape"]),
        _dtype(record["dtype"]),
        Chunks.of(record["chunks"], len(record["shape"])),
        path=path,
        prng=record.get("prng"),
        elements=tuple(record["elements"]) if "elements" in record else None,
        same_as=record.get("same_as"),
        weak_type=record.get("weak_type") is True,
    )


@functools.cache
def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(name)
    if not is_numeric(dtype):
        raise ValueError(f"an array has the dtype {name!r}")
    return dtype
