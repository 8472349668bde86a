"""What a back end is given, and the step of one parameter of any dtype in plain JAX."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.names import PyTree
from fnopt.optim.encoding import (
    Encoding,
    compute_dtype,
    difference,
    mix,
    noise_like,
    round_randomly,
    unbiased_update,
)
from fnopt.optim.rules import MatrixRule, Moments, Rule

T = TypeVar("T")


class StepKind(NamedTuple):
    """What a step computes, apart from its numbers."""

    rule: Rule
    variants: tuple[Hashable, ...]  # By group.
    encoding: Encoding
    stochastic: bool  # Whether any weight or moment is rounded at random.
    masked: bool  # Whether any parameter may be inactive.
    as_updates: bool  # Whether the result is optax's update in place of the new parameter.


class Scalars(NamedTuple):
    """The numbers of one parameter's step, or a table of them with a row for each parameter."""

    grad_factor: Array  # The sign for `maximize`, the inverse loss scale and the clipping.
    coefficients: tuple[Array, ...]  # The rule's own.
    active: Array


Leaf: TypeAlias = tuple[Array, Array, Moments]  # A gradient, its parameter and the moments.
Stepped: TypeAlias = list[tuple[Array, Moments]]  # New parameters or updates, with new moments.


def no_update(like: Array) -> Array:
    """The update that keeps every bit of a parameter. Adding +0.0 would turn -0.0 into 0.0."""
    return jnp.full_like(like, complex(-0.0, -0.0) if jnp.iscomplexobj(like) else -0.0)


# Under jit, leaves of one shape share a trace.
@partial(jax.jit, static_argnums=0, inline=True)
def step_leaf(
    kind: StepKind,
    s: Scalars,
    key: Array | None,
    grad: Array,
    param: Array,
    moments: Moments,
    direction: Array | None = None,
) -> tuple[Array, Moments]:
    """Returns the new parameter, or its update, and the new moments.

    A `MatrixRule` descends along `direction`, and any other along the gradient.
    """
    s, g, p, noise = _widened(s, key, grad, param, moments)
    accumulate, encoding = partial(kind.rule.accumulate, s.coefficients), kind.encoding
    new = _by_parts(accumulate, encoding.clamp_gradient(g), p, encoding.decode(moments))
    stored = jax.tree.map(partial(_if_active, kind, s), encoding.encode(new, noise), moments)
    direction = g if direction is None else direction
    return _descend(kind, s, grad, param, direction, p, new, noise), stored


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def matrix_of(
    rule: MatrixRule, encoding: Encoding, s: Scalars, grad: Array, param: Array, moments: Moments
) -> Array:
    """The input of the rule's `transform`. XLA shares the new moments with `step_leaf`."""
    s, g, p, _ = _widened(s, None, grad, param, moments)
    return rule.matrix(
        s.coefficients, g, rule.accumulate(s.coefficients, g, p, encoding.decode(moments))
    )


@partial(jax.jit, static_argnums=0, inline=True)
def finish_leaf(
    kind: StepKind, s: Scalars, key: Array | None, grad: Array, param: Array, new: Moments
) -> Array:
    """The second half of `step_leaf`, for moments that are already accumulated."""
    s, g, p, noise = _widened(s, key, grad, param, new)
    return _descend(kind, s, grad, param, g, p, new, noise)


def _widened(
    s: Scalars, key: Array | None, grad: Array, param: Array, moments: Moments
) -> tuple[Scalars, Array, Array, Array | None]:
    """The scalars, scaled gradient, parameter and noise, widened and sharded as the moments."""
    dtype = compute_dtype(param.dtype)
    s = jax.tree.map(lambda x: on_mesh_of(param, x.astype(jnp.finfo(dtype).dtype)), s)
    g, p = (_reshard_explicit(x, (*moments, param)[0]).astype(dtype) for x in (grad, param))
    noise = None if key is None else noise_like(p, on_mesh_of(param, key))
    return s, _by_parts(lambda g: g * s.grad_factor, g), p, noise


def _descend(
    kind: StepKind,
    s: Scalars,
    grad: Array,
    param: Array,
    g: Array,
    p: Array,
    moments: Moments,
    noise: Array | None,
) -> Array:
    """The new parameter or its update, in its final dtype. `g` and `p` are the widened inputs."""
    decayed, descent = _by_parts(partial(kind.rule.descend, s.coefficients), g, p, moments)
    if noise is not None and param.dtype.itemsize == 2:
        result = round_randomly(decayed - descent, noise >> 16, param.dtype)
        if kind.as_updates and grad.dtype == param.dtype:
            result = unbiased_update(p, result, mix(noise), param.dtype)
        elif kind.as_updates:
            result = difference(p, result)
    else:
        # In this order, adding the update to `p` rounds as `decayed - descent` does.
        result = (difference(p, decayed) if kind.as_updates else decayed) - descent
    result = _reshard_explicit(result.astype((grad if kind.as_updates else param).dtype), param)
    return _if_active(kind, s, result, no_update(result) if kind.as_updates else param)


def _if_active(kind: StepKind, s: Scalars, new: Array, old: Array) -> Array:
    return jnp.where(s.active != 0, new, old) if kind.masked else new


def _by_parts(function: Callable[..., T], first: Array, *rest: PyTree) -> T:
    """Calls an elementwise function of real arrays, on each part of complex ones."""
    if not jnp.iscomplexobj(first):
        return function(first, *rest)
    parts = (function(*jax.tree.map(part, (first, *rest))) for part in (jnp.real, jnp.imag))
    return jax.tree.map(lax.complex, *parts)


def on_mesh_of(like: Array, scalar: Array) -> Array:
    """Moves a scalar to the mesh of `like`. Leaves may lie on several meshes of one device set."""
    mesh, current = (jax.typeof(x).sharding.mesh for x in (like, scalar))
    if mesh.empty or current.empty or mesh == current:
        return scalar
    return jax.sharding.reshard(scalar, jax.NamedSharding(mesh, jax.P()))


def _reshard_explicit(x: Array, like: Array) -> Array:
    """On Explicit axes, where a sharding is part of the type, gives `x` that of `like`."""
    sharding = jax.typeof(like).sharding
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)
