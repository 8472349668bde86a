"""Adamax."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fnopt._common.names import PyTree
from fnopt.optim._groups import Group
from fnopt.optim._hyperparameters import Scalar, ScalarOrSchedule
from fnopt.optim._rule import Coefficients, Moments, Rule, finite, first_moment
from fnopt.optim._settings import Settings
from fnopt.optim._transform import Transform, transform


class AdamaxState(NamedTuple):
    """The state of `adamax`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    exp_avg: PyTree
    exp_inf: PyTree


def _accumulate(c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
    grad += c.weight_decay * finite(param)
    exp_avg = first_moment(c, moments[0], grad)
    return exp_avg, jnp.maximum(c.beta2 * moments[1], jnp.abs(grad) + c.eps)


def _descend(c: Coefficients, param: Array, moments: Moments) -> tuple[Array, Array]:
    return param, c.step_size * moments[0] / moments[1]


ADAMAX = Rule(
    "adamax", AdamaxState, ("lr", "betas", "eps", "weight_decay", "maximize"), _accumulate, _descend
)


def adamax(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str = "nearest",
    max_grad_norm: Scalar | None = None,
) -> Transform:
    """Adamax, with the results of `torch.optim.Adamax`.

    With `t` the number of steps that this parameter has taken, this one included:

        g = g + weight_decay * p
        m = m + (1 - beta1) * (g - m)
        u = max(beta2 * u, |g| + eps)
        p = p - lr * m / (1 - beta1**t) / u

    The decay is added to the gradient, unlike that of `optax.adamaxw`. The
    default `lr` is that of PyTorch's functional Adamax; `torch.optim.Adamax`
    has 2e-3. See `adamw` for the arguments.

    Example:
        >>> tx = adamax(0.1, weight_decay=0.1)
        >>> params = {"w": jnp.ones(())}
        >>> params, state = tx.step({"w": jnp.zeros(())}, params, tx.init(params))
        >>> round(float(params["w"]), 4)
        0.9
    """
    defaults = zip(ADAMAX.hyperparameters, (lr, betas, eps, weight_decay, maximize), strict=True)
    return transform(
        Settings.checked(
            ADAMAX, dict(defaults), groups, fused, state_dtype, rounding, max_grad_norm
        )
    )
