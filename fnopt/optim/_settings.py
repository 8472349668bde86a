"""An optimizer's settings, and their split into what is compiled and what is data."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from fnopt.optim._groups import Group
from fnopt.optim._hyperparameters import SCHEDULED, Scalar, checked, flag, number
from fnopt.optim._rule import Rule


class Layout(NamedTuple):
    """The settings that shape the compiled step. Numbers are absent, so none causes a compile.

    `amsgrad` and `schedules` have an entry for each group, and a last one for the defaults.
    """

    rule: Rule
    groups: tuple[Group, ...]
    amsgrad: tuple[bool, ...]
    schedules: tuple[tuple[Any, ...], ...]
    fused: bool | None
    state_dtype: str | None
    stochastic: bool


@dataclass(frozen=True)
class Settings:
    """The arguments of `adamw` or `adamax`, validated and hashable."""

    rule: Rule
    defaults: tuple[tuple[str, Any], ...]
    groups: tuple[Group, ...]
    fused: bool | None
    state_dtype: str | None
    rounding: str
    max_grad_norm: Scalar | None

    @classmethod
    def checked(
        cls,
        rule: Rule,
        defaults: Mapping[str, Any],
        groups: Sequence[Group],
        fused: bool | None,
        state_dtype: DTypeLike | None,
        rounding: str,
        max_grad_norm: Scalar | None,
    ) -> "Settings":
        defaults = checked(defaults, rule.hyperparameters, rule.name)
        if not isinstance(groups, Sequence) or not all(isinstance(g, Group) for g in groups):
            raise TypeError(f"groups must be a list of fnopt.Group, but it is {groups!r}.")
        for group in groups:
            checked(dict(group.overrides), rule.hyperparameters, f"A Group of {rule.name}")
        if fused is not None:
            fused = flag("fused", fused)
        if rounding not in ("nearest", "stochastic"):
            raise ValueError(f"rounding must be 'nearest' or 'stochastic', but it is {rounding!r}.")
        if max_grad_norm is not None:
            max_grad_norm = number("max_grad_norm", max_grad_norm)
        return cls(
            rule,
            tuple(defaults.items()),
            tuple(groups),
            fused,
            None if state_dtype is None else _dtype_name(state_dtype),
            rounding,
            max_grad_norm,
        )

    def resolve(self, hyperparams: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Returns each group's hyperparameters in full, and then the defaults."""
        changeable = [key for key in self.rule.hyperparameters if key != "amsgrad"]
        defaults = dict(self.defaults)
        if hyperparams is not None:
            defaults |= checked(hyperparams, changeable, "hyperparams")
        return [*(defaults | dict(group.overrides) for group in self.groups), defaults]

    def layout(self, hyperparams: Mapping[str, Any] | None = None) -> Layout:
        resolved = self.resolve(hyperparams)
        return Layout(
            self.rule,
            tuple(Group(*group.patterns, frozen=group.frozen) for group in self.groups),
            tuple(values.get("amsgrad", False) for values in resolved),
            tuple(tuple(_schedule(values[key]) for key in SCHEDULED) for values in resolved),
            self.fused,
            self.state_dtype,
            self.rounding == "stochastic",
        )

    def sharing(self, shared: Mapping[str, Any]) -> "Settings":
        """Returns these settings with those from another `shared()`."""
        arguments: dict[str, Any] = {**vars(self), "defaults": dict(self.defaults), **shared}
        return self.checked(**arguments)

    def shared(self) -> dict[str, Any]:
        """The settings that affect results and that no group can override, where they are set."""
        values = {
            "state_dtype": self.state_dtype,
            "rounding": None if self.rounding == "nearest" else self.rounding,
            "max_grad_norm": self.max_grad_norm,
        }
        return {key: value for key, value in values.items() if value is not None}


def _dtype_name(state_dtype: DTypeLike) -> str:
    with contextlib.suppress(TypeError):
        if (name := jnp.dtype(state_dtype).name) in ("bfloat16", "float32"):
            return name
    raise ValueError(
        f"state_dtype must be 'bfloat16', 'float32' or None, but it is {state_dtype!r}."
    )


def _schedule(value: Any) -> Any:
    """A schedule in a form that jit can hash, or None for a number."""
    if not callable(value):
        return None
    try:
        hash(value)
    except TypeError:
        return value.__call__  # A dataclass, say. Its bound method hashes by identity.
    return value
