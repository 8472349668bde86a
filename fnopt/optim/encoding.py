"""How moments are stored, and how they and 16-bit weights are rounded.

Stochastic rounding keeps no PRNG key. Its noise is a hash of the parameter's name, its step count
and the element's position, so a resumed or resharded run repeats exactly.

With `state_dtype="int8"`, Adam's two moments are codes of a byte each. Checkpoints hold these
bytes, so their meaning can never change. kernel/eight_bit.h computes the same codes.

The second moment `v` is a tiny float with no sign. It has four codes an octave from 2**-54 to 1,
and one an octave out to 2**-65 and 2**27. Code 0 is zero. The first moment is a tiny float too, in
units of a power of two near `sqrt(v)`, which bounds it. So no element needs a scale from any other:
an outlier harms no neighbour, and any sharding works without a collective.

A positive float's bits grow linearly with it within each octave. Adding noise to the bits and then
dropping the low ones therefore rounds to a neighbouring code without bias.
"""

import contextlib
import zlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from fnopt._common.optimizer_state import CODE_DTYPES
from fnopt._common.transfers import fetched, returned
from fnopt.optim.rules import Moments

_TRAINABLE = ("bfloat16", "float16", "float32", "float64", "complex64", "complex128")

# The noise that rounds each eight-bit moment to its nearest code.
_NEAREST = np.uint32(0x8080)

# The square root of the largest `v`. Larger gradients would grow the first moment and not the
# second, and the step with it. Adam's step does not depend on their scale, so they are clamped.
_LARGEST_GRADIENT = 11585.0

_OCTAVE = 1 << 23  # What doubling adds to a float's bits.
_ORIGIN = 61 * _OCTAVE  # The bits of 2**-66, where code 0 of `v` would be.
_FINE_FROM, _FINE_OCTAVES, _OCTAVES = 12, 54, 93
# Added before the first moment is rounded, so that its codes are evenly spaced near zero.
_OFFSET, _OFFSET_BITS = 1 / 16, 123 * _OCTAVE
_NOT_FINITE = -128  # The first moment's code, if either is NaN or infinite.


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which a parameter is stepped: its own, but never below float32."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype)


class Encoding(NamedTuple):
    """The settings `state_dtype` and `rounding`. A rule sees only decoded moments."""

    state_dtype: str | None
    rounding: str | None

    @classmethod
    def checked(cls, state_dtype: DTypeLike | None, rounding: str | None) -> "Encoding":
        if rounding not in (None, "nearest", "stochastic"):
            raise ValueError(f"rounding must be 'nearest' or 'stochastic', but it is {rounding!r}.")
        with contextlib.suppress(TypeError):
            name = None if state_dtype is None else jnp.dtype(state_dtype).name
            if name == "int8" and rounding == "nearest":
                raise ValueError(
                    "state_dtype='int8' needs rounding='stochastic'. Rounded to the nearest code, "
                    "a moment that changes by a thousandth a step would never move."
                )
            if name in (None, "float32", "bfloat16", "int8"):
                return cls(name, rounding)
        raise ValueError(
            f"state_dtype must be 'float32', 'bfloat16', 'int8' or None, but it is {state_dtype!r}."
        )

    @property
    def is_lossy(self) -> bool:
        """Whether storing a moment rounds it."""
        return self.state_dtype in ("bfloat16", "int8")

    def needs_noise(self, param: np.dtype) -> bool:
        """Whether a parameter of this dtype, or one of its moments, is rounded at random."""
        return self.rounding != "nearest" and (self.is_lossy or param.itemsize == 2)

    def check_slots(self, rule: str, slots: tuple[str, ...]) -> None:
        """Raises if a parameter with these moments cannot be stored this way."""
        if self.state_dtype == "int8" and slots != tuple(CODE_DTYPES):
            raise ValueError(
                f"state_dtype='int8' is for adamw and adam without amsgrad, but this {rule} keeps "
                f"{', '.join(slots) or 'no moments'}. Use state_dtype='bfloat16'."
            )

    def check_param(self, name: str, param: np.dtype) -> None:
        """Raises if a parameter of this dtype cannot be trained."""
        if param.name not in _TRAINABLE:
            raise ValueError(
                f"Parameter {name!r} has dtype {param}, but only real or complex floats of 16 bits "
                f"or more can be trained. Leave it out, or add Group({name!r}, frozen=True)."
            )
        if self.state_dtype and compute_dtype(param) != jnp.float32:
            raise ValueError(
                f"state_dtype={self.state_dtype!r} is for real parameters of 16 or 32 bits, "
                f"but {name!r} is {param}."
            )

    def dtype(self, param: np.dtype, slot: str) -> np.dtype:
        """The dtype in which a parameter's moment is stored."""
        return CODE_DTYPES[slot] if self.state_dtype == "int8" else self.value_dtype(param)

    def value_dtype(self, param: np.dtype) -> np.dtype:
        """The dtype of a parameter's moments in a state dict."""
        return jnp.dtype("bfloat16") if self.state_dtype == "bfloat16" else compute_dtype(param)

    def from_values(self, values: Moments) -> Moments:
        """The inverse of `values_of`, for the moments of a state dict."""
        if self.state_dtype != "int8":
            return values
        return returned(_nearest_codes(*fetched(values)), like=values)

    def clamp_gradient(self, grad: Array) -> Array:
        """Keeps a gradient within what codes can follow. An infinity stays, and shows as NaN."""
        if self.state_dtype != "int8":
            return grad
        return jnp.where(jnp.isinf(grad), grad, grad.clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT))

    def decode(self, stored: Moments) -> Moments:
        return tuple(moment.astype(compute_dtype(moment.dtype)) for moment in values_of(stored))

    def encode(self, moments: Moments, noise: Array | None) -> Moments:
        """Rounds by the low 16 bits of `noise`. The weight uses the high ones."""
        if self.is_lossy and noise is not None:
            if self.state_dtype == "int8":
                return to_codes(*moments, noise & 0xFFFF)
            moments = tuple(round_randomly(x, noise & 0xFFFF, jnp.bfloat16) for x in moments)
        return tuple(moment.astype(self.state_dtype or moment.dtype) for moment in moments)


