"""Lets the first process write arrays that lie on the devices of a whole job.

Only the writer knows which box it needs next, and it may fail at any point. So it announces
each box, the others help to gather it, and a last message tells them how it ended.
"""

import errno
import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, from_slices, intersect, slices, whole
from fnopt._common.transfers import summed_over_processes, to_host
from fnopt.interop.formats._trees import map_leaves

_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300  # JSON spells a character in 12 bytes at most.


def is_spread(tree: Any) -> bool:
    """Whether no one process holds all of some array in plain data."""
    found = []
    map_leaves(lambda _, leaf: found.append(_is_spread(leaf)), tree)
    return any(found)


def on_first_process(work: Callable[[Any], None], tree: Any) -> None:
    """Calls `work` with plain data whose JAX arrays are lazy, and raises its error everywhere.

    Every process must call this, and none returns before `work` has.
    """
    arrays: list[jax.Array] = []
    lazy: dict[int, LazyArray] = {}

    def fill(number: int, chunk: Chunk, out: np.ndarray) -> None:
        if not arrays[number].is_fully_addressable:
            _broadcast({"array": number, "chunk": chunk})
        out[...] = _box(arrays[number], chunk)

    def deferred(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        # Each name counts, since processes may differ in which arrays are one object.
        arrays.append(leaf)
        read = functools.partial(fill, len(arrays) - 1)
        return lazy.setdefault(id(leaf), LazyArray(leaf.shape, leaf.dtype, read))

    tree = map_leaves(deferred, tree)
    if jax.process_index() > 0:
        return _serve(arrays)
    try:
        work(tree)
    except BaseException as error:
        number = getattr(error, "errno", None if isinstance(error, ValueError) else errno.ECANCELED)
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        _broadcast({"errno": number, "error": f"On process 0: {text[:_ERROR_CHARACTERS]}"})
        raise
    _broadcast({})
    return None


def _serve(arrays: list[jax.Array]) -> None:
    while "array" in (message := _broadcast({})):
        _box(arrays[message["array"]], Chunk(*map(tuple, message["chunk"])))
    if message.get("errno"):
        raise OSError(message["errno"], message["error"])
    if message:
        raise ValueError(message["error"])


def _broadcast(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the first process's message."""
    if jax.process_count() == 1:
        return message
    sent = np.frombuffer(json.dumps(message).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return json.loads(summed_over_processes(sent * (jax.process_index() == 0)).tobytes())


def _box(array: jax.Array, chunk: Chunk) -> np.ndarray:
    """Brings one box to the host, such as a layer of a stack, and little else.

    A slice of the global array would gather all of it on each device first. So each shard is
    cut where it lies, to a window of one size that has whatever it holds of the box.
    """
    if chunk == whole(array.shape):
        return to_host(array)
    shard_shape = np.array(array.sharding.shard_shape(array.shape))
    sizes = np.minimum(shard_shape, chunk.sizes)

    def window(shard: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Where a shard begins, and where its window begins within it."""
        origin = np.array(shard.offsets)
        return origin, np.clip(chunk.offsets - origin, 0, shard_shape - sizes)

    def at(offsets: np.ndarray) -> Chunk:
        return Chunk(tuple(offsets.tolist()), tuple(sizes.tolist()))

    # An offloaded array cannot be cut in the host's memory.
    memory = array.addressable_shards[0].device.default_memory().kind
    cuts = []
    with jax.set_mesh(None):
        for local in array.addressable_shards:
            data = jax.device_put(local.data, local.data.sharding.with_memory_kind(memory))
            cuts.append(_slice(data, *at(window(from_slices(local.index, array.shape))[1])))
    shape = tuple((array.shape // shard_shape * sizes).tolist())
    sharding = array.sharding.with_memory_kind(memory)
    windows = to_host(jax.make_array_from_single_device_arrays(shape, sharding, cuts))
    out = np.empty(chunk.sizes, array.dtype)
    indices = array.sharding.devices_indices_map(array.shape).values()
    for shard in {from_slices(index, array.shape) for index in indices}:
        origin, start = window(shard)
        if min((part := intersect(at(origin + start), chunk)).sizes) > 0:
            own = windows[slices(at(origin // shard_shape * sizes), whole(windows.shape))]
            out[slices(part, chunk)] = own[slices(part, at(origin + start))]
    return out


_slice = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def _is_spread(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )
