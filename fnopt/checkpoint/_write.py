"""Carries out a save, in two rounds: plan and stage, then write and publish."""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from fnopt._common.tiling import Chunk, Shape, slices, tiles
from fnopt.checkpoint import _cells, _commit, _manifest, _orbax_tree, _store
from fnopt.checkpoint._entries import Entry, arrays_of
from fnopt.checkpoint._exchange import Exchange
from fnopt.checkpoint._group import together
from fnopt.checkpoint._save_plan import GlobalPlan, LocalPlan, global_plan, writes_by_process

Fetch: TypeAlias = Callable[[str, Chunk], np.ndarray]

_exchange = Exchange()


class Order(NamedTuple):
    """What one process writes of one array, and the other names that share those bytes."""

    name: str
    cell: Shape
    chunks: list[Chunk]
    aliases: list[str]


def write_checkpoint(
    target: Path,
    local: LocalPlan,
    fetch: Fetch,
    *,
    overwrite: bool,
    lowest_rank: bool,
) -> None:
    """Saves one process's part. `fetch` gives a chunk's values."""
    entries: dict[str, Entry] = {}  # These two are filled on process 0 only.
    cells: dict[str, Shape] = {}
    alone = jax.process_count() == 1  # Then there is no need to encode the plan.

    def stage(messages: list[Any]) -> list[Any]:
        plans = [local] if alone else _exchange.unpack(messages)
        plan = global_plan(plans, lowest_rank=lowest_rank)
        entries.update(plan.entries)
        cells.update({name: _cells.cell_shape(e) for name, e in arrays_of(entries).items()})
        token = cleanup.enter_context(_commit.staging(target, overwrite=overwrite))
        return [(token, orders) for orders in _orders(plan, cells, len(plans))]

    def write() -> bool:
        if not folder.is_dir():
            raise OSError(errno.ENOENT, "All processes must save to one path on a shared disk.")
        values = _cell_values(orders, local, fetch)
        values = itertools.chain(values, _orbax_tree.store_values(entries, cells))
        return _store.write(folder, jax.process_index(), values, _links(orders, local))

    def publish(wrote: list[bool]) -> list[None]:
        _store.merge(folder, writers=sum(wrote))
        _orbax_tree.write(folder, entries)
        _manifest.write(folder, _manifest.Manifest(entries, cells, _checksums(folder)))
        _commit.publish(folder, target, overwrite=overwrite)
        return [None] * len(wrote)

    with contextlib.ExitStack() as cleanup:
        token, fields = together(lambda: None if alone else _exchange.pack(local), stage)
        _exchange.confirm()
        folder, orders = _commit.scratch(target, token), [_as_order(*order) for order in fields]
        together(write, publish)


def withdraw(error: Exception) -> None:
    """Raises `error` within the first round of a save, so that every process raises it."""

    def fail(*_: Any) -> Any:
        raise error

    together(fail, fail)


def _orders(plan: GlobalPlan, cells: dict[str, Shape], processes: int) -> list[list[Order]]:
    aliases: dict[str | None, list[str]] = {}
    for name, array in arrays_of(plan.entries).items():
        aliases.setdefault(array.same_as, []).append(name)
    return [
        [Order(name, cells[name], chunks, aliases.get(name, [])) for name, chunks in writes.items()]
        for writes in writes_by_process(plan, processes)
    ]


def _as_order(name: str, cell: list[int], chunks: list[Any], aliases: list[str]) -> Order:
    """Restores the tuples that became lists on the way from process 0."""
    return Order(name, tuple(cell), [Chunk(*map(tuple, chunk)) for chunk in chunks], aliases)


def _cell_values(
    orders: list[Order], local: LocalPlan, fetch: Fetch
) -> Iterator[tuple[str, bytes]]:
    for name, cell, chunks, _ in orders:
        array = local.arrays[name]
        for chunk in chunks:
            values = fetch(name, chunk)
            if values.shape != chunk.sizes:
                raise ValueError(f"{name!r} claims the shape {chunk.sizes} and has {values.shape}.")
            for box in tiles(chunk, cell, array.shape):
                stored = _cells.encode(values[slices(box, chunk)], array.dtype, cell)
                yield _cells.cell_key(name, box, cell), stored
            del values  # Or two fetched arrays would be in memory at once.


def _links(orders: list[Order], local: LocalPlan) -> Iterator[tuple[str, str]]:
    for name, cell, chunks, aliases in orders:
        for alias, chunk in itertools.product(aliases, chunks):
            for box in tiles(chunk, cell, local.arrays[name].shape):
                yield _cells.cell_key(name, box, cell), _cells.cell_key(alias, box, cell)


def _checksums(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return {path.name: _manifest.file_checksum(path) for path in files}
