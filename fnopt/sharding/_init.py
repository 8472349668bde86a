"""Makes arrays directly in their shards, so that no device ever holds a whole one."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from fnopt._common.names import PyTree, flatten, map_named, unflatten
from fnopt._common.transfers import to_device
from fnopt.sharding import _model
from fnopt.sharding._plan import Plan, require_plan


def materialize(init_fn: Callable[..., PyTree], *args: Any, plan: Plan) -> PyTree:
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

    def build(inputs: Mapping[int, Array]) -> dict[str, Any]:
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


def fill(tree: PyTree, param_init_fn: Callable[[str, Any], Any], *, plan: Plan) -> PyTree:
    """Returns `tree` on the plan's mesh, with each abstract leaf initialized in its shards.

    Args:
        tree: Arrays, which keep their values, and `jax.ShapeDtypeStruct`s.
        param_init_fn: `(name, abstract leaf) -> array`. It is traced. It may also return
            an existing array, such as a memory map, which is then moved shard by shard.
        plan: The plan that was made for this tree.
    """
    arrays = _model.arrays(tree)
    placements = require_plan(plan)._match(arrays)
    existing = {name: x for name, x in arrays.items() if not isinstance(x, jax.ShapeDtypeStruct)}

    def build(_: object) -> dict[str, Any]:
        traced: dict[str, Any] = {}
        for name in sorted(arrays.keys() - existing.keys()):
            wanted, value = arrays[name], param_init_fn(name, arrays[name])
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


def init_optimizer(tx: Any, params: PyTree, *, plan: Plan | None = None) -> PyTree:
    """Returns `tx.init(params)` for any optax transformation, made in shards.

    What mirrors a parameter is sharded as that parameter is, or as `plan` has it for
    the optimizer's state. All else, such as a count, is replicated on the same mesh.
    For abstract `params` the state is abstract too, and fits `checkpoint.load` as `like`.
    """
    arrays = _model.arrays(params)
    if plan is not None:
        placements = require_plan(plan)._match(arrays, whole=False)
        mirrors = {name: placement.state_sharding for name, placement in placements.items()}
        mesh: Any = plan.mesh
    else:
        shardings = {name: getattr(x, "sharding", None) for name, x in arrays.items()}
        mirrors = {name: s for name, s in shardings.items() if isinstance(s, NamedSharding)}
        if not mirrors:
            raise ValueError("No parameter is on a mesh. Pass the result of fully_shard, or plan=.")
        mesh = next(iter(mirrors.values())).mesh

    state = jax.eval_shape(tx.init, params)
    keys = _model.keys(state)

    def sharding(name: str, leaf: Any) -> NamedSharding:
        # A tree that mirrors the parameters has their paths at the end of its own.
        for start in range(len(keys[name]) + 1):
            suffix = ".".join(keys[name][start:])
            if suffix not in mirrors:
                continue
            # L-BFGS stacks several copies of each parameter.
            stacked = leaf.ndim - arrays[suffix].ndim
            if leaf.shape[stacked:] == arrays[suffix].shape:
                return mirrors[suffix].update(spec=jax.P(*[None] * stacked, *mirrors[suffix].spec))
        return NamedSharding(mesh, jax.P())

    targets = {name: sharding(name, leaf) for name, leaf in flatten(state).items()}
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values()):
        return map_named(lambda name, x: x.update(sharding=targets[name]), state)
    return unflatten(
        jax.jit(lambda p: flatten(tx.init(p)), out_shardings=targets)(params), like=state
    )


def sharded_program(build: Callable[[Any], dict[str, Any]], plan: Plan) -> Any:
    """Jits `build`, with the plan's specs for the arrays that it returns. It needs Auto axes."""

    def sharded(inputs: Any) -> dict[str, Array]:
        arrays = build(inputs)
        specs = {name: plan._placements[name].sharding.spec for name in arrays}
        return jax.lax.with_sharding_constraint(arrays, specs)

    return jax.jit(sharded)


def _compute_in_shards(
    build: Callable[[Any], dict[str, Any]], inputs: Mapping[int, Any], plan: Plan
) -> dict[str, Array]:
    # On Explicit axes each array would be made whole, as its type says, and only then be cut.
    # On Auto axes the partitioner carries a result's sharding back to where it is made.
    auto = Mesh(plan.mesh.devices, plan.mesh.axis_names)

    def on_auto(array: Any) -> Array:
        placed = getattr(getattr(array, "sharding", None), "mesh", None) == plan.mesh
        return to_device(array, NamedSharding(auto, array.sharding.spec if placed else jax.P()))

    inputs = {i: on_auto(x) for i, x in inputs.items()}
    with jax.set_mesh(auto):
        arrays = sharded_program(build, plan)(inputs)
    return {name: jax.device_put(x, plan._placements[name].sharding) for name, x in arrays.items()}
