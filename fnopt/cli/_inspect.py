"""`fnopt inspect`: lists what a checkpoint holds, or the steps of a run."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich import filesize
from rich.cells import cell_len

from fnopt._common.errors import DamageError
from fnopt._common.names import natural_order
from fnopt._common.tables import printable
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of, summary
from fnopt.checkpoint.run import RunFolder, SavedStep
from fnopt.cli._output import count
from fnopt.cli._sources import open_path, run_at
from fnopt.interop.runs import describe

# Entries with what remains of their paths.
_Branch = list[tuple[tuple[Any, ...], Entry]]


def run(args: argparse.Namespace) -> int:
    """Prints the entries as a tree and then a PyTorch run's progress, or the entries as JSON."""
    if steps := run_at(args.path):
        _print_steps(args.path, steps, as_json=args.json)
        return 0
    progress = [] if args.json else list(map(printable, describe(args.path)))
    try:
        with open_path(args.path) as source:
            entries = source.entries
    except (OSError, ValueError):
        if not progress:
            raise
        print(*progress, sep="\n")  # A sharded run has no one file of weights.
        return 0
    if args.json:
        print(json.dumps({name: _record(entry) for name, entry in entries.items()}, indent=2))
    else:
        print(*_table(args.path, entries), *progress, sep="\n")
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
    root = [(tuple(level.key for level in entry.path), entry) for entry in entries.values()]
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
    """Yields the label, content and size of a node, and then of each node below it."""
    children: dict[Any, _Branch] = {}
    for keys, entry in branch:
        if not keys:
            yield label, *_leaf_columns(entry)
            return
        children.setdefault(keys[0], []).append((keys[1:], entry))
    yield label, "", _size(branch)
    order = sorted(children, key=lambda key: natural_order(str(key)))
    for key in order:
        fork, line = ("└─ ", "   ") if key is order[-1] else ("├─ ", "│  ")
        yield from _rows(children[key], f"{indent}{fork}{key}", indent + line)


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


def _print_steps(title: str, run: RunFolder, *, as_json: bool) -> None:
    """Prints each step's state and metrics. It reads no array data."""
    records = run.retrying(lambda numbers: _step_records(run, numbers)) or {}
    if as_json:
        print(json.dumps(records, indent=2))
        return
    print(printable(title))
    width = len(str(max(records, default=0)))
    for number, record in records.items():
        metrics = [f"{name}={float(value):.6g}" for name, value in record["metrics"].items()]
        state = f"{record['state']}: {record['cause']}" if "cause" in record else record["state"]
        print(printable("  ".join(["", f"{number:>{width}}", state, *metrics])))
    print(count(sum(record["state"] != "unfinished" for record in records.values()), "step"))


def _step_records(run: RunFolder, numbers: list[int]) -> dict[int, dict[str, Any]]:
    records: dict[int, dict[str, Any]] = {}
    left_behind: dict[tuple[int, int], int] = {}
    for number in sorted(numbers):
        try:
            step = run.inspect(number)
        except DamageError as error:
            records[number] = {"state": "damaged", "cause": str(error), "metrics": {}}
            continue
        if step:
            records[number] = _step_record(step, left_behind.get((number, step.identity)))
            left_behind |= dict.fromkeys(step.behind.items(), number)
        elif run.condition(number) == "unfinished":
            records[number] = {"state": "unfinished", "metrics": {}}
    return records


def _step_record(step: SavedStep, left_behind_by: int | None) -> dict[str, Any]:
    # JSON has no NaN or infinity.
    metrics = {name: x if math.isfinite(x) else str(x) for name, x in step.metrics.items()}
    if left_behind_by is None:
        return {"state": "saved", "metrics": metrics}
    cause = f"step {left_behind_by} was saved after it"
    return {"state": "left behind", "cause": cause, "metrics": metrics}
