"""The kinds of leaf that can be stored, and how a load builds a leaf of the wanted kind."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from fnopt._common.paths import is_empty
from fnopt._common.tiling import Chunk, Grid, Shape, from_slices, whole
from fnopt._common.transfers import OFFLOADED, from_chunks, sharding_of
from fnopt.checkpoint.entries import ArrayMetadata, Entry, is_numeric, summary

Buffers: TypeAlias = Mapping[Chunk, np.ndarray]

_BATCH_BYTES = 2**22
_KINDS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating}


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


def why_unstorable(leaf: Any) -> str | None:
    """Ends a sentence about a leaf that is not a Python value, unless it is a storable array."""
    if isinstance(leaf, jax.core.Tracer):
        return "is being traced. Save outside `jit` and other transformations"
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return "has been deleted, perhaps by donation. Save what the last step returned"
    if getattr(getattr(getattr(leaf, "sharding", None), "spec", None), "unreduced", None):
        return "is unreduced, so each device holds only a summand. Sum it with `jax.reshard`"
    if is_array(leaf):
        return None
    dtype = f" of {leaf.dtype}" if hasattr(leaf, "dtype") else ""
    remedy = "Use a JAX or NumPy array of numbers, a number, a string or bytes"
    if dataclasses.is_dataclass(leaf):
        remedy = "Save `dataclasses.asdict` of it, or use `jax.tree_util.register_dataclass`"
    return f"is a {type(leaf).__name__}{dtype}, which cannot be stored. {remedy}"


class Holders(NamedTuple):
    """The processes that hold each chunk of an array."""

    table: np.ndarray  # A row of process numbers for each chunk, in the order of its `Grid`.
    digest: str
    is_here: bool  # Whether this process is among them.
    processes: int  # How many processes are.
    copies: int  # How many processes hold the first chunk.
    is_local: bool  # Whether each process has an array of its own, as it has of a NumPy array.


@functools.lru_cache(maxsize=1024)
def grid_of(sharding: Any, shape: Shape) -> Grid:
    """The distinct shards of an array."""
    return Grid(shape, shape if sharding is None else sharding.shard_shape(shape))


def holders_of(sharding: Any, shape: Shape) -> Holders:
    """Finds who holds each distinct shard. The work is shared among arrays of one sharding."""
    is_local = sharding is None or sharding.is_fully_addressable
    return _holders(None if is_local else sharding, grid_of(sharding, shape).counts)


@functools.lru_cache(maxsize=256)
def _holders(sharding: Any, counts: Shape) -> Holders:
    if sharding is None:
        table = np.tile(np.arange(jax.process_count()), (math.prod(counts), 1))
    elif isinstance(sharding, jax.NamedSharding):
        table = by_chunk(sharding, _processes_of(sharding.mesh)).reshape(math.prod(counts), -1)
    else:
        places = sharding.devices_indices_map(counts).items()
        pairs = sorted((from_slices(index, counts), d.process_index) for d, index in places)
        table = np.reshape([process for _, process in pairs], (math.prod(counts), -1))
    digest = hashlib.blake2b(repr(counts).encode() + table.tobytes(), digest_size=8).hexdigest()
    ranks, copies = set(table.ravel().tolist()), len(set(table[0].tolist()))
    return Holders(table, digest, jax.process_index() in ranks, len(ranks), copies, not sharding)


def by_chunk(sharding: jax.NamedSharding, per_device: np.ndarray) -> np.ndarray:
    """Reorders an array of the mesh's shape by the chunk that each device holds, then by replica.

    JAX's own map from devices to shards would take seconds on the largest meshes.
    """
    names = sharding.mesh.axis_names
    split = [names.index(axis) for axis in jax.tree.leaves(tuple(sharding.spec))]
    return per_device.transpose(split + [axis for axis in range(len(names)) if axis not in split])


@functools.lru_cache(maxsize=16)
def _processes_of(mesh: jax.sharding.Mesh) -> np.ndarray:
    return np.reshape([device.process_index for device in mesh.devices.flat], mesh.devices.shape)


def _abstract_impl(keys: jax.ShapeDtypeStruct) -> Any:
    found = []
    scalar = jax.ShapeDtypeStruct((), keys.dtype)
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), scalar)
    return found[0]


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
    if not is_array(leaf):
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
    if is_key(leaf):
        leaf, prng = key_data(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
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


@functools.lru_cache(maxsize=1024)
def wanted_chunks(sharding: Any, shape: Shape) -> tuple[Chunk, ...]:
    """The distinct shards that this process holds. There are none if it is outside the mesh."""
    if sharding is None or sharding.is_fully_addressable:
        return tuple(grid_of(sharding, shape))
    is_here = (holders_of(sharding, shape).table == jax.process_index()).any(axis=1)
    return tuple(grid_of(sharding, shape)[i] for i in np.flatnonzero(is_here))


def build(parts: Iterable[tuple[Target, Buffers]]) -> Iterator[Any]:
    """Makes each leaf from the values of its wanted chunks, and takes those buffers over."""
    for batch in _batches(parts):
        # Uncommitted like their templates, so that `jit` can still move them to the others.
        loose = [b[whole(t.shape)] for t, b in batch if t.form == "jax" and t.sharding is None]
        placed = iter(jax.device_put(loose, may_alias=True))
        for target, buffers in batch:
            if target.form != "jax":
                yield _on_host(target, buffers[whole(target.shape)])
            elif target.sharding is None:
                yield with_final_type(target, next(placed))
            else:
                yield with_final_type(target, _placed(target, buffers))


def _placed(target: Target, buffers: Buffers) -> jax.Array:
    sharding = target.sharding
    if sharding.num_devices == len(buffers) == 1 and sharding.memory_kind != OFFLOADED:
        # For a small array, this is several times faster than `device_put`.
        [values] = buffers.values()
        return jax.make_array_from_callback(target.shape, sharding, lambda _: values)
    return from_chunks(target.shape, target.dtype, sharding, buffers.__getitem__)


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


def _layout_of(leaf: Any) -> Any:
    is_deleted = isinstance(leaf, jax.Array) and leaf.is_deleted()
    return None if is_deleted or is_key(leaf) else leaf.format.layout


def with_final_type(target: Target, array: Any) -> jax.Array:
    """Gives a loaded array its key type, its weak type and its layout."""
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
