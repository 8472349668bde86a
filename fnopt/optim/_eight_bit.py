"""Adam's two moments in a byte each. kernel/eight_bit.h has the same code.

It is a storage format: checkpoints hold these bytes, so their meaning can never change.

The second moment `v` is a tiny float with no sign. It has four codes an octave from 2**-54 to 1,
and one an octave out to 2**-65 and 2**27. Code 0 is zero. The first moment is a tiny float too, in
units of a power of two near `sqrt(v)`, which bounds it. So no element needs a scale from any other:
an outlier harms no neighbour, and any sharding works without a collective.

A positive float's bits grow linearly with it within each octave. Adding noise to the bits and then
dropping the low ones therefore rounds to a neighbouring code without bias.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnopt.optim.rules import Moments

# The noise that rounds each moment to its nearest code.
NEAREST = np.uint32(0x8080)

# The square root of the largest `v`. Larger gradients would grow the first moment and not the
# second, and the step with it. Adam's step does not depend on their scale, so they are clamped.
LARGEST_GRADIENT = 11585.0

_OCTAVE = 1 << 23  # What doubling adds to a float's bits.
_ORIGIN = 61 * _OCTAVE  # The bits of 2**-66, where code 0 of `v` would be.
_FINE_FROM, _FINE_OCTAVES, _OCTAVES = 12, 54, 93
# Added before the first moment is rounded, so that its codes are evenly spaced near zero.
_OFFSET, _OFFSET_BITS = 1 / 16, 123 * _OCTAVE
_NOT_FINITE = -128  # The first moment's code, if either is NaN or infinite.


def clamp_gradient(grad: Array) -> Array:
    """An infinity is kept, so that it shows as NaN, as it does with float32 moments."""
    return jnp.where(jnp.isinf(grad), grad, grad.clip(-LARGEST_GRADIENT, LARGEST_GRADIENT))


@jax.jit(inline=True)
def encode_saved(m: Array, v: Array) -> Moments:
    """The nearest codes. Where `v` is too large for one, `m` shrinks so that the step stays."""
    largest = _float(_bits_of(jnp.int32(255)))
    return encode(jnp.where(v > largest, m * jnp.sqrt(largest / v), m), v)


@jax.jit(inline=True)
def decode(m_code: Array, v_code: Array) -> Moments:
    """The float32 moments, exactly."""
    m_code, v_bits = m_code.astype(jnp.int32), _bits_of(v_code.astype(jnp.int32))
    size = (_float((jnp.abs(m_code) << 19) + _OFFSET_BITS) - _OFFSET) * _float(_unit(v_bits))
    moments = jnp.where(m_code < 0, -size, size), jnp.where(v_code == 0, 0, _float(v_bits))
    return tuple(jnp.where(m_code == _NOT_FINITE, jnp.nan, moment) for moment in moments)


@jax.jit(inline=True)
def encode(m: Array, v: Array, noise: Array | np.uint32 = NEAREST) -> Moments:
    """The codes of float32 moments, rounded by 16 bits of `noise`. Too large a value saturates."""
    noise = noise.astype(jnp.int32)
    octaves = jnp.clip(_bits(jnp.abs(v)) - _ORIGIN, _OCTAVE, _OCTAVES * _OCTAVE)
    fine = jnp.clip(octaves - _FINE_FROM * _OCTAVE, 0, _FINE_OCTAVES * _OCTAVE)
    v_code = jnp.where(v == 0, 0, (octaves + 3 * fine + (noise << 7) + 64) >> 23)

    # The high byte of the noise has all but decided `v`, so the low one is independent of it.
    size = jnp.abs(m) * _float(254 * _OCTAVE - _unit(_bits_of(v_code))) + _OFFSET
    m_code = jnp.minimum((_bits(size) - _OFFSET_BITS + ((noise & 255) << 11) + 1024) >> 19, 127)
    m_code = jnp.where(m < 0, -m_code, m_code)

    finite = jnp.isfinite(m) & jnp.isfinite(v)
    m_code, v_code = jnp.where(finite, m_code, _NOT_FINITE), jnp.where(finite, v_code, 255)
    return m_code.astype(jnp.int8), v_code.astype(jnp.uint8)


def _bits_of(v_code: Array) -> Array:
    quarters = 4 * v_code - 3 * jnp.clip(v_code - _FINE_FROM, 0, 4 * _FINE_OCTAVES)
    return _ORIGIN + (quarters << 21)


def _unit(v_bits: Array) -> Array:
    """The bits of the largest power of two that is at most `sqrt(v)`."""
    return ((v_bits >> 1) + (127 << 22)) & 0x7F800000


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
