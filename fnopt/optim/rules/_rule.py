"""The interface of an algorithm, and the arithmetic that several algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.names import listing
from fnopt.optim.hyperparameters import Check, Values

Moments: TypeAlias = tuple[Array, ...]
C = TypeVar("C", bound=tuple)


class Rule(ABC, Generic[C]):
    """An algorithm. `C` is the NamedTuple of the scalars that one parameter's step needs."""

    name: str  # The name of its function in fnopt, and of its loops in kernel/rules.h.
    title: str  # The name of its class in PyTorch.
    state_type: type[Any]  # A NamedTuple of `count`, `steps`, and a tree of moments for each slot.
    hyperparameters: Mapping[str, Check]  # With `lr`, `weight_decay` and perhaps `maximize`.
    structural: tuple[str, ...] = ()  # The hyperparameters that are compiled into the step.
    slot_option: str = ""  # The hyperparameter that decides which moments a parameter has.
    per_parameter: tuple[str, ...] = ()  # The coefficients that differ within a group.
    saved_fields: tuple[str, ...]  # The keys of a parameter's entry in PyTorch's state dict.
    markers: Values = MappingProxyType({})  # The group keys that distinguish Adam from AdamW.
    implied_by_torch: Values = MappingProxyType({})  # PyTorch's fixed value for fnopt's own keys.
    elementwise = True  # If not, a step needs each parameter whole.

    @property
    def slots(self) -> tuple[str, ...]:
        """The fields of the state that hold moments, under PyTorch's names."""
        return self.state_type._fields[2:]

    @property
    def torch_keys(self) -> tuple[str, ...]:
        """The keys of a param group that mean the same in PyTorch."""
        return *(k for k in self.hyperparameters if k not in self.implied_by_torch), *self.markers

    @property
    def torch_counts_steps(self) -> bool:
        return "step" in self.saved_fields

    def variant(self, values: Values) -> Hashable:
        """The part of a group's hyperparameters that is compiled in. Raises if they conflict."""
        return tuple(values[key] for key in self.structural)

    def slots_of(self, _variant: Any) -> tuple[str, ...]:
        """The moments that a parameter of such a group has. They are a prefix of `slots`."""
        return self.slots

    def check_param(self, _variant: Any, _name: str, _param: Array) -> None:
        """Raises if the rule cannot step this parameter."""

    def spelled_out(self, values: Values) -> Values:
        """A group's hyperparameters as a state dict has them."""
        return values

    def fill_optional_moments(self, entry: Values) -> Values:
        """A parameter's saved state, with a first value for moments that an edit can switch on."""
        return entry

    @abstractmethod
    def coefficients(self, h: Values, t: Array) -> C:
        """The scalars of step number `t`, as vectors with an element for each parameter.

        `h` has a `Number` of such vectors for each hyperparameter that is not structural. All
        arithmetic on scalars belongs here, since in a leaf's step it would cost a GPU kernel.
        """

    @abstractmethod
    def accumulate(self, c: C, grad: Array, param: Array, moments: Moments) -> Moments:
        """The new moments. Like `descend`, it works on real arrays, element by element."""

    @abstractmethod
    def descend(self, c: C, grad: Array, param: Array, moments: Moments) -> tuple[Array, Array]:
        """Given the new moments, returns the decayed parameter and the amount to subtract."""

    def mismatch(self, group: Values) -> str | None:
        """Says why a saved param group, fnopt's or PyTorch's, is not this rule's, if it is not."""
        missing = self.hyperparameters.keys() - {"maximize", *self.implied_by_torch, *group}
        return f"a param group lacks {listing(missing)}" if missing else None

    def ambiguity(self, _group: Values) -> str | None:
        """An error's text, if another rule could have saved this group and steps differently."""
        return None


def finite(param: Array) -> Array:
    """Clamps infinities, so that weight decay does not turn a mask of them into NaN."""
    largest = jnp.finfo(param.dtype).max
    return lax.clamp(-largest, param, largest)


def shrinkage(lr: Array, weight_decay: Array) -> Array:
    """`lr * weight_decay`, rounded so that `1 - shrinkage` is exact.

    PyTorch rounds `param * (1 - shrinkage)`. XLA would fuse that product into the subtraction which
    follows, and drift by an ulp at a time. `param - shrinkage * param` rounds as PyTorch does.
    """
    # The clip only keeps XLA from cancelling the ones, and with them the rounding.
    return 1 - (1 - lr * weight_decay).clip(max=jnp.finfo(lr.dtype).max)


def sqrt(x: Array, floor: float = 0.0) -> Array:
    """`sqrt(max(x, floor))`. All its derivatives are 0 at the floor, where they would be NaN."""
    is_low = x <= floor
    return jnp.where(is_low, floor**0.5, jnp.sqrt(jnp.where(is_low, 1, x)))
