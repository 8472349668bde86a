"""Lets the processes of a job make a call together, or fail together.

Messages go through the key-value store of `jax.distributed`. Collectives would not do: from a
background thread, they could interleave with those of the training step.

Three rules keep the processes in step, whatever is raised and wherever:

- A call has its own keys: the name of its folder, and how many calls for that name came before.
  So the messages of two calls never pair, and a call that one process skips harms no other name.
- A process that leaves a call early hangs up: it posts its error under every key that another
  may wait for. That needs no answer, and can be repeated.
- What must not stop halfway is handed to a thread, where no signal is raised.
"""

import collections
import contextlib
import errno
import itertools
import json
import logging
import os
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax

from fnopt._common.errors import DamageError, NotSyncedError
from fnopt._common.interrupts import Latch, deferred_signals

T = TypeVar("T")

TIMEOUT_SECONDS = 3600
PATIENCE_SECONDS = 10  # A longer wait is logged, and checked for a deadlock.
_POLLS_PER_SECOND = 20_000  # By all the processes of a job together.
_KINDS = {kind.__name__: kind for kind in (ValueError, DamageError, OSError, NotSyncedError)}


class Exchange:
    """Numbers the calls that this process makes together with the others."""

    def __init__(self) -> None:
        self._entered: collections.Counter[str] = collections.Counter()

    def call(self, path: object, body: Callable[["Call"], T]) -> T:
        """Runs `body`, and hangs up if it raises. It is the first thing that a save does."""
        call = Call()
        try:
            return body(self._enter(call, path))
        except BaseException as error:
            self._enter(call, path).leave(error)
            raise

    def _enter(self, call: "Call", path: object) -> "Call":
        """Gives `call` its number once, even if an exception cuts the first try short."""
        # Only the last name counts, since hosts may mount one disk in different places.
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        name = str(text).rstrip("/").rpartition("/")[2]
        with deferred_signals():
            if not hasattr(call, "id"):
                call.entered, call.done, call.owner = self._entered, Latch(), {}
                number = self._entered[name]
                call.id, self._entered[name] = (name, number), number + 1
        return call


