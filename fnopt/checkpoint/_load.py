"""`load`, `metadata` and `verify`, and the load that all processes of a job make together.

On its own, each process would read all of a replicated array, and all of one that was saved by rows
and is wanted by columns. Together, they read each cell of such an array for one device only, and
collectives then take its parts to the devices that want them.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from fnopt._common.errors import naming, warn
from fnopt._common.names import Pattern, PyTree, listing
from fnopt._common.tiling import Chunk, Grid, Shape, slices, whole
from fnopt._common.transfers import OFFLOADED, from_chunks, to_host
from fnopt._storage import PathLike, locate
from fnopt.checkpoint.entries import ArrayMetadata, Metadata, ValueMetadata, is_empty_entry
from fnopt.checkpoint.exchange import JointCall
from fnopt.checkpoint.format import STALE, FnoptSource, Read, Source, check, read, reading
from fnopt.checkpoint.load_plan import Fill, LoadPlan, LoadPlanner, Target
from fnopt.checkpoint.shards import by_chunk, grid_of, holders_of, wanted_chunks

T = TypeVar("T")
Buffers: TypeAlias = Mapping[Chunk, np.ndarray]

_BATCH_BYTES = 2**22
# The share of the bytes that may be read twice. It spares the smallest arrays a collective each.
_ALLOWANCE = 0.05
# The share of one axis that may be read twice, where cells straddle the edges of shards.
_STRADDLE = 0.02


def load(
    path: PathLike,
    like: PyTree = None,
    *,
    keys: Pattern | Iterable[Pattern] | None = None,
    rename: Callable[[str], str] | None = None,
    allow_partial: bool = False,
    strict: bool = False,
    cast: bool = False,
    planner: LoadPlanner | None = None,
) -> PyTree:
    """Loads a checkpoint that fnopt or plain Orbax wrote.

    Each process reads only what its shards need, and waits for no other.

    Args:
        path: The checkpoint's folder, or its gs:// or s3:// URL.
        like: A template, which gives the result its structure, dtypes and shardings.
            It holds arrays, `jax.ShapeDtypeStruct`s, Python values or stateful objects, whose
            states are set once all has been read. Without it, the result is plain
            containers of NumPy arrays.
        keys: Names, prefixes or patterns to load. Other leaves of `like` stay as they are.
        rename: Maps a saved name to the wanted one, before `keys` applies. Without
            `like` the result is then a flat dict, as a name says nothing of structure.
        allow_partial: Whether a leaf of `like` that was not saved stays as it is.
        strict: Whether a saved name that `like` lacks is an error.
        cast: Whether to convert an array that was saved in another dtype.
        planner: May transform the leaves that are loaded.

    Raises:
        ValueError: With every mismatch between checkpoint and template, before any
            data is read; if the template would stay untouched; if a cast
            overflows; or on damage.
        OSError: If the checkpoint cannot be read.
    """
    options: dict[str, Any] = {"allow_partial": allow_partial, "strict": strict, "cast": cast}
    with naming(f"Cannot load {path}"), reading(locate(path)) as source:
        plan = LoadPlan(source.entries, like, keys=keys, rename=rename, planner=planner, **options)
        return plan.assemble(_read_leaves(source, plan, plan.fills))


def metadata(path: PathLike) -> Metadata:
    """Returns each entry of a checkpoint by name, and reads no array data.

    An array's entry is an `ArrayMetadata`. That of a Python value has it as `value`.
    """
    with naming(f"Cannot read {path}"), reading(locate(path)) as source:
        return Metadata(source.entries)


def verify(path: PathLike) -> None:
    """Reads all of a checkpoint, in bounded memory, and checks it against its checksums.

    A checkpoint of plain Orbax has none, so it is only checked to be readable. If a
    save to a bucket was cut short after its commit, this warns that Orbax's files are stale.

    Raises:
        ValueError: With every entry and file that is damaged.
        OSError: If the checkpoint cannot be opened.
    """
    with naming(f"{path} fails verification"), reading(locate(path)) as source:
        check(source, lambda _: None)
        if isinstance(source, FnoptSource) and source.is_stale():
            warn(f"{path} is intact. {STALE}")


def _read_leaves(source: Source, plan: LoadPlan, fills: Mapping[str, Fill]) -> dict[str, Any]:
    """Reads some of the plan's `fills`, and returns each as the planner transforms it."""
    reads = []
    for (name, entry), target, positions in fills.values():
        if isinstance(entry, ArrayMetadata):
            layout = (target.sharding, target.shape) if positions is None else (None, entry.shape)
            reads.append(Read(name, wanted_chunks(*layout), target.dtype))
    results = read(source, reads)

    def buffers(name: str, fill: Fill) -> Buffers:
        (_, entry), target, positions = fill
        if isinstance(entry, ValueMetadata):
            values = np.array(entry.value, target.dtype)
        elif positions is None:
            return next(results)
        else:
            [vector] = next(results).values()
            values = _remap(vector, positions, plan.leaves.get(name), target)
        chunks = wanted_chunks(target.sharding, target.shape)
        return {chunk: values[slices(chunk, whole(target.shape))] for chunk in chunks}

    to_build = ((name, fill) for name, fill in fills.items() if fill.target.form != "value")
    arrays, loaded = _build((fill.target, buffers(name, fill)) for name, fill in to_build), {}
    for name, ((_, entry), target, _) in fills.items():
        leaf = entry.value if target.form == "value" else next(arrays)  # type: ignore[union-attr]
        loaded[name] = leaf if is_empty_entry(entry) else plan.planner.transform(name, leaf)
    return loaded


