"""What each process runs in the benchmarks of checkpoints that use real processes."""

import resource
import signal
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks.measuring import peak_mib
from benchmarks.shapes import large_shapes
from fnopt import checkpoint
from fnopt.checkpoint import exchange
from tests.checkpoint.helpers import data_files, sharding, spread


def held_mib(folder, scale):
    """The peak until the call returns, which is the copy."""
    tree = jax.block_until_ready([spread(np.ones(s, np.float32)) for s in large_shapes(scale)])
    checkpoint.save(folder / "warm-up", 0)
    peak, pending = peak_mib(checkpoint.save_async, folder / "replicas", tree)
    pending.result()
    files = data_files(folder / "replicas", jax.process_index())
    return peak, sum(file.stat().st_size for file in files) / 2**20


def bytes_read(folder):
    def total():
        return int(Path("/proc/self/io").read_text().split()[1])

    def tree(*spec):
        where = sharding((2, 2), *spec)
        make = lambda index: np.ones((4096, 1024), np.float32)[index]  # noqa: E731
        return [jax.make_array_from_callback((4096, 1024), where, make) for _ in range(4)]

    layouts = {
        "rows": (("x", "y"),),
        "columns": (None, ("x", "y")),
        "halves": ("x",),
        "replicas": (),
    }
    results = {}
    for saved, spec in layouts.items():
        manager = checkpoint.Manager(folder / saved)
        manager.save(1, tree(*spec))
        for wanted, like in ((name, tree(*spec)) for name, spec in layouts.items()):
            manager.resume(like)  # The first reads Python's modules too.
            before = total()
            manager.resume(like)
            results[saved, wanted] = (total() - before) / sum(x.nbytes for x in like)
    return results


def month():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    posts, post = [], exchange.post
    manager, sizes = checkpoint.Manager("unused", every_seconds=1e-9), []
    with checkpoint.Preemption() as notice:
        with manager:
            step = saves = 0
            while saves < 30 * 24 * 6:  # A save by the clock every ten minutes.
                step += 1
                assert not notice.reached(step)
                if manager.should_save(step):
                    saves += 1
                    exchange.call(step, lambda call: call.on_first(lambda: None))
                    sizes += [resident_mib()] * (saves in (400, 30 * 24 * 6))
        keys = len(exchange.client().key_value_dir_get("fnopt"))
        with mock.patch.object(exchange, "post", lambda *args: posts.append(args) or post(*args)):
            exchange.call("ready", lambda call: call.on_first(posts.clear))
            posts.clear()
            signal.raise_signal(signal.SIGTERM)
            while not notice.reached(step := step + 1):
                pass
    return sizes[1] - sizes[0], keys, sum("Preemption" in key for key, _ in posts)
