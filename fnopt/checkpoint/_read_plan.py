"""Decides which saved bytes fill the wanted shards of an array. No I/O."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fnopt._common.tiling import Chunk, Chunks, Shape, intersect, slices, tiles


class ReadItem(NamedTuple):
    """The `region` that a saved chunk shares with a wanted one."""

    saved: Chunk
    wanted: Chunk
    region: Chunk


class Copy(NamedTuple):
    """The part `source` of a cell goes to the part `destination` of a wanted chunk."""

    source: tuple[Any, ...]
    wanted: Chunk
    destination: tuple[Any, ...]


def read_items(saved: Chunks, wanted: Iterable[Chunk]) -> Iterator[ReadItem]:
    """Intersects the saved chunks with the wanted ones. Nothing else has to be read."""
    table = saved.table
    starts, stops = table[:, 0], table[:, 0] + table[:, 1]
    for chunk in wanted:
        low = np.array(chunk.offsets, np.int64)
        meets = (np.maximum(starts, low) < np.minimum(stops, low + chunk.sizes)).all(axis=1)
        for other in Chunks.of(table[meets], saved.ndim):
            yield ReadItem(other, chunk, intersect(other, chunk))


def copies_by_cell(
    shape: Shape, cell: Shape, saved: Chunks, wanted: Iterable[Chunk]
) -> dict[Chunk, list[Copy]]:
    """Cuts the read items along cells, so that each cell is read once for all who want it."""
    copies: dict[Chunk, list[Copy]] = {}
    for item in read_items(saved, wanted):
        for box in tiles(item.region, cell, shape):
            part = intersect(box, item.region)
            copy = Copy(slices(part, box), item.wanted, slices(part, item.wanted))
            copies.setdefault(box, []).append(copy)
    return copies
