"""Validates the settings that may differ from one parameter group to the next."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], Any]

SCHEDULED = ("lr", "weight_decay")


def checked(values: Mapping[str, Any], allowed: Collection[str], owner: str) -> dict[str, Any]:
    """Returns `values` as Python floats and bools. Tracers and schedules pass as they are."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} must be a dict such as {{'lr': 0.1}}, but it is {values!r}.")
    for key in values:
        if key not in allowed:
            raise ValueError(f"{owner} cannot set {key!r}. It can set {', '.join(allowed)}.")
    return {key: _CHECKS[key](f"{key} in {owner}", value) for key, value in values.items()}


def number(what: str, value: Any, *, below: float = math.inf) -> Scalar:
    """Returns a number in [0, below) as a float, or a traced scalar unchecked."""
    if isinstance(value, str | bytes | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number, but it is {value!r}.")
    if shape := getattr(value, "shape", ()):
        if math.prod(shape) != 1:  # PyTorch takes any tensor of one element.
            raise ValueError(f"{what} must be a scalar, but it has shape {shape}.")
        value = value.reshape(())
    if isinstance(value, jax.core.Tracer):
        return value
    if not 0 <= float(value) < below:
        raise ValueError(f"{what} must be in [0, {below}), but it is {value}.")
    return float(value)


def flag(what: str, value: Any) -> bool:
    """Returns a bool, and refuses what is merely truthy."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, but it is {value!r}.")
    return bool(value)


def _number_or_schedule(what: str, value: Any) -> ScalarOrSchedule:
    return value if callable(value) else number(what, value)


def _betas(what: str, value: Any) -> tuple[Scalar, Scalar]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"{what} must be a pair, but it is {value!r}.")
    first, second = (number(f"Each of {what}", beta, below=1) for beta in value)
    return first, second


def _flag_or_tracer(what: str, value: Any) -> bool | jax.Array:
    return value if isinstance(value, jax.core.Tracer) else flag(what, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": _number_or_schedule,
    "betas": _betas,
    "eps": number,
    "weight_decay": _number_or_schedule,
    "amsgrad": flag,  # It decides which moments exist, so it cannot be traced.
    "maximize": _flag_or_tracer,
}
HYPERPARAMETERS = tuple(_CHECKS)
