"""Programs on four devices whose traffic was counted by hand. Each device has 4,096 bytes."""

import jax
import numpy as np
from jax import lax

from fnopt import sharding

BOTH = ("a", "b")


def mean(x):
    return lax.pmean(x * x, BOTH)


def gather(x, axes=BOTH):
    return lax.all_gather(x, axes, tiled=True)


def repeat(times, function):
    return lambda x: lax.fori_loop(0, times, lambda _, x: function(x), x)


PROGRAMS = {
    "all-gather": (gather, 3 * 4096),
    "all-gather in pairs": (lambda x: gather(x, "a"), 4096),
    "all-gather of int8": (lambda x: gather(x.astype("int8")), 3 * 1024),
    "two all-gathers": (lambda x: (gather(x), gather(x[:8] ** 2)), 3 * (4096 + 1024)),
    "reduce-scatter": (lambda x: lax.psum_scatter(x, BOTH, tiled=True), 3072),
    "all-reduce": (mean, 2 * 3072),
    "all-to-all": (lambda x: lax.all_to_all(x, BOTH, 0, 0, tiled=True), 3072),
    "permute": (lambda x: lax.ppermute(x, "b", [(0, 1), (1, 0)]), 4096),
    "nested loops": (repeat(3, repeat(5, mean)), 15 * 2 * 3072),
    "the costlier branch": (
        lambda x: lax.cond(x[0, 0] > 0, lambda: lax.psum(x, "a"), lambda: mean(x)),
        2 * 3072,
    ),
    "a loop of unknown length": (
        lambda x: lax.while_loop(lambda x: x[0, 0] > 0, mean, x),
        2 * 3072,
    ),
}


def measure(name, devices):
    """Returns the program's report, and the bytes that it should find."""
    function, expected = PROGRAMS[name]
    mesh, rows = jax.sharding.Mesh(np.reshape(devices, (2, 2)), BOTH), jax.P(BOTH)
    program = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    x = jax.ShapeDtypeStruct((128, 32), "float32", sharding=jax.NamedSharding(mesh, rows))
    return sharding.report(jax.jit(program).lower(x).compile()), expected
