"""What an algorithm is made of, and the arithmetic that both algorithms share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

Moments: TypeAlias = tuple[Array, ...]


class Coefficients(NamedTuple):
    """The scalars of one parameter's step. kernel/loops.h has the same fields in this order.

    A rule does no arithmetic on these alone: on an accelerator that would be one more kernel.
    """

    grad_factor: Array  # The sign for `maximize`, the inverse loss scale and the clipping.
    has_momentum: Array  # beta1 > 0
    one_minus_beta1: Array
    beta2: Array
    one_minus_beta2: Array
    eps: Array
    weight_decay: Array
    shrinkage: Array  # lr * weight_decay, rounded so that 1 - shrinkage is exact.
    step_size: Array  # lr / (1 - beta1**t)
    rsqrt_correction2: Array  # 1 / sqrt(1 - beta2**t)
    active: Array


class Rule(NamedTuple):
    """An algorithm, as two elementwise functions of real arrays."""

    name: str
    state_type: Any
    hyperparameters: tuple[str, ...]
    # (c, grad, param, moments) -> new moments
    accumulate: Callable[[Coefficients, Array, Array, Moments], Moments]
    # (c, param, new moments) -> (decayed, descent), whose difference is the new parameter
    descend: Callable[[Coefficients, Array, Moments], tuple[Array, Array]]

    def moment_names(self, *, amsgrad: bool) -> tuple[str, ...]:
        """The state's fields that hold moments."""
        return self.state_type._fields[2 : 5 if amsgrad else 4]


def first_moment(c: Coefficients, exp_avg: Array, grad: Array) -> Array:
    """Interpolates toward `grad`. With a beta1 of 0 it is exactly `grad`, however small that is."""
    start = c.has_momentum * exp_avg
    return start + c.one_minus_beta1 * (grad - start)


def finite(param: Array) -> Array:
    """What decay is taken from, so that an infinite parameter (a mask, say) gives no NaN."""
    largest = jnp.finfo(param.dtype).max
    return lax.clamp(-largest, param, largest)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """A square root with slope 0 at 0, so that a zero gradient gives no NaN under `jax.grad`."""
    return jnp.sqrt(x)


# The inner `where` keeps the second derivative finite too.
sqrt.defjvps(lambda dx, root, _: jnp.where(root == 0, 0, dx / jnp.where(root == 0, 1, 2 * root)))
