"""Writes each process's cells, and then the files that make them a checkpoint."""

import dataclasses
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


@dataclasses.dataclass
class Part:
    """What one process writes, and the arrays that this is from."""

    process: int
    orders: list[Order]
    arrays: Mapping[str, ArrayMetadata]
    looks_for_nan: bool = False
    has_nan: bool = False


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


class Index:
    """The files that describe a checkpoint. Process 0 makes this before any data is written.

    Raises:
        ValueError: If a file would be larger than a reader accepts.
    """

    def __init__(self, entries: Mapping[str, Entry], cells: Mapping[str, Shape]) -> None:
        self._records = _manifest.encode_records(entries, cells)
        self._tree_files = _orbax_tree.tree_files(entries)
        _check_sizes({_manifest.FILE: self._records} | self._tree_files)

    def finish(
        self, folder: Location, roots: dict[int, bytes], run: dict[str, Any]
    ) -> dict[str, bytes]:
        """Merges the processes' indexes, and returns the files to publish with their data."""
        root = _store.merge(folder, roots) if roots else None
        commit = _manifest.Commit(folder.stamp.rstrip("-"), time.time_ns(), root)
        files = _folder.orbax_files(self._tree_files, commit)
        checksums = {name: _manifest.file_checksum(files[name]) for name in sorted(files)}
        recorded = commit if folder.is_remote else None
        files[_manifest.FILE] = _manifest.encode(self._records, checksums, run, recorded)
        _check_sizes(files)
        return files


def _check_sizes(files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if len(content) > _manifest.MAX_BYTES:
            raise ValueError(
                f"{name} would take {len(content):,} bytes, past the limit of "
                f"{_manifest.MAX_BYTES:,}. Save large data as arrays, not as Python values."
            )


def _cell_values(part: Part, chunks: Iterator[np.ndarray]) -> Iterator[tuple[str, bytes]]:
    for name, cell, boxes, _ in part.orders:
        array = part.arrays[name]
        for chunk in boxes:
            if (values := next(chunks)).shape != chunk.sizes:
                raise ValueError(f"{name!r} claims the shape {chunk.sizes} and has {values.shape}.")
            for box in tiles(chunk, cell, array.shape):
                stored = _cells.encode(values[slices(box, chunk)], array.dtype, cell)
                if part.looks_for_nan and not part.has_nan:
                    part.has_nan = _cells.has_nan(stored, array.dtype)
                yield _cells.cell_key(name, box, cell), stored
            del values  # Or two fetched arrays would be in memory at once.


def _links(part: Part) -> Iterator[tuple[str, str]]:
    for name, cell, chunks, aliases in part.orders:
        for alias, chunk in itertools.product(aliases, chunks):
            for box in tiles(chunk, cell, part.arrays[name].shape):
                yield _cells.cell_key(name, box, cell), _cells.cell_key(alias, box, cell)
