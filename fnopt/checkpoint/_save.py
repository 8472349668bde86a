"""`save` and `save_async`: from the call to the commit, in the order of the calls."""

import atexit
import base64
import collections
import contextlib
import ctypes
import errno
import functools
import itertools
import logging
import math
import mmap
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax
import numpy as np

from fnopt._common.errors import naming, raise_all, warn
from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree
from fnopt._common.tiling import Chunk
from fnopt._common.transfers import is_off_host, start_to_host
from fnopt._storage import Draft, Location, PathLike, locate
from fnopt.checkpoint import exchange, format
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.exchange import JointCall
from fnopt.checkpoint.save_plan import SavePlan, SavePlanner

# How far the transfers from an accelerator run ahead. Each of them takes a pinned buffer.
WINDOW_BYTES = 256 * 2**20

_UNDER_WAY: list[JointCall] = []  # The saves that have been given a thread, in order.
_FAILURES: list["_Outcome"] = []


def save(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> None:
    """Saves a tree as the folder `path`, which appears whole and synced or not at all.

    In a job of several processes, each must call this with the same path.

    Args:
        path: A new or empty folder, or its gs:// or s3:// URL.
        tree: Any pytree of arrays, PRNG keys, numbers, strings and bytes. An object with
            `state_dict` and `load_state_dict`, or `get_state` and `set_state`, is saved as its
            state.
        overwrite: Whether to replace a checkpoint at `path`. Other files in its folder
            stay, and a folder that is no checkpoint is never replaced.
        planner: Chooses who writes replicated chunks, and may transform leaves.

    Raises:
        ValueError: If a leaf cannot be stored, or the processes' trees conflict.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    exchange.call(path, lambda call: Save(call, Destination(path, overwrite), tree, planner).run())


def save_async(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> futures.Future[None]:
    """Like `save`, but returns once the shards that this process writes are in host memory.

    The tree may then be changed or donated. The call first waits for any earlier background save,
    so the host holds one copy at a time. Python does not exit before the save ends. If it fails
    and nobody asks the future why, the process exits with 1.

    Returns:
        A future whose `result()` waits for the commit, or raises what `save` would.
    """
    return exchange.call(
        path, lambda call: Save(call, Destination(path, overwrite), tree, planner).start()
    )


class Destination:
    """Where a save goes. A manager's step overrides the methods, which run on process 0."""

    is_step = False

    def __init__(self, path: PathLike, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite

    def locate(self) -> Location:
        """Resolves the path. Unlike the other methods, it runs on every process."""
        return locate(self.path)

    def stage(self, location: Location) -> contextlib.AbstractContextManager[Draft]:
        """Makes the draft, once the saves before this one have ended."""
        return location.stage(format.CHECKPOINT, overwrite=self.overwrite)

    def record(self, has_nan: bool) -> dict[str, Any]:  # noqa: ARG002
        """Returns the manifest's field `run`, just before the commit."""
        return {}

    def committed(self) -> list[str]:
        """Runs after the commit, and returns warnings for every process."""
        return []


class Save:
    """One process's part of one save, which `run` or `start` takes through all its stages."""

    def __init__(
        self, call: JointCall, destination: Destination, tree: PyTree, planner: SavePlanner | None
    ) -> None:
        self._call, self._destination = call, destination
        with self.reporting_errors():
            self._location = destination.locate()
            self._plan = SavePlan(tree, planner or SavePlanner())
            arrays = self._plan.arrays.items()
            abstract = [name for name, x in arrays if isinstance(x, jax.ShapeDtypeStruct)]
            raise_all([f"{name!r} is a ShapeDtypeStruct and has no values." for name in abstract])
        self._item = format.ITEM if destination.is_step else ""
        self._writes: dict[str, list[Chunk]] = {}
        self._snapshot: collections.deque[np.ndarray] | None = None

    def run(self) -> None:
        """Returns once the tree is committed."""
        with self.reporting_errors():
            self.plan()
            if jax.process_count() == 1:  # Nobody else depends on it, so Ctrl-C may cut it short.
                self._wait_for_earlier_saves()
                return self.write()
        outcome = self._run_on_thread(self.write)
        self._call.done.wait()
        return outcome.result()

    def start(self, *, raises_early: bool = False) -> futures.Future[None]:
        """Returns once this process has a copy of what it will write.

        A conflict with the other processes goes to the future, unless `raises_early`.
        """
        with self.reporting_errors():
            self._wait_for_earlier_saves()
            try:
                self.plan()
            except (OSError, ValueError) as error:
                if raises_early:
                    raise
                self._call.hang_up(error)
                rest: Callable[[], None] = functools.partial(_raise, error)
            else:
                self.take_snapshot()
                rest = self.write
        outcome = self._run_on_thread(rest)
        outcome.add_done_callback(lambda _: outcome.report_failure())
        return outcome

    def plan(self) -> None:
        """Learns which chunks this process writes."""
        self._plan.merge(self._call.together)
        self._writes = self._plan.writes()

    def take_snapshot(self) -> None:
        """Copies those chunks to the host, so that the tree is free to change."""
        names = [name for name, chunks in self._writes.items() for _ in chunks]
        values = list(self._transferred_chunks())
        # A transfer from an accelerator is a copy already. Anything else is a view.
        views = [i for i, name in enumerate(names) if not is_off_host(self._plan.arrays[name])]
        for i, copy in zip(views, _copied([values[i] for i in views]), strict=True):
            values[i] = copy
        self._snapshot, self._plan.arrays = collections.deque(values), {}

    def write(self) -> None:
        """Returns once process 0 has published what every process wrote."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            together = self._call.together
            token, starts = together(self._check_not_abandoned, lambda _: self._stage(cleanup))
            self._folder = self._location.join(token) / self._item
            make_root, merge = self._write_part, functools.partial(format.merge, self._folder)
            if starts:
                spread = format.SpreadMerge(
                    self._folder, jax.process_index(), jax.process_count(), starts
                )
                together(lambda: spread.offer(self._write_part()))
                together(spread.merge_group)
                make_root, merge = spread.merge_range, spread.join  # type: ignore[assignment]
            try:
                warnings = together(
                    lambda: (base64.b64encode(make_root()).decode(), self._has_nan),
                    functools.partial(self._publish, merge),
                )
            except BaseException as error:
                is_interrupt = jax.process_index() == 0 and not isinstance(error, OSError)
                if is_interrupt and self._draft.published:
                    self._call.answer([])  # Tell the other processes that the commit succeeded.
                raise
        for text in warnings:
            warn(text)

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Sends an error to the other processes, and then adds the path, as each of them does."""
        with naming(f"Cannot save {self._destination.path}"):
            try:
                yield
            except BaseException as error:
                self._call.hang_up(error)
                raise

    def _stage(self, cleanup: contextlib.ExitStack) -> tuple[str, list[str]]:
        """Returns the draft's token, and how to spread the merge of the indexes, if at all."""
        entries, count = self._plan.entries, jax.process_count()
        self._description = format.Description(entries, self._item)
        self._draft = cleanup.enter_context(self._destination.stage(self._location))
        return self._draft.token, format.SpreadMerge.range_starts(arrays_of(entries), count)

    def _write_part(self) -> bytes:
        chunks = self._transferred_chunks()
        if (copies := self._snapshot) is not None:
            chunks = (copies.popleft() for _ in range(len(copies)))
        part = format.Part(jax.process_index(), self._plan.entries, self._writes)
        root = part.write(self._folder, chunks, looks_for_nan=self._destination.is_step)
        self._has_nan = part.has_nan
        self._check_not_abandoned()
        return root

    def _publish(self, merge: Callable[[dict[int, bytes]], bytes], reports: list[Any]) -> list[str]:
        roots = {rank: base64.b64decode(root) for rank, (root, _) in enumerate(reports) if root}
        record = self._destination.record(any(has_nan for _, has_nan in reports))
        root = merge(roots) if roots else b""
        self._draft.publish(self._description.finish(self._folder, root, record))
        return self._destination.committed()

    def _check_not_abandoned(self) -> None:
        """Once the caller of `save` has left, the tree may change while it is being read."""
        if self._call.is_abandoned and self._snapshot is None:
            raise InterruptedError(errno.EINTR, "The save was interrupted.")

    def _release(self) -> None:
        had_snapshot, self._plan.arrays, self._snapshot = self._snapshot is not None, {}, None
        # glibc keeps what a thread has freed, so each background save would add to the memory.
        if had_snapshot and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def _transferred_chunks(self) -> Iterator[np.ndarray]:
        """Yields the values of the chunks to write. Later ones are already on their way."""
        window: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
        ahead = 0
        for name, chunk in ((n, chunk) for n, chunks in self._writes.items() for chunk in chunks):
            self._check_not_abandoned()
            array = self._plan.arrays[name]
            size = math.prod(chunk.sizes) * array.dtype.itemsize
            while window and ahead + size > WINDOW_BYTES:
                ahead -= window[0][0]
                yield window.popleft()[1]()
            is_jax = isinstance(array, jax.Array)
            wait = start_to_host(array, chunk) if is_jax else functools.partial(np.asarray, array)
            window.append((size, wait))
            ahead += size
        while window:
            yield window.popleft()[1]()

    def _run_on_thread(self, rest: Callable[[], None]) -> "_Outcome":
        """Runs the rest of the call on a thread of its own, after the saves before it."""
        call, outcome = self._call, _Outcome()
        call.outcome = outcome

        def run() -> None:
            if not call.take_over():
                return
            try:
                with self.reporting_errors():
                    self._wait_for_earlier_saves()
                    rest()
            except BaseException as error:
                call.hang_up(error)
                outcome.set_exception(_without_locals(error))
            else:
                outcome.set_result(None)

        with deferred_signals():
            outcome.set_running_or_notify_cancel()  # The others would wait for a cancelled save.
            # It comes before any callback of the user's, which may then save again.
            outcome.add_done_callback(lambda _: call.done.set())
            _UNDER_WAY[:] = [*(other for other in _UNDER_WAY if not other.done.is_set), call]
            if threading.main_thread().is_alive():
                threading.Thread(target=run, name="fnopt-checkpoint", daemon=False).start()
                return outcome
        run()  # Python is exiting, and would neither start a thread nor wait for it.
        return outcome

    def _wait_for_earlier_saves(self) -> None:
        for earlier in itertools.takewhile(lambda call: call is not self._call, list(_UNDER_WAY)):
            earlier.done.wait()


class _Outcome(futures.Future[None]):
    """The future of a save, which knows whether anybody has seen how the save ended."""

    is_seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def report_failure(self) -> None:
        """Makes sure that a lost checkpoint is noticed, even if nobody asks for the result."""
        if error := super().exception():
            logging.getLogger("fnopt.checkpoint").error("%s", str(error) or repr(error))
            _FAILURES[:] = [*(failed for failed in _FAILURES if not failed.is_seen), self]


@atexit.register
def _fail_if_a_save_was_lost() -> None:
    """Makes the process exit with 1, once Python's other exit handlers have run."""
    if not all(failed.is_seen for failed in _FAILURES):
        # Python's exit handlers cannot change the exit code. C's can, and they run afterwards.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _copied(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Copies on several cores, as most of the time goes to touching new memory."""
    is_worth_it = sum(array.nbytes for array in arrays) > 2**20 * max(16, len(arrays))
    if not is_worth_it or not threading.main_thread().is_alive():  # At exit, no thread starts.
        return list(map(_copy, arrays))
    with futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(_copy, arrays))


def _copy(array: np.ndarray) -> np.ndarray:
    """A large copy gets pages of its own. `malloc` would keep those of every past snapshot."""
    if array.nbytes < 2**17:
        return np.array(array)
    pages = mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux may have huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, pages)
    copy[...] = array
    return copy


def _raise(error: BaseException) -> None:
    raise error


def _without_locals(error: BaseException) -> BaseException:
    """A future keeps its error, and the error's frames would keep the arrays."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error
