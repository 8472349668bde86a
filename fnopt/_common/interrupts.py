"""Keeps Ctrl-C out of the few lines that must run whole."""

import contextlib
import queue
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax


class Latch:
    """Like `threading.Event`, which Ctrl-C in a waiter can leave locked for good."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._wake.put(None)

    def wait(self) -> None:
        while not self.is_set:
            with contextlib.suppress(queue.Empty):
                self._wake.put(self._wake.get(timeout=0.5))  # It wakes the next waiter too.


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Runs Python's handlers of SIGINT and SIGTERM after the block, and not within it."""
    # Programs often make SIGTERM raise too, with `sys.exit`. But `jax.distributed` takes that
    # signal in C, behind Python's back, and setting a handler would take it away again.
    numbers = [signal.SIGINT, *([] if jax.distributed.is_initialized() else [signal.SIGTERM])]
    # Handlers run on the main thread only, so no other needs this.
    on_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in numbers if on_main and callable(h := signal.getsignal(n))}
    arrived: list[tuple[Any, Any]] = []
    deferring = True

    def defer(number: Any, frame: Any) -> None:
        if deferring:
            arrived.append((number, frame))
        else:  # An exception kept the old handler from being put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
