"""The form in which a leaf is wanted: checks it against what is saved, and builds it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from fnopt._common.tiling import Chunk, Shape, whole
from fnopt._common.transfers import from_chunks, sharding_of
from fnopt.checkpoint.entries import ArrayMetadata, Entry, summary
from fnopt.checkpoint.plan import _leaves

Buffers: TypeAlias = Mapping[Chunk, np.ndarray]

_BATCH_BYTES = 2**22
_KINDS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


class Target(NamedTuple):
    """An array to be built. For PRNG keys, the shape and dtype are those of their data."""

    form: Literal["jax", "numpy", "numpy scalar", "python", "value"]
    shape: Shape
    dtype: np.dtype
    sharding: Any = None
    prng: str | None = None
    weak_type: bool = False
    layout: Any = None  # Only where the template asks for one.


AS_SAVED = Target("value", (), np.dtype(object))  # A Python value, which is taken as it is.


def natural_target(entry: Entry, positions: Sequence[Any] | None) -> Target:
    """The target of a load without a template."""
    if not isinstance(entry, ArrayMetadata):
        return AS_SAVED
    shape = entry.shape if positions is None else (*entry.shape[:-1], len(positions))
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
    sharding, prng = sharding_of(leaf), None
    layout = None if sharding is None else _layout_of(leaf)
    if _leaves.is_key(leaf):
        leaf, prng = _leaves.key_data(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise ValueError(f"JAX would round {leaf.dtype}. Enable `jax_enable_x64`, or use NumPy.")
    # As it was saved, and not as the template is: a resumed run must promote as before.
    weak_type = isinstance(entry, ArrayMetadata) and entry.weak_type and entry.dtype == leaf.dtype
    return Target("jax", leaf.shape, leaf.dtype, sharding, prng, weak_type, layout)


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


def wanted_chunks(target: Target) -> tuple[Chunk, ...]:
    """The parts of the target that this process holds."""
    if target.sharding is None:
        return (whole(target.shape),)
    return tuple(_leaves.held_chunks(target.sharding, target.shape, jax.process_index()))


def build(parts: Iterable[tuple[Target, Buffers]]) -> Iterator[Any]:
    """Makes each leaf from the values of its wanted chunks, and takes those buffers over."""
    for batch in _batches(parts):
        # Uncommitted like their templates, so that `jit` can still move them to the others.
        loose = [b[whole(t.shape)] for t, b in batch if t.form == "jax" and t.sharding is None]
        placed = iter(jax.device_put(loose, may_alias=True))
        for target, buffers in batch:
            if target.form != "jax":
                yield _on_host(target, buffers[whole(target.shape)])
                continue
            array = next(placed) if target.sharding is None else _sharded(target, buffers)
            yield _finished(target, array)


def _batches(parts: Iterable[tuple[Target, Buffers]]) -> Iterator[list[tuple[Target, Buffers]]]:
    """Groups small leaves, for which a call into JAX costs more than reading them."""
    batch, size = [], 0
    for target, buffers in parts:
        batch.append((target, buffers))
        size += sum(buffer.nbytes for buffer in buffers.values())
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _sharded(target: Target, buffers: Buffers) -> jax.Array:
    return from_chunks(target.shape, target.dtype, target.sharding, buffers.__getitem__)


def _layout_of(leaf: Any) -> Any:
    is_deleted = isinstance(leaf, jax.Array) and leaf.is_deleted()
    return None if is_deleted or _leaves.is_key(leaf) else leaf.format.layout


def _finished(target: Target, array: Any) -> jax.Array:
    if target.prng:
        return jax.random.wrap_key_data(array, impl=target.prng)
    if target.weak_type:
        options = {"new_dtype": target.dtype, "weak_type": True, "sharding": None}
        array = jax.lax.convert_element_type_p.bind(array, **options)
    if isinstance(target.layout, Layout) and target.layout != array.format.layout:
        array = jax.device_put(array, Format(target.layout, array.sharding))
    return array


def _on_host(target: Target, values: np.ndarray) -> Any:
    if target.form == "numpy":
        return values
    return values.item() if target.form == "python" else values[()]


def _in_range(number: Any, dtype: np.dtype) -> bool:
    if jnp.issubdtype(dtype, jnp.inexact):
        largest = float(jnp.finfo(dtype).max)
        return not any(largest < abs(part) < math.inf for part in (number.real, number.imag))
    return dtype.kind == "b" or jnp.iinfo(dtype).min <= number.real <= jnp.iinfo(dtype).max
