"""Keeps Ctrl-C and other signals out of the few lines that must run whole."""

import contextlib
import ctypes
import queue
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(signal.valid_signals())
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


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
    """Runs Python's signal handlers after the block and not within it, since any may raise."""
    # Handlers run on the main thread only, so no other needs this.
    on_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _SIGNALS if on_main and callable(h := signal.getsignal(n))}
    arrived: list[tuple[Any, Any]] = []
    deferring = True

    def defer(number: Any, frame: Any) -> None:
        if deferring:
            arrived.append((number, frame))
        else:  # An exception kept the old handler from being put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_python_handler(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            _set_python_handler(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)


def _set_python_handler(number: int, handler: Any) -> None:
    """`signal.signal`, except that a library which took the signal in C keeps it.

    `jax.distributed` takes SIGTERM that way, and Python still lists the handler from before.
    """
    native = _get_native_handler(number)
    signal.signal(number, handler)
    _set_native_handler(number, native)
