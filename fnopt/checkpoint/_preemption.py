"""Turns a signal to any process into one step at which all of them stop.

While nothing happens, `reached` sends no message. The process that gets a signal wakes a thread
on each process. That thread reports the last step that its process has passed, and from then on
`reached` waits for the highest report. So no process passes the step that is agreed.

JAX has such a sync point too, but it hears only SIGTERM and fires only once.
"""

import contextlib
import ctypes
import math
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Self, SupportsIndex

import jax

from fnopt.checkpoint import distributed
from fnopt.checkpoint._save import SAVER


class Preemption:
    """Within `with`, catches the signals by which a job is told to stop.

    With several processes, each enters the block and calls `reached` at every step.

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
        self._agreement: _Agreement | None = None
        self._signalled = self._reached = False

    def __enter__(self) -> Self:
        if self._open:
            raise RuntimeError("This Preemption is in use. Make another for an inner block.")
        self._signalled = self._reached = False
        with contextlib.ExitStack() as stack:
            if jax.process_count() > 1:
                _, number = SAVER.exchange.call("Preemption", lambda call: call.id)
                self._agreement = stack.enter_context(contextlib.closing(_Agreement(number)))
            for caught in self._signals:
                stack.enter_context(_handling(caught, self._handle))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        stack, self._open = self._open, None
        if stack:
            stack.close()

    def reached(self, step: SupportsIndex) -> bool:
        """Whether to stop. It turns true at the same `step` on every process, and stays true."""
        if self._open and not self._reached:
            number, signalled = operator.index(step), self._signalled
            agreement = self._agreement
            self._reached = agreement.is_past(number, signalled) if agreement else signalled
        elif not self._reached:
            raise RuntimeError("No signal is caught outside `with checkpoint.Preemption():`.")
        return self._reached

    def _handle(self) -> None:
        if self._agreement and not self._signalled:
            self._agreement.announce()
        self._signalled = True


class _Agreement:
    """One process's part in finding the last step that any process has passed."""

    def __init__(self, number: int) -> None:
        self._prefix, self._rank = f"fnopt/preemption/{number}", jax.process_index()
        self._lock = threading.Lock()
        self._passed: float = -math.inf
        self._last: float | None = None
        self._has_reported = self._is_closed = False
        self._thread = threading.Thread(target=self._listen, name="fnopt-preemption", daemon=True)
        self._thread.start()

    def announce(self) -> None:
        for rank in range(jax.process_count()):
            distributed.post(f"{self._prefix}/wake/{rank}", True)

    def is_past(self, step: int, signalled: bool) -> bool:
        if signalled:
            self._report()
        with self._lock:
            if not self._has_reported:
                self._passed = step
                return False
        if self._last is None:
            self._last = self._get("last")
        return step > self._last

    def close(self) -> None:
        """Leaves what the others need, should one of them get a signal after this one is done."""
        self._is_closed = True
        distributed.post(f"{self._prefix}/wake/{self._rank}", True)
        self._thread.join()

    def _listen(self) -> None:
        while not distributed.get(f"{self._prefix}/wake/{self._rank}", 60_000):
            pass
        self._report()
        if self._rank == 0:
            reports = (self._get(f"passed/{rank}") for rank in range(jax.process_count()))
            last = math.inf if self._is_closed else max(reports)
            distributed.post(f"{self._prefix}/last", last)

    def _report(self) -> None:
        with self._lock:
            is_first, self._has_reported = not self._has_reported, True
        if is_first:
            distributed.post(f"{self._prefix}/passed/{self._rank}", self._passed)

    def _get(self, key: str) -> float:
        while (step := distributed.get(f"{self._prefix}/{key}", 500)) is None:
            if self._is_closed:
                return math.inf
        return step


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
        else:  # A forked worker, such as a data loader's, must still be able to be ended.
            signal.signal(number, previous)
            signal.raise_signal(number)

    signal.signal(number, handle)
    try:
        yield
    finally:
        signal.signal(number, previous)
        libc.sigaction(int(number), action, None)
