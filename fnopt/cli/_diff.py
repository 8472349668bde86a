"""`fnopt diff`: compares two checkpoints bit for bit, a block at a time."""

import argparse
import math
from collections.abc import Callable, Iterator

import numpy as np

from fnopt._common.errors import naming
from fnopt._common.tables import printable
from fnopt._common.tiling import tile_shape, tiles, whole
from fnopt.checkpoint.entries import (
    ArrayMetadata,
    Entry,
    arrays_of,
    comparison_key,
    is_empty_entry,
    summary,
)
from fnopt.checkpoint.format import Read, Source, read
from fnopt.cli._output import byte_progress, count
from fnopt.cli._sources import open_path

_BLOCK_ELEMENTS = 2**21


def run(args: argparse.Namespace) -> int:
    """Prints a line per name that differs, and a count."""
    with open_path(args.first) as a, open_path(args.second) as b:
        return _compare(args, a, b)


def _compare(args: argparse.Namespace, a: Source, b: Source) -> int:
    names = sorted(a.entries.keys() | b.entries.keys())
    lines = {name: _compare_entries(a.entries.get(name), b.entries.get(name)) for name in names}
    arrays = {name: array for name, array in arrays_of(a.entries).items() if not lines[name]}
    reads = [block for name, array in arrays.items() for block in _blocks(name, array, a, b)]
    pairs = zip(_values(args.first, a, reads), _values(args.second, b, reads), strict=True)
    with byte_progress("Comparing", sum(array.nbytes for array in arrays.values())) as advance:
        for name, (unequal, largest) in _compare_values(reads, pairs, advance).items():
            size = count(math.prod(arrays[name].shape), "element")
            lines[name] = f"differs in {unequal:,} of {size}, by up to {largest:.3g}"

    differences = [printable(f"{name}: {line}") for name, line in lines.items() if line]
    total = count(len(names), "name")
    verdict = f"Different in {len(differences):,} of" if differences else "Equal in"
    print(*differences, f"{verdict} {total}.", sep="\n")
    return 1 if differences else 0


def _compare_entries(a: Entry | None, b: Entry | None) -> str:
    if a is None or b is None:
        return f"only in the {'second' if a is None else 'first'}"
    # Formats differ on what holds nothing: Orbax saves an empty named tuple as `None`.
    if comparison_key(a) == comparison_key(b) or (is_empty_entry(a) and is_empty_entry(b)):
        return ""
    return f"{summary(a)} in the first, {summary(b)} in the second"


def _blocks(name: str, array: ArrayMetadata, a: Source, b: Source) -> Iterator[Read]:
    block = tile_shape(array.shape, _BLOCK_ELEMENTS, (0,) * len(array.shape))
    # A cell that is larger than a block would be read again for each block within it.
    block = tuple(map(max, block, a.cells[name], b.cells[name]))
    return (
        Read(name, (box,), array.dtype) for box in tiles(whole(array.shape), block, array.shape)
    )


def _values(path: str, source: Source, reads: list[Read]) -> Iterator[np.ndarray]:
    with naming(f"Cannot read {path}"):
        for buffers in read(source, reads):
            yield from buffers.values()


def _compare_values(
    reads: list[Read],
    pairs: Iterator[tuple[np.ndarray, np.ndarray]],
    advance: Callable[[int], None],
) -> dict[str, tuple[int, float]]:
    """For each array that differs, the number of unequal elements and the largest distance."""
    found: dict[str, tuple[int, float]] = {}
    for (name, _, dtype), (x, y) in zip(reads, pairs, strict=True):
        x, y = x.reshape(-1), y.reshape(-1)
        words = np.dtype(f"u{min(dtype.itemsize, 8)}")
        unequal = (x.view(words) != y.view(words)).reshape(len(x), -1).any(axis=1)
        if unequal.any():
            number, largest = found.get(name, (0, 0.0))
            distance = np.maximum(largest, _distance(x[unequal], y[unequal]))
            found[name] = number + int(unequal.sum()), float(distance)
        advance(x.nbytes)
    return found


def _distance(x: np.ndarray, y: np.ndarray) -> float:
    if x.dtype.kind in "iu":
        # Exact for 64 bits too: a difference that wraps around is right as an unsigned number.
        return (np.maximum(x, y) - np.minimum(x, y)).view(f"u{x.itemsize}").max()
    wide = np.complex128 if x.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        return np.abs(x.astype(wide) - y.astype(wide)).max()
