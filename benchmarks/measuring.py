"""Time and peak memory of one call."""

import gc
import multiprocessing
import re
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
