"""Adamax."""

# ruff: noqa: ARG002, RUF012
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree, listing
from fnopt.optim.rules._adam import AdamW, Coefficients, first_moment
from fnopt.optim.rules._hyperparameters import Values
from fnopt.optim.rules._rule import Moments, Rule, finite


class AdamaxState(NamedTuple):
    """The state of `adamax`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    exp_avg: PyTree
    exp_inf: PyTree


class Adamax(AdamW):
    name, title = "adamax", "Adamax"
    state_type = AdamaxState
    hyperparameters = {k: check for k, check in AdamW.hyperparameters.items() if k != "amsgrad"}
    structural = ()
    saved_fields = ("step", "exp_avg", "exp_inf")
    markers = {}

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        grad += c.weight_decay * finite(param)
        exp_avg = first_moment(c, moments[0], grad)
        return exp_avg, jnp.maximum(c.beta2 * moments[1], jnp.abs(grad) + c.eps)

    def descend(
        self, c: Coefficients, grad: Array, param: Array, moments: Moments
    ) -> tuple[Array, Array]:
        return param, c.step_size * moments[0] / moments[1]

    def mismatch(self, group: Values) -> str | None:
        foreign = group.keys() & {"amsgrad", "decoupled_weight_decay"}
        return f"a param group has {listing(foreign)}" if foreign else Rule.mismatch(self, group)
