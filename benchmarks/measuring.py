"""Time and peak memory of one call, and the times of contenders that take turns."""

import gc
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import jax
import numpy as np


def timed(function, *args, touch=0):
    """Returns the seconds that a call takes, and its result.

    A virtual machine's host takes idle memory back, and whoever uses it next pays for that.
    So `touch` bytes are used and freed just before.
    """
    gc.collect()
    np.ones(touch, np.uint8)
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def take_turns(contenders, rounds, steps=5):
    """Returns each contender's seconds per step in each round. `run(steps)` waits for its steps."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run(2)  # Compiles, and lets the threads of the one before fall asleep.
            start = time.perf_counter()
            run(steps)
            times[name].append((time.perf_counter() - start) / steps)
    return times


def speedup(own, peers):
    """The median over the rounds, so that each ratio is of two times that are seconds apart."""
    return statistics.median(b / a for a, b in zip(own, peers, strict=True))


def round_trips(peers, tree, repeats, place, delete, touch=0):
    """Each peer's median seconds to save `tree` at `place(name)`, and to load it. They take turns.

    A peer is a `save(path)` and a `load(path)`. `delete(path)` clears up after each turn.
    """
    seconds = {name: [] for name in peers}
    for repeat in range(repeats):
        for name, (save, load) in peers.items():
            path = place(f"{name}{repeat}")
            saving, _ = timed(save, path, touch=touch)
            loading, loaded = timed(load, path, touch=touch)
            assert all(np.array_equal(loaded[key], tree[key]) for key in tree), name
            del loaded
            delete(path)
            seconds[name].append((saving, loading))
    return {name: np.median(pairs, axis=0) for name, pairs in seconds.items()}


def print_round_trips(medians, baseline):
    for name, pair in medians.items():
        ratio = pair / medians[baseline]
        print(f"  {name:10}{pair[0]:8.2f}{pair[1]:8.2f}{ratio[0]:8.2f}x{ratio[1]:8.2f}x")


def peak_mib(function, *args):
    """Returns how far a call raises Linux's high-water mark, mapped pages too, and its result."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's own mark.
    before = status("VmRSS")
    result = jax.block_until_ready(function(*args))
    return status("VmHWM") - before, result


def in_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)
