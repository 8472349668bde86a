"""Carries out a plan: moves arrays into their shards, or makes them there."""

import json
import sys
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from fnopt._common.names import PyTree, listing
from fnopt._common.transfers import summed_over_processes, to_device, to_host
from fnopt.sharding import _model
from fnopt.sharding._model import Shaped
from fnopt.sharding._plan import Plan, require_plan

# A broadcast passes through every device, which must not have to hold a whole parameter.
_BROADCAST_BYTES = 1 << 24


def fully_shard(params: PyTree, plan: Plan, *, sync: bool = False) -> PyTree:
    """Returns a copy of `params` on the plan's mesh, with the same structure and classes.

    Args:
        params: Host or device arrays. With several processes, each has all of them.
        plan: The plan that was made for this tree.
        sync: Give every process the arrays of process 0, parameters and buffers
            alike. Without it, each process supplies its shards from its own values.
    """
    arrays = _model.arrays(params)
    sync = sync and jax.process_count() > 1
    if sync:
        _check_same_on_all_processes(arrays)
    placements = require_plan(plan)._match(arrays)
    if abstract := [name for name, x in arrays.items() if isinstance(x, jax.ShapeDtypeStruct)]:
        raise ValueError(
            f"There are no values to move in {listing(abstract)}. Use fill or materialize."
        )
    # Collectives pair up by their order, and an ordered dict may differ between processes.
    values = ((name, _from_process_zero(x) if sync else x) for name, x in sorted(arrays.items()))
    placed = {name: to_device(x, placements[name].sharding) for name, x in values}
    return _model.rebuilder(params)(placed)


def materialize(init_fn: Callable[..., PyTree], *args: PyTree, plan: Plan) -> PyTree:
    """Returns `init_fn(*args)`, computed in shards. The values do not depend on the mesh.

    Make the plan from `jax.eval_shape(init_fn, *args)`. `init_fn` is traced with the
    arrays in `args`, and may return Linen variables, an NNX or Equinox module, or any tree.
    An argument that is on the plan's mesh keeps its sharding, and any other is replicated.
    """
    leaves, structure = jax.tree.flatten(args)
    inputs = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    if abstract := [x for x in inputs.values() if isinstance(x, jax.ShapeDtypeStruct)]:
        raise TypeError(f"materialize runs init_fn, so it needs an array for {abstract[0]}.")

    def call(inputs: Mapping[int, Array]) -> PyTree:
        merged = [inputs.get(i, leaf) for i, leaf in enumerate(leaves)]
        return init_fn(*jax.tree.unflatten(structure, merged))

    rebuilders = []

    def build(inputs: Mapping[int, Array]) -> dict[str, Shaped]:
        tree = call(inputs)
        plan._match(_model.arrays(tree))
        rebuilders.append(_model.rebuilder(tree))
        if (nnx := sys.modules.get("flax.nnx")) and _model.annotations(tree):
            # NNX would make each Variable with only the axes of its annotation, to be cut later.
            # Variables record this setting, so the structure stays that of the first call.
            with nnx.use_eager_sharding(False):
                tree = call(inputs)
        return _model.arrays(tree)

    arrays = _compute_in_shards(build, inputs, require_plan(plan))
    return rebuilders[0](arrays)


