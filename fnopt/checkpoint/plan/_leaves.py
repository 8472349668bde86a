"""What kinds of leaf can be stored, and which parts of an array each process holds."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt._common.paths import is_empty
from fnopt._common.tiling import Chunks, Shape, from_slices, whole
from fnopt.checkpoint.entries import is_numeric


def is_value(leaf: Any) -> bool:
    """Whether `leaf` is a Python value. A subclass is none: it would come back as its base."""
    return type(leaf) in (bool, int, float, complex, str, bytes) or is_empty(leaf)


def plain_value(leaf: Any) -> Any:
    """Turns an empty container of any class into a built-in one."""
    if leaf is None or not is_empty(leaf):
        return leaf
    return {} if isinstance(leaf, Mapping) else [] if isinstance(leaf, list) else ()


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array of numbers or keys, or the description of one.

    Anything with `shape`, a NumPy `dtype` and `__array__` counts, so that an array
    can stay on disk until its turn to be written.
    """
    dtype = getattr(leaf, "dtype", None)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return is_key(leaf) or is_numeric(dtype)
    is_numpy = isinstance(dtype, np.dtype) and hasattr(leaf, "__array__")
    return is_numpy and is_numeric(dtype) and not isinstance(leaf, np.ma.MaskedArray)


def is_key(array: Any) -> bool:
    """Whether `array` holds typed PRNG keys."""
    dtype = array.dtype
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_data(keys: Any) -> tuple[Any, str]:
    """The integers behind PRNG keys, real or abstract, and their implementation's name."""
    impl = jax.random.key_impl(keys) if isinstance(keys, jax.Array) else _abstract_impl(keys)
    if not isinstance(impl, str):
        raise ValueError(f"keys of the custom implementation {impl} cannot be stored.")
    if isinstance(keys, jax.Array):
        return jax.random.key_data(keys), impl
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(keys.shape, keys.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=keys.sharding), impl


@functools.lru_cache(maxsize=1024)
def held_chunks(sharding: jax.sharding.Sharding | None, shape: Shape, process: int) -> Chunks:
    """The distinct parts of an array on one process: none, if it is outside the mesh."""
    if sharding is None:
        return Chunks.of([whole(shape)], len(shape))
    indices: Any = sharding.devices_indices_map(shape).items()
    held = {from_slices(index, shape) for d, index in indices if d.process_index == process}
    return Chunks.of(sorted(held), len(shape))


def _abstract_impl(keys: jax.ShapeDtypeStruct) -> Any:
    found = []
    scalar = jax.ShapeDtypeStruct((), keys.dtype)
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), scalar)
    return found[0]
