"""Turns a signal or a timer on one process into one step at which all of them act.

JAX has such a sync point for signals too, but it hears only SIGTERM and fires only once.
"""

import atexit
import contextlib
import ctypes
import functools
import math
import multiprocessing
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, Self, SupportsIndex

import jax

from fnopt.checkpoint import exchange

_CAUGHT: list[signal.Signals] = []  # By all the blocks that are open.
_LOADER_MODULES = "grain.", "torch.utils.data.", "torchdata."  # Where their workers' code is.
_start_process = BaseProcess.start


class Preemption:
    """Within `with`, catches the signals by which a job is told to stop.

    With several processes, each enters the block and calls `reached` at every step. The workers
    that Grain and PyTorch's `DataLoader` start within the block outlive the signal, so that the
    loop can reach its last step.

    Args:
        *signals: Those to catch. By default, `signal.SIGTERM`.

    Example:
        >>> with Preemption() as notice:
        ...     for step in range(100):
        ...         if step == 7:
        ...             signal.raise_signal(signal.SIGTERM)
        ...         if notice.reached(step):
        ...             break
        >>> step
        7
    """

    def __init__(self, *signals: int) -> None:
        if not all(isinstance(number, int) for number in signals):
            raise TypeError(f"Preemption takes signals such as signal.SIGUSR1, not {signals!r}.")
        self._signals = [signal.Signals(number) for number in signals or [signal.SIGTERM]]
        self._open: contextlib.ExitStack | None = None
        self._agreement: Agreement
        self._reached = False

    def __enter__(self) -> Self:
        if self._open:
            raise RuntimeError("This Preemption is in use. Make another for an inner block.")
        self._reached = False
        with contextlib.ExitStack() as stack:
            self._agreement = stack.enter_context(contextlib.closing(Agreement("Preemption")))
            for caught in self._signals:
                stack.enter_context(_handling(caught, self._agreement.request))
            if hasattr(signal, "sigwaitinfo"):  # macOS lacks it.
                stack.enter_context(_shielding_workers(self._signals))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        stack, self._open = self._open, None
        if stack:
            stack.close()

    def reached(self, step: SupportsIndex) -> bool:
        """Whether to stop. It turns true at the same `step` on every process, and stays true."""
        if self._open and not self._reached:
            self._reached = self._agreement.is_reached(operator.index(step))
        elif not self._reached:
            raise RuntimeError("No signal is caught outside `with checkpoint.Preemption():`.")
        return self._reached


class Timer:
    """Tells all processes at the same step that some seconds have passed on process 0's clock."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds, self._start = seconds, math.inf
        self._agreement: Agreement | None = None
        self._due_step: int | None = None

    def restart(self) -> None:
        self._start = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Every process calls this at every step. The first call starts the timer."""
        if self.seconds is None or step == self._due_step:
            return step == self._due_step
        self._start = min(self._start, now := time.monotonic())
        self._agreement = self._agreement or Agreement("should_save")
        if jax.process_index() == 0 and now - self._start >= self.seconds:
            self._agreement.request()
        if self._agreement.is_reached(step):
            self._due_step = step
            self.restart()
            self.close()
        return step == self._due_step

    def close(self) -> None:
        agreement, self._agreement = self._agreement, None
        if agreement:
            agreement.close()


class Agreement:
    """Finds one step for all processes, soon after any of them has asked for one.

    Until then it sends no message. A request goes to process 0, which wakes a thread on every
    process. Each thread reports the last step that its process has passed, and from then on
    `is_reached` waits for the highest report. So no process passes the step that is agreed.
    """

    def __init__(self, name: str) -> None:
        self._rank, self._count = jax.process_index(), jax.process_count()
        self._is_requested = self._has_reported = self._is_closed = False
        self._lock, self._passed = threading.Lock(), -math.inf
        self._last: futures.Future[float] = futures.Future()
        if self._count > 1:
            exchange.client()  # It imports Orbax, which would be too slow in a signal handler.
            _, number = exchange.call(name, lambda call: call.id)
            self._prefix = f"fnopt/{name}/{number}"
            self._thread = threading.Thread(target=self._listen, name="fnopt-agree", daemon=True)
            self._thread.start()
            atexit.register(self.close)  # The thread must end before JAX disconnects.

    def request(self) -> None:
        """Asks for a step. It is safe in a signal handler."""
        if self._count > 1 and not self._is_requested and not self._has_reported:
            exchange.post(f"{self._prefix}/wake/0", True)
        self._is_requested = True

    def is_reached(self, step: int) -> bool:
        """Whether `step` is the agreed one or later. Every process calls this at every step."""
        if self._count == 1:
            return self._is_requested
        with self._lock:
            if not self._has_reported and not self._is_requested:
                self._passed = step
                return False
        return step > self._last.result()

    def close(self) -> None:
        """Ends the thread. It leaves a report, should another process make a request later."""
        if self._count > 1 and not self._is_closed:
            self._is_closed = True
            atexit.unregister(self.close)
            if not self._last.done():
                exchange.post(f"{self._prefix}/wake/{self._rank}", False)
            self._thread.join()

    def _listen(self) -> None:
        try:
            self._last.set_result(self._agree())
        except ConnectionError as error:
            self._last.set_exception(error)

    def _agree(self) -> float:
        """Returns the last step that any process has passed."""
        is_wanted = exchange.wait_for(f"{self._prefix}/wake/{self._rank}")  # False from `close`.
        with self._lock:
            self._has_reported = True
        last = math.inf  # If process 0 has left its loop, there is no step to stop at.
        if self._rank > 0:
            exchange.post(f"{self._prefix}/passed/{self._rank}", self._passed)
            if is_wanted:
                last = exchange.wait_for(f"{self._prefix}/last")
        else:
            others = range(1, self._count)
            for rank in others:
                exchange.post(f"{self._prefix}/wake/{rank}", True)
            if is_wanted:
                reports = [exchange.wait_for(f"{self._prefix}/passed/{r}") for r in others]
                last = max(self._passed, *reports)
            exchange.post(f"{self._prefix}/last", last)
        exchange.release(self._prefix, self._count)
        return last