def fill(
    tree: PyTree, param_init_fn: Callable[[str, jax.ShapeDtypeStruct], PyTree], *, plan: Plan
) -> PyTree:
    """Returns `tree` on the plan's mesh, with each abstract leaf initialized in its shards.

    Args:
        tree: Arrays, which keep their values, and `jax.ShapeDtypeStruct`s.
        param_init_fn: `(name, abstract leaf) -> array`. It is traced. It may also return
            an existing array, such as a memory map, which is then moved shard by shard.
        plan: The plan that was made for this tree.
    """
    arrays = _model.arrays(tree)
    placements = require_plan(plan)._match(arrays)
    abstract = {name: x for name, x in arrays.items() if isinstance(x, jax.ShapeDtypeStruct)}
    existing = {name: x for name, x in arrays.items() if name not in abstract}

    def build(_: object) -> dict[str, Shaped]:
        traced: dict[str, Shaped] = {}
        for name in sorted(abstract):
            wanted, value = arrays[name], param_init_fn(name, abstract[name])
            found = getattr(value, "shape", None), getattr(value, "dtype", None)
            if found != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"param_init_fn must return {wanted.dtype}{list(wanted.shape)} for {name!r}, "
                    f"but it returned a {type(value).__name__} of shape {found[0]} "
                    f"and dtype {found[1]}."
                )
            (traced if isinstance(value, jax.core.Tracer) else existing)[name] = value
        return traced

    made = _compute_in_shards(build, {}, plan)
    moved = {name: to_device(x, placements[name].sharding) for name, x in sorted(existing.items())}
    return _model.rebuilder(tree)(made | moved)


def sharded_program(
    build: Callable[[PyTree], Mapping[str, Shaped]], plan: Plan
) -> jax.stages.Wrapped:
    """Jits `build`, with the plan's specs for the arrays that it returns. It needs Auto axes."""

    def sharded(inputs: PyTree) -> dict[str, Array]:
        arrays = build(inputs)
        specs = {name: plan._placements[name].sharding.spec for name in arrays}
        return jax.lax.with_sharding_constraint(arrays, specs)

    return jax.jit(sharded)


def _compute_in_shards(
    build: Callable[[PyTree], Mapping[str, Shaped]], inputs: Mapping[int, Array], plan: Plan
) -> dict[str, Array]:
    # On Explicit axes each array would be made whole, as its type says, and only then be cut.
    # On Auto axes the partitioner carries a result's sharding back to where it is made.
    auto = Mesh(plan.mesh.devices, plan.mesh.axis_names)

    def on_auto(array: PyTree) -> Array:
        placed = getattr(getattr(array, "sharding", None), "mesh", None) == plan.mesh
        return to_device(array, NamedSharding(auto, array.sharding.spec if placed else jax.P()))

    inputs = {i: on_auto(x) for i, x in inputs.items()}
    with jax.set_mesh(auto):
        arrays = sharded_program(build, plan)(inputs)
    return {name: jax.device_put(x, plan._placements[name].sharding) for name, x in arrays.items()}


def _from_process_zero(array: PyTree) -> PyTree:
    """Process 0's values. An array that is split over the processes has no others."""
    if isinstance(array, Array):
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = _from_process_zero(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        if not array.is_fully_addressable and not array.is_fully_replicated:
            return array
    array = to_host(array)
    # The others add zeros, by which a float would lose the sign of its own zero.
    raw = array.flatten().view(np.uint8)
    raw *= jax.process_index() == 0
    for start in range(0, raw.size, _BROADCAST_BYTES):
        piece = raw[start : start + _BROADCAST_BYTES]
        piece[:] = summed_over_processes(piece)
    return raw.view(array.dtype).reshape(array.shape)


def _check_same_on_all_processes(arrays: Mapping[str, Shaped]) -> None:
    """Raises on every process, where a broadcast would hang or mix arrays up."""
    own = json.dumps({name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}).encode()
    is_own = np.arange(jax.process_count()) == jax.process_index()
    longest = summed_over_processes(is_own * np.int32(len(own))).max()
    rows = summed_over_processes(np.outer(is_own, np.frombuffer(own.ljust(longest), np.uint8)))
    first, *others = (json.loads(row.tobytes()) for row in rows)
    for process, other in enumerate(others, 1):
        differences = [
            f"{name!r} is {first.get(name, 'absent')} on process 0 and "
            f"{other.get(name, 'absent')} on process {process}"
            for name in sorted(first | other)
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise ValueError(
                f"sync=True needs one tree on all processes: {'; '.join(differences[:10])}."
            )
