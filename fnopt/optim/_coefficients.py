"""Turns hyperparameters and step counts into a table with one row for each parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from fnopt.optim._hyperparameters import SCHEDULED, Scalar
from fnopt.optim._rule import Coefficients


def group_numbers(resolved: Sequence[Mapping[str, Any]]) -> ArrayLike:
    """Returns a row of numbers for each group, to be passed into the compiled step.

    What derives from a beta is computed here, in Python's doubles where the beta is
    not traced. In float32, 1 - 0.999 has only five good digits.
    """
    rows = []
    for values in resolved:
        beta1, beta2 = values["betas"]
        lr, weight_decay = (0.0 if callable(values[key]) else values[key] for key in SCHEDULED)
        sign = 1.0 - 2.0 * values["maximize"]
        from_betas = 1 - beta1, beta2, 1 - beta2, _log(beta1), _log(beta2)
        rows.append([lr, weight_decay, values["eps"], sign, *from_betas])
    traced = any(isinstance(x, Array) for row in rows for x in row)
    return jnp.array(rows, float) if traced else np.array(rows)


def coefficient_table(
    numbers: Array,
    schedules: Sequence[Sequence[Any]],
    groups: Sequence[int],
    *,
    count: Array,
    steps: Array,
    grad_factor: ArrayLike,
    active: Array,
    dtype: DTypeLike,
) -> Array:
    """Returns the `Coefficients` of the step that takes each parameter to its entry in `steps`."""
    numbers = numbers.astype(dtype)
    for group, pair in enumerate(schedules):
        for column, schedule in enumerate(pair):
            if schedule is not None:
                numbers = numbers.at[group, column].set(jnp.asarray(schedule(count), dtype))
    columns = numbers[np.array(groups)].T
    lr, weight_decay, eps, sign, one_minus_beta1, beta2, one_minus_beta2, log1, log2 = columns
    t = steps.astype(dtype)
    coefficients = Coefficients(
        grad_factor=sign * grad_factor,
        one_minus_beta1=one_minus_beta1,
        beta2=beta2,
        one_minus_beta2=one_minus_beta2,
        eps=eps,
        weight_decay=weight_decay,
        decay_factor=1 - lr * weight_decay,
        # 1 - beta**t would cancel most of its digits while t is small.
        step_size=lr / -jnp.expm1(t * log1),
        rsqrt_correction2=1 / jnp.sqrt(-jnp.expm1(t * log2)),
        active=active.astype(dtype),
    )
    return jnp.stack(coefficients, axis=1)


def _log(beta: Scalar) -> Scalar:
    # The floor stands for log(0). It gives the same correction, and stays finite.
    floor = 1e-30
    return (
        jnp.log(jnp.maximum(beta, floor))
        if isinstance(beta, jax.Array)
        else math.log(max(beta, floor))
    )
