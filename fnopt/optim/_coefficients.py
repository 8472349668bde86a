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


def group_numbers(resolved: Sequence[Mapping[str, Any]]) -> Any:
    """Returns vectors with an element for each group: NumPy's, unless a value is traced.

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
    if not any(isinstance(x, Array) for row in rows for x in row):
        return np.array(rows).T  # One argument for jit to transfer, and not nine.
    return [
        (jnp if any(isinstance(x, Array) for x in column) else np).array(column, float)
        for column in zip(*rows, strict=True)
    ]


def coefficient_table(
    numbers: Any,
    schedules: Sequence[Sequence[Any]],
    groups: Sequence[int],
    *,
    count: Array,
    steps: Array,
    grad_factor: ArrayLike,
    active: Any,
    dtype: DTypeLike,
) -> Coefficients:
    """Returns vectors, for the step that takes each parameter to its entry in `steps`.

    A vector that follows from NumPy values alone is NumPy's, and compiles to constants.
    """
    columns = [column.astype(dtype) for column in numbers]
    for group, pair in enumerate(schedules):
        for k, schedule in enumerate(pair):
            if schedule is not None:
                value = jnp.asarray(schedule(count), dtype)
                columns[k] = jnp.asarray(columns[k]).at[group].set(value)
    lr, weight_decay, eps, sign, one_minus_beta1, beta2, one_minus_beta2, log1, log2 = (
        column[np.array(groups)] for column in columns
    )
    t = steps.astype(dtype)
    return Coefficients(
        grad_factor=sign * grad_factor,
        has_momentum=(one_minus_beta1 < 1).astype(dtype),
        one_minus_beta1=one_minus_beta1,
        beta2=beta2,
        one_minus_beta2=one_minus_beta2,
        eps=eps,
        weight_decay=weight_decay,
        # The clip only keeps XLA from cancelling the ones, and with them the rounding.
        shrinkage=1 - (1 - lr * weight_decay).clip(max=jnp.finfo(dtype).max),
        # 1 - beta**t would cancel most of its digits while t is small.
        step_size=lr / -jnp.expm1(t * log1),
        rsqrt_correction2=1 / jnp.sqrt(-jnp.expm1(t * log2)),
        active=active.astype(dtype),
    )


def _log(beta: Scalar) -> Scalar:
    # The floor stands for log(0). It gives the same correction, and stays finite.
    floor = 1e-30
    return (
        jnp.log(jnp.maximum(beta, floor))
        if isinstance(beta, jax.Array)
        else math.log(max(beta, floor))
    )