def _remap(
    saved: np.ndarray, positions: tuple[int | None, ...], template: Any, target: Target
) -> np.ndarray:
    """Moves elements to their wanted positions. The rest are the template's, or else 0."""
    vector = np.zeros(target.shape, target.dtype)
    if None in positions and not isinstance(template, jax.ShapeDtypeStruct):
        vector[:] = to_host(template)
    for wanted, position in enumerate(positions):
        if position is not None:
            vector[..., wanted] = saved[..., position]
    return vector


def _build(parts: Iterable[tuple[Target, Buffers]]) -> Iterator[Any]:
    """Makes each leaf from the values of its wanted chunks, and takes those buffers over."""
    for batch in _batches(parts):
        # Uncommitted like their templates, so that `jit` can still move them to the others.
        loose = [b[whole(t.shape)] for t, b in batch if t.form == "jax" and t.sharding is None]
        placed = iter(jax.device_put(loose, may_alias=True))
        for target, buffers in batch:
            if target.form != "jax":
                yield _on_host(target, buffers[whole(target.shape)])
            elif target.sharding is None:
                yield _with_final_type(target, next(placed))
            else:
                yield _with_final_type(target, _placed(target, buffers))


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


def _with_final_type(target: Target, array: Any) -> jax.Array:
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


class LoadFailedError(Exception):
    """Every process raises this for the same `__cause__`, so they can go on to another step."""


def load_together(
    call: JointCall, open_step: Callable[[], Source], like: PyTree, options: dict[str, Any]
) -> PyTree:
    """Loads a step with the options of `Manager.resume`."""

    def on_all(work: Callable[[], T]) -> T:
        result, error = None, None
        try:
            result = work()
        except (OSError, ValueError) as caught:
            error = caught
        if first := call.first_error(error):
            raise LoadFailedError from first
        return result  # type: ignore[return-value]

    def make_plan() -> tuple[Source, LoadPlan]:
        lenient: dict[str, Any] = options | {"strict": False}  # It is checked for all together.
        return (source := open_step()), LoadPlan(source.entries, like, **lenient)

    source, plan = on_all(make_plan)
    is_strict = options.get("strict", options.get("keys") is None)
    if is_strict and (items := getattr(source, "unreadable", [])):
        raise ValueError(
            f"It has {listing(items)}, which fnopt cannot read: it reads only Orbax's pytrees and "
            "JSON. Restore that with Orbax, and pass `strict=False` to resume the other items."
        )
    shared = _worth_sharing(source, plan)
    digest = zlib.crc32(repr([(name, fill.target[:3]) for name, fill in shared.items()]).encode())
    can_share, unread = call.together(
        lambda: digest, lambda digests: (len(set(digests)) == 1, plan.unread if is_strict else [])
    )
    if unread:  # Process 0's template lacks these, but that of another process may have them.
        here = list(set(unread).difference(plan.unread))
        found = call.together(lambda: here, lambda reports: list(set().union(*reports)))
        if lost := set(unread).difference(found):
            raise ValueError(
                f"It has {listing(lost)}, which the template lacks, so later steps would lack "
                "them too. Add them to the template, or pass `strict=False` to drop them."
            )
    shared = shared if can_share else {}  # A collective needs the same arrays on all processes.

    def read_all() -> dict[str, Any]:
        loaded = {n: plan.planner.transform(n, x) for n, x in _read_shared(source, shared)}
        rest = {name: fill for name, fill in plan.fills.items() if name not in shared}
        return loaded | _read_leaves(source, plan, rest)

    return plan.assemble(on_all(read_all), confirm=lambda: call.together(lambda: None))


