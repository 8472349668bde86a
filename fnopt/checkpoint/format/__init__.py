"""The bytes of a checkpoint, on any storage: fnopt's manifest around Orbax's layout."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import numpy as np

from fnopt._common.tiling import tiles, whole
from fnopt._storage import Location
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format._folder import (
    CHECKPOINT,
    condition,
    identity,
    inner_checkpoints,
    is_checkpoint,
    is_manifest,
    may_record,
)
from fnopt.checkpoint.format._index import SpreadMerge, merge
from fnopt.checkpoint.format._manifest import ITEM, Description, decode_entry, encode_entry
from fnopt.checkpoint.format._orbax import orbax_metrics
from fnopt.checkpoint.format._read import (
    STALE,
    FnoptSource,
    Read,
    Source,
    check,
    open_source,
    read,
    reading,
)
from fnopt.checkpoint.format._store import cell_shape, write_part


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
            sizes = zip(cell_shape(array), source.cells[name], strict=True)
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
    with destination.stage(CHECKPOINT, overwrite=overwrite) as draft:
        folder = destination.join(draft.token) / item
        root, _ = write_part(folder, 0, entries, writes, blocks())
        draft.publish(description.finish(folder, root and merge(folder, {0: root}), run))
