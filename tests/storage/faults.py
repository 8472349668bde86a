"""A kill, an I/O error or a full disk at each call by which a writer changes a file.

The writers run in a process that has `faults.c` preloaded, and that forks for each trial
before it has any threads. Tests take a sample of the calls, and benchmarks take all.
"""

import collections
import ctypes
import errno
import itertools
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

from fnopt import AdamWState, adamw, checkpoint, interop
from fnopt._storage import _disk
from tests.interop import saved_runs

FAULTS = {"kill": 0, "EIO": errno.EIO, "ENOSPC": errno.ENOSPC}


def _tree(number):
    return {"small": np.full(3, number, "f4"), "large": np.full(2000, number, "f4")}


def _save(path, number):
    checkpoint.save(path, _tree(number), overwrite=True)


def _save_without_swap(path, number):
    _disk._exchange = lambda a, b: False
    _save(path, number)


def _save_step(path, number):
    checkpoint.Manager(path, keep=1).save(number, _tree(number))


def _write(format, **options):
    return lambda path, n: interop.write(path, _tree(n), format, overwrite=True, **options)


def _write_run(path, number):
    """The first call, which has no fault, also makes the run to start from."""
    source, weights = path.parents[1] / "source", _tree(number)
    if not source.exists():
        groups = [[name] for name in weights]
        saved = saved_runs.optimizer(weights, groups, lr=0.5, initial_lr=1.0)
        saved_runs.trainer_run(source, saved, weights)
    state = AdamWState(np.int32(10), np.int32([10, 10]), weights, weights, None)
    _read_run(source).write(path, weights, adamw(), state, overwrite=True)


def _read_run(path):
    return interop.read_run(path, names=list(_tree(0)))


# How to write a number, and how to read it.
WRITERS = {
    "save": (_save, checkpoint.load),
    "save, without a swap": (_save_without_swap, checkpoint.load),
    "Manager.save": (_save_step, lambda path: checkpoint.Manager(path).load()),
    **{format: (_write(format), interop.read) for format in ("torch", "safetensors", "dcp")},
    "safetensors in shards": (_write("safetensors", max_shard_size=100), interop.read),
    "Run.write": (_write_run, lambda path: _read_run(path).weights),
}


def run(folder, calls, seed=0):
    """Counts the outcomes by writer and fault, at `calls` calls of each, or at all."""
    library = folder / "faults.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", source, "-o", library], check=True
    )
    output = subprocess.check_output(
        [sys.executable, "-B", "-m", __name__, json.dumps([str(folder), calls, seed])],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LD_PRELOAD": str(library), "JAX_PLATFORMS": "cpu"},
    )
    return {tuple(key): count for key, count in json.loads(output)}


def _sweep(folder, calls, seed):
    rng, outcomes, arm = random.Random(seed), collections.Counter(), ctypes.CDLL(None).arm
    before, trial = Path(folder, "before"), Path(folder, "trial")

    def attempt(write, call, fault):
        arm(call, fault)
        try:
            write(trial / "run", 2)
        except OSError as error:
            if error.errno != fault:
                raise
            return "in place" if "is in place" in str(error) else "raised"
        finally:
            made = arm(-1, 0)
        return made

    def check(write, read, ending):
        [number] = {int(x) for leaf in read(trial / "run").values() for x in np.asarray(leaf)}
        assert number in {"killed": (1, 2), "raised": (1,)}.get(ending, (2,)), (number, ending)
        write(trial / "run", 3)
        assert np.asarray(read(trial / "run")["large"])[0] == 3
        assert not list(trial.rglob("*-tmp-*"))
        return {1: "old", 2: "new"}[number]

    for name, (write, read) in WRITERS.items():
        shutil.rmtree(before, ignore_errors=True)
        _forked(write, before / "run", 1)
        _copy(before, trial)
        total = _forked(attempt, write, -1, 0)
        points = list(itertools.product(FAULTS, range(total)))
        for fault, call in points if calls is None else rng.sample(points, calls):
            _copy(before, trial)
            try:
                left = _forked(check, write, read, _forked(attempt, write, call, FAULTS[fault]))
            except ChildProcessError:
                print(f"That was {name}, with {fault} at call {call}.", file=sys.stderr)
                left = "FAILED"
            outcomes[name, fault, left] += 1
    return outcomes


def _copy(source, destination):
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination)


def _forked(function, *args):
    """Returns what `function` gives in a child process, or "killed"."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, json.dumps(function(*args)).encode())
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        result, code = pipe.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code not in (0, -signal.SIGKILL):
        raise ChildProcessError
    return json.loads(result) if result else "killed"


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    print(json.dumps(list(_sweep(*json.loads(sys.argv[1])).items())))
