"""What a back end is given, and the step of one parameter of any dtype in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.names import PyTree
from fnopt.optim.encoding import (
    Encoding,
    compute_dtype,
    mix,
    noise_like,
    round_randomly,
    unbiased_update,
)
from fnopt.optim.rules import Moments, Muon, Rule

T = TypeVar("T")


class StepKind(NamedTuple):
    """What a step computes, apart from its numbers."""

    rule: Rule
    variants: tuple[Any, ...]  # By group.
    encoding: Encoding
    stochastic: bool  # Whether any weight or moment is rounded at random.
    masked: bool  # Whether any parameter may be inactive.
    as_updates: bool  # Whether the result is optax's update in place of the new parameter.


class Scalars(NamedTuple):
    """The numbers of one parameter's step, or a table of them with a row for each parameter."""

    grad_factor: Array  # The sign for `maximize`, the inverse loss scale and the clipping.
    coefficients: Any  # The rule's own NamedTuple.
    active: Array


Leaf: TypeAlias = tuple[Array, Array, Moments]  # A gradient, its parameter and the moments.
Stepped: TypeAlias = list[tuple[Array, Moments]]  # New parameters or updates, with new moments.


def no_update(like: Array) -> Array:
    """The update that keeps every bit of a parameter. Adding +0.0 would turn -0.0 into 0.0."""
    return jnp.full_like(like, complex(-0.0, -0.0) if jnp.iscomplexobj(like) else -0.0)


# Under jit, leaves of one shape share a trace.
@partial(jax.jit, static_argnames=("kind", "accumulates"), inline=True)
def step_leaf(
    kind: StepKind,
    s: Scalars,
    key: Array | None,
    grad: Array,
    param: Array,
    moments: Moments,
    direction: Array | None = None,
    accumulates: bool = True,
) -> tuple[Array, Moments]:
    """Returns the new parameter, or its update, and the new moments.

    Muon descends along `direction`, and any other rule along the gradient. Without `accumulates`,
    the moments are the new ones already.
    """
    s, g, p, noise = _widened(s, key, grad, param, moments)
    rule, encoding = kind.rule, kind.encoding

    def if_active(new: Array, old: Array) -> Array:
        return jnp.where(s.active != 0, new, old) if kind.masked else new

    new = encoding.decode(moments)
    if accumulates:
        new = _by_parts(
            partial(rule.accumulate, s.coefficients), encoding.clamp_gradient(g), p, new
        )
    stored = jax.tree.map(if_active, encoding.encode(new, noise), moments)

    direction = g if direction is None else direction
    decayed, descent = _by_parts(partial(rule.descend, s.coefficients), direction, p, new)
    if noise is not None and param.dtype.itemsize == 2:
        result = round_randomly(decayed - descent, noise >> 16, param.dtype)
        if kind.as_updates and grad.dtype == param.dtype:
            result = unbiased_update(p, result, mix(noise), param.dtype)
        elif kind.as_updates:
            result = _difference(p, result)
    else:
        # In this order, adding the update to `p` rounds as `decayed - descent` does.
        result = (_difference(p, decayed) if kind.as_updates else decayed) - descent
    result = _reshard_explicit(result.astype((grad if kind.as_updates else param).dtype), param)
    return if_active(result, no_update(result) if kind.as_updates else param), stored


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def matrix_of(
    rule: Muon, encoding: Encoding, s: Scalars, grad: Array, param: Array, moments: Moments
) -> Array:
    """The matrix that Muon orthogonalizes. XLA shares the new moments with `step_leaf`."""
    s, g, p, _ = _widened(s, None, grad, param, moments)
    new = rule.accumulate(s.coefficients, g, p, encoding.decode(moments))
    return rule.matrix(s.coefficients, g, new)


def _widened(
    s: Scalars, key: Array | None, grad: Array, param: Array, moments: Moments
) -> tuple[Scalars, Array, Array, Array | None]:
    """The scalars, scaled gradient, parameter and noise, widened and sharded as the moments."""
    dtype = compute_dtype(param.dtype)
    s = jax.tree.map(lambda x: on_mesh_of(param, x.astype(jnp.finfo(dtype).dtype)), s)
    g, p = (_reshard_explicit(x, (*moments, param)[0]).astype(dtype) for x in (grad, param))
    noise = None if key is None else noise_like(p, on_mesh_of(param, key))
    return s, _by_parts(lambda g: g * s.grad_factor, g), p, noise


def _difference(old: Array, new: Array) -> Array:
    """`new - old`, which is 0 for an infinite parameter that stays as it is."""
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old)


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
