"""One process's part in the `replicas` section of `benchmarks.checkpoint`."""

import jax
import numpy as np

from benchmarks.measuring import peak_mib
from benchmarks.shapes import large_shapes
from fnopt import checkpoint
from tests.checkpoint.helpers import data_files, spread


def held_mib(folder, scale):
    """The peak until the call returns, which is the copy."""
    tree = jax.block_until_ready([spread(np.ones(s, np.float32)) for s in large_shapes(scale)])
    checkpoint.save(folder / "warm-up", 0)
    peak, pending = peak_mib(checkpoint.save_async, folder / "replicas", tree)
    pending.result()
    files = data_files(folder / "replicas", jax.process_index())
    return peak, sum(file.stat().st_size for file in files) / 2**20