def _worth_sharing(source: Source, plan: LoadPlan) -> dict[str, Fill]:
    """The arrays of which the job would read too much, if each process read its own shards."""
    waste, total, count = {}, 0, jax.process_count()
    for name, ((saved, entry), target, positions) in plan.fills.items():
        if target.sharding is None or target.sharding.is_fully_addressable or positions:
            continue
        holders = holders_of(target.sharding, target.shape)
        is_named = isinstance(target.sharding, jax.NamedSharding) and not target.prng
        if isinstance(entry, ArrayMetadata) and is_named and holders.processes == count:
            shard = grid_of(target.sharding, target.shape).tile
            touched = math.prod(map(_length_read, entry.shape, shard, source.cells[saved]))
            total += entry.nbytes
            if target.shape and _has_integer_twin(target.dtype):
                waste[name] = touched * holders.copies * entry.dtype.itemsize - entry.nbytes
    allowance, shared = _ALLOWANCE * total, {}
    for name in sorted(waste, key=lambda name: (waste[name], name)):
        if (allowance := allowance - waste[name]) < 0:
            shared[name] = plan.fills[name]
    return shared


@functools.lru_cache(maxsize=1024)
def _length_read(size: int, shard: int, cell: int) -> int:
    """Along one axis, the summed lengths of the cells that each shard touches."""
    starts = np.arange(0, size, max(shard, 1))
    stops = np.minimum(-(-(starts + shard) // cell) * cell, size)
    return int((stops - starts // cell * cell).sum())


def _has_integer_twin(dtype: np.dtype) -> bool:
    """Whether XLA can move arrays of `dtype` as unsigned integers, which keeps every bit."""
    return dtype.kind != "c" and (dtype.kind == "b" or jax.dtypes.itemsize_bits(dtype) >= 8)


def _read_shared(source: Source, fills: dict[str, Fill]) -> Iterator[tuple[str, jax.Array]]:
    """Yields each array, one collective at a time.

    If a read fails, it raises only at the end, since the other processes wait in the collectives.
    """
    layouts = [
        _SharedRead(fill.target, source.cells[fill.saved.name], turn)
        for turn, fill in enumerate(fills.values())
    ]
    reads = [
        Read(fill.saved.name, tuple(layout.places), fill.target.dtype)
        for fill, layout in zip(fills.values(), layouts, strict=True)
    ]
    results, failure = read(source, reads), None
    with futures.ThreadPoolExecutor(1) as thread:
        for (name, fill), layout in zip(fills.items(), layouts, strict=True):
            try:
                buffers = {} if failure else next(results)
            except (OSError, ValueError) as error:
                buffers, failure = {}, error
            # A new thread has no mesh set. It also has the same call stack on every process,
            # without which the compiled programs differ, and a CPU's collective hangs.
            x64 = jax.config.read("jax_enable_x64")
            array = thread.submit(layout.exchange, buffers, x64).result()
            yield name, _with_final_type(fill.target, array)
    if failure:
        raise failure


class _SharedRead:
    """How the devices read one array between them, with little more memory than their shards.

    Neighbouring shards that would read the same cells form a group. The group's region is cut into
    blocks of whole cells, which are dealt out to its devices. Of a device's replicas only one reads
    a block, and the others hold zeros. So an all-to-all and a sum give every device its shard. The
    collectives are spelled out, because XLA would often gather the whole array on each device.
    """

    def __init__(self, target: Target, cell: Shape, turn: int) -> None:
        self._target, grid = target, grid_of(target.sharding, target.shape)
        group = tuple(map(_group_size, grid.shape, grid.tile, cell))
        region = tuple(n * shard for n, shard in zip(group, grid.tile, strict=True))
        axes = zip(grid.shape, region, group, cell, strict=True)
        self._block = tuple(c if g == 1 and (r == n or r % c == 0) else r for n, r, g, c in axes)
        blocks = Grid(region, self._block)
        self._per_device = -(-len(blocks) // math.prod(group))
        sizes = [n for count, g in zip(grid.counts, group, strict=True) for n in (count // g, g)]
        self._sharding = _over_all_devices(target.sharding, tuple(sizes))
        mesh_shape = self._sharding.mesh.devices.shape
        self._shape = (self._sharding.mesh.size * self._per_device, *self._block)
        self.places: dict[Chunk, int] = {}  # Each block that this process reads, and its row.
        for rows in wanted_chunks(self._sharding, self._shape):
            *place, replica = np.unravel_index(rows.offsets[0] // self._per_device, mesh_shape)
            first = int(np.ravel_multi_index(place[1::2], group)) * self._per_device
            for i in range(first, len(blocks))[: self._per_device]:
                if (i + turn) % mesh_shape[-1] == replica:
                    offsets = np.multiply(place[::2], region) + blocks[i].offsets
                    box = Chunk(tuple(offsets.tolist()), blocks[i].sizes)
                    self.places[box] = rows.offsets[0] + i - first

    def exchange(self, buffers: dict[Chunk, np.ndarray], x64: bool) -> jax.Array:
        """Returns the wanted array, given the values of `places`."""
        _, shape, dtype, wanted, *_ = self._target
        bits = np.dtype(f"u{dtype.itemsize}")

        def fill(rows: Chunk) -> np.ndarray:
            stack = np.zeros(rows.sizes, bits)
            for box, values in buffers.items():
                if 0 <= (row := self.places[box] - rows.offsets[0]) < len(stack):
                    stack[row, *slices(box, box)] = values.view(bits)
            return stack

        with jax.enable_x64(x64):
            stacks = from_chunks(self._shape, bits, self._sharding, fill)
            result = _to_shards(stacks, self._sharding, wanted.shard_shape(shape), dtype)
            shards = [
                jax.device_put(x.data, x.data.sharding.with_memory_kind(wanted.memory_kind))
                for x in result.block_until_ready().addressable_shards
            ]
            return jax.make_array_from_single_device_arrays(shape, wanted, shards)


@functools.lru_cache(maxsize=1024)
def _group_size(size: int, shard: int, cell: int) -> int:
    """The fewest neighbouring shards along an axis that share hardly any cell with others."""
    groups = (n for n in range(1, size // shard + 1) if size // shard % n == 0)
    return next(n for n in groups if _length_read(size, n * shard, cell) <= (1 + _STRADDLE) * size)


@functools.lru_cache(maxsize=256)
def _over_all_devices(wanted: jax.NamedSharding, sizes: Shape) -> jax.NamedSharding:
    """Splits a first axis over a mesh of `wanted`'s devices.

    For each axis of the array, the mesh has one across the groups and one within a group. Its last
    axis is that of the replicas.
    """
    devices = by_chunk(wanted, wanted.mesh.devices).reshape(*sizes, -1)
    names = tuple(f"axis{i}" for i in range(devices.ndim))
    return jax.NamedSharding(jax.sharding.Mesh(devices, names), jax.P(names))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _to_shards(stacks: jax.Array, sharding: Any, shard: Shape, dtype: np.dtype) -> jax.Array:
    """Turns each device's stack of blocks into its shard."""
    *names, replicas = sharding.mesh.axis_names

    def on_device(stack: jax.Array) -> jax.Array:
        for axis, name in reversed(list(enumerate(names[1::2], 1))):
            stack = jax.lax.all_to_all(stack, name, axis, 0, tiled=True)
        pieces, ndim = Grid(shard, stack.shape[1:]), len(shard)
        stack = jax.lax.psum(stack[: len(pieces)], replicas).reshape(*pieces.counts, *pieces.tile)
        interleaved = stack.transpose([axis + ndim * i for axis in range(ndim) for i in (0, 1)])
        bits = interleaved.reshape(np.multiply(pieces.counts, pieces.tile))[*map(slice, shard)]
        return bits != 0 if dtype == jnp.bool_ else jax.lax.bitcast_convert_type(bits, dtype)

    specs = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    return jax.shard_map(on_device, mesh=sharding.mesh, check_vma=False, **specs)(stacks)