class Call:
    """One process's side of one call. `Exchange` fills it in, so that making it cannot fail."""

    id: tuple[str, int]
    entered: collections.Counter[str]
    done: Latch
    owner: dict[str, str]
    outcome: futures.Future[None] | None = None  # Once a thread has been given the rest.
    abandoned = False
    _rounds = 0

    def together(self, work: Callable[[], Any], decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Runs `work` on every process, then `decide` on process 0, with all the results.

        Returns this process's item of the decision. Results and items are JSON data.
        If `work` fails anywhere, process 0 raises only once it has ended everywhere.
        """
        self._rounds += 1
        if jax.process_index() > 0:
            self._send(self._rounds, {"result": work()})
            return _result(self._receive(0))
        others = range(1, jax.process_count())
        try:
            own = work()
        finally:
            reports = [self._receive(other) for other in others]
        decision = decide([own, *map(_result, reports)])
        self.answer(decision)
        return decision[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Returns what `work` gives on process 0, once all processes have come this far."""
        return self.together(lambda: None, lambda reports: [work()] * len(reports))

    def raise_on_all(self, error: Exception | None) -> None:
        """Raises on every process if any has an error. Unlike a hang-up, the call can go on."""
        failure = error and _failure(error)
        if first := self.together(
            lambda: failure, lambda rs: [next(filter(None, rs), None)] * len(rs)
        ):
            _result(first)

    def answer(self, decision: list[Any]) -> None:
        """Ends the present round, on process 0. Only the first answer counts."""
        for other in range(1, jax.process_count()):
            post(_key(self.id, self._rounds, 0, other), {"result": decision[other]})

    def take_over(self) -> bool:
        """Makes this thread the one that ends the call, unless the caller has left it already."""
        return self.owner.setdefault("ends it", "thread") == "thread"

    def leave(self, error: BaseException) -> None:
        """Tells that the caller is gone. A thread that has taken over ends the call by itself."""
        with deferred_signals():
            self.abandoned = True
            if self.owner.setdefault("ends it", "caller") == "caller":
                self.hang_up(error)
                self.done.set()

    def hang_up(self, error: BaseException) -> None:
        """Fails the call on the other processes, none of which is more than a round ahead."""
        for round in range(max(1, self._rounds), self._rounds + 2):
            self._send(round, _failure(error))

    def _send(self, round: int, message: dict[str, Any]) -> None:
        rank = jax.process_index()
        for receiver in [0] if rank else range(1, jax.process_count()):
            post(_key(self.id, round, rank, receiver), message)

    def _receive(self, sender: int) -> dict[str, Any]:
        key, start = _key(self.id, self._rounds, sender, jax.process_index()), time.monotonic()
        with contextlib.ExitStack() as cleanup:
            alarms = (PATIENCE_SECONDS * 4**n for n in itertools.count())
            alarm, elsewhere = next(alarms), None
            while (message := peek(key)) is None:
                waited = time.monotonic() - start
                if elsewhere:  # Seen before that last try, so it is no sign of being ahead.
                    raise self._deadlock(sender, elsewhere)
                if waited > TIMEOUT_SECONDS:
                    reason = f"Process {sender} did not answer. All must make the same saves."
                    raise TimeoutError(errno.ETIMEDOUT, reason)
                if waited > alarm:
                    text = (
                        "Process %d has waited %.0f s for process %d, at the checkpoint %r. That "
                        "process is slow, has died, or has skipped a call that all must make."
                    )
                    arguments = jax.process_index(), waited, sender, self.id[0]
                    logging.getLogger("fnopt.checkpoint").warning(text, *arguments)
                    cleanup.enter_context(self._showing_wait())
                    alarm = next(alarms)
                if waited > PATIENCE_SECONDS and sender > 0 and self._rounds == 1:
                    elsewhere = self._waits_elsewhere(sender)
                time.sleep(max(min(waited / 8, 0.5), jax.process_count() / _POLLS_PER_SECOND))
        delete(key)
        return message

    @contextlib.contextmanager
    def _showing_wait(self) -> Iterator[None]:
        key = f"fnopt/waiting/{jax.process_index()}"
        try:
            client().key_value_set(key, json.dumps(self.id), allow_overwrite=True)
            yield
        finally:
            client().key_value_delete(key)

    def _waits_elsewhere(self, other: int) -> tuple[str, int] | None:
        """The call in which `other` waits, if this process has yet to enter it."""
        found = peek(f"fnopt/waiting/{other}")
        return tuple(found) if found and found[1] >= self.entered[found[0]] else None

    def _deadlock(self, other: int, theirs: tuple[str, int]) -> OSError:
        """Fails the other call too, since each would wait for the other for good."""
        error = OSError(
            errno.ENOENT,
            f"Process 0 is at {self.id[0]!r} and process {other} at {theirs[0]!r}. All processes "
            "must make the same saves, each to one path on a shared disk.",
        )
        post(_key(theirs, 1, 0, other), _failure(error))
        return error


def client() -> Any:
    """The key-value store of `jax.distributed`, to which only Orbax has a public way."""
    from orbax.checkpoint import multihost

    return multihost.get_jax_distributed_client()


def peek(key: str) -> Any:
    """The JSON data under `key`, or `None` if there is none yet."""
    with _asking(harmless="NOT_FOUND"):
        return json.loads(client().key_value_try_get(key))
    return None


def wait_for(key: str) -> Any:
    """Waits for the JSON data under `key`, without a limit and without running signal handlers.

    A shorter wait must poll with `peek`: the coordinator never frees a wait that has timed out.
    """
    with _asking():
        return json.loads(client().blocking_key_value_get(key, 10**12))


def post(key: str, message: Any) -> None:
    """Posts JSON data, unless there is some under `key`."""
    with _asking(harmless="ALREADY_EXISTS"):
        client().key_value_set(key, json.dumps(message))


def delete(key: str) -> None:
    """Deletes `key` and every key below it."""
    with _asking():
        client().key_value_delete(key)


def release(folder: str) -> None:
    """Tells that this process has read the keys in `folder`. The last to do so deletes them."""
    with _asking():
        if client().key_value_increment(f"{folder}/readers", 1) == jax.process_count():
            client().key_value_delete(folder)


@contextlib.contextmanager
def _asking(harmless: str | None = None) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not harmless or harmless not in str(error):
            raise ConnectionError(errno.ENOTCONN, f"The job has broken up: {error}") from error


def _key(call: tuple[str, int], round: int, sender: int, receiver: int) -> str:
    name = urllib.parse.quote(call[0], errors="backslashreplace")
    return f"fnopt/checkpoint/{name}:{call[1]}/{round}/{sender}-{receiver}"


def _failure(error: BaseException) -> dict[str, Any]:
    rank = jax.process_index()
    origin = f"On process {rank}: " if rank else ""
    kind = next((kind.__name__ for kind in type(error).__mro__ if kind in _KINDS.values()), None)
    if isinstance(error, OSError):
        return {"raise": kind, "args": [error.errno, f"{origin}{error.strerror or error}"]}
    text = f"{origin}{error}" if kind else f"Process {rank} was stopped by {error!r}."
    return {"raise": kind or "ValueError", "args": [text]}


def _result(message: dict[str, Any]) -> Any:
    if "raise" in message:
        raise _KINDS[message["raise"]](*message["args"])
    return message["result"]
