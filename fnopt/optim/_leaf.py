"""Applies a rule to one parameter of any dtype, in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from fnopt.optim._rounding import bfloat16_difference, mix, noise_like, round_randomly
from fnopt.optim._rule import Coefficients, Moments, Rule


class Mode(NamedTuple):
    """What a step computes, apart from its numbers."""

    rule: Rule
    stochastic: bool
    masked: bool  # Whether any parameter may be inactive.
    emits_updates: bool  # Whether the result is optax's update in place of the new parameter.


def compute_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which a parameter is stepped: its own, but never below float32."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype)


def no_update(like: Array) -> Array:
    """The update that keeps every bit of a parameter. Adding +0.0 would turn -0.0 into 0.0."""
    return jnp.full_like(like, complex(-0.0, -0.0) if jnp.iscomplexobj(like) else -0.0)


# Under jit, leaves of one shape share a trace.
@partial(jax.jit, static_argnums=0, inline=True)
def step_leaf(
    mode: Mode, c: Coefficients, key: Array | None, grad: Array, param: Array, moments: Moments
) -> tuple[Array, Moments]:
    """Returns the new parameter, or its update, and the new moments."""
    c, key = jax.tree.map(lambda x: on_mesh_of(param, x), (_cast(c, param), key))
    g, p, *wide = (
        _sharded_like(x, moments[0]).astype(compute_dtype(param.dtype))
        for x in (grad, param, *moments)
    )
    new = _by_parts(lambda g, p, m: mode.rule.accumulate(c, g * c.grad_factor, p, m), g, p, wide)
    noise = None if key is None else noise_like(p, key)
    result = _result(mode, c, grad, param, p, new, noise)
    if noise is not None and moments[0].dtype == jnp.bfloat16:
        new = [round_randomly(moment, noise & 0xFFFF) for moment in new]
    stored = (_keep(mode, c, n.astype(old.dtype), old) for n, old in zip(new, moments, strict=True))
    return result, tuple(stored)


@partial(jax.jit, static_argnums=0, inline=True)
def finish_leaf(
    mode: Mode, row: Array, key: Array, grad: Array, param: Array, new_moments: Moments
) -> Array:
    """The second half of `step_leaf`, for moments that are already accumulated."""
    noise = noise_like(param, key) if mode.stochastic else None
    p = param.astype(compute_dtype(param.dtype))
    return _result(mode, _cast(Coefficients(*row), param), grad, param, p, new_moments, noise)


def _result(
    mode: Mode,
    c: Coefficients,
    grad: Array,
    param: Array,
    p: Array,
    moments: Moments,
    noise: Array | None,
) -> Array:
    decayed, descent = _by_parts(partial(mode.rule.descend, c), p, moments)
    if noise is not None and param.dtype == jnp.bfloat16:
        result = round_randomly(decayed - descent, noise >> 16)
        if mode.emits_updates and grad.dtype == jnp.bfloat16:
            result = bfloat16_difference(p, result, mix(noise))
        elif mode.emits_updates:
            result = _change(p, result)
    elif mode.emits_updates:
        # In this order, adding the update to `p` rounds as `decayed - descent` does.
        result = _change(p, decayed) - descent
    else:
        result = decayed - descent
    result = _sharded_like(result.astype((grad if mode.emits_updates else param).dtype), param)
    return _keep(mode, c, result, no_update(result) if mode.emits_updates else param)


def _change(old: Array, new: Array) -> Array:
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old)  # An infinite parameter stays.


def _cast(c: Coefficients, param: Array) -> Coefficients:
    return Coefficients(*(x.astype(jnp.finfo(compute_dtype(param.dtype)).dtype) for x in c))


def _keep(mode: Mode, c: Coefficients, new: Array, old: Array) -> Array:
    return jnp.where(c.active != 0, new, old) if mode.masked else new


def _by_parts(function: Callable[..., Any], first: Array, *rest: Any) -> Any:
    """Calls an elementwise function of real arrays, on each part of complex ones."""
    if not jnp.iscomplexobj(first):
        return function(first, *rest)
    parts = (function(*jax.tree.map(part, (first, *rest))) for part in (jnp.real, jnp.imag))
    return jax.tree.map(lax.complex, *parts)


def on_mesh_of(like: Array, scalar: Array) -> Array:
    """Moves a scalar over, where leaves lie on several meshes of the same devices."""
    mesh, own = (jax.typeof(x).sharding.mesh for x in (like, scalar))
    if mesh.empty or own.empty or mesh == own:
        return scalar
    return jax.sharding.reshard(scalar, jax.NamedSharding(mesh, jax.P()))


def _sharded_like(x: Array, like: Array) -> Array:
    """On Explicit axes, where a sharding is part of the type, gives `x` that of `like`."""
    sharding = jax.typeof(like).sharding
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)
