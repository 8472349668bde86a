"""Validates hyperparameters, and gives them the form in which a rule computes with them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], ArrayLike]
Axes: TypeAlias = tuple[int | tuple[int, ...], int | tuple[int, ...]] | None  # Muon's.
Values: TypeAlias = Mapping[str, Any]  # Settings of several types, by name.
# Takes the words that name a value in an error, and the value. Returns it as plain Python.
Check: TypeAlias = Callable[[str, Any], object]

# optax's arguments, each with fnopt's spelling.
OPTAX_SPELLINGS = {
    "learning_rate": "lr=",
    "b1": "betas=(b1, b2)",
    "b2": "betas=(b1, b2)",
    "beta": "momentum=",
    "ns_coeffs": "ns_coefficients=",
    "mu_dtype": "state_dtype=",
    "accumulator_dtype": "state_dtype=",
    "mask": 'groups=[fnopt.Group("*.bias", weight_decay=0.0)], for the parameters without decay',
}
OPTAX_SPELLINGS["weight_decay_mask"] = OPTAX_SPELLINGS["mask"]


class Number(NamedTuple):
    """A hyperparameter `x` with `1 - x` and `log(x)`.

    Both are computed in Python's doubles, since 1 - 0.999 has only five good digits in float32.
    """

    value: Any
    complement: Any
    log: Any

    @classmethod
    def of(cls, x: Scalar) -> "Number":
        # The floor stands in for log(0). It gives the same bias correction, and stays finite.
        x, floor = 1.0 * x, 1e-30
        is_array = isinstance(x, jax.Array)
        return cls(
            x, 1 - x, jnp.log(jnp.maximum(x, floor)) if is_array else math.log(max(x, floor))
        )


def scalars(value: object) -> list[Any]:
    """The numbers and schedules in a hyperparameter, or in a dict of hyperparameters."""
    return jax.tree.leaves(value, is_leaf=callable)


def has_schedule(value: object) -> bool:
    return any(map(callable, scalars(value)))


def at_count(value: Any, count: int) -> Any:
    """A hyperparameter with each schedule in it replaced by its value after `count` steps."""

    def evaluate(x: Any) -> Any:
        return float(x(jnp.int32(count))) if callable(x) else x

    return jax.tree.map(evaluate, value, is_leaf=callable)


def checked(values: Values, checks: Mapping[str, Check], owner: str) -> dict[str, Any]:
    """Returns `values` as Python floats and bools. Tracers and schedules pass as they are."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} must be a dict such as {{'lr': 0.1}}, but it is {values!r}.")
    for key in values:
        if key not in checks:
            spelling = f" For optax's {key}=, use {s}." if (s := OPTAX_SPELLINGS.get(key)) else ""
            raise ValueError(
                f"{owner} cannot set {key!r}. It can set {', '.join(checks)}.{spelling}"
            )
    return {key: checks[key](f"{key} in {owner}", value) for key, value in values.items()}


def number(what: str, value: Any, *, least: float = 0, below: float = math.inf) -> Scalar:
    """Returns a finite number in [least, below) as a float, or a traced scalar unchecked."""
    if isinstance(value, str | bytes | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number, but it is {value!r}.")
    if shape := getattr(value, "shape", ()):
        if math.prod(shape) != 1:  # PyTorch takes any tensor of one element.
            raise ValueError(f"{what} must be a scalar, but it has shape {shape}.")
        value = value.reshape(())
    if isinstance(value, jax.Array) and value.dtype in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"{what} is {value.dtype}, which is too coarse: 0.999 becomes 1 in bfloat16. Use "
            "float32. For optax.inject_hyperparams, pass hyperparam_dtype='float32'."
        )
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


def number_or_schedule(what: str, value: ScalarOrSchedule, **bounds: float) -> ScalarOrSchedule:
    return value if callable(value) else number(what, value, **bounds)


def flag_or_tracer(what: str, value: object) -> bool | jax.Array:
    return value if isinstance(value, jax.core.Tracer) else flag(what, value)
