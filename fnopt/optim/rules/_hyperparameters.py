"""Validates hyperparameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], ArrayLike]
Values: TypeAlias = Mapping[str, Any]  # Settings of several types, by name.
# From the words for a value in an error, and the value, to its plain form.
Check: TypeAlias = Callable[[str, Any], object]

SCHEDULED = ("lr", "weight_decay")


def checked(values: Values, checks: Mapping[str, Check], owner: str) -> dict[str, Any]:
    """Returns `values` as Python floats and bools. Tracers and schedules pass as they are."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} must be a dict such as {{'lr': 0.1}}, but it is {values!r}.")
    for key in values:
        if key not in checks:
            raise ValueError(f"{owner} cannot set {key!r}. It can set {', '.join(checks)}.")
    return {key: checks[key](f"{key} in {owner}", value) for key, value in values.items()}


def number(what: str, value: Any, *, least: float = 0, below: float = math.inf) -> Scalar:
    """Returns a finite number in [least, below) as a float, or a traced scalar unchecked."""
    if isinstance(value, str | bytes | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number, but it is {value!r}.")
    if shape := getattr(value, "shape", ()):
        if math.prod(shape) != 1:  # PyTorch takes any tensor of one element.
            raise ValueError(f"{what} must be a scalar, but it has shape {shape}.")
        value = value.reshape(())
    if isinstance(value, jax.core.Tracer):
        return value
    if not least <= float(value) < below or math.isinf(value):
        raise ValueError(f"{what} must be in [{least}, {below}), but it is {value}.")
    return float(value)


def flag(what: str, value: object) -> bool:
    """Returns a bool, and refuses what is merely truthy."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, but it is {value!r}.")
    return bool(value)


def number_or_schedule(what: str, value: ScalarOrSchedule) -> ScalarOrSchedule:
    return value if callable(value) else number(what, value)


def flag_or_tracer(what: str, value: object) -> bool | jax.Array:
    return value if isinstance(value, jax.core.Tracer) else flag(what, value)
