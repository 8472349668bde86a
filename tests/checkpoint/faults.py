"""Kills and bit flips. The tests run a few, and `benchmarks.faults` runs many."""

import collections
import multiprocessing
import random
import time

import numpy as np

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, flip


def generation(number):
    """A tree of which every leaf tells which save it is from."""
    arrays = [np.arange(size, dtype=np.float32) + number for size in (3, 700, 2000, 300_000)]
    return {"number": number, "arrays": arrays, "tied": arrays[2]}


def kill_overwrites(path, kills, seed=0):
    """Kills a process that overwrites `path`, and counts which checkpoint was left."""
    rng, left, number = random.Random(seed), collections.Counter(), 0
    checkpoint.save(path, generation(number))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for _ in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_overwrite_forever, args=(path, number, sender))
        child.start()
        try:
            sender.close()
            number, seconds = receiver.recv()
            time.sleep(rng.uniform(0, seconds))
        finally:
            child.kill()
            child.join()
        with receiver:
            number = max([number, *_drain(receiver)])
        checkpoint.verify(path)
        loaded = checkpoint.load(path)
        assert loaded["number"] in (number, number + 1)
        assert_same(loaded, generation(loaded["number"]))
        left["old" if loaded["number"] == number else "new"] += 1
        number = loaded["number"]
    return left


def flip_bits(path, flips, seed=0):
    """Flips one bit at a time in each file in turn, and counts what `load` did."""
    rng, outcomes = random.Random(seed), collections.Counter()
    checkpoint.save(path, generation(1))
    # Data files have random names, so their sizes put them in a repeatable order.
    files = sorted((f for f in path.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    files = [file for file in files if file.stat().st_size]
    for trial in range(flips):
        file = files[trial % len(files)]
        bit = rng.randrange(8 * file.stat().st_size)
        flip(file, bit)
        assert _outcome(checkpoint.verify, path) is ValueError, (file, bit)
        if (loaded := _outcome(checkpoint.load, path)) is not ValueError:
            assert_same(loaded, generation(1))
        outcomes["refused" if loaded is ValueError else "right values"] += 1
        flip(file, bit)
    return outcomes


def _outcome(function, path):
    try:
        return function(path)
    except ValueError:
        return ValueError


def _overwrite_forever(path, number, sender):
    while True:
        number, start = number + 1, time.perf_counter()
        checkpoint.save(path, generation(number), overwrite=True)
        sender.send((number, time.perf_counter() - start))


def _drain(receiver):
    try:
        while True:
            yield receiver.recv()[0]
    except EOFError:
        return
