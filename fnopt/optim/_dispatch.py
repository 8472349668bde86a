"""Chooses between the kernel and XLA, at the last moment.

A custom call cannot be batched, differentiated or partitioned, and a tracer shows
neither its platform nor its devices. So a step is traced as one primitive that
carries both forms. Transformations expand it into the XLA form, and lowering,
which does know the devices, picks the kernel where it applies.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from fnopt._common.names import PyTree
from fnopt.optim._kernel import kernel_status


class Forms(NamedTuple):
    """Two ways to compute the same thing, and the user's `fused` setting."""

    xla: Callable[..., PyTree]  # Takes the platform, or None, and then the operands.
    kernel: Callable[..., PyTree]
    fused: bool | None


def run(
    forms: Forms, *operands: PyTree, types: PyTree, like: PyTree = (), obstacle: str | None = None
) -> PyTree:
    """Computes `forms` on `operands`, of which the NumPy values reach them as they are.

    Args:
        types: The result, with `jax.typeof` of each array in its place.
        like: The result, with the operand whose sharding each array keeps in its place.
        obstacle: A reason that the caller has against the kernel.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Only the real operations can tell over which axes their results vary.
        return _xla_form(forms, "it is inside shard_map")(*operands)
    everything, structure = jax.tree.flatten(operands)
    leaves = [x for x in everything if isinstance(x, Array)]
    constants = [None if isinstance(x, Array) else x for x in everything]

    def rebuilt(arrays: Sequence[Array]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(remaining) if x is None else x for x in constants]
        )

    avals, result_structure = jax.tree.flatten(types)
    flat = Forms(
        lambda platform, *xs: jax.tree.leaves(forms.xla(platform, *rebuilt(xs))),
        lambda *xs: jax.tree.leaves(forms.kernel(*rebuilt(xs))),
        forms.fused,
    )
    position = {id(leaf): i for i, leaf in enumerate(leaves)}
    ties = tuple(position[id(leaf)] for leaf in jax.tree.leaves(like))
    results = _primitive.bind(*leaves, forms=flat, avals=tuple(avals), ties=ties, obstacle=obstacle)
    return jax.tree.unflatten(result_structure, results)


def _xla_form(forms: Forms, obstacle: str, platform: str | None = None) -> Callable[..., Any]:
    if forms.fused:
        raise ValueError(
            f"fused=True asks for the CPU kernel, which cannot run this step: {obstacle}. "
            "Use fused=None to take the kernel only where it applies."
        )
    return partial(forms.xla, platform)


def _lower(
    ctx: Any, *operands: Any, forms: Forms, ties: Sequence[int], obstacle: str | None, **_: Any
) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    devices = getattr(ctx.module_context.axis_context, "num_devices", 0)
    if forms.fused is False:
        obstacle = "it is switched off"
    elif tuple(platforms) != ("cpu",):
        obstacle = f"it is compiled for {', '.join(platforms)}"
    elif devices != 1:
        obstacle = "it spans several devices"
    elif not kernel_status().instruction_sets:
        obstacle = kernel_status().obstacle
    form = _xla_form(forms, obstacle, platforms[0]) if obstacle else forms.kernel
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


def _evaluate(*operands: Array, forms: Forms, **_: Any) -> Any:
    return _xla_form(forms, "jit is disabled")(*operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, forms: Forms, **_: Any) -> Any:
    form = _xla_form(forms, "it is being differentiated")
    return jax.jvp(form, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, forms: Forms, **_: Any) -> Any:
    results = jax.vmap(_xla_form(forms, "it is under vmap"), tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("fnopt")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, avals, **__: avals)
_primitive.def_impl(_evaluate)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
