"""Runs a function on real processes that `jax.distributed` joins over loopback."""

import contextlib
import faulthandler
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Outcome(NamedTuple):
    """How one process ended. `result` is `None` unless its function returned."""

    returncode: int
    result: Any
    output: str


def run(function, count, *args, **options):
    """Returns what `function(*args)` gives on each process, and fails if any process does."""
    outcomes = launch(function, count, *args, **options)
    failures = [f"Process {i}:\n{o.output}" for i, o in enumerate(outcomes) if o.returncode]
    assert not failures, "\n".join(failures)
    return [outcome.result for outcome in outcomes]


def launch(function, count, *args, devices=2, timeout=120, heartbeat=100):
    """Calls `function(*args)` on `count` processes, each with `devices` CPU devices.

    The function must be defined at the top of a module, and its arguments and result
    must pickle. A process that is silent for `heartbeat` seconds counts as dead. One
    that still runs after `timeout` seconds is killed, and the test fails.
    """
    address = free_address()
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as cleanup:
        folder, children = Path(directory), []
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        for rank in range(count):
            settings = map(str, (folder, address, count, rank, devices, heartbeat, timeout))
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, *settings],
                cwd=Path(__file__).parent.parent,
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
                stdout=cleanup.enter_context((folder / f"{rank}.log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            children.append(cleanup.enter_context(child))
            cleanup.callback(child.kill)
        deadline = time.monotonic() + timeout
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in children:
                child.wait(deadline - time.monotonic())
        outcomes = [_outcome(folder, rank, child) for rank, child in enumerate(children)]
    hung = any(outcome.returncode is None for outcome in outcomes)
    assert not hung, "A process hung.\n" + "\n".join(outcome.output for outcome in outcomes)
    return outcomes


def _outcome(folder, rank, child):
    result = folder / f"{rank}.result"
    return Outcome(
        child.poll(),
        pickle.loads(result.read_bytes()) if result.exists() else None,
        (folder / f"{rank}.log").read_text(errors="replace"),
    )


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def join(address, count, rank, devices=2, heartbeat=100):
    """Makes this process one of a job's."""
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=heartbeat,
    )


def _serve(folder, address, count, rank, devices, heartbeat, timeout):
    faulthandler.dump_traceback_later(0.9 * float(timeout))  # Shows where it hangs, if it does.
    join(address, *map(int, (count, rank, devices, heartbeat)))
    function, args = pickle.loads(Path(folder, "call").read_bytes())
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax|flax|optax")
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
