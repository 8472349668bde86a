"""Chooses between the kernel and XLA, at the last moment.

A custom call cannot be batched, differentiated or partitioned, and a tracer shows
neither its platform nor its devices. So a step is traced as one primitive that
carries both back ends. Transformations expand it into XLA operations, and lowering,
which does know the devices, picks the kernel where it applies.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from fnopt._common.names import PyTree
from fnopt.optim.backends import _kernel, _xla
from fnopt.optim.backends._leaf import Pack, Results, Scalars, StepKind


class Task(NamedTuple):
    """One computation in each back end, and what decides between them."""

    xla: Callable[..., PyTree]  # Takes the platform, or None, and then the operands.
    kernel: Callable[..., PyTree]
    kind: StepKind | None
    fused: bool | None


def step(
    kind: StepKind,
    fused: bool | None,
    groups: Sequence[int],
    table: Scalars,
    keys: Array,
    packs: list[Pack],
) -> Results:
    """Steps the parameters in `packs`, each by its row of `groups`, `table` and `keys`."""

    def result_type(grad: Array, param: Array) -> object:
        aval = jax.typeof(param)
        return aval.update(dtype=grad.dtype, weak_type=False) if kind.emits_updates else aval

    types = [
        (tuple(map(result_type, pack.grads, pack.params)), tuple(map(jax.typeof, pack.moments)))
        for pack in packs
    ]
    task = Task(partial(_xla.step, kind, groups), partial(_kernel.step, kind), kind, fused)
    return _run(task, table, keys, packs, types=types, like=[pack[1:] for pack in packs])


def squares(fused: bool | None, factor: Array, grads: list[Array]) -> Array:
    """Returns the sum of |factor * grad|**2 for each gradient, in the dtype of `factor`."""
    types = jax.typeof(jnp.zeros(len(grads), factor.dtype))
    return _run(Task(_xla.squares, _kernel.squares, None, fused), factor, grads, types=types)


def _run(task: Task, *operands: PyTree, types: PyTree, like: PyTree = ()) -> PyTree:
    """Computes `task` on `operands`, of which the NumPy values reach it as they are.

    Args:
        types: The result, with `jax.typeof` of each array in its place.
        like: The result, with the operand whose sharding each array keeps in its place.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Only the real operations can tell over which axes their results vary.
        return _in_xla(task, "it is inside shard_map")(*operands)
    everything, structure = jax.tree.flatten(operands)
    leaves = [x for x in everything if isinstance(x, Array)]
    constants = [None if isinstance(x, Array) else x for x in everything]

    def rebuilt(arrays: Sequence[Array]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(remaining) if x is None else x for x in constants]
        )

    avals, result_structure = jax.tree.flatten(types)
    flat = task._replace(
        xla=lambda platform, *xs: jax.tree.leaves(task.xla(platform, *rebuilt(xs))),
        kernel=lambda *xs: jax.tree.leaves(task.kernel(*rebuilt(xs))),
    )
    position = {id(leaf): i for i, leaf in enumerate(leaves)}
    ties = tuple(position[id(leaf)] for leaf in jax.tree.leaves(like))
    results = _primitive.bind(*leaves, task=flat, avals=tuple(avals), ties=ties)
    return jax.tree.unflatten(result_structure, results)


def _in_xla(task: Task, obstacle: str, platform: str | None = None) -> Callable[..., PyTree]:
    if task.fused:
        raise ValueError(
            f"fused=True asks for the CPU kernel, which cannot run this step: {obstacle}. "
            "Use fused=None to take the kernel only where it applies."
        )
    return partial(task.xla, platform)


def _lower(ctx: Any, *operands: ir.Value, task: Task, ties: Sequence[int], **_: object) -> PyTree:
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 0)
    off = task.fused is False
    obstacle = "it is switched off" if off else _kernel.obstacle(platforms, devices, task.kind)
    form = _in_xla(task, obstacle, platforms[0]) if obstacle else task.kernel
    results = mlir.lower_fun(form, multiple_results=True)(ctx, *operands)
    if devices > 1 and getattr(jax.config, "jax_use_shardy_partitioner", True):
        # On Auto axes the partitioner would shard a replicated parameter as its sharded
        # moments or gradient are. A group makes it give a result its operand's sharding.
        for group, result, i in zip(_sharding_groups(ctx, len(ties)), results, ties, strict=False):
            sdy.sharding_group(operands[i], group)
            sdy.sharding_group(result, group)
    return results


def _sharding_groups(ctx: Any, count: int) -> range:
    """Unused group numbers. They depend on the program alone, so the compile cache finds it."""
    attributes, key = ctx.module_context.module.operation.attributes, "fnopt.sharding_groups"
    used = attributes[key].value if key in attributes else 0
    attributes[key] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), used + count)
    # Far from JAX's own numbers, and from those in an exported step that this program calls.
    start = (1 + zlib.crc32(repr([x.shape for x in ctx.avals_in]).encode()) << 24) + used
    return range(start, start + count)


def _evaluate(*operands: Array, task: Task, **_: object) -> PyTree:
    return _in_xla(task, "jit is disabled")(*operands)


def _jvp(primals: Sequence[Array], tangents: PyTree, *, task: Task, **_: object) -> PyTree:
    form = _in_xla(task, "it is being differentiated")
    return jax.jvp(form, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Sequence[Array], axes: PyTree, *, task: Task, **_: object) -> PyTree:
    results = jax.vmap(_in_xla(task, "it is under vmap"), tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("fnopt")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, avals, **__: avals)
_primitive.def_impl(_evaluate)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
