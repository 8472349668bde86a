"""Raises `KeyboardInterrupt` in fnopt's code: at a chosen line, or by a real signal."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import fnopt

PACKAGE = str(Path(fnopt.__file__).parent)


class AtLine:
    """Within the block, raises at the `number`th line of fnopt that this thread runs, from 0.

    With `None` it only counts. `lines` has each line's file, function and number.
    """

    def __init__(self, number=None):
        self.number, self.lines = number, []

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            self.lines.append((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno))
            if len(self.lines) - 1 == self.number:
                raise KeyboardInterrupt
        return self._trace


@contextlib.contextmanager
def sigint_after(seconds, number=signal.SIGINT):
    """Sends this process a real signal that acts as SIGINT does, and waits until it is sent.

    Python drops an exception that lands in a finalizer, or in JAX's garbage collection callback.
    The code in the block never sees that interrupt, so it is raised again after the block.
    """
    # A shell starts a background job with the signal ignored.
    signal.signal(number, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), number))
    dropped, report = [], sys.unraisablehook
    sys.unraisablehook = dropped.append
    try:
        timer.start()
        yield
    finally:
        try:
            timer.join()
        finally:
            sys.unraisablehook = report
    for error in dropped:
        if error.exc_type is KeyboardInterrupt:
            raise KeyboardInterrupt
        report(error)
