"""Carries out a plan: moves parameters into their shards, or makes them and their state there."""

import json
import sys
from collections.abc import Callable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding

from fnopt._common.names import PyTree, flatten, listing, map_named, unflatten
from fnopt._common.optimizer_state import vector_names
from fnopt._common.transfers import OFFLOADED, summed_over_processes, to_device, to_host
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
    return _model.rebuild(params, placed)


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

    templates = []  # The result without its arrays. Only the trace shows its classes.

    def build(inputs: Mapping[int, Array]) -> dict[str, Shaped]:
        tree = call(inputs)
        plan._match(arrays := _model.arrays(tree))
        templates.append(_model.rebuild(tree, dict.fromkeys(arrays, 0)))
        if (nnx := sys.modules.get("flax.nnx")) and _model.annotations(tree):
            # NNX's eager sharding would make each Variable with only its annotated axes.
            # Variables record that setting, so the result takes the first call's structure.
            with nnx.use_eager_sharding(False):
                tree = call(inputs)
        return _model.arrays(tree)

    arrays = _compute_in_shards(build, inputs, require_plan(plan))
    return _model.rebuild(templates[0], arrays)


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
    return _model.rebuild(tree, made | moved)


def init_optimizer(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    plan: Plan | None = None,
    offload: bool = False,
) -> PyTree:
    """Returns `tx.init(params)` for any optax transformation, made in shards.

    Each moment is sharded as its parameter is, or as `plan` says for the optimizer's state. Other
    leaves, such as a count, are replicated on the same mesh. For abstract `params` the state is
    abstract too, and serves as a template for `checkpoint.load`.

    With `offload`, the moments are put in `pinned_host` memory, where a step leaves them. The
    parameters then need no mesh, if they are all on one device.
    """
    arrays = _model.arrays(params)
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values())
    if plan is not None:
        placements = require_plan(plan)._match(arrays, whole=False)
        shardings = {name: placement.state_sharding for name, placement in placements.items()}
    else:
        found = {name: getattr(x, "sharding", None) for name, x in arrays.items()}
        shardings = {name: s for name, s in found.items() if isinstance(s, NamedSharding)}
    if mesh := plan.mesh if plan else next((s.mesh for s in shardings.values()), None):
        replicated: Sharding = NamedSharding(mesh, jax.P())
    elif any(isinstance(x, jax.core.Tracer) for x in arrays.values()):
        raise ValueError(
            "Traced parameters do not show their shardings. Call init_optimizer outside jit, "
            "or pass plan=. For an abstract state, pass it abstract parameters."
        )
    elif offload and len(devices := _devices_of(arrays)) == 1:
        # An abstract array's type has its memory kind only if the array is on a mesh.
        on_mesh = NamedSharding(Mesh(devices, "device"), jax.P())
        replicated = on_mesh if is_abstract else make_single_device_sharding(*devices)
    else:
        raise ValueError(
            "No parameter is on a mesh. Pass the result of fully_shard, or plan=. "
            "On one device and without offload, call tx.init."
        )

    state = jax.eval_shape(tx.init, params)
    leaves, offloaded = flatten(state), set()
    targets = dict.fromkeys(leaves, replicated)
    for name, (param, extra_axes) in _model.owners(state, params).items():
        if extra_axes is None:  # It has another shape than its parameter, and stays replicated.
            continue
        if param in shardings:
            spec = jax.P(*[None] * extra_axes, *shardings[param].spec)
            targets[name] = shardings[param].update(spec=spec)
        # A step count stays on the device, even if a parameter is named `count` too.
        if offload and leaves[name].dtype != jnp.int32:
            targets[name] = _offloaded(targets[name])
            offloaded.add(name)
    _check_can_fetch(tx, state, offloaded)

    def abstract(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=targets[name], weak_type=x.weak_type)

    def init(params: PyTree) -> dict[str, Array]:
        # Without a mesh, `out_shardings` alone would leave the memory out of the results' types.
        return {
            name: jax.device_put(x, jax.memory.Space.Host) if name in offloaded else x
            for name, x in flatten(tx.init(params)).items()
        }

    if is_abstract:
        return map_named(abstract, state)
    return unflatten(jax.jit(init, out_shardings=targets)(params), like=state)


