"""Loads one step on all processes together, so that the job reads each byte about once.

On its own, each process would read all of a replicated array, and all of one that was saved by
rows and is wanted by columns. Such an array is read in a layout that gives each cell to one
device, and XLA then moves it to the wanted sharding.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fnopt._common.names import PyTree, listing
from fnopt._common.tiling import Chunk, Shape, intersect, slices, whole
from fnopt._common.transfers import from_chunks
from fnopt.checkpoint import format, leaves
from fnopt.checkpoint._load import read_leaves
from fnopt.checkpoint.entries import ArrayMetadata
from fnopt.checkpoint.exchange import JointCall
from fnopt.checkpoint.leaves import Target
from fnopt.checkpoint.load_plan import Fill, LoadPlan

T = TypeVar("T")

# The share of the bytes that may be read twice. It spares the smallest arrays a collective each.
_ALLOWANCE = 0.05


class LoadFailedError(Exception):
    """Every process raises this for the same `__cause__`, so they can go on to another step."""


def load_together(
    call: JointCall, open_step: Callable[[], format.Source], like: PyTree, options: dict[str, Any]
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

    def make_plan() -> tuple[format.Source, LoadPlan]:
        lenient: dict[str, Any] = options | {"strict": False}  # It is checked for all together.
        return (source := open_step()), LoadPlan(source.entries, like, **lenient)

    source, plan = on_all(make_plan)
    plan.unread += getattr(source, "unreadable", [])
    is_strict = options.get("strict", options.get("keys") is None)
    shared = _worth_sharing(source, plan)
    digest = zlib.crc32(repr([(name, fill.target[:3]) for name, fill in shared.items()]).encode())
    can_share, unread = call.together(
        lambda: digest, lambda digests: (len(set(digests)) == 1, plan.unread if is_strict else [])
    )
    if unread:
        here = list(set(unread).difference(plan.unread))
        read = call.together(lambda: here, lambda reports: list(set().union(*reports)))
        if lost := set(unread).difference(read):
            raise ValueError(
                f"It has {listing(lost)}, which the template lacks, so later steps would lack "
                "them too. Add them to the template, or pass `strict=False` to drop them."
            )
    shared = shared if can_share else {}  # A collective needs the same arrays on all processes.

    def read_all() -> dict[str, Any]:
        loaded = {n: plan.planner.transform(n, x) for n, x in _read_shared(source, shared)}
        rest = {name: fill for name, fill in plan.fills.items() if name not in shared}
        return loaded | read_leaves(source, plan, rest)

    return plan.assemble(on_all(read_all), confirm=lambda: call.together(lambda: None))


def _worth_sharing(source: format.Source, plan: LoadPlan) -> dict[str, Fill]:
    """The arrays of which the job would otherwise read too much."""
    waste, total, count = {}, 0, jax.process_count()
    for name, ((saved, entry), target, positions) in plan.fills.items():
        if target.sharding is None or target.sharding.is_fully_addressable or positions:
            continue
        holders = leaves.holders_of(target.sharding, target.shape)
        is_named = isinstance(target.sharding, jax.NamedSharding) and not target.prng
        if isinstance(entry, ArrayMetadata) and is_named and holders.processes == count:
            shard = leaves.grid_of(target.sharding, target.shape).tile
            touched = math.prod(map(_length_read, entry.shape, shard, source.cells[saved]))
            total += entry.nbytes
            if _has_integer_twin(target.dtype):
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


def _read_shared(source: format.Source, fills: dict[str, Fill]) -> Iterator[tuple[str, jax.Array]]:
    """Yields each array, one collective at a time.

    If a read fails, it raises only at the end, since the other processes wait in the collectives.
    """
    layouts = [
        _ReadLayout(fill.target, source.cells[fill.saved.name], turn)
        for turn, fill in enumerate(fills.values())
    ]
    reads = [
        format.Read(fill.saved.name, tuple(layout.boxes.values()), fill.target.dtype)
        for fill, layout in zip(fills.values(), layouts, strict=True)
    ]
    results, failure = format.read(source, reads), None
    with futures.ThreadPoolExecutor(1) as thread:
        for (name, fill), layout in zip(fills.items(), layouts, strict=True):
            try:
                buffers = {} if failure else next(results)
            except (OSError, ValueError) as error:
                buffers, failure = {}, error
            # A new thread has no mesh set. It also has the same call stack on every process,
            # without which the compiled programs differ, and a CPU's collective hangs.
            arguments = layout.stack(buffers), fill.target, jax.config.read("jax_enable_x64")
            array = thread.submit(_reshard, *arguments).result()
            yield name, leaves.with_final_type(fill.target, array)
    if failure:
        raise failure


class _ReadLayout:
    """A sharding of an array along its cells, in which no two devices hold the same data.

    The array is padded so that it splits evenly. If it has fewer cells than there are devices,
    it is stacked with copies that are all zeros, and `turn` picks the copy that has the data.
    """

    def __init__(self, target: Target, cell: Shape, turn: int) -> None:
        copies, splits, padded = target.sharding.mesh.size, [], []
        for size, length in zip(target.shape, cell, strict=True):
            cells = -(-size // length)
            parts = max(n for n in range(1, min(cells, copies) + 1) if copies % n == 0)
            copies //= parts
            splits.append(parts)
            padded.append(size if parts == 1 else -(-cells // parts) * parts * length)
        self._sharding = _split_along_all_axes(target.sharding.mesh, (copies, *splits))
        self._shape, self._bits = (copies, *padded), np.dtype(f"u{target.dtype.itemsize}")
        self.boxes: dict[Chunk, Chunk] = {}  # The part of the array in each shard that has any.
        for shard in leaves.wanted_chunks(self._sharding, self._shape):
            box = intersect(Chunk(shard.offsets[1:], shard.sizes[1:]), whole(target.shape))
            if shard.offsets[0] == turn % copies and all(size > 0 for size in box.sizes):
                self.boxes[shard] = box

    def stack(self, buffers: dict[Chunk, np.ndarray]) -> jax.Array:
        """Builds the padded stack, as unsigned integers, from the values of `boxes`."""

        def fill(shard: Chunk) -> np.ndarray:
            values = np.zeros(shard.sizes, self._bits)
            if (box := self.boxes.get(shard)) in buffers:
                values[0, *slices(box, box)] = buffers[box].view(self._bits)
            return values

        return from_chunks(self._shape, self._bits, self._sharding, fill)


@functools.lru_cache(maxsize=256)
def _split_along_all_axes(mesh: jax.sharding.Mesh, splits: Shape) -> jax.NamedSharding:
    names = tuple(f"axis{i}" for i in range(len(splits)))
    return jax.NamedSharding(jax.sharding.Mesh(mesh.devices.reshape(splits), names), jax.P(*names))


def _reshard(stack: jax.Array, target: Target, x64: bool) -> jax.Array:
    """Turns the stack into the wanted array, whatever its mesh's axis types and its memory."""
    wanted = target.sharding
    plain = jax.NamedSharding(
        jax.sharding.Mesh(wanted.mesh.devices, wanted.mesh.axis_names), wanted.spec
    )
    with jax.enable_x64(x64):
        array = _unstack(stack, target.shape, target.dtype, plain).block_until_ready()
        shards = [
            jax.device_put(x.data, x.data.sharding.with_memory_kind(wanted.memory_kind))
            for x in array.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(target.shape, wanted, shards)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _unstack(stack: jax.Array, shape: Shape, dtype: np.dtype, sharding: Any) -> jax.Array:
    bits = stack.sum(axis=0, dtype=stack.dtype)[tuple(map(slice, shape))]
    bits = jax.lax.with_sharding_constraint(bits, sharding)
    values = bits != 0 if dtype == jnp.bool_ else jax.lax.bitcast_convert_type(bits, dtype)
    return jax.lax.with_sharding_constraint(values, sharding)
