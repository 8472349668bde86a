"""Validates hyperparameters, and puts them in a table that a compiled step reads."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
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
        log = (
            jnp.log(jnp.maximum(x, floor)) if isinstance(x, jax.Array) else math.log(max(x, floor))
        )
        return cls(x, 1 - x, log)


class Layout(NamedTuple):
    """The static part of a table of hyperparameters."""

    structure: Any  # Turns a list of scalars into a dict such as {"betas": (_, _), "lr": _}.
    schedules: tuple[tuple[int, int, Callable], ...]  # Each after its scalar's and group's index.


def tabulate(groups: Sequence[Values], omit: Collection[str]) -> tuple[Layout, Any]:
    """Splits the groups' hyperparameters into what `jit` can hash, and an array of the numbers.

    A scalar is one number of a hyperparameter, such as `betas[0]`. The array is indexed by scalar,
    field of `Number`, and group. It is one transfer for `jit` to make, or a list if any is traced.
    """
    groups = [{key: x for key, x in values.items() if key not in omit} for values in groups]
    numbers, schedules = [], []
    for i, by_group in enumerate(zip(*map(scalars, groups), strict=True)):
        schedules += [(i, group, _hashable(x)) for group, x in enumerate(by_group) if callable(x)]
        xp = jnp if any(isinstance(x, jax.Array) for x in by_group) else np
        numbers.append(xp.array([Number.of(0.0 if callable(x) else x) for x in by_group], float).T)
    layout = Layout(jax.tree.structure(groups[0], is_leaf=callable), tuple(schedules))
    return layout, numbers if any(isinstance(x, jax.Array) for x in numbers) else np.array(numbers)


def read_table(layout: Layout, numbers: Any, count: jax.Array, dtype: np.dtype) -> Values:
    """Each hyperparameter as a `Number` of vectors by group, with schedules read at `count`.

    A vector that follows from NumPy values alone is NumPy's, and compiles to a constant.
    """
    table = [Number(*rows.astype(dtype)) for rows in numbers]
    for i, group, schedule in layout.schedules:
        pairs = zip(table[i], Number.of(jnp.asarray(schedule(count), dtype)), strict=True)
        table[i] = Number(*(jnp.asarray(vector).at[group].set(x) for vector, x in pairs))
    return jax.tree.unflatten(layout.structure, table)


def _hashable(schedule: Any) -> Callable:
    try:
        hash(schedule)
    except TypeError:
        return schedule.__call__  # A dataclass, say. Its bound method hashes by identity.
    return schedule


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


def optional_number(what: str, value: Any) -> Scalar | None:
    return None if value is None else number(what, value)


def number_or_schedule(what: str, value: ScalarOrSchedule, **bounds: float) -> ScalarOrSchedule:
    return value if callable(value) else number(what, value, **bounds)


def flag_or_tracer(what: str, value: object) -> bool | jax.Array:
    return value if isinstance(value, jax.core.Tracer) else flag(what, value)
