"""Writes each process's cells, and then the files that make them a checkpoint."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fnopt._common.tiling import Chunk, Shape, slices, tiles
from fnopt._storage import Location
from fnopt.checkpoint.entries import ArrayMetadata, Entry
from fnopt.checkpoint.format import _cells, _folder, _manifest, _orbax_tree, _store


class Order(NamedTuple):
    """What one process writes of one array, and the other names that share those bytes."""

    name: str
    cell: Shape
    chunks: list[Chunk]
    aliases: list[str]


class Part(NamedTuple):
    """What one process writes, and the arrays that this is from."""

    process: int
    orders: list[Order]
    arrays: Mapping[str, ArrayMetadata]


def write_part(
    folder: Location,
    part: Part,
    chunks: Iterator[np.ndarray],
    entries: Mapping[str, Entry],
    cells: Mapping[str, Shape],
) -> bytes | None:
    """Writes `chunks`, the values for the orders in turn, and Orbax's headers for `entries`.

    Returns the root of this process's index, unless it had nothing to write.
    """
    values = itertools.chain(_cell_values(part, chunks), _orbax_tree.store_values(entries, cells))
    return _store.write(folder, part.process, values, _links(part))


def finish(
    folder: Location,
    roots: dict[int, bytes],
    entries: dict[str, Entry],
    cells: dict[str, Shape],
    run: dict[str, Any],
) -> dict[str, bytes]:
    """Merges the processes' indexes, and returns the files to publish with their data."""
    root = _store.merge(folder, roots) if roots else None
    commit = _manifest.Commit(folder.stamp.rstrip("-"), time.time_ns(), root)
    files = _folder.orbax_files(entries, commit)
    checksums = {name: _manifest.file_checksum(files[name]) for name in sorted(files)}
    manifest = _manifest.Manifest(
        entries, cells, checksums, run, commit if folder.is_remote else None
    )
    return files | {_manifest.FILE: _manifest.encode(manifest)}


def _cell_values(part: Part, chunks: Iterator[np.ndarray]) -> Iterator[tuple[str, bytes]]:
    for name, cell, boxes, _ in part.orders:
        array = part.arrays[name]
        for chunk in boxes:
            if (values := next(chunks)).shape != chunk.sizes:
                raise ValueError(f"{name!r} claims the shape {chunk.sizes} and has {values.shape}.")
            for box in tiles(chunk, cell, array.shape):
                stored = _cells.encode(values[slices(box, chunk)], array.dtype, cell)
                yield _cells.cell_key(name, box, cell), stored
            del values  # Or two fetched arrays would be in memory at once.


def _links(part: Part) -> Iterator[tuple[str, str]]:
    for name, cell, chunks, aliases in part.orders:
        for alias, chunk in itertools.product(aliases, chunks):
            for box in tiles(chunk, cell, part.arrays[name].shape):
                yield _cells.cell_key(name, box, cell), _cells.cell_key(alias, box, cell)
