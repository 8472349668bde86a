"""The form in which a leaf is wanted: checks it against what is saved, and builds it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.checkpoint import _leaves
from fnopt.checkpoint._chunks import Chunk, Shape, from_slices, whole
from fnopt.checkpoint._entries import ArrayMetadata, Entry, summary

_KINDS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


class Target(NamedTuple):
    """An array to be built. For PRNG keys, the shape and dtype are those of their data."""

    form: Literal["jax", "numpy", "numpy scalar", "python", "value"]
    shape: Shape
    dtype: np.dtype
    sharding: jax.sharding.Sharding | None = None
    prng: str | None = None


AS_SAVED = Target("value", (), np.dtype(object))  # A Python value, which is taken as it is.


def natural_target(entry: Entry, positions: Sequence[Any] | None) -> Target:
    """The target of a load without a template."""
    if not isinstance(entry, ArrayMetadata):
        return AS_SAVED
    shape = entry.shape if positions is None else (len(positions),)
    return Target("jax" if entry.prng else "numpy", shape, entry.dtype, prng=entry.prng)


def target_of(leaf: Any, entry: Entry) -> Target:
    """The target that a template's leaf stands for."""
    if not _leaves.is_array(leaf):
        if not isinstance(entry, ArrayMetadata):
            return AS_SAVED
        if type(leaf) not in _KINDS:
            raise ValueError(f"saved as {summary(entry)}, wanted as a {type(leaf).__name__}.")
        # A Python number has no width, such as the 0 that a fresh TrainState has as its step.
        same_kind = jnp.issubdtype(entry.dtype, _KINDS[type(leaf)])
        return Target("python", (), entry.dtype if same_kind else np.dtype(type(leaf)))
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        form: Any = "numpy scalar" if isinstance(leaf, np.generic) else "numpy"
        return Target(form, tuple(leaf.shape), leaf.dtype.newbyteorder("="))
    sharding, prng = _leaves.sharding_of(leaf), None
    if _leaves.is_key(leaf):
        leaf, prng = _leaves.key_data(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise ValueError(f"JAX would round {leaf.dtype}. Enable `jax_enable_x64`, or use NumPy.")
    return Target("jax", leaf.shape, leaf.dtype, sharding, prng)


def mismatch(entry: Entry, target: Target, *, cast: bool) -> str | None:
    """Says why an entry cannot fill a target, if it cannot."""
    if target.form == "value":
        return None
    if isinstance(entry, ArrayMetadata):
        fits = (entry.shape, entry.prng) == (target.shape, target.prng)
        same_dtype, is_complex = entry.dtype == target.dtype, entry.dtype.kind == "c"
    else:
        kind = type(entry.value)
        fits = kind in _KINDS and target.shape == () and _in_range(entry.value, target.dtype)
        same_dtype, is_complex = (
            fits and jnp.issubdtype(target.dtype, _KINDS[kind]),
            kind is complex,
        )
    fits = fits and (target.dtype.kind == "c" or not is_complex)
    if fits and (same_dtype or cast):
        return None
    wanted = summary(ArrayMetadata(target.shape, target.dtype, (), prng=target.prng))
    remedy = " `cast=True` converts it." if fits else ""
    return f"saved as {summary(entry)}, wanted as {wanted}.{remedy}"


def wanted_chunks(target: Target) -> Sequence[Chunk]:
    """The parts of the target that this process holds."""
    return list(_leaves.held_chunks(target.sharding, target.shape, jax.process_index()))


def build(target: Target, buffers: Mapping[Chunk, np.ndarray]) -> Any:
    """Makes the leaf from the values of its wanted chunks, and takes the buffers over."""
    if target.sharding is not None:
        array = jax.make_array_from_callback(
            target.shape,
            target.sharding,
            lambda index: buffers[from_slices(index or (), target.shape)],
            target.dtype,
        )
    elif target.form == "jax":
        # Uncommitted like its template, so that `jit` can still move it to the others.
        array = jax.device_put(buffers[whole(target.shape)], may_alias=True)
    else:
        values = buffers[whole(target.shape)]
        if target.form == "numpy":
            return values
        return values.item() if target.form == "python" else values[()]
    return jax.random.wrap_key_data(array, impl=target.prng) if target.prng else array


def _in_range(number: Any, dtype: np.dtype) -> bool:
    if not jnp.issubdtype(dtype, jnp.integer) or isinstance(number, complex):
        return True
    return jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max
