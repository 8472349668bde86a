"""Computes a step in the C++ kernel or in XLA, and chooses between them at the last moment.

A custom call cannot be batched, differentiated or partitioned, and a tracer shows neither its
platform nor its devices. So a step is traced as one primitive that carries both back ends.
Transformations expand it into XLA operations. Lowering, which does know the devices, picks the
kernel where it applies.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from fnopt._common.names import PyTree
from fnopt.optim.backends import _kernel, _xla
from fnopt.optim.backends._kernel import kernel_status
from fnopt.optim.backends._leaf import Leaf, Scalars, StepKind, Stepped, no_update


def step(
    kind: StepKind,
    fused: bool | None,
    groups: Sequence[int],
    table: Scalars,
    keys: Array,
    leaves: list[Leaf],
) -> Stepped:
    """Steps each leaf by its row of `groups`, `table` and `keys`."""

    def result_type(grad: Array, param: Array) -> object:
        aval = jax.typeof(param)
        return aval.update(dtype=grad.dtype, weak_type=False) if kind.as_updates else aval

    return _bind(
        partial(_xla.step, kind, groups),
        partial(_kernel.step, kind),
        (table, keys, leaves),
        types=[(result_type(g, p), tuple(map(jax.typeof, moments))) for g, p, moments in leaves],
        sharded_like=[(param, moments) for _, param, moments in leaves],
        kind=kind,
        fused=fused,
    )


def squares(fused: bool | None, factor: Array, grads: list[Array]) -> Array:
    """Returns the sum of |factor * grad|**2 for each gradient, in the dtype of `factor`."""
    types = jax.typeof(jnp.zeros(len(grads), factor.dtype))
    return _bind(_xla.squares, _kernel.squares, (factor, grads), types=types, fused=fused)


def shard_like(array: Array, other: Array) -> Array:
    """Returns `array`, which XLA must shard as it does `other`, of the same shape."""
    forms = (lambda _platform, array, _other: array), (lambda array, _other: array)
    return _bind(*forms, (array, other), types=jax.typeof(array), sharded_like=other, fused=False)


def _bind(
    xla: Callable[..., PyTree],
    kernel: Callable[..., PyTree],
    operands: tuple[PyTree, ...],
    *,
    types: PyTree,
    sharded_like: PyTree = (),
    kind: StepKind | None = None,
    fused: bool | None,
) -> PyTree:
    """Traces one computation that has a form for each back end.

    Args:
        xla: Takes the platform, or `None` if that is unknown, and then the operands.
        kernel: Takes the operands.
        operands: NumPy values among them reach both forms as they are, and compile to constants.
        types: The result, with the `jax.typeof` of each array in its place.
        sharded_like: The result, with the operand whose sharding each array keeps in its place.
        kind: The step, for the kernel to say whether it can run that.
        fused: The user's choice of back end.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Only the real operations can tell over which axes their results vary.
        return _in_xla(xla, fused, "it is inside shard_map")(*operands)
    everything, structure = jax.tree.flatten(operands)
    arrays = [x for x in everything if isinstance(x, Array)]
    constants = [None if isinstance(x, Array) else x for x in everything]

    def unflatten(arrays: Sequence[Array]) -> PyTree:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else x for x in constants]
        return jax.tree.unflatten(structure, leaves)

    avals, result_structure = jax.tree.flatten(types)
    position = {id(array): i for i, array in enumerate(arrays)}
    results = _primitive.bind(
        *arrays,
        xla=lambda platform, *xs: jax.tree.leaves(xla(platform, *unflatten(xs))),
        kernel=lambda *xs: jax.tree.leaves(kernel(*unflatten(xs))),
        avals=tuple(avals),
        sharded_like=tuple(position[id(array)] for array in jax.tree.leaves(sharded_like)),
        kind=kind,
        fused=fused,
    )
    return jax.tree.unflatten(result_structure, results)


def _in_xla(xla: Callable, fused: bool | None, why: str, platform: str | None = None) -> Callable:
    """The XLA form, unless the user has insisted on the kernel."""
    if fused:
        raise ValueError(
            f"fused=True asks for the CPU kernel, which cannot run this step: {why}. "
            "Use fused=None to take the kernel only where it applies."
        )
    return partial(xla, platform)


def _lower(ctx: Any, *operands: ir.Value, fused: bool | None, **params: Any) -> PyTree:
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 0)
    is_off = fused is False
    why = "it is switched off" if is_off else _kernel.obstacle(platforms, devices, params["kind"])
    form = _in_xla(params["xla"], fused, why, platforms[0]) if why else params["kernel"]
    results = mlir.lower_fun(form, multiple_results=True)(ctx, *operands)
    if devices > 1 and getattr(jax.config, "jax_use_shardy_partitioner", True):
        # On Auto axes the partitioner would shard a replicated parameter as its sharded
        # moments or gradient are. A group makes it give a result its operand's sharding.
        sources = params["sharded_like"]
        groups = _sharding_groups(ctx, len(sources))
        for group, result, source in zip(groups, results, sources, strict=False):
            sdy.sharding_group(operands[source], group)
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


def _evaluate(*operands: Array, **params: Any) -> PyTree:
    return _in_xla(params["xla"], params["fused"], "jit is disabled")(*operands)


def _jvp(primals: Sequence[Array], tangents: PyTree, **params: Any) -> PyTree:
    form = _in_xla(params["xla"], params["fused"], "it is being differentiated")
    return jax.jvp(form, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Sequence[Array], axes: PyTree, **params: Any) -> PyTree:
    form = _in_xla(params["xla"], params["fused"], "it is under vmap")
    results = jax.vmap(form, tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("fnopt")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, avals, **__: avals)
_primitive.def_impl(_evaluate)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
