"""Chooses between the kernel and XLA, at the last moment.

A custom call cannot be batched, differentiated or partitioned, and a tracer shows
neither its platform nor its devices. So a step is traced as one primitive that
carries both forms. Transformations expand it into the XLA form, and lowering,
which does know the devices, picks the kernel where it applies.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fnopt.optim._kernel import instruction_sets
from fnopt.tree._names import PyTree


class Forms(NamedTuple):
    """Two ways to compute the same thing, and the user's `fused` setting."""

    xla: Callable[..., PyTree]  # Takes the platform, or None, and then the operands.
    kernel: Callable[..., PyTree]
    fused: bool | None


def run(forms: Forms, *operands: PyTree, types: PyTree, obstacle: str | None = None) -> PyTree:
    """Computes `forms` on `operands`.

    Args:
        types: The result, with `jax.typeof` of each array in its place.
        obstacle: A reason that the caller has against the kernel.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Only the real operations can tell over which axes their results vary.
        return _xla_form(forms, "it is inside shard_map")(*operands)
    leaves, structure = jax.tree.flatten(operands)
    avals, result_structure = jax.tree.flatten(types)
    flat = Forms(
        lambda platform, *xs: jax.tree.leaves(
            forms.xla(platform, *jax.tree.unflatten(structure, xs))
        ),
        lambda *xs: jax.tree.leaves(forms.kernel(*jax.tree.unflatten(structure, xs))),
        forms.fused,
    )
    results = _primitive.bind(*leaves, forms=flat, avals=tuple(avals), obstacle=obstacle)
    return jax.tree.unflatten(result_structure, results)


def _xla_form(forms: Forms, obstacle: str, platform: str | None = None) -> Callable[..., Any]:
    if forms.fused:
        raise ValueError(
            f"fused=True asks for the CPU kernel, which cannot run this step: {obstacle}. "
            "Use fused=None to take the kernel only where it applies."
        )
    return partial(forms.xla, platform)


def _lower(ctx: Any, *operands: Any, forms: Forms, obstacle: str | None, **_: Any) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    if forms.fused is False:
        obstacle = "it is switched off"
    elif tuple(platforms) != ("cpu",):
        obstacle = f"it is compiled for {', '.join(platforms)}"
    elif getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
        obstacle = "it spans several devices"
    elif not instruction_sets():
        obstacle = "fnopt was installed without a C++ compiler"
    form = _xla_form(forms, obstacle, platforms[0]) if obstacle else forms.kernel
    return mlir.lower_fun(form, multiple_results=True)(ctx, *operands)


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
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
