"""`fnopt inspect`: lists what a checkpoint holds, or the steps of a run."""

import argparse
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich import filesize
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from fnopt._common.tables import printable
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of, summary
from fnopt.cli._output import count
from fnopt.cli._sources import open_path, run_at
from fnopt.cli._steps import print_steps
from fnopt.interop.runs import describe

# Entries with what remains of their paths.
_Branch = list[tuple[tuple[Any, ...], Entry]]


def run(args: argparse.Namespace) -> int:
    """Prints the entries as a tree and then a PyTorch run's progress, or the entries as JSON."""
    if steps := run_at(args.path):
        print_steps(args.path, steps, as_json=args.json)
        return 0
    with open_path(args.path) as source:
        entries = source.entries
    if args.json:
        print(json.dumps({name: _record(entry) for name, entry in entries.items()}, indent=2))
    else:
        print(*_table(args.path, entries), *map(printable, describe(args.path)), sep="\n")
    return 0


def _record(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, ArrayMetadata):
        value = entry.value if _is_json(entry.value) else summary(entry)
        return {"type": type(entry.value).__name__, "value": value}
    optional = {key: getattr(entry, key) for key in ("prng", "elements", "same_as", "encoding")}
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
    tree, console = _NarrowTree(""), Console(file=io.StringIO(), width=2**16)
    columns = [tuple(map(printable, row)) for row in _grow(tree, root)]
    labels = ["".join(s.text for s in line) for line in console.render_lines(tree, pad=False)]
    rows = [(label, *row) for label, row in zip(labels, columns, strict=True)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    yield printable(title)
    for label, content, size in rows:
        if label or content:  # The root's own row says nothing, unless it is the only leaf.
            gap = " " * (widths[0] - cell_len(label))
            yield f"{label}{gap}  {content:{widths[1]}}  {size:>{widths[2]}}".rstrip()
    arrays = len(arrays_of(entries))
    yield f"{count(arrays, 'array')}, {count(len(entries) - arrays, 'other value')}, {_size(root)}"


class _NarrowTree(Tree):
    TREE_GUIDES = [("   ", "│  ", "├─ ", "└─ ")] * 3


def _grow(tree: Tree, branch: _Branch) -> Iterator[tuple[str, str]]:
    """Adds the branch's nodes to `tree`, and yields the content and size of each in turn."""
    children: dict[Any, _Branch] = {}
    for keys, entry in branch:
        if not keys:
            yield _leaf_columns(entry)
            return
        children.setdefault(keys[0], []).append((keys[1:], entry))
    yield "", _size(branch)
    # Lengths first, so that layer_10 follows layer_9.
    for key in sorted(children, key=lambda k: (str(k).rstrip("0123456789"), len(str(k)), str(k))):
        yield from _grow(tree.add(Text(printable(str(key)), no_wrap=True)), children[key])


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
