"""`fnopt inspect`: lists what a checkpoint holds."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich import filesize
from rich.cells import cell_len

from fnopt._common.tables import printable
from fnopt.checkpoint._entries import ArrayMetadata, Entry, arrays_of, summary
from fnopt.cli._checkpoints import count, open_path

# Entries with what remains of their paths.
_Branch = list[tuple[tuple[Any, ...], Entry]]


def register(subparsers: Any) -> None:
    """Adds the command."""
    text = "Show the names, shapes, dtypes and sizes in a checkpoint, without reading its data."
    parser = subparsers.add_parser("inspect", help="list a checkpoint", description=text)
    parser.add_argument("path", help="an fnopt, Orbax, torch.save, DCP or safetensors checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON, with a record per name")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Prints the entries as a tree, or as JSON."""
    with open_path(args.path) as source:
        entries = source.entries
    if args.json:
        print(json.dumps({name: _record(entry) for name, entry in entries.items()}, indent=2))
    else:
        print(*_table(args.path, entries), sep="\n")
    return 0


def _record(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, ArrayMetadata):
        value = entry.value if _is_json(entry.value) else summary(entry)
        return {"type": type(entry.value).__name__, "value": value}
    optional = {"prng": entry.prng, "elements": entry.elements, "same_as": entry.same_as}
    return {
        "type": "array",
        "shape": entry.shape,
        "dtype": str(entry.dtype),
        "bytes": entry.nbytes,
        "chunks": len(entry.chunks),
        **{field: value for field, value in optional.items() if value is not None},
    }


def _is_json(value: Any) -> bool:
    if isinstance(value, int | float):
        return math.isfinite(value) if isinstance(value, float) else value.bit_length() <= 256
    return not isinstance(value, bytes | complex)


def _table(title: str, entries: Mapping[str, Entry]) -> Iterator[str]:
    root = [(tuple(step.key for step in entry.path), entry) for entry in entries.values()]
    rows = [tuple(map(printable, row)) for row in _rows(root, "", "")]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    yield printable(title)
    for label, content, size in rows:
        if label or content:  # The root's own row says nothing, unless it is the only leaf.
            gap = " " * (widths[0] - cell_len(label))
            yield f"{label}{gap}  {content:{widths[1]}}  {size:>{widths[2]}}".rstrip()
    arrays = len(arrays_of(entries))
    yield f"{count(arrays, 'array')}, {count(len(entries) - arrays, 'other value')}, {_size(root)}"


def _rows(branch: _Branch, label: str, indent: str) -> Iterator[tuple[str, str, str]]:
    children: dict[Any, _Branch] = {}
    for keys, entry in branch:
        if not keys:
            yield label, *_leaf_columns(entry)
            return
        children.setdefault(keys[0], []).append((keys[1:], entry))
    yield label, "", _size(branch)
    # Lengths first, so that layer_10 follows layer_9.
    order = sorted(
        children, key=lambda key: (str(key).rstrip("0123456789"), len(str(key)), str(key))
    )
    for key in order:
        fork, stem = ("└─ ", "   ") if key is order[-1] else ("├─ ", "│  ")
        yield from _rows(children[key], f"{indent}{fork}{key}", indent + stem)


def _leaf_columns(entry: Entry) -> tuple[str, str]:
    if not isinstance(entry, ArrayMetadata):
        return summary(entry), ""
    if entry.same_as is not None:
        return f"{summary(entry)} = {entry.same_as}", ""
    chunks = f" in {len(entry.chunks):,} chunks" if len(entry.chunks) > 1 else ""
    return summary(entry) + chunks, filesize.decimal(entry.nbytes)


def _size(branch: _Branch) -> str:
    arrays = [entry for _, entry in branch if isinstance(entry, ArrayMetadata)]
    return filesize.decimal(sum(array.nbytes for array in arrays if array.same_as is None))
