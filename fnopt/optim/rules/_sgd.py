"""Stochastic gradient descent, with or without momentum."""

# ruff: noqa: RUF012
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree
from fnopt.optim.hyperparameters import (
    ScalarOrSchedule,
    Values,
    flag_or_tracer,
    number,
    number_or_schedule,
)
from fnopt.optim.rules._rule import Moments, Rule, finite


class SGDState(NamedTuple):
    """The state of `sgd`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    momentum_buffer: PyTree
    """For a parameter without momentum, `optax.EmptyState()`. It has no element in `steps`."""


class Coefficients(NamedTuple):
    lr: Array
    weight_decay: Array
    kept: Array  # The new buffer is kept * buffer + added * grad.
    added: Array
    from_grad: Array  # The step is along from_grad * grad + from_buffer * the new buffer.
    from_buffer: Array


def momentum(what: str, value: ScalarOrSchedule) -> ScalarOrSchedule:
    # `optax.inject_hyperparams` makes the state with an array of 0, and then steps with a tracer.
    # That zero is left an array, so that the state gets a buffer for the steps to use.
    plain = number_or_schedule(what, value)
    if isinstance(value, Array) and isinstance(plain, float) and plain == 0:
        return value.reshape(())
    return plain


class SGD(Rule[Coefficients]):
    name, title = "sgd", "SGD"
    state_type = SGDState
    hyperparameters = {
        "lr": number_or_schedule,
        "momentum": momentum,
        "dampening": number,
        "weight_decay": number_or_schedule,
        "nesterov": flag_or_tracer,
        "maximize": flag_or_tracer,
    }
    slot_option = "momentum"
    per_parameter = ("added",)
    saved_fields = ("momentum_buffer",)

    def variant(self, values: Values) -> bool:
        """Whether there is a buffer."""
        has_buffer = not isinstance(values["momentum"], float) or values["momentum"] > 0
        dampened = not isinstance(values["dampening"], Array) and values["dampening"] > 0
        if values["nesterov"] is True and (dampened or not has_buffer):
            raise ValueError(
                "nesterov=True needs a momentum and no dampening, but they are "
                f"{values['momentum']} and {values['dampening']}."
            )
        return has_buffer

    def slots_of(self, variant: bool) -> tuple[str, ...]:
        return self.slots if variant else ()

    def coefficients(self, h: Values, t: Array) -> Coefficients:
        m, nesterov = h["momentum"].value, h["nesterov"]
        # A momentum of 0 leaves the buffer alone, and steps along the gradient.
        on, off = (m > 0).astype(t.dtype), (m <= 0).astype(t.dtype)
        return Coefficients(
            lr=h["lr"].value,
            weight_decay=h["weight_decay"].value,
            kept=m + off,
            # The buffer starts at zero, and the first gradient enters it without dampening.
            added=jnp.where(t == 1, on, on * h["dampening"].complement),
            from_grad=on * nesterov.value + off,
            from_buffer=on * (nesterov.value * m + nesterov.complement),
        )

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        grad += c.weight_decay * finite(param)
        return tuple(c.kept * buffer + c.added * grad for buffer in moments)

    def descend(
        self, c: Coefficients, grad: Array, param: Array, moments: Moments
    ) -> tuple[Array, Array]:
        grad += c.weight_decay * finite(param)
        if moments:
            grad = c.from_grad * grad + c.from_buffer * moments[0]
        return param, c.lr * grad
