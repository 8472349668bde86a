"""Gives each chunk one writer among the processes that hold it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fnopt._common.tiling import Chunks
from fnopt.checkpoint.entries import ArrayMetadata

_NO_CHUNKS = Chunks(0, 0, b"")


class Copies(NamedTuple):
    """An array's distinct chunks. Chunk `i` is on the ranks `holders[edges[i]:edges[i + 1]]`."""

    chunks: Chunks
    itemsize: int
    holders: np.ndarray
    edges: np.ndarray


def find_copies(
    held: Sequence[Mapping[str, Chunks]], arrays: Mapping[str, ArrayMetadata]
) -> dict[str, Copies]:
    """Groups the equal chunks of each array. `held` has each rank's chunks by name."""
    counts, packed = np.empty((len(held), len(arrays)), np.int64), []
    # Rank by rank, the order in which the plans lie in memory, is several times faster.
    for rank, by_name in enumerate(held):
        row = [by_name.get(name, _NO_CHUNKS) for name in arrays]
        counts[rank] = [chunks.length for chunks in row]
        packed.append([chunks.packed for chunks in row])
    columns = zip(arrays.items(), counts.T, zip(*packed, strict=True), strict=True)
    return {name: _group(array, count, b"".join(parts)) for (name, array), count, parts in columns}


def _group(array: ArrayMetadata, counts: np.ndarray, packed: bytes) -> Copies:
    ndim, itemsize = len(array.shape), array.dtype.itemsize
    ranks = np.arange(len(counts)).repeat(counts)
    chunks = Chunks(len(ranks), ndim, packed)
    if len(counts) == 1:  # A rank lists no chunk twice.
        return Copies(chunks, itemsize, ranks, np.arange(len(ranks) + 1))
    table = chunks.table
    rows = table.reshape(len(ranks), 2 * ndim)
    order = np.lexsort([ranks, *rows.T[::-1]])
    is_edge = np.ones(len(rows) + 1, bool)
    is_edge[1:-1] = np.diff(rows[order], axis=0).any(axis=1)
    edges = np.flatnonzero(is_edge)
    return Copies(Chunks.of(table[order[edges[:-1]]], ndim), itemsize, ranks[order], edges)


def assign(
    copies: Mapping[str, Copies], processes: int, *, lowest_rank: bool
) -> dict[str, np.ndarray]:
    """Returns the writer of each chunk: its lowest holder, or the one with least to write.

    PyTorch balances in the order of the state dict. Here the chunks that leave no
    choice count first and the rest follow from large to small, which ends more even.
    """
    writers = {name: c.holders[c.edges[:-1]] for name, c in copies.items()}
    if lowest_rank or processes == 1:
        return writers
    load = np.zeros(processes)
    choices = []
    for name, (chunks, itemsize, holders, edges) in copies.items():
        sizes = chunks.table[:, 1].prod(axis=1) * itemsize
        shared = np.diff(edges) > 1
        load += np.bincount(writers[name][~shared], sizes[~shared], processes)
        for i in np.flatnonzero(shared).tolist():
            choices.append((sizes[i], name, i, holders[edges[i] : edges[i + 1]]))
    for size, name, i, holders in sorted(choices, key=lambda choice: -choice[0]):
        writer = writers[name][i] = holders[load[holders].argmin()]
        load[writer] += size
    return writers
