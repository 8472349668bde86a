"""`save` and `save_async`: from the call to the commit, in the order of the calls."""

import atexit
import ctypes
import functools
import itertools
import logging
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from typing import Any, NoReturn

import jax

from fnopt._common.errors import naming
from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree
from fnopt._storage import PathLike
from fnopt.checkpoint._write import Destination, Save
from fnopt.checkpoint.distributed import Call, Exchange, PlanMessages
from fnopt.checkpoint.plan import SavePlanner


def save(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> None:
    """Saves a tree as the folder `path`, which appears whole and synced or not at all.

    In a job of several processes, each must call this with the same path.

    Args:
        path: A new or empty folder, or its gs:// or s3:// URL.
        tree: Any pytree of arrays, PRNG keys, numbers, strings and bytes.
        overwrite: Whether to replace a checkpoint at `path`. Other files in its folder
            stay, and a folder that is no checkpoint is never replaced.
        planner: Chooses who writes replicated chunks, and may transform leaves.

    Raises:
        ValueError: If a leaf cannot be stored, or the processes' trees conflict.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    SAVER.exchange.call(
        path, lambda call: SAVER.save(call, Destination(path, overwrite=overwrite), tree, planner)
    )


def save_async(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> futures.Future[None]:
    """Like `save`, but returns once the shards that this process writes are in host memory.

    The tree may then be changed or donated. Saves run in the order of the calls, and
    Python does not exit before they end. If one fails and nobody asks its future why, the
    process exits with 1.

    Returns:
        A future whose `result()` waits for the commit, or raises what `save` would.
    """
    return SAVER.exchange.call(
        path,
        lambda call: SAVER.save_async(call, Destination(path, overwrite=overwrite), tree, planner),
    )


class Saver:
    """What outlasts a save: the saves under way, and what this process has told the others."""

    def __init__(self) -> None:
        self.exchange = Exchange()
        self._messages = PlanMessages()
        self._under_way: list[Call] = []

    def save(
        self, call: Call, destination: Destination, tree: PyTree, planner: SavePlanner | None
    ) -> None:
        """Returns once the tree is committed."""
        with naming(f"Cannot save {destination.path}"):
            save = self._describe(call, destination, tree, planner)
            _hanging_up(call, functools.partial(save.plan, self._messages))
            if jax.process_count() == 1:  # Nobody else depends on it, so Ctrl-C may cut it short.
                self._wait_for_earlier(call)
                return save.write()
        outcome = self._hand_over(call, destination.path, save.write)
        call.done.wait()
        return outcome.result()

    def save_async(
        self,
        call: Call,
        destination: Destination,
        tree: PyTree,
        planner: SavePlanner | None,
        *,
        raises_early: bool = False,
    ) -> futures.Future[None]:
        """Returns once this process has a copy of what it will write.

        An error from the other processes' plans goes to the future, unless `raises_early`.
        """
        with naming(f"Cannot save {destination.path}"):
            save = self._describe(call, destination, tree, planner)
            try:
                save.plan(self._messages)
            except (OSError, ValueError) as error:
                call.hang_up(error)
                if raises_early:
                    raise
                rest: Callable[[], None] = functools.partial(_raise, error)
            else:
                _hanging_up(call, save.snapshot)
                rest = save.write
        outcome = self._hand_over(call, destination.path, rest)
        outcome.add_done_callback(lambda _: outcome.report_failure())
        return outcome

    def _describe(
        self, call: Call, destination: Destination, tree: PyTree, planner: SavePlanner | None
    ) -> Save:
        return _hanging_up(call, lambda: Save(call, destination, tree, planner or SavePlanner()))

    def _hand_over(self, call: Call, path: PathLike, rest: Callable[[], None]) -> "_Outcome":
        """Runs the rest of a call on a thread of its own, after the saves before it."""
        outcome = call.outcome = _Outcome()

        def run() -> None:
            if not call.take_over():
                return
            try:
                with naming(f"Cannot save {path}"):
                    self._wait_for_earlier(call)
                    _hanging_up(call, rest)
            except BaseException as error:
                call.hang_up(error)
                outcome.set_exception(_without_locals(error))
            else:
                outcome.set_result(None)

        with deferred_signals():
            outcome.set_running_or_notify_cancel()  # The others would wait for a cancelled save.
            # Before any callback of the user's, which may then save again.
            outcome.add_done_callback(lambda _: call.done.set())
            self._under_way = [*(c for c in self._under_way if not c.done.is_set), call]
            if threading.main_thread().is_alive():
                threading.Thread(target=run, name="fnopt-checkpoint", daemon=False).start()
                return outcome
        run()  # Python is exiting, and would neither start a thread nor wait for it.
        return outcome

    def _wait_for_earlier(self, call: Call) -> None:
        for earlier in itertools.takewhile(lambda other: other is not call, self._under_way):
            earlier.done.wait()


def _hanging_up(call: Call, work: Callable[[], Any]) -> Any:
    """Passes an error on before it is given the path, which each process adds for itself."""
    try:
        return work()
    except BaseException as error:
        call.hang_up(error)
        raise


def _raise(error: BaseException) -> NoReturn:
    raise error


def _without_locals(error: BaseException) -> BaseException:
    """A future keeps its error, and the error's frames would keep the arrays."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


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


_FAILURES: list[_Outcome] = []


@atexit.register
def _fail_if_a_save_was_lost() -> None:
    """Makes the process exit with 1, once Python's other exit handlers have run."""
    if not all(failed.is_seen for failed in _FAILURES):
        # Python's exit handlers cannot change the exit code. C's can, and they run afterwards.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


SAVER = Saver()
