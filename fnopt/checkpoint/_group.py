"""Lets the processes of a job take a step together, or fail together.

Messages go through the key-value store of `jax.distributed`. Collectives would not
do: from a background thread, they could interleave with those of the training step.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

TIMEOUT_SECONDS = 3600

_rounds = itertools.count()


def together(work: Callable[[], Any], decide: Callable[[list[Any]], list[Any]]) -> Any:
    """Runs `work` on every process, then `decide` on process 0, with all the results.

    Returns this process's item of the decision. Results and items are JSON data. An
    error anywhere is raised everywhere, and only once no process is at work any more.
    """
    rank, size = jax.process_index(), jax.process_count()
    if size == 1:
        return decide([work()])[0]
    channel = f"fnopt/checkpoint/{next(_rounds)}"
    if rank > 0:
        try:
            _send(f"{channel}/from/{rank}", {"result": work()})
        except BaseException as error:
            _send(f"{channel}/from/{rank}", _failure(error, rank))
            _receive(f"{channel}/to/{rank}", 0)
            raise
        return _result(_receive(f"{channel}/to/{rank}", 0))

    others = range(1, size)
    try:
        try:
            own = work()
        finally:
            reports = [_receive(f"{channel}/from/{other}", other) for other in others]
        decision = decide([own, *map(_result, reports)])
    except BaseException as error:
        for other in others:
            _send(f"{channel}/to/{other}", _failure(error, rank))
        raise
    for other in others:
        _send(f"{channel}/to/{other}", {"result": decision[other]})
    return decision[0]


def _failure(error: BaseException, rank: int) -> dict[str, Any]:
    origin = f"On process {rank}: " if rank else ""
    if isinstance(error, OSError) and error.errno:
        return {"errno": error.errno, "error": f"{origin}{error.strerror}"}
    return {"error": f"{origin}{error if isinstance(error, ValueError) else repr(error)}"}


def _result(message: dict[str, Any]) -> Any:
    if "errno" in message:
        raise OSError(message["errno"], message["error"])
    if "error" in message:
        raise ValueError(message["error"])
    return message["result"]


def _send(key: str, message: dict[str, Any]) -> None:
    ocp.multihost.get_jax_distributed_client().key_value_set(key, json.dumps(message))


def _receive(key: str, sender: int) -> dict[str, Any]:
    client = ocp.multihost.get_jax_distributed_client()
    try:
        message = client.blocking_key_value_get(key, 1000 * TIMEOUT_SECONDS)
    except jax.errors.JaxRuntimeError as error:
        raise TimeoutError(
            f"Process {sender} did not answer. Every process must make the same saves."
        ) from error
    client.key_value_delete(key)
    return json.loads(message)
