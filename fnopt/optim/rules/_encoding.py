"""How moments are stored, and how they and the weights are rounded.

The noise of stochastic rounding is a pure function of where it is used.
"""

import contextlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from fnopt._common import codes
from fnopt._common.transfers import fetched, returned
from fnopt.optim.rules import _eight_bit
from fnopt.optim.rules._rule import Moments


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which a parameter is stepped: its own, but never below float32."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype)


class Encoding(NamedTuple):
    """The settings `state_dtype` and `rounding`. A rule sees only decoded moments."""

    state_dtype: str | None
    stochastic: bool

    @classmethod
    def checked(cls, state_dtype: DTypeLike | None, rounding: str) -> "Encoding":
        if rounding not in ("nearest", "stochastic"):
            raise ValueError(f"rounding must be 'nearest' or 'stochastic', but it is {rounding!r}.")
        with contextlib.suppress(TypeError):
            name = None if state_dtype is None else jnp.dtype(state_dtype).name
            if name == "int8" and rounding == "nearest":
                raise ValueError(
                    "state_dtype='int8' needs rounding='stochastic'. Rounded to the nearest code, "
                    "a moment that changes by a thousandth a step would never move."
                )
            if name in (None, "float32", "bfloat16", "int8"):
                return cls(name, rounding == "stochastic")
        raise ValueError(
            f"state_dtype must be 'float32', 'bfloat16', 'int8' or None, but it is {state_dtype!r}."
        )

    def check_slots(self, rule: str, slots: tuple[str, ...]) -> None:
        """Raises if a parameter with these moments cannot be stored this way."""
        if self.state_dtype == "int8" and slots != tuple(codes.DTYPES):
            raise ValueError(
                f"state_dtype='int8' is for adamw and adam without amsgrad, but this {rule} keeps "
                f"{', '.join(slots) or 'no moments'}. Use state_dtype='bfloat16'."
            )

    def check_param(self, name: str, param: np.dtype) -> None:
        """Raises if a parameter of this dtype cannot be trained."""
        if param.name not in (
            "bfloat16",
            "float16",
            "float32",
            "float64",
            "complex64",
            "complex128",
        ):
            raise ValueError(
                f"Parameter {name!r} has dtype {param}, but only real or complex floats of 16 bits "
                f"or more can be trained. Leave it out, or add Group({name!r}, frozen=True)."
            )
        if self.stochastic and param == jnp.float16:
            raise ValueError(f"rounding='stochastic' rounds to bfloat16, but {name!r} is float16.")
        if self.state_dtype and compute_dtype(param) != jnp.float32:
            raise ValueError(
                f"state_dtype={self.state_dtype!r} is for real parameters of 16 or 32 bits, "
                f"but {name!r} is {param}."
            )

    def dtype(self, param: np.dtype, slot: str) -> np.dtype:
        """The dtype in which a parameter's moment is stored."""
        if self.state_dtype == "int8":
            return codes.DTYPES[slot]
        return jnp.dtype(self.state_dtype or compute_dtype(param))

    def value_dtype(self, param: np.dtype) -> np.dtype:
        """The dtype of a parameter's moments in a state dict."""
        return compute_dtype(param) if self.state_dtype == "int8" else self.dtype(param, "")

    def stored(self, values: Moments) -> Moments:
        """The inverse of `values_of`, for moments in `value_dtype`."""
        if self.state_dtype != "int8":
            return values
        return returned(_eight_bit.encode(*fetched(values)), like=values)

    @property
    def is_lossy(self) -> bool:
        return self.state_dtype in ("bfloat16", "int8")

    def decode(self, stored: Moments) -> Moments:
        return tuple(moment.astype(compute_dtype(moment.dtype)) for moment in values_of(stored))

    def encode(self, moments: Moments, noise: Array | None) -> Moments:
        if self.is_lossy and noise is not None:
            if self.state_dtype == "int8":
                return _eight_bit.encode(*moments, noise & 0xFFFF)
            moments = tuple(round_randomly(moment, noise & 0xFFFF) for moment in moments)
        return tuple(moment.astype(self.state_dtype or moment.dtype) for moment in moments)

    @staticmethod
    def round_weight(old: Array, new: Array, noise: Array, update_dtype: np.dtype | None) -> Array:
        """Rounds `new` to bfloat16 at random. Given a dtype, returns the update to get there."""
        new = round_randomly(new, noise >> 16)
        if update_dtype is None:
            return new
        if update_dtype == jnp.bfloat16:
            return bfloat16_difference(old, new, mix(noise))
        return change(old, new)


def values_of(stored: Moments) -> Moments:
    """A parameter's moments as floats: themselves, unless they are eight-bit codes."""
    is_coded = [moment.dtype for moment in stored] == [*codes.DTYPES.values()]
    return returned(_eight_bit.decode(*fetched(stored)), like=stored) if is_coded else stored


def change(old: Array, new: Array) -> Array:
    """`new - old`, which is 0 for an infinite parameter that stays as it is."""
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old)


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
