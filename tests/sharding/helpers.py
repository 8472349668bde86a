"""What the sharding tests share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from fnopt.tree import flatten

both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def shaped(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


def specs(plan):
    return {name: tuple(sharding.spec) for name, sharding in flatten(plan.shardings).items()}


def shard_shapes(tree):
    return {name: x.sharding.shard_shape(x.shape) for name, x in flatten(tree).items()}


def assert_same_shardings(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.mesh == b.sharding.mesh
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def measuring_jit(peaks):
    """A `jax.jit` that notes each call's argument, scratch and output bytes on one device."""
    jit = jax.jit

    def measuring(function, **options):
        def call(*args):
            compiled = jit(function, **options).lower(*args).compile()
            memory = compiled.memory_analysis()
            kinds = "argument", "temp", "output"
            peaks.append([getattr(memory, f"{kind}_size_in_bytes") for kind in kinds])
            return compiled(*args)

        return call

    return measuring


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(jnp.tanh(nn.Dense(32)(x)))


def init_mlp(key):
    return MLP().init(key, jnp.ones((1, 16)))
