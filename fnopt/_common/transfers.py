"""Moves arrays between the host and the devices."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding
from jax.typing import DTypeLike

from fnopt._common.lazy import LazyArray, checks_of, verify
from fnopt._common.names import PyTree
from fnopt._common.tiling import Chunk, Shape, from_slices, slices, whole

OFFLOADED = "pinned_host"  # The memory kind of an accelerator's array that lies on its host.


def from_chunks(
    shape: Shape, dtype: DTypeLike, sharding: Sharding | None, read: Callable[[Chunk], np.ndarray]
) -> Array:
    """Builds an array, asking `read` once for each distinct chunk that this process holds.

    On a CPU, JAX may adopt the buffers that `read` returns, so nothing else may use them.
    Without a sharding the result is uncommitted, and `jit` can still move it to other arrays.
    """
    if sharding is None:
        return jax.device_put(read(whole(shape)), may_alias=True)
    holders: dict[Chunk, list[Any]] = {}
    indices: Any = sharding.addressable_devices_indices_map(shape)
    for device, index in indices.items():
        holders.setdefault(from_slices(index, shape), []).append(device)
    shards: list[Array] = []
    for chunk, devices in holders.items():
        values = read(chunk)
        # CPU devices must not share a buffer, or an in-place step would update it twice.
        copies = [values, *(values.copy() if d.platform == "cpu" else values for d in devices[1:])]
        places = [make_single_device_sharding(d, memory_kind=sharding.memory_kind) for d in devices]
        shards += jax.device_put(copies, places, may_alias=True)
    if shards and shards[0].sharding == sharding:
        # Assembled without a mesh, an offloaded array would not have its memory in its type.
        return shards[0]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


def to_device(value: Any, sharding: Sharding | None, dtype: DTypeLike | None = None) -> Array:
    """Returns a copy of a JAX, NumPy, torch or lazy array, which is safe to donate.

    Each process places only its own shards of a host array, and waits for no other.
    """
    if isinstance(value, Array) and sharding is not None:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = to_device(jax.random.key_data(value), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        if sharding.is_fully_addressable or not value.is_fully_addressable:
            value = fetched(value)
            moved = jax.device_put(value if dtype is None else value.astype(dtype), sharding)
            # While it reshards, JAX reuses a buffer that fits, whatever may_alias says.
            return jax.device_put(moved, may_alias=False)
    host = value if isinstance(value, LazyArray) else to_host(value)
    dtype = jax.dtypes.canonicalize_dtype(host.dtype if dtype is None else dtype)

    def copy(chunk: Chunk) -> np.ndarray:
        if isinstance(host, LazyArray):
            return host.read(chunk).astype(dtype, copy=False)
        return np.array(host[slices(chunk, whole(host.shape))], dtype, order="C")

    return from_chunks(host.shape, dtype, sharding, copy)


def to_device_like(value: Any, like: Any) -> Array:
    """Returns a copy of `value` with the dtype of `like`, and where `like` is or would be."""
    sharding = sharding_of(like)
    uncommitted = isinstance(like, Array) and sharding is None
    with jax.default_device(*like.devices()) if uncommitted else contextlib.nullcontext():
        return to_device(value, sharding, like.dtype)


def sharding_of(array: Any) -> Sharding | None:
    """Returns the sharding of a real or abstract array, or `None` if it is uncommitted."""
    if isinstance(array, Array):
        return array.sharding if array.committed else None
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        # `jax.eval_shape` keeps a mesh's axes and forgets its devices.
        mesh = jax.sharding.get_mesh()
        if not mesh.empty:
            return sharding.update(mesh=mesh)
        if any(sharding.spec):
            raise ValueError("its mesh is abstract. Give it devices, or use `jax.set_mesh`.")
        return None
    return sharding


def to_host(value: Any) -> np.ndarray:
    """Returns the values of a JAX, NumPy or torch array. On a CPU, they may be a view.

    An array that is split over several processes is gathered, so all of them must ask for it.
    """
    if isinstance(value, Array):
        if not value.is_fully_replicated and not value.is_fully_addressable:
            value = jax.device_put(value, value.sharding.update(spec=jax.P()))  # type: ignore[attr-defined]
            # On CPUs, a collective can hang if it starts before the last ends on all devices.
            value.block_until_ready()
        if value.is_fully_replicated:
            return start_to_host(value, whole(value.shape))()
        chunks = {from_slices(shard.index, value.shape) for shard in value.addressable_shards}
        host = np.empty(value.shape, value.dtype)
        for chunk, wait in [(chunk, start_to_host(value, chunk)) for chunk in chunks]:
            host[slices(chunk, whole(value.shape))] = wait()
        return host
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu().resolve_conj()
    # A torch.Tensor refuses to give NumPy its bfloat16, but float32 holds that exactly.
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype("bfloat16")
    return tensor.numpy()


def summed_over_processes(local: np.ndarray) -> np.ndarray:
    """Returns the sum of an array of integers that every process passes.

    `multihost_utils` would return once one device has the result, and not all of them.
    """
    devices = jax.devices()
    mesh = jax.sharding.Mesh(devices, "devices")
    speaker = devices.index(jax.local_devices()[0])

    def row(chunk: Chunk) -> np.ndarray:
        return local[None] * local.dtype.type(chunk.offsets[0] == speaker)

    shape, by_device = (len(devices), *local.shape), NamedSharding(mesh, jax.P("devices"))
    rows = from_chunks(shape, local.dtype, by_device, row)
    add = jax.jit(_sum_of_rows, out_shardings=NamedSharding(mesh, jax.P()))
    # A program holds the call stack that traced it, and on JAX 0.12 a CPU's collective hangs unless
    # the programs are equal. Processes get here by different calls, but new threads start alike.
    with ThreadPoolExecutor(1) as thread:
        total = thread.submit(add, rows).result()
    return to_host(total.block_until_ready())


def verify_loaded(sources: Collection[Any], loaded: Iterable[Array]) -> None:
    """Verifies the checksums behind the lazy `sources` from which `loaded` was read.

    If the loaded arrays span the whole job, each process checks a share of the records, since
    all of them would otherwise read everything. Damage then raises on every process.
    """
    if not (checks := checks_of(sources)):
        return
    devices: set[Any] = set().union(*(s.device_set for s in {x.sharding for x in loaded}))
    holders, me = {device.process_index for device in devices}, jax.process_index()
    if len(holders) == 1 or len(holders) < jax.process_count():
        verify(sources)
        return
    failed = np.zeros(len(holders), np.int32)
    failed[me] = 1
    try:
        for check in checks[me :: len(holders)]:
            check()
        failed[me] = 0
    finally:
        failed = summed_over_processes(failed)
    if failed.any():
        raise ValueError(
            f"Process {failed.argmax()} could not verify its share of the checkpoint's checksums. "
            "Its error names the file."
        )


def _sum_of_rows(rows: Array) -> Array:
    return rows.sum(axis=0, dtype=rows.dtype)


def start_to_host(array: Array, chunk: Chunk) -> Callable[[], np.ndarray]:
    """Starts to transfer a shard that this process holds. The result waits for its values."""
    if chunk.sizes == array.shape:
        data = array.addressable_data(0)
    else:
        shards = array.addressable_shards
        data = next(s.data for s in shards if from_slices(s.index, array.shape) == chunk)
    if data.size > 2**14:
        # JAX caches the host copy for as long as the array lives. Copying through a temporary
        # array on the same buffer frees it sooner, which pays off only for a large one.
        data = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
    if is_off_host(data):
        data.copy_to_host_async()
    return lambda: np.asarray(data)


def is_off_host(array: Any) -> bool:
    """Whether `array` lies in an accelerator's own memory, so that its host values are a copy."""
    devices: Any = array.sharding.device_set if isinstance(array, Array) else ()
    return bool(devices) and next(iter(devices)).platform != "cpu" and not is_offloaded(array)


def is_offloaded(leaf: object) -> bool:
    """Whether an array, which may be traced or abstract, lies in `pinned_host` memory."""
    if isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf).memory_space == jax.memory.Space.Host
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == OFFLOADED


def fetched(tree: PyTree) -> PyTree:
    """Returns `tree` with its offloaded arrays copied into the memory of their devices."""
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if is_offloaded(x) else x, tree
    )


def returned(tree: PyTree, *, like: PyTree) -> PyTree:
    """Undoes `fetched(like)`: offloads each array whose counterpart in `like` is offloaded."""
    return jax.tree.map(
        lambda x, old: jax.device_put(x, jax.memory.Space.Host) if is_offloaded(old) else x,
        tree,
        like,
    )