@contextlib.contextmanager
def _handling(number: signal.Signals, handler: Callable[[], None]) -> Iterator[None]:
    """Sets a handler, and then puts back the old one, even one that Python does not know of.

    `jax.distributed` takes SIGTERM in C, where Python sees the default, which is to die.
    """
    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(256)  # A struct sigaction.
    libc.sigaction(int(number), None, action)
    previous, owner = signal.getsignal(number) or signal.SIG_DFL, os.getpid()

    def handle(*_: object) -> None:
        if os.getpid() == owner:
            handler()
        else:  # A forked worker must still be able to be ended.
            signal.signal(number, previous)
            signal.raise_signal(number)

    signal.signal(number, handle)
    try:
        yield
    finally:
        signal.signal(number, previous)
        libc.sigaction(int(number), action, None)


@contextlib.contextmanager
def _shielding_workers(signals: list[signal.Signals]) -> Iterator[None]:
    """Makes data loaders' new workers ignore `signals`, unless their parent sends them.

    A scheduler may signal every process of a job. `multiprocessing` has no hook that reaches a
    spawned worker, so its `start` is replaced.
    """
    _CAUGHT.extend(signals)
    BaseProcess.start = _start_shielded  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del _CAUGHT[-len(signals) :]
        # A fork server keeps the mask that it started with, so its later workers need theirs set.
        if not _CAUGHT and "multiprocessing.forkserver" not in sys.modules:
            BaseProcess.start = _start_process  # type: ignore[method-assign]


def _start_shielded(process: Any) -> None:
    """Starts a loader's worker with the signals blocked. Unlike a handler, that survives `exec`."""
    module = getattr(getattr(process, "_target", None), "__module__", None) or ""
    signals = list(_CAUGHT) if module.startswith(_LOADER_MODULES) else []
    if signals:
        resource_tracker.ensure_running()  # Start it first, since starting it unblocks SIGTERM.
    elif "multiprocessing.forkserver" not in sys.modules:
        return _start_process(process)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        process.run = functools.partial(_run_shielded, process.run, mask, signals)
        return _start_process(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        vars(process).pop("run", None)


def _run_shielded(run: Callable[[], None], mask: set[int], signals: list[signal.Signals]) -> None:
    """Runs in the worker. A thread takes the signals, since a handler cannot see who sent one."""
    parent: Any = multiprocessing.parent_process()
    original_ppid, main_thread = os.getppid(), threading.get_ident()

    def watch() -> None:
        caught = signal.sigwaitinfo(signals)
        # A signal from anybody else takes effect once the parent has ended.
        while caught.si_pid != parent.pid and os.getppid() == original_ppid and parent.is_alive():
            caught = signal.sigtimedwait(signals, 1) or caught
        if (loading := sys.modules.get("torch.utils.data")) and loading.get_worker_info():
            os._exit(0)  # A DataLoader takes any other end of a worker for a crash.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        signal.raise_signal(caught.si_signo)
        # A handler that the worker has set runs on the main thread, which may need waking.
        signal.pthread_kill(main_thread, signal.SIGURG)

    signal.pthread_sigmask(signal.SIG_SETMASK, {*mask, *signals})
    if signals:
        signal.signal(signal.SIGURG, lambda *_: None)
        for number in signals:
            signal.signal(number, signal.SIG_DFL)  # A fork has inherited the block's handler.
        threading.Thread(target=watch, name="fnopt-preemption", daemon=True).start()
    run()
