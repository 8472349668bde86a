"""Writes each process's cells, and then the files that make them a checkpoint."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fnopt._common.tiling import Chunk, slices, tiles, whole
from fnopt._storage import Location
from fnopt.checkpoint.entries import Entry, arrays_of
from fnopt.checkpoint.format import _folder, _manifest, _store
from fnopt.checkpoint.format._index import merge
from fnopt.checkpoint.format._read import FnoptSource, Read, Source, read


class Part:
    """What one process writes: some chunks by name, and on process 0 the headers of `entries`."""

    def __init__(
        self, process: int, entries: Mapping[str, Entry], writes: Mapping[str, list[Chunk]]
    ) -> None:
        self._process, self._entries, self._writes = process, entries, writes
        self._arrays, self.has_nan = arrays_of(entries), False

    def write(
        self, folder: Location, chunks: Iterator[np.ndarray], *, looks_for_nan: bool
    ) -> bytes:
        """Writes `chunks`, which are the values of `writes` in turn.

        Returns the root of this process's index, which is empty if it had nothing to write.
        """
        headers = _folder.store_values(self._entries if self._process == 0 else {})
        values = itertools.chain(self._cells(chunks, looks_for_nan), headers)
        return _store.write(folder, self._process, values, self._links())

    def _cells(self, chunks: Iterator[np.ndarray], looks: bool) -> Iterator[tuple[str, bytes]]:
        for name, chunk in ((name, x) for name, boxes in self._writes.items() for x in boxes):
            if (values := next(chunks)).shape != chunk.sizes:
                raise ValueError(f"{name!r} claims the shape {chunk.sizes} and has {values.shape}.")
            array = self._arrays[name]
            cell = _store.cell_shape(array)
            for box in tiles(chunk, cell, array.shape):
                stored = _store.encode(values[slices(box, chunk)], array.dtype, cell)
                self.has_nan = self.has_nan or (looks and _store.has_nan(stored, array.dtype))
                yield _store.cell_key(name, box, cell), stored
            del values  # Or two fetched arrays would be in memory at once.

    def _links(self) -> Iterator[tuple[str, str]]:
        """The keys of each cell of an array that has a second name."""
        for alias, array in self._arrays.items():
            if (name := array.same_as) is not None:
                cell = _store.cell_shape(array)
                for chunk in self._writes.get(name, ()):
                    for box in tiles(chunk, cell, array.shape):
                        yield _store.cell_key(name, box, cell), _store.cell_key(alias, box, cell)


class Description:
    """The files that describe a checkpoint. Process 0 encodes them before any data is written.

    Raises:
        ValueError: If a file would be larger than a reader accepts.
    """

    def __init__(self, entries: Mapping[str, Entry], item: str = "") -> None:
        self._item = item
        cells = {name: _store.cell_shape(array) for name, array in arrays_of(entries).items()}
        self._records = _manifest.encode_records(entries, cells)
        self._tree_files = _folder.tree_files(entries)
        _check_sizes({_manifest.FILE: self._records} | self._tree_files)

    def finish(self, folder: Location, root: bytes, run: dict[str, Any]) -> dict[str, bytes]:
        """Returns the files to publish with the data, whose merged index has this root."""
        commit = _manifest.Commit(folder.stamp.rstrip("-"), time.time_ns(), root or None)
        files = _folder.orbax_files(self._tree_files, commit, run, self._item)
        checksums = {name: _manifest.file_checksum(files[name]) for name in sorted(files)}
        recorded = commit if folder.is_remote else None
        files[_manifest.FILE] = _manifest.encode(
            self._records, checksums, run, recorded, self._item
        )
        _check_sizes(files)
        return files


def _check_sizes(files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if len(content) > _manifest.MAX_BYTES:
            raise ValueError(
                f"{name} would take {len(content):,} bytes, past the limit of "
                f"{_manifest.MAX_BYTES:,}. Save large data as arrays, not as Python values."
            )


def copy(
    source: Source,
    names: Collection[str],
    destination: Location,
    advance: Callable[[int], None],
    *,
    overwrite: bool,
) -> None:
    """Saves the entries `names` as they are, with their chunks. `advance` is told of the bytes.

    Unlike a copy of the files, it checks what it reads, and appears whole or not at all.
    """
    entries = {name: entry for name, entry in source.entries.items() if name in names}
    writes, reads = {}, []
    for name, array in arrays_of(entries).items():
        if array.same_as not in entries:
            entries[name] = dataclasses.replace(array, same_as=None)
            # Orbax's cells may be whole shards, which would be read again for each of ours.
            sizes = zip(_store.cell_shape(array), source.cells[name], strict=True)
            block = tuple(new * -(-old // new) for new, old in sizes)
            writes[name] = list(tiles(whole(array.shape), block, array.shape))
            reads += [Read(name, (box,), array.dtype) for box in writes[name]]

    def blocks() -> Iterator[np.ndarray]:
        for buffers in read(source, reads):
            [block] = buffers.values()
            advance(block.nbytes)
            yield block

    run, item = (source.run, source.item) if isinstance(source, FnoptSource) else ({}, "")
    description = Description(entries, item)
    with destination.stage(_folder.CHECKPOINT, overwrite=overwrite) as draft:
        folder = destination.join(draft.token) / item
        root = Part(0, entries, writes).write(folder, blocks(), looks_for_nan=False)
        draft.publish(description.finish(folder, root and merge(folder, {0: root}), run))
