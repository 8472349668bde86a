"""Makes the arrays of a rule's state where the parameters are, and reads a state by name."""

import contextlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fnopt._common.names import PyTree, flatten, index, map_named
from fnopt._common.transfers import is_offloaded, to_device
from fnopt.optim import backends
from fnopt.optim.rules import Moments, State


def on_device_of(leaf: object) -> contextlib.AbstractContextManager[None]:
    """Has new arrays made on the device of a leaf that lies there without being committed."""
    if isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.committed:
        return jax.default_device(*leaf.devices())
    return contextlib.nullcontext()


def zeros_for(param: Array, dtype: np.dtype) -> Array:
    """A new moment, in the shards and the memory of `param`."""
    if is_offloaded(param) and _has_placement(param):
        # `zeros_like` would fail on a mesh of one device, and without a mesh forget the memory.
        return to_device(np.broadcast_to(np.zeros((), dtype), param.shape), param.sharding)
    return shard_like_param(param, jnp.zeros_like(param, dtype))


def has_hidden_sharding(param: object) -> bool:
    """Whether `param` is traced on a mesh with Auto axes, so that only XLA knows its sharding."""
    mesh = jax.typeof(param).sharding.mesh if isinstance(param, jax.core.Tracer) else None
    return mesh is not None and bool(mesh.auto_axes) and not mesh.manual_axes


def shard_like_param(param: Array, moment: Array) -> Array:
    """Under `jit`, tells XLA to shard a new moment as its parameter is."""
    fits = has_hidden_sharding(param) and jnp.shape(moment) == param.shape
    return backends.shard_like(moment, param) if fits else moment


def zero_counts(params: PyTree, shape: tuple[int, ...]) -> Array:
    """Zeros, replicated on the devices of `params` as a step leaves them, so jit traces once."""
    for leaf in (leaves := jax.tree.leaves(params)):
        if _has_placement(leaf):
            sharding = leaf.sharding
            sharding = sharding.with_memory_kind("device") if is_offloaded(leaf) else sharding
            if isinstance(sharding, jax.NamedSharding):
                sharding = jax.NamedSharding(sharding.mesh, jax.P())
            return jnp.zeros(shape, jnp.int32, device=sharding)
    with on_device_of(leaves[0] if leaves else None):
        return jnp.zeros(shape, jnp.int32)


def _has_placement(leaf: object) -> bool:
    """Whether a leaf is tied to its devices, or stands for an array in their host's memory."""
    if isinstance(leaf, Array):
        return not isinstance(leaf, jax.core.Tracer) and leaf.committed
    return is_offloaded(leaf)


def moments_by_name(state: State) -> dict[str, dict[str, Array]]:
    """Returns each parameter's moments by slot, in the order of `state.steps`."""
    slots = {slot: flatten(getattr(state, slot)) for slot in state._fields[2:]}
    names = sorted(slots[state._fields[2]])
    if jnp.shape(state.steps) != (max(1, len(names)),):
        raise ValueError(
            f"The state has moments for {len(names)} parameters, but its `steps` has shape "
            f"{jnp.shape(state.steps)}."
        )
    return {name: {s: flat[name] for s, flat in slots.items() if name in flat} for name in names}


def with_moments(state: State, count: Array, steps: Array, moments: Mapping[str, Moments]) -> State:
    """Returns `state` with these counts, and with new moments for the parameters in `moments`."""

    def tree(k: int, slot: str) -> PyTree:
        new = {name: arrays[k] for name, arrays in moments.items() if k < len(arrays)}
        return map_named(new.get, getattr(state, slot))

    trees = (tree(k, slot) for k, slot in enumerate(state._fields[2:]))
    return type(state)(count, steps, *trees)


def one_moment_each(state: State) -> dict[str, Array | None]:
    """One of the moments of each trained parameter, or `None` if its rule keeps no moment."""
    leaves = index(getattr(state, state._fields[2]), lambda x: isinstance(x, optax.EmptyState))
    return {name: None if isinstance(x, tuple) else x for name, (_, x) in leaves.items()}