def values_of(stored: Moments) -> Moments:
    """A parameter's moments as floats: themselves, unless they are eight-bit codes."""
    is_coded = [moment.dtype for moment in stored] == [*CODE_DTYPES.values()]
    return returned(from_codes(*fetched(stored)), like=stored) if is_coded else stored


@jax.jit(inline=True)
def _nearest_codes(m: Array, v: Array) -> Moments:
    """The nearest codes. Where `v` is too large for one, `m` shrinks so that the step stays."""
    largest = _float(_bits_of(jnp.int32(255)))
    return to_codes(jnp.where(v > largest, m * jnp.sqrt(largest / v), m), v)


@jax.jit(inline=True)
def from_codes(m_code: Array, v_code: Array) -> Moments:
    """The float32 moments, exactly."""
    m_code, v_bits = m_code.astype(jnp.int32), _bits_of(v_code.astype(jnp.int32))
    size = (_float((jnp.abs(m_code) << 19) + _OFFSET_BITS) - _OFFSET) * _float(_unit(v_bits))
    moments = jnp.where(m_code < 0, -size, size), jnp.where(v_code == 0, 0, _float(v_bits))
    return tuple(jnp.where(m_code == _NOT_FINITE, jnp.nan, moment) for moment in moments)


@jax.jit(inline=True)
def to_codes(m: Array, v: Array, noise: Array | np.uint32 = _NEAREST) -> Moments:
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


def mix(x: Array) -> Array:
    """Scrambles 32 bits, with MurmurHash3's finalizer. kernel/formats.h does the same."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise_keys(names: Sequence[str], steps: Array) -> Array:
    """Returns a key for each parameter, from its name and its own step count."""
    salts = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
    return mix(mix(steps.astype(jnp.uint32)) + salts)


def noise_offset(block: Array, index: Array) -> Array:
    """What to add to a key if `block` is number `index` among equal parts of a parameter."""
    return index.astype(jnp.uint32) * np.uint32(block.size % 2**32)


def noise_like(array: Array, key: Array) -> Array:
    """Returns 32 bits for each element, from its row-major position in the unsharded array."""
    aval, position, stride = jax.typeof(array), key, 1
    sharding = aval.sharding if any(aval.sharding.spec) else None
    # Inside `shard_map`, shards need different noise and replicas the same.
    if axes := [x for x in aval.sharding.mesh.axis_names if x in aval.manual_axis_type.varying]:
        position += noise_offset(array, lax.axis_index(tuple(axes)))
    for axis in reversed(range(array.ndim)):
        index = lax.broadcasted_iota(jnp.uint32, array.shape, axis, out_sharding=sharding)
        position += index * np.uint32(stride % 2**32)
        stride *= array.shape[axis]
    return mix(position)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_randomly(x: Array, noise: Array, dtype: DTypeLike) -> Array:
    """Rounds float32 to one of its two neighbours in a 16-bit `dtype`, by 16 bits of `noise`.

    The result is still a float32. XLA may skip a pair of casts, but it cannot skip this.
    """
    dropped = 23 - jnp.finfo(dtype).nmant

    def round_bits(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, jnp.uint32) + (noise >> (16 - dropped))
        return lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**dropped), jnp.float32)

    if dtype == jnp.bfloat16:
        return jnp.where(jnp.isnan(x), x, round_bits(x))
    # Below its smallest normal number, float16 is spaced as in the octave above that number.
    shift = jnp.where(jnp.abs(x) < 2.0**-14, np.float32(2.0**-14), 0)
    return jnp.where(jnp.isnan(x), x, jnp.copysign(round_bits(jnp.abs(x) + shift) - shift, x))


@round_randomly.defjvp
def _round_randomly_jvp(dtype: DTypeLike, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """On average the rounding changes nothing, so its slope is 1."""
    return round_randomly(primals[0], primals[1], dtype), tangents[0]


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def unbiased_update(start: Array, target: Array, noise: Array, dtype: DTypeLike) -> Array:
    """Returns an update in a 16-bit `dtype` that moves `start` to `target` on average.

    Both are values of that dtype. Their difference is one too, unless the weight changes by about
    its own size. Then the updates just short of it and just past it are drawn in the ratio that
    makes the rounded sums average to `target`.
    """
    exact = jnp.where(target == start, 0, target - start)
    short, past = (round_randomly(exact, np.uint32(bits), dtype) for bits in (0, 0xFFFF))
    near, far = (lax.reduce_precision(start + x, 8, jnp.finfo(dtype).nmant) for x in (short, past))
    draw = (noise >> 16).astype(jnp.float32) / 2**16
    return jnp.where(draw * jnp.abs(far - near) < jnp.abs(target - near), past, short)


@unbiased_update.defjvp
def _unbiased_update_jvp(dtype: DTypeLike, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return unbiased_update(primals[0], primals[1], primals[2], dtype), tangents[1] - tangents[0]
