"""AdamW, and its relatives Adam and Adamax."""

# ruff: noqa: ARG002, RUF012
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree, listing
from fnopt.optim.hyperparameters import (
    ScalarOrSchedule,
    Values,
    flag,
    flag_or_tracer,
    number,
    number_or_schedule,
)
from fnopt.optim.rules._rule import Moments, Rule, finite, shrinkage, sqrt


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


class AdamState(NamedTuple):
    """The state of `adam`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    exp_avg: PyTree
    exp_avg_sq: PyTree
    max_exp_avg_sq: PyTree


class AdamaxState(NamedTuple):
    """The state of `adamax`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    exp_avg: PyTree
    exp_inf: PyTree


class Coefficients(NamedTuple):
    has_momentum: Array  # beta1 > 0
    one_minus_beta1: Array
    beta2: Array
    one_minus_beta2: Array
    eps: Array
    weight_decay: Array
    shrinkage: Array
    step_size: Array  # lr / (1 - beta1**t)
    rsqrt_correction2: Array  # 1 / sqrt(1 - beta2**t)


def _betas(what: str, value: Sequence[ScalarOrSchedule]) -> tuple[ScalarOrSchedule, ...]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"{what} must be a pair, but it is {value!r}.")
    return tuple(number_or_schedule(f"Each of {what}", beta, below=1) for beta in value)


def _first_moment(c: Coefficients, exp_avg: Array, grad: Array) -> Array:
    """Interpolates toward `grad`. With a beta1 of 0 it is exactly `grad`, however small that is."""
    start = c.has_momentum * exp_avg
    return start + c.one_minus_beta1 * (grad - start)


class AdamW(Rule[Coefficients]):
    name, title = "adamw", "AdamW"
    state_type: type = AdamWState
    hyperparameters = {
        "lr": number_or_schedule,
        "betas": _betas,
        "eps": number,
        "weight_decay": number_or_schedule,
        "amsgrad": flag,
        "maximize": flag_or_tracer,
    }
    structural: tuple[str, ...] = ("amsgrad",)
    slot_option = "amsgrad"
    per_parameter = ("step_size", "rsqrt_correction2")
    saved_fields = ("step", "exp_avg", "exp_avg_sq")
    markers = {"decoupled_weight_decay": True}

    def slots_of(self, variant: tuple[bool, ...]) -> tuple[str, ...]:
        return self.slots[: 2 + any(variant)]

    def fill_optional_moments(self, entry: Values) -> Values:
        return {"max_exp_avg_sq": entry.get("exp_avg_sq"), **entry}

    def coefficients(self, h: Values, t: Array) -> Coefficients:
        lr, weight_decay, (beta1, beta2) = h["lr"].value, h["weight_decay"].value, h["betas"]
        return Coefficients(
            has_momentum=(beta1.complement < 1).astype(t.dtype),
            one_minus_beta1=beta1.complement,
            beta2=beta2.value,
            one_minus_beta2=beta2.complement,
            eps=h["eps"].value,
            weight_decay=weight_decay,
            shrinkage=shrinkage(lr, weight_decay),
            # 1 - beta**t would cancel most of its digits while t is small.
            step_size=lr / -jnp.expm1(t * beta1.log),
            rsqrt_correction2=1 / jnp.sqrt(-jnp.expm1(t * beta2.log)),
        )

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        exp_avg = _first_moment(c, moments[0], grad)
        exp_avg_sq = c.beta2 * moments[1] + c.one_minus_beta2 * grad * grad
        return exp_avg, exp_avg_sq, *(jnp.maximum(peak, exp_avg_sq) for peak in moments[2:])

    def descend(
        self, c: Coefficients, grad: Array, param: Array, moments: Moments
    ) -> tuple[Array, Array]:
        # XLA flushes a denormal second moment to 0. With a tiny eps, the step would then explode.
        root = sqrt(moments[-1], floor=float(jnp.finfo(param.dtype).tiny))
        denominator = root * c.rsqrt_correction2 + c.eps
        return param - c.shrinkage * finite(param), c.step_size * moments[0] / denominator

    def mismatch(self, group: Values) -> str | None:
        decoupled = self.markers["decoupled_weight_decay"]
        if (
            group.get("weight_decay")
            and group.get("decoupled_weight_decay", decoupled) != decoupled
        ):
            other = "Adam's, which is coupled" if decoupled else "AdamW's, which is decoupled"
            return f"its weight decay is {other}"
        # Among PyTorch's optimizers with these moments, only Adam and AdamW have amsgrad.
        return super().mismatch(group)

    def ambiguity(self, group: Values) -> str | None:
        if not group["weight_decay"] or self.markers.keys() <= group.keys():
            return None
        return (
            "The state dict has weight decay, and does not say whether it is AdamW's or Adam's "
            "coupled one (older PyTorch did not record that). If it is AdamW's, set "
            "'decoupled_weight_decay' to True in each of its param groups, and else to False."
        )


class Adam(AdamW):
    name, title = "adam", "Adam"
    state_type = AdamState
    markers = {"decoupled_weight_decay": False}

    def coefficients(self, h: Values, t: Array) -> Coefficients:
        return super().coefficients(h, t)._replace(shrinkage=0 * h["lr"].value)

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        return super().accumulate(c, grad + c.weight_decay * finite(param), param, moments)


class Adamax(AdamW):
    name, title = "adamax", "Adamax"
    state_type = AdamaxState
    hyperparameters = {k: check for k, check in AdamW.hyperparameters.items() if k != "amsgrad"}
    structural = ()
    saved_fields = ("step", "exp_avg", "exp_inf")
    markers = {}

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        grad += c.weight_decay * finite(param)
        exp_avg = _first_moment(c, moments[0], grad)
        return exp_avg, jnp.maximum(c.beta2 * moments[1], jnp.abs(grad) + c.eps)

    def descend(
        self, c: Coefficients, grad: Array, param: Array, moments: Moments
    ) -> tuple[Array, Array]:
        return param, c.step_size * moments[0] / moments[1]

    def mismatch(self, group: Values) -> str | None:
        foreign = group.keys() & {"amsgrad", "decoupled_weight_decay"}
        return f"a param group has {listing(foreign)}" if foreign else Rule.mismatch(self, group)
