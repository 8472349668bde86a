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
import operator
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
    exchange.call(path, lambda call: Save(call, path, tree, planner, overwrite).run())


def save_async(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> futures.Future[None]:
    """Like `save`, but returns once the shards that this process writes are in host memory.

    The tree may then be changed or donated. The call first waits for any earlier background save,
    so the host holds one copy at a time. Python does not exit before the save ends. If it fails
    and nobody asks the future why, the process exits with 1.

    Returns:
        A future whose `result()` waits for the commit, or raises why it failed.

    Raises:
        ValueError: If a leaf cannot be stored, or the processes' trees conflict.
    """
    return exchange.call(path, lambda call: Save(call, path, tree, planner, overwrite).start())


class Save:
    """One process's part of one save. Making it plans the writes, and `run` or `start` does them.

    A manager's step overrides `_stage` and `_commit`, which run only on process 0.
    """

    _item = ""  # The subfolder that holds the tree, if there is one.

    def __init__(
        self,
        call: JointCall,
        path: PathLike | Location,
        tree: PyTree,
        planner: SavePlanner | None,
        overwrite: bool,
    ) -> None:
        self._call, self._path, self._overwrite = call, path, overwrite
        self._snapshot: collections.deque[np.ndarray] | None = None
        with self._reporting_errors():
            self._location = locate(path) if isinstance(path, str | os.PathLike) else path
            self._plan = SavePlan(tree, planner or SavePlanner())
            arrays = self._plan.arrays.items()
            abstract = [name for name, x in arrays if isinstance(x, jax.ShapeDtypeStruct)]
            raise_all([f"{name!r} is a ShapeDtypeStruct and has no values." for name in abstract])
            self._plan.merge(call.together)
            self._writes = self._plan.writes()

    def run(self) -> None:
        """Returns once the tree is committed."""
        if jax.process_count() == 1:  # Nobody else depends on it, so Ctrl-C may cut it short.
            self._wait_for_earlier_saves()
            return self.write()
        outcome = self._write_on_thread()
        self._call.done.wait()
        return outcome.result()

    def start(self) -> futures.Future[None]:
        """Returns once this process has a copy of what it will write."""
        self._wait_for_earlier_saves()
        self.take_snapshot()
        outcome = self._write_on_thread()
        outcome.add_done_callback(lambda _: outcome.report_failure())
        return outcome

    def take_snapshot(self) -> "Save":
        """Copies the chunks that this process writes to the host, so that the tree may change."""
        names = [name for name, chunks in self._writes.items() for _ in chunks]
        with self._reporting_errors():
            values = list(self._transferred_chunks())
        # A transfer from an accelerator is a copy already. Anything else is a view.
        views = [i for i, name in enumerate(names) if not is_off_host(self._plan.arrays[name])]
        for i, copy in zip(views, _copied([values[i] for i in views]), strict=True):
            values[i] = copy
        self._snapshot, self._plan.arrays = collections.deque(values), {}
        return self

    def write(self) -> None:
        """Returns once process 0 has published what every process wrote."""
        with self._reporting_errors(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            together, rank, count = self._call.together, jax.process_index(), jax.process_count()
            token, starts = together(self._check_not_abandoned, lambda _: self._begin(cleanup))
            self._folder = self._location.join(token) / self._item
            make_root, merge = self._write_part, functools.partial(format.merge, self._folder)
            if starts:
                spread = format.SpreadMerge(self._folder, rank, count, starts)
                together(lambda: spread.offer(self._write_part()))
                together(spread.merge_group)
                make_root, merge = spread.merge_range, spread.join  # type: ignore[assignment]
            try:
                warnings = together(
                    lambda: (base64.b64encode(make_root()).decode(), self._non_finite),
                    functools.partial(self._finish, merge),
                )
            except BaseException as error:
                if rank == 0 and not isinstance(error, OSError) and self._draft.published:
                    self._call.answer([])  # Tell the other processes that the commit succeeded.
                raise
        for text in warnings:
            warn(text)

    def _stage(self) -> contextlib.AbstractContextManager[Draft]:
        """Makes the draft, once the saves before this one have ended."""
        return self._location.stage(format.CHECKPOINT, overwrite=self._overwrite)

    def _commit(self, root: bytes, non_finite: int) -> list[str]:  # noqa: ARG002
        """Publishes the draft, and returns warnings for every process."""
        self._draft.publish(self._description.finish(self._folder, root, {}))
        return []

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Sends an error to the other processes, and then adds the path, as each of them does."""
        with naming(f"Cannot save {self._path}"):
            try:
                yield
            except BaseException as error:
                self._call.hang_up(error)
                raise

    def _begin(self, cleanup: contextlib.ExitStack) -> tuple[str, list[str]]:
        """Returns the draft's token, and how to spread the merge of the indexes, if at all."""
        entries, count = self._plan.entries, jax.process_count()
        self._description = format.Description(entries, self._item)
        self._draft = cleanup.enter_context(self._stage())
        return self._draft.token, format.SpreadMerge.range_starts(arrays_of(entries), count)

    def _write_part(self) -> bytes:
        chunks = self._transferred_chunks()
        if (copies := self._snapshot) is not None:
            chunks = (copies.popleft() for _ in range(len(copies)))
        root, self._non_finite = format.write_part(
            self._folder, jax.process_index(), self._plan.entries, self._writes, chunks
        )
        self._check_not_abandoned()
        return root

    def _finish(self, merge: Callable[[dict[int, bytes]], bytes], reports: list[Any]) -> list[str]:
        roots = {rank: base64.b64decode(root) for rank, (root, _) in enumerate(reports) if root}
        non_finite = functools.reduce(operator.or_, (mask for _, mask in reports))
        return self._commit(merge(roots) if roots else b"", non_finite)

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

    def _write_on_thread(self) -> "_Outcome":
        """Runs `write` on a thread of its own, after the saves before it."""
        call, outcome = self._call, _Outcome()
        call.outcome = outcome

        def run() -> None:
            if not call.take_over():
                return
            try:
                self._wait_for_earlier_saves()
                self.write()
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


def _without_locals(error: BaseException) -> BaseException:
    """A future keeps its error, and the error's frames would keep the arrays."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error
