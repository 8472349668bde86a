"""Copies a checkpoint from one storage to another."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import numpy as np

from fnopt._common.tiling import tiles, whole
from fnopt._storage import Location
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format._cells import cell_shape
from fnopt.checkpoint.format._folder import CHECKPOINT
from fnopt.checkpoint.format._read import Read, read
from fnopt.checkpoint.format._source import FnoptSource, Source
from fnopt.checkpoint.format._write import Index, Order, Part, write_part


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
    aliases: dict[str | None, list[str]] = {}
    for name, array in arrays_of(entries).items():
        if array.same_as not in entries:
            entries[name] = array = dataclasses.replace(array, same_as=None)
        aliases.setdefault(array.same_as, []).append(name)
    arrays = arrays_of(entries)
    cells = {name: cell_shape(arrays[array.same_as or name]) for name, array in arrays.items()}
    orders = []
    for name in aliases.get(None, []):
        # Orbax's cells may be whole shards, which would be read again for each of ours.
        block = tuple(n * -(-m // n) for n, m in zip(cells[name], source.cells[name], strict=True))
        array = arrays[name]
        boxes = list(tiles(whole(array.shape), block, array.shape))
        orders.append(Order(name, cells[name], boxes, aliases.get(name, [])))

    def values() -> Iterator[np.ndarray]:
        reads = [Read(o.name, (box,), arrays[o.name].dtype) for o in orders for box in o.chunks]
        for buffers in read(source, reads):
            [block] = buffers.values()
            advance(block.nbytes)
            yield block

    run = source.run if isinstance(source, FnoptSource) else {}
    index = Index(entries, cells)
    with destination.stage(CHECKPOINT, overwrite=overwrite) as draft:
        folder = destination.join(draft.token)
        root = write_part(folder, Part(0, orders, arrays), values(), entries, cells)
        draft.publish(index.finish(folder, {0: root} if root else {}, run))