def _devices_of(arrays: Mapping[str, Shaped]) -> list[Any]:
    """Returns the devices of the arrays, or the default device if they have no sharding."""
    shardings = [s for x in arrays.values() if (s := getattr(x, "sharding", None)) is not None]
    return list({d for s in shardings for d in s.device_set} or jnp.zeros(()).devices())


def _offloaded(sharding: Any) -> Sharding:
    moved = sharding.with_memory_kind(OFFLOADED)
    if moved.memory_kind is None:
        # For devices that are only described, to compile ahead of time, JAX drops the memory kind.
        return sharding.update(mesh=sharding.mesh.abstract_mesh, memory_kind=OFFLOADED)
    return moved


def _check_can_fetch(tx: optax.GradientTransformation, state: PyTree, moments: Set[str]) -> None:
    """Refuses to offload state that the step would not copy back to the devices."""
    if not moments or hasattr(tx, "step"):
        return
    fnopt_states = tuple(name.removesuffix("steps") for name in vector_names(state))
    if foreign := [name for name in moments if not name.startswith(fnopt_states)]:
        raise ValueError(
            f"offload=True would put {listing(foreign)} in the host's memory, from where an optax "
            "transformation cannot fetch them. Wrap it as fnopt.chain(tx), which can."
        )


def _compute_in_shards(
    build: Callable[[PyTree], Mapping[str, Shaped]], inputs: Mapping[int, Array], plan: Plan
) -> dict[str, Array]:
    """Runs `build(inputs)` under `jit`, with each result made where the plan puts it."""
    # On Explicit axes each array would be made whole, as its type says, and only then be cut.
    # On Auto axes the partitioner carries a result's sharding back to where it is made.
    auto = Mesh(plan.mesh.devices, plan.mesh.axis_names)

    def on_auto(array: PyTree) -> Array:
        placed = getattr(getattr(array, "sharding", None), "mesh", None) == plan.mesh
        return to_device(array, NamedSharding(auto, array.sharding.spec if placed else jax.P()))

    def sharded(inputs: Mapping[int, Array]) -> dict[str, Array]:
        arrays = build(inputs)
        specs = {name: plan._placements[name].sharding.spec for name in arrays}
        return jax.lax.with_sharding_constraint(arrays, specs)

    inputs = {i: on_auto(x) for i, x in inputs.items()}
    with jax.set_mesh(auto):
        arrays = jax.jit(sharded)(inputs)
    return {name: jax.device_put(x, plan._placements[name].sharding) for name, x in arrays.items()}


def _from_process_zero(array: PyTree) -> PyTree:
    """Broadcasts process 0's values. An array that spans the processes is the same on all."""
    if isinstance(array, Array):
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = _from_process_zero(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        if not array.is_fully_addressable and not array.is_fully_replicated:
            return array
    array = to_host(array)
    # The others add zeros. Bytes are summed, since in floats -0.0 + 0.0 would lose its sign.
    raw = array.flatten().view(np.uint8)
    raw *= jax.process_index() == 0
    for start in range(0, raw.size, _BROADCAST_BYTES):
        piece = raw[start : start + _BROADCAST_BYTES]
        piece[:] = summed_over_processes(piece)
    return raw.view(array.dtype).reshape(array.shape)


def _check_same_on_all_processes(arrays: Mapping[str, Shaped]) -> None:
    """Raises on every process if their trees differ, since the broadcast could then hang."""
    local = json.dumps({n: f"{x.dtype}{list(x.shape)}" for n, x in arrays.items()}).encode()
    is_local = np.arange(jax.process_count()) == jax.process_index()
    longest = summed_over_processes(is_local * np.int32(len(local))).max()
    padded = np.frombuffer(local.ljust(longest), np.uint8)
    rows = summed_over_processes(np.outer(is_local, padded))
    first, *others = (json.loads(row.tobytes()) for row in rows)
    for process, other in enumerate(others, 1):
        for name in sorted(first | other):
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"sync=True needs one tree on all processes: {name!r} is "
                    f"{first.get(name, 'absent')} on process 0 and "
                    f"{other.get(name, 'absent')} on process {process}."
                )
