"""AdamW."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fnopt._common.names import PyTree
from fnopt.optim._groups import Group
from fnopt.optim._hyperparameters import Scalar, ScalarOrSchedule
from fnopt.optim._rule import Coefficients, Moments, Rule, finite, first_moment, sqrt
from fnopt.optim._settings import Settings
from fnopt.optim._transform import Transform, transform


class AdamWState(NamedTuple):
    """The state of `adamw`. The moments mirror the params, with `None` for a frozen one."""

    count: Array  # type: ignore[assignment]
    """The steps taken, which is where schedules are read."""
    steps: Array
    """The steps taken by each parameter that has moments, in the order of their sorted names."""
    exp_avg: PyTree
    exp_avg_sq: PyTree
    max_exp_avg_sq: PyTree
    """`None` without AMSGrad, and for each parameter whose group does not use it."""


def _accumulate(c: Coefficients, grad: Array, _param: Array, moments: Moments) -> Moments:
    exp_avg = first_moment(c, moments[0], grad)
    exp_avg_sq = c.beta2 * moments[1] + c.one_minus_beta2 * grad * grad
    return exp_avg, exp_avg_sq, *(jnp.maximum(peak, exp_avg_sq) for peak in moments[2:])


def _descend(c: Coefficients, param: Array, moments: Moments) -> tuple[Array, Array]:
    denominator = sqrt(moments[-1]) * c.rsqrt_correction2 + c.eps
    # PyTorch rounds `param * (1 - shrinkage)`. XLA would fuse that product into the subtraction
    # which follows, and the two would drift apart by an ulp at a time. This form rounds alike.
    decayed = param - c.shrinkage * finite(param)
    return decayed, c.step_size * moments[0] / denominator


ADAMW = Rule(
    "adamw",
    AdamWState,
    ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"),
    _accumulate,
    _descend,
)


def adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str = "nearest",
    max_grad_norm: Scalar | None = None,
) -> Transform:
    """AdamW, with the results of `torch.optim.AdamW`.

    With `t` the number of steps that this parameter has taken, this one included:

        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g**2
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    A complex number is stepped as two real ones. Unlike in PyTorch, a 16-bit
    parameter has float32 moments by default: 16-bit ones stall or underflow.

    Args:
        lr: The learning rate, or an optax schedule.
        betas: The decay rates of the two moments, each in [0, 1).
        eps: Added to the denominator.
        weight_decay: The decoupled decay, or an optax schedule.
        amsgrad: Divide by the largest `v` so far, taken before bias correction.
        maximize: Ascend the gradient.
        groups: `Group`s of parameters with settings of their own.
        fused: `None` takes the CPU kernel wherever it applies, `False` never
            does, and `True` raises where it cannot.
        state_dtype: `"bfloat16"` stores the moments in 16 bits.
        rounding: `"stochastic"` rounds bfloat16 weights and moments without bias.
        max_grad_norm: Clip the gradients' joint 2-norm, as `clip_grad_norm_` does.

    Example:
        >>> tx = adamw(0.1)
        >>> params = {"w": jnp.ones(2)}
        >>> params, state = tx.step({"w": jnp.array([1.0, 0.0])}, params, tx.init(params))
        >>> [round(w, 4) for w in params["w"].tolist()]
        [0.899, 0.999]
    """
    defaults = zip(
        ADAMW.hyperparameters, (lr, betas, eps, weight_decay, amsgrad, maximize), strict=True
    )
    return transform(
        Settings.checked(ADAMW, dict(defaults), groups, fused, state_dtype, rounding, max_grad_norm)
    )
