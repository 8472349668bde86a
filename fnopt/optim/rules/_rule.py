"""What an algorithm has to say about itself, and the arithmetic that several share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.names import listing
from fnopt.optim.rules._hyperparameters import Check, Scalar, Values

Moments: TypeAlias = tuple[Array, ...]
Sides: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
C = TypeVar("C", bound=tuple)


class State(Protocol):
    """A NamedTuple of `count`, `steps`, and then for each slot a tree like the parameters."""

    @property
    def count(self) -> Array: ...
    @property
    def steps(self) -> Array: ...
    @property
    def _fields(self) -> tuple[str, ...]: ...


class Rule(ABC, Generic[C]):
    """An algorithm. `C` is the NamedTuple of the scalars that one parameter's step needs."""

    name: str  # That of its function in fnopt, and of its loops in kernel/rules.h.
    title: str  # That of its class in PyTorch.
    state_type: type[Any]
    hyperparameters: Mapping[str, Check]  # With `lr`, `weight_decay` and perhaps `maximize`.
    structural: tuple[str, ...] = ()  # The hyperparameters that no single step can replace.
    slot_option: str = ""  # The hyperparameter that decides which slots a parameter has.
    per_parameter: tuple[str, ...] = ()  # The coefficients that differ within a group.
    saved_fields: tuple[str, ...]  # What each entry of PyTorch's state dict has.
    markers: Values = MappingProxyType({})  # What tells it from its kin in PyTorch's groups.
    implied_by_torch: Values = MappingProxyType({})  # The hyperparameters that only fnopt has.
    elementwise = True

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

    def check_state(self, state: object, call: str) -> None:
        """Raises unless `state` is this rule's. `call` shows the right order of arguments."""
        if not isinstance(state, self.state_type):
            raise TypeError(
                f"The state must be the {self.state_type.__name__} that `init` returns, but it is "
                f"a {type(state).__name__}. Mind the order of the arguments: {call}."
            )

    def variant(self, values: Values) -> Hashable:
        """What the compiled step must know of a group's hyperparameters. The rest is data.

        It raises if they do not go together.
        """
        return tuple(values[key] for key in self.structural)

    def slots_of(self, _variant: Any) -> tuple[str, ...]:
        """The slots that a parameter of such a group has. They are the first of `slots`."""
        return self.slots

    def check_param(self, _variant: Any, _name: str, _param: Array) -> None:
        """Raises if the rule cannot step this parameter."""

    def spelled_out(self, values: Values) -> Values:
        """A group's hyperparameters as a state dict has them."""
        return values

    def carried(self, entry: Values) -> Values:
        """A parameter's saved state, with a start for each slot that an edit may switch on."""
        return entry

    @abstractmethod
    def numbers(self, values: Values) -> Sequence[Scalar]:
        """A group's other hyperparameters as numbers, in Python's doubles unless one is traced."""

    @abstractmethod
    def coefficients(self, lr: Array, weight_decay: Array, numbers: Sequence[Array], t: Array) -> C:
        """Vectors with an element for each parameter, whose step number `t` this is.

        All arithmetic on scalars belongs here. In a leaf's step it would cost a GPU kernel.
        """

    @abstractmethod
    def accumulate(self, c: C, grad: Array, param: Array, moments: Moments) -> Moments:
        """The new moments. Like `descend`, it works on real arrays, element by element."""

    @abstractmethod
    def descend(self, c: C, grad: Array, param: Array, moments: Moments) -> tuple[Array, Array]:
        """From the new moments, the decayed parameter and what to subtract from that."""

    def mismatch(self, group: Values) -> str | None:
        """Says why a saved param group, fnopt's or PyTorch's, is not this rule's, if it is not."""
        missing = self.hyperparameters.keys() - {"maximize", *self.implied_by_torch, *group}
        return f"a param group lacks {listing(missing)}" if missing else None

    def ambiguity(self, _group: Values) -> str | None:
        """An error's text, if another rule could have saved this group and steps differently."""
        return None


class MatrixRule(Rule[C]):
    """A rule that works on whole matrices between `accumulate` and `descend`.

    In place of the gradient, `descend` gets `scale(...) * transform(matrix(...))`.
    """

    elementwise = False

    @abstractmethod
    def sides(self, variant: Any, ndim: int) -> Sides:
        """The axes of a parameter's inputs and of its outputs. Any others make a stack."""

    @abstractmethod
    def matrix(self, c: C, grad: Array, moments: Moments) -> Array:
        """From the new moments, element by element, what `transform` is to work on."""

    @abstractmethod
    def transform(self, variant: Any, c: C, x: Array) -> Array:
        """Maps a stack of shape (matrices, outputs, inputs), by `c` of shape (matrices, 1, 1)."""

    @abstractmethod
    def scale(self, variant: Any, inputs: int, outputs: int) -> float: ...


def finite(param: Array) -> Array:
    """What decay is taken from, so that an infinite parameter (a mask, say) gives no NaN."""
    largest = jnp.finfo(param.dtype).max
    return lax.clamp(-largest, param, largest)


def shrinkage(lr: Array, weight_decay: Array) -> Array:
    """`lr * weight_decay`, rounded so that `1 - shrinkage` is exact.

    PyTorch rounds `param * (1 - shrinkage)`. XLA would fuse that product into the subtraction which
    follows, and drift by an ulp at a time. `param - shrinkage * param` rounds as PyTorch does.
    """
    # The clip only keeps XLA from cancelling the ones, and with them the rounding.
    return 1 - (1 - lr * weight_decay).clip(max=jnp.finfo(lr.dtype).max)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """A square root with slope 0 at 0, so that a zero gradient gives no NaN under `jax.grad`."""
    return jnp.sqrt(x)


# The inner `where` keeps the second derivative finite too.
sqrt.defjvps(lambda dx, root, _: jnp.where(root == 0, 0, dx / jnp.where(root == 0, 1, 2 * root)))
