"""Runs the parts of a report, so that none of them can stop the rest."""

import importlib.util
import multiprocessing
import sys
import textwrap
import time
import traceback
from typing import NamedTuple

OK, SKIPPED, FAILED = "ok", "skipped", "FAILED"


class Row(NamedTuple):
    name: str
    outcome: str
    details: str


class Unavailable(Exception):
    """This machine lacks something that a part needs."""


def row_of_error(name, error):
    """Only a whole package counts as missing. A module that is gone from one is a failure."""
    if isinstance(error, Unavailable):
        return Row(name, SKIPPED, str(error))
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            return Row(name, SKIPPED, f"{package} is not installed")
    traceback.print_exception(error)
    return Row(name, FAILED, textwrap.shorten(f"{type(error).__name__}: {error}", 200))


def run(parts, seconds, seconds_each):
    """Returns the rows of all `parts`: functions by name, which return details or their own rows.

    They run in a worker process, since XLA can abort or hang. After a failure the rest get a new
    worker, since one error can leave a GPU's context unusable.
    """
    deadline, waiting, rows = time.monotonic() + seconds, dict(parts), []
    while waiting and time.monotonic() < deadline:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(waiting, sender))
        worker.start()
        sender.close()  # Now the pipe ends when the worker does.
        try:
            for name in list(waiting):
                print(f"Running: {name}", file=sys.stderr)
                limit = max(0, min(seconds_each, deadline - time.monotonic()))
                rows += (own := _receive(name, receiver, worker, limit))
                del waiting[name]
                if _failed(own):
                    break
        finally:
            worker.kill()
            worker.join()
            receiver.close()
    return rows + [Row(name, FAILED, "no time was left to run it") for name in waiting]


def _receive(name, receiver, worker, limit):
    if not receiver.poll(limit):
        return [Row(name, FAILED, f"it was stopped after {limit:.0f} seconds")]
    try:
        return receiver.recv()
    except EOFError:
        worker.join()
        return [Row(name, FAILED, f"its process ended with code {worker.exitcode}")]


def _work(parts, sender):
    for name, part in parts.items():
        try:
            result = part()
            rows = [Row(name, OK, result)] if isinstance(result, str) else result
        except Exception as error:
            rows = [row_of_error(name, error)]
        sender.send(rows)
        if _failed(rows):
            return


def _failed(rows):
    return any(row.outcome == FAILED for row in rows)


def start(part, makers, try_out):
    """Returns the contenders that could be made and tried out, and a row for each of the others."""
    started, rows = {}, {}
    for name, make in makers.items():
        try:
            try_out(contender := make())
            started[name] = contender
        except Exception as error:
            rows[name] = row_of_error(f"{part}: {name}", error)
    return started, rows
