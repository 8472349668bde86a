"""Makes an optimizer's state in the shards of its parameters, on the devices or on their host."""

from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding

from fnopt._common.names import PyTree, flatten, listing, map_named, unflatten
from fnopt._common.transfers import OFFLOADED
from fnopt._common.vectors import vector_names
from fnopt.sharding import _model
from fnopt.sharding._model import Shaped
from fnopt.sharding._plan import Plan, require_plan


def init_optimizer(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    plan: Plan | None = None,
    offload: bool = False,
) -> PyTree:
    """Returns `tx.init(params)` for any optax transformation, made in shards.

    What mirrors a parameter is sharded as that parameter is, or as `plan` has it for
    the optimizer's state. All else, such as a count, is replicated on the same mesh.
    For abstract `params` the state is abstract too, and fits `checkpoint.load` as `like`.

    With `offload`, what mirrors a parameter lies in `pinned_host` memory, where a step
    leaves it. The parameters then need no mesh, if they are all on one device.
    """
    arrays = _model.arrays(params)
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values())
    if plan is not None:
        placements = require_plan(plan)._match(arrays, whole=False)
        mirrors = {name: placement.state_sharding for name, placement in placements.items()}
        replicated: Sharding = NamedSharding(plan.mesh, jax.P())
    else:
        shardings = {name: getattr(x, "sharding", None) for name, x in arrays.items()}
        mirrors = {name: s for name, s in shardings.items() if isinstance(s, NamedSharding)}
        if mirrors:
            replicated = NamedSharding(next(iter(mirrors.values())).mesh, jax.P())
        elif any(isinstance(x, jax.core.Tracer) for x in arrays.values()):
            raise ValueError(
                "Traced parameters do not show where they lie. Call init_optimizer outside jit, "
                "or pass plan=. For an abstract state, pass it abstract parameters."
            )
        elif offload and len(devices := _devices_of(arrays)) == 1:
            # Only on a mesh is the memory of an abstract array part of its type, for a step to see.
            alone = NamedSharding(Mesh(devices, "device"), jax.P())
            replicated = alone if is_abstract else make_single_device_sharding(*devices)
        else:
            raise ValueError(
                "No parameter is on a mesh. Pass the result of fully_shard, or plan=. "
                "On one device and without offload, call tx.init."
            )

    state = jax.eval_shape(tx.init, params)
    leaves, moments = flatten(state), set()
    targets = dict.fromkeys(leaves, replicated)
    for name, (owner, stacked) in _model.owners(state, arrays).items():
        if stacked is None:
            continue
        if owner in mirrors:
            spec = jax.P(*[None] * stacked, *mirrors[owner].spec)
            targets[name] = mirrors[owner].update(spec=spec)
        # A count mirrors a parameter only by chance, such as one that is named `count`.
        if offload and leaves[name].dtype != jnp.int32:
            targets[name] = _offloaded(targets[name])
            moments.add(name)
    _check_can_fetch(tx, state, moments)

    def abstract(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=targets[name], weak_type=x.weak_type)

    def init(params: PyTree) -> dict[str, Array]:
        # Without a mesh, `out_shardings` alone would leave the memory out of the results' types.
        return {
            name: jax.device_put(x, jax.memory.Space.Host) if name in moments else x
            for name, x in flatten(tx.init(params)).items()
        }

    if is_abstract:
        return map_named(abstract, state)
    return unflatten(jax.jit(init, out_shardings=targets)(params), like=state)


def _devices_of(arrays: Mapping[str, Shaped]) -> list[Any]:
    """Where the arrays lie. If none says, that is where JAX makes a new one."""
    shardings = [s for x in arrays.values() if (s := getattr(x, "sharding", None)) is not None]
    return list({d for s in shardings for d in s.device_set} or jnp.zeros(()).devices())


def _offloaded(sharding: Any) -> Sharding:
    moved = sharding.with_memory_kind(OFFLOADED)
    if moved.memory_kind is None:
        # For devices that are only described, to compile ahead of time, JAX drops the memory kind.
        return sharding.update(mesh=sharding.mesh.abstract_mesh, memory_kind=OFFLOADED)
    return moved


def _check_can_fetch(tx: optax.GradientTransformation, state: PyTree, moments: Set[str]) -> None:
    """fnopt's optimizers, which have a `step`, fetch all their state. A rule fetches its own."""
    if not moments or hasattr(tx, "step"):
        return
    rules = tuple(name.removesuffix("steps") for name in vector_names(state))
    if foreign := [name for name in moments if not name.startswith(rules)]:
        raise ValueError(
            f"offload=True would put {listing(foreign)} in the host's memory, from where an optax "
            "transformation cannot fetch them. Wrap it as fnopt.chain(tx), which can."
        )
