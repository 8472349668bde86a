"""One save, in three rounds among the processes: plan, stage, and then write and publish."""

import base64
import collections
import contextlib
import errno
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax
import numpy as np

from fnopt._common.errors import raise_all, warn
from fnopt._common.names import PyTree
from fnopt._common.tiling import Chunk, Shape
from fnopt._common.transfers import is_off_host, start_to_host
from fnopt._storage import Draft, Location, PathLike, locate
from fnopt.checkpoint import format
from fnopt.checkpoint.distributed import Call, PlanMessages
from fnopt.checkpoint.entries import Entry, arrays_of
from fnopt.checkpoint.format import CHECKPOINT, Order
from fnopt.checkpoint.plan import (
    GlobalPlan,
    SavePlanner,
    describe,
    global_plan,
    local_plan,
    writes_by_process,
)

# How far transfers from an accelerator run ahead of the writing, in a save with no snapshot.
WINDOW_BYTES = 256 * 2**20


class Destination:
    """Where a save goes. A manager's steps add to what is done before and after."""

    records_nan = False  # Whether `record` needs to know if the tree has a NaN.

    def __init__(self, path: PathLike, *, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite

    def locate(self) -> Location:
        return locate(self.path)

    def record(self, has_nan: bool) -> dict[str, Any]:  # noqa: ARG002
        """Runs on process 0 before the commit, and returns the manifest's field `run`."""
        return {}

    def stage(self, location: Location) -> contextlib.AbstractContextManager[Draft]:
        """Runs on process 0, once the saves before this one have ended."""
        return location.stage(CHECKPOINT, overwrite=self.overwrite)

    def committed(self) -> list[str]:
        """Runs on process 0 after the commit, and returns warnings for every process."""
        return []


class Save:
    """One process's part of a save. Call `plan`, perhaps `snapshot`, and then `write`."""

    def __init__(
        self, call: Call, destination: Destination, tree: PyTree, planner: SavePlanner
    ) -> None:
        self._call, self._destination, self._location = call, destination, destination.locate()
        contents = describe(tree, planner.transform)
        abstract = [n for n, x in contents.data.items() if isinstance(x, jax.ShapeDtypeStruct)]
        raise_all([f"{name!r} is a ShapeDtypeStruct and has no values." for name in abstract])
        self._data, self._local = contents.data, local_plan(contents, jax.process_index())
        self._lowest_rank = planner.dedup_save_to_lowest_rank
        self._orders: list[Order] = []
        self._copies: dict[tuple[str, Chunk], np.ndarray] | None = None
        # Only process 0 fills these.
        self._entries: dict[str, Entry] = {}
        self._cells: dict[str, Shape] = {}
        self._draft: Draft
        self._index: format.Index

    def plan(self, messages: PlanMessages) -> None:
        """Learns which chunks this process writes."""
        alone = jax.process_count() == 1  # Then there is no need to encode the plan.

        def assign(reports: list[Any]) -> list[list[Order]]:
            plans = [self._local] if alone else messages.unpack(reports)
            plan = global_plan(plans, lowest_rank=self._lowest_rank)
            self._entries = plan.entries
            self._cells = {n: format.cell_shape(e) for n, e in arrays_of(plan.entries).items()}
            return _orders(plan, self._cells, len(plans))

        report = None if alone else messages.pack(self._local)
        orders = self._call.together(lambda: report, assign)
        messages.confirm()
        self._orders = [_as_order(*order) for order in orders]

    def snapshot(self) -> None:
        """Takes the values of those chunks to the host, so that the tree is free to change."""
        started = {key: self._start_transfer(*key) for key in self._chunks()}
        values = {key: wait() for key, wait in started.items()}
        # A transfer from an accelerator is a copy already. Anything else is a view.
        views = [key for key in values if not is_off_host(self._data[key[0]])]
        self._copies = values | dict(zip(views, _copied([values[k] for k in views]), strict=True))
        self._data = {}

    def write(self) -> None:
        """Returns once process 0 has published what every process wrote."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            token = self._call.together(self._check_wanted, functools.partial(self._stage, cleanup))
            try:
                warnings = self._call.together(
                    functools.partial(self._write_part, token), self._publish
                )
            except BaseException as error:
                is_mishap = jax.process_index() == 0 and not isinstance(error, OSError)
                if is_mishap and self._draft.published:  # The others must not take it for lost.
                    self._call.answer([[]] * jax.process_count())
                raise
        for text in warnings:
            warn(text)

    def _stage(self, cleanup: contextlib.ExitStack, reports: list[None]) -> list[str]:
        self._index = format.Index(self._entries, self._cells)
        self._draft = cleanup.enter_context(self._destination.stage(self._location))
        return [self._draft.token] * len(reports)

    def _write_part(self, token: str) -> tuple[str, bool]:
        process, arrays = jax.process_index(), self._local.arrays
        part = format.Part(process, self._orders, arrays, self._destination.records_nan)
        folder = self._folder = self._location.join(token)
        root = format.write_part(folder, part, self._chunk_values(), self._entries, self._cells)
        self._check_wanted()
        return base64.b64encode(root or b"").decode(), bool(part.has_nan)

    def _publish(self, reports: list[tuple[str, bool]]) -> list[list[str]]:
        roots = {rank: base64.b64decode(root) for rank, (root, _) in enumerate(reports) if root}
        record = self._destination.record(any(has_nan for _, has_nan in reports))
        self._draft.publish(self._index.finish(self._folder, roots, record))
        return [self._destination.committed()] * len(reports)

    def _check_wanted(self) -> None:
        """Once the caller of `save` has left, the tree may change, and what is read is no use."""
        if self._call.abandoned and self._copies is None:
            raise InterruptedError(errno.EINTR, "The save was interrupted.")

    def _release(self) -> None:
        self._data, self._copies = {}, None

    def _chunks(self) -> list[tuple[str, Chunk]]:
        return [(order.name, chunk) for order in self._orders for chunk in order.chunks]

    def _start_transfer(self, name: str, chunk: Chunk) -> Callable[[], np.ndarray]:
        array = self._data[name]
        if isinstance(array, jax.Array):
            return start_to_host(array, chunk)
        return functools.partial(np.asarray, array)

    def _chunk_values(self) -> Iterator[np.ndarray]:
        if self._copies is not None:
            yield from map(self._copies.pop, self._chunks())
            return
        window: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
        waiting, ahead = collections.deque(self._chunks()), 0
        while waiting or window:
            self._check_wanted()
            # The chunk that is next, and as many after it as fit.
            while waiting and (not window or ahead + self._size(*waiting[0]) <= WINDOW_BYTES):
                key = waiting.popleft()
                window.append((self._size(*key), self._start_transfer(*key)))
                ahead += window[-1][0]
            ahead -= window[0][0]
            yield window.popleft()[1]()

    def _size(self, name: str, chunk: Chunk) -> int:
        return math.prod(chunk.sizes) * self._local.arrays[name].dtype.itemsize


def _copied(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Copies on several cores, as most of the time goes to touching new memory."""
    is_worth_it = sum(array.nbytes for array in arrays) > 2**20 * max(16, len(arrays))
    if not is_worth_it or not threading.main_thread().is_alive():  # At exit, no thread starts.
        return list(map(np.array, arrays))
    with futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(np.array, arrays))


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
