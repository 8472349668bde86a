"""Stochastic rounding to bfloat16, with noise that is a pure function of where it is used."""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def mix(x: Array) -> Array:
    """Scrambles 32 bits, with MurmurHash3's finalizer. kernel/formats.h does the same."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise_keys(names: Sequence[str], steps: Array) -> Array:
    """Returns a key for each parameter, from its name and its own step count."""
    salts = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
    return mix(mix(steps.astype(jnp.uint32)) + salts)


def noise_like(array: Array, key: Array) -> Array:
    """Returns 32 bits for each element, from its row-major position in the unsharded array."""
    sharding = jax.typeof(array).sharding
    position, stride = key, 1
    for axis in reversed(range(array.ndim)):
        index = lax.broadcasted_iota(
            jnp.uint32, array.shape, axis, out_sharding=sharding if any(sharding.spec) else None
        )
        position += index * np.uint32(stride % 2**32)
        stride *= array.shape[axis]
    return mix(position)


@jax.custom_jvp
def round_randomly(x: Array, noise: Array) -> Array:
    """Rounds float32 to one of its two bfloat16 neighbours, by 16 bits of `noise`.

    The result is still a float32. XLA may skip a pair of casts, but it cannot skip this.
    """
    return jnp.where(jnp.isnan(x), x, _float((_bits(x) + noise) & np.uint32(0xFFFF0000)))


# On average the rounding changes nothing, so its slope is 1.
round_randomly.defjvps(lambda dx, *_: dx, None)


@jax.custom_jvp
def bfloat16_difference(start: Array, target: Array, noise: Array) -> Array:
    """Returns a bfloat16 update that moves `start` to `target` on average.

    Both are bfloat16 values. Their difference is one too, unless the weight changes
    by about its own size. Then the updates just short of it and just past it are
    drawn in the ratio that makes the rounded sums average to `target`.
    """
    difference = jnp.where(target == start, 0, target - start)
    short = _float(_bits(difference) & np.uint32(0xFFFF0000))
    past = _float(_bits(short) + np.uint32(0x10000))
    near, far = (lax.reduce_precision(start + update, 8, 7) for update in (short, past))
    draw = (noise >> 16).astype(jnp.float32) / 2**16
    return jnp.where(draw * jnp.abs(far - near) < jnp.abs(target - near), past, short)


bfloat16_difference.defjvps(lambda dx, *_: -dx, lambda dx, *_: dx, None)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
