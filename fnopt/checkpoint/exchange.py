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


_ENTERED: collections.Counter[str] = collections.Counter()  # The calls so far, by name.


def call(path: object, body: Callable[["JointCall"], T]) -> T:
    """Runs `body` as a call that all processes make, and hangs up if it raises."""
    joint = JointCall()
    try:
        return body(_enter(joint, path))
    except BaseException as error:
        _enter(joint, path).leave(error)
        raise


def _enter(joint: "JointCall", path: object) -> "JointCall":
    """Gives a call its number once, even if an exception cuts the first try short."""
    # Only the last name counts, since hosts may mount one disk in different places.
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    name = str(text).rstrip("/").rpartition("/")[2]
    with deferred_signals():
        if not hasattr(joint, "id"):
            joint.done, joint.owner, number = Latch(), {}, _ENTERED[name]
            joint.id, _ENTERED[name] = (name, number), number + 1
    return joint


class JointCall:
    """One process's side of one call. `_enter` fills it in, so that making it cannot fail."""

    id: tuple[str, int]
    done: Latch
    owner: dict[str, str]  # Who ends the call. `setdefault` settles a race for that atomically.
    outcome: futures.Future[None] | None = None  # It is set once a thread runs the rest.
    is_abandoned = False
    _round = 0

    def together(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Runs `work` on every process, then `decide` on process 0, with all the results.

        Every process returns the decision. The results and the decision are JSON data.
        If `work` fails anywhere, process 0 raises only once it has ended everywhere.
        """
        self._round += 1
        if rank := jax.process_index():
            folder = _folder(self.id, self._round)
            post(f"{folder}/from/{rank}", {"result": work()})
            answer = self._receive(f"{folder}/answer", 0)
            release(folder, jax.process_count() - 1)
            return _result(answer)
        try:
            result = work()
        finally:
            reports = self._gather()
        decision = decide([result, *map(_result, reports)])
        self.answer(decision)
        return decision

    def on_first(self, work: Callable[[], T]) -> T:
        """Returns what `work` gives on process 0, once all processes have come this far."""
        return self.together(lambda: None, lambda _: work())

    def first_error(self, error: Exception | None) -> Exception | None:
        """The error of the lowest process that has one. The call can go on afterwards."""
        failure = error and _failure(error)
        first = self.together(lambda: failure, lambda found: next(filter(None, found), None))
        return error if first == failure else _KINDS[first["raise"]](*first["args"])

    def answer(self, decision: Any) -> None:
        """Ends the present round, on process 0. Only the first answer counts."""
        if jax.process_count() > 1:
            post(f"{_folder(self.id, self._round)}/answer", {"result": decision})

    def take_over(self) -> bool:
        """Makes this thread the one that ends the call, unless the caller has left it already."""
        return self.owner.setdefault("ends it", "thread") == "thread"

    def leave(self, error: BaseException) -> None:
        """Notes that the caller is gone. A thread that has taken over ends the call by itself."""
        with deferred_signals():
            self.is_abandoned = True
            if self.owner.setdefault("ends it", "caller") == "caller":
                self.hang_up(error)
                self.done.set()

    def hang_up(self, error: BaseException) -> None:
        """Fails the call on the other processes, none of which is more than a round ahead."""
        key = f"from/{jax.process_index()}" if jax.process_index() else "answer"
        for round in range(max(1, self._round), self._round + 2) if jax.process_count() > 1 else ():
            post(f"{_folder(self.id, round)}/{key}", _failure(error))

    def _gather(self) -> list[dict[str, Any]]:
        """The reports of the other processes, in a number of requests that grows slowly."""
        folder, others = f"{_folder(self.id, self._round)}/from", range(1, jax.process_count())
        texts: dict[int, str] = {}
        while missing := [rank for rank in others if rank not in texts]:
            middle = missing[len(missing) // 2]
            self._receive(f"{folder}/{middle}", middle)
            with _asking():
                found = client().key_value_dir_get(folder)
            texts = {int(key.rpartition("/")[2]): text for key, text in found}
        return [json.loads(texts[rank]) for rank in others]

    def _receive(self, key: str, sender: int) -> dict[str, Any]:
        start = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            alarms = (PATIENCE_SECONDS * 4**n for n in itertools.count())
            alarm, elsewhere = next(alarms), None
            while (message := peek(key)) is None:
                waited = time.monotonic() - start
                if elsewhere:  # The peer is still waiting in another call: a deadlock.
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
                if waited > PATIENCE_SECONDS and sender > 0 and self._round == 1:
                    elsewhere = self._waits_elsewhere(sender)
                time.sleep(max(min(waited / 8, 0.5), jax.process_count() / _POLLS_PER_SECOND))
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
        return tuple(found) if found and found[1] >= _ENTERED[found[0]] else None

    def _deadlock(self, other: int, theirs: tuple[str, int]) -> OSError:
        """Fails the other call too, since each would wait for the other forever."""
        error = OSError(
            errno.ENOENT,
            f"Process 0 is at {self.id[0]!r} and process {other} at {theirs[0]!r}. All processes "
            "must make the same saves, each to one path on a shared disk.",
        )
        post(f"{_folder(theirs, 1)}/answer", _failure(error))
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


def release(folder: str, readers: int) -> None:
    """Notes that this process has read the keys in `folder`. The last reader deletes them."""
    with _asking():
        if client().key_value_increment(f"{folder}/readers", 1) == readers:
            client().key_value_delete(folder)


@contextlib.contextmanager
def _asking(harmless: str | None = None) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not harmless or harmless not in str(error):
            raise ConnectionError(errno.ENOTCONN, f"The job has broken up: {error}") from error


def _folder(call: tuple[str, int], round: int) -> str:
    name = urllib.parse.quote(call[0], errors="backslashreplace")
    return f"fnopt/checkpoint/{name}:{call[1]}/{round}"


def _failure(error: BaseException) -> dict[str, Any]:
    rank = jax.process_index()
    origin = f"On process {rank}: " if rank else ""
    kind = next((kind.__name__ for kind in type(error).__mro__ if kind in _KINDS.values()), None)
    if isinstance(error, OSError):
        return {"raise": kind, "args": [error.errno, f"{origin}{error.strerror or error}"]}
    # An interrupt just after a context manager's `yield` reaches that generator as `GeneratorExit`.
    cause = "an interrupt" if isinstance(error, GeneratorExit) else repr(error)
    text = f"{origin}{error}" if kind else f"Process {rank} was stopped by {cause}."
    return {"raise": kind or "ValueError", "args": [text]}


def _result(message: dict[str, Any]) -> Any:
    if "raise" in message:
        raise _KINDS[message["raise"]](*message["args"])
    return message["result"]
