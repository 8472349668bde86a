"""The public function of each rule."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from jax.typing import DTypeLike

from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Group
from fnopt.optim.hyperparameters import Axes, Scalar, ScalarOrSchedule, Values
from fnopt.optim.rules import RULES, AdamaxState, AdamState, AdamWState, MuonState, SGDState
from fnopt.optim.transforms import Transform, transformation_of

P = ParamSpec("P")
T = TypeVar("T")

# optax's arguments, each with fnopt's spelling.
_OPTAX_SPELLINGS = {
    "learning_rate": "lr=",
    "b1": "betas=(b1, b2)",
    "b2": "betas=(b1, b2)",
    "beta": "momentum=",
    "ns_coeffs": "ns_coefficients=",
    "mu_dtype": "state_dtype=",
    "accumulator_dtype": "state_dtype=",
    "mask": 'groups=[fnopt.Group("*.bias", weight_decay=0.0)], for the parameters without decay',
}
_OPTAX_SPELLINGS["weight_decay_mask"] = _OPTAX_SPELLINGS["mask"]


def _explains_optax_keywords(factory: Callable[P, T]) -> Callable[P, T]:
    """Answers an argument of optax with fnopt's spelling. The signature stays as it is."""

    @functools.wraps(factory)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        for key in keywords.keys() & _OPTAX_SPELLINGS:
            raise TypeError(f"{factory.__name__} has no {key}=. Use {_OPTAX_SPELLINGS[key]}.")
        return factory(*args, **keywords)

    checked.__module__ = "fnopt"  # Pickles record it.
    return checked


@_explains_optax_keywords
def adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, ScalarOrSchedule] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[AdamWState]:
    """AdamW, with the results of `torch.optim.AdamW`.

    With `t` the number of steps that this parameter has taken, this one included:

        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g**2
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    A complex number is stepped as two real ones. Unlike in PyTorch, a 16-bit
    parameter has float32 moments by default: 16-bit ones stall or underflow.

    Args:
        lr: The learning rate, or an optax schedule.
        betas: The decay rates of the two moments, each in [0, 1) or a schedule.
        eps: Added to the denominator.
        weight_decay: The decoupled decay, or an optax schedule.
        amsgrad: Divide by the largest `v` so far, taken before bias correction.
        maximize: Ascend the gradient.
        groups: `Group`s of parameters with settings of their own.
        fused: `None` takes the CPU kernel wherever it applies, `False` never
            does, and `True` raises where it cannot.
        state_dtype: `"bfloat16"` stores each moment in 16 bits, and `"int8"` in 8. The latter
            does not go with `amsgrad`.
        rounding: How a weight or moment of 16 bits or fewer is rounded. The default is
            `"stochastic"`, which loses no small update. `"nearest"` is what PyTorch does.
        max_grad_norm: Clip the gradients' joint 2-norm, as `clip_grad_norm_` does.

    Example:
        >>> import jax.numpy as jnp
        >>> tx = adamw(0.1)
        >>> params = {"w": jnp.ones(2)}
        >>> params, state = tx.step({"w": jnp.array([1.0, 0.0])}, params, tx.init(params))
        >>> [round(w, 4) for w in params["w"].tolist()]
        [0.899, 0.999]
    """
    return _optimizer("adamw", locals())


@_explains_optax_keywords
def adam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, ScalarOrSchedule] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[AdamState]:
    """Adam, with the results of `torch.optim.Adam`.

    It is `adamw`, except that the decay is added to the gradient, `g = g + weight_decay * p`,
    and does not shrink the parameter. See there for the arguments.

    Example:
        >>> tx = adam(0.1, weight_decay=0.1)
        >>> round(float(tx.step(0.0, 1.0, tx.init(1.0))[0]), 4)
        0.9
    """
    return _optimizer("adam", locals())


@_explains_optax_keywords
def adamax(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, ScalarOrSchedule] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[AdamaxState]:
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
        >>> import jax.numpy as jnp
        >>> tx = adamax(0.1, weight_decay=0.1)
        >>> params = {"w": jnp.ones(())}
        >>> params, state = tx.step({"w": jnp.zeros(())}, params, tx.init(params))
        >>> round(float(params["w"]), 4)
        0.9
    """
    return _optimizer("adamax", locals())


@_explains_optax_keywords
def sgd(
    lr: ScalarOrSchedule = 1e-3,
    *,
    momentum: ScalarOrSchedule = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[SGDState]:
    """Stochastic gradient descent, with the results of `torch.optim.SGD`.

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g      # b = g, in this parameter's first step
        p = p - lr * (g + momentum * b if nesterov else b)

    With a momentum of 0 there is no `b`, and the step is `lr * g`. See `adamw` for the other
    arguments.

    Example:
        >>> tx = sgd(0.5, momentum=0.5)
        >>> param, state = tx.step(1.0, 2.0, tx.init(2.0))
        >>> float(param), float(tx.step(1.0, param, state)[0])
        (1.5, 0.75)
    """
    return _optimizer("sgd", locals())


@_explains_optax_keywords
def muon(
    lr: ScalarOrSchedule = 1e-3,
    *,
    weight_decay: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Scalar, Scalar, Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    axes: Axes = None,
    groups: Sequence[Group] = (),
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: str | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[MuonState]:
    """Muon for real matrices, as in `torch.optim.Muon`. Give other parameters to `partition`.

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        p = p * (1 - lr * weight_decay) - lr * scale * orthogonalized(x)

    The orthogonalization runs in bfloat16, which magnifies any difference in rounding. So an
    update is within about a percent of PyTorch's, and less close for a gradient of low rank.

    Args:
        ns_coefficients: `(a, b, c)` of each Newton-Schulz step, `x = (a + b * s + c * s @ s) @ x`
            with `s = x @ x.T`.
        eps: The least norm by which `x` is divided before those steps.
        ns_steps: How many there are, below 100.
        adjust_lr_fn: `None` or `"original"` for a scale of `sqrt(max(1, outputs / inputs))`,
            and `"match_rms_adamw"` for `0.2 * sqrt(max(inputs, outputs))`.
        axes: `(inputs, outputs)`, each an axis or a tuple of axes. Any other axes make a stack
            of matrices. `None` is a Flax kernel's `(0, 1)`, and fits two dimensions only.
            PyTorch's weights have `(1, 0)`.

    See `adamw` for the other arguments. The CPU kernel computes only the gradient norm.

    Example:
        >>> import jax.numpy as jnp
        >>> tx, zeros = muon(1.0), jnp.zeros((2, 2))
        >>> stepped, _ = tx.step(jnp.diag(jnp.array([100.0, 1.0])), zeros, tx.init(zeros))
        >>> [0.5 < -x < 1.5 for x in jnp.diag(stepped).tolist()]
        [True, True]
    """
    return _optimizer("muon", locals())


def _optimizer(rule: str, arguments: Values) -> Transform:
    return transformation_of(RuleOptimizer.create(RULES[rule], **arguments))
