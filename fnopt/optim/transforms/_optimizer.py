"""What a rule, an optax transformation, a chain and a partition all can do, and their one step."""

from abc import ABC, abstractmethod
from difflib import get_close_matches
from typing import Protocol

from jax import Array

from fnopt._common.errors import warn
from fnopt._common.names import PyTree
from fnopt._common.tables import Table
from fnopt.optim.rules import HYPERPARAMETERS, Values
from fnopt.optim.state_dict import ParamGroup, Saved, StateDict
from fnopt.optim.step import OPTIONS, Leaves, Options


class Stepper(Protocol):
    """An optimizer as a pytree whose leaves are its numbers, so that jit can take it."""

    def norm(self, grads: PyTree, params: PyTree, options: Options) -> PyTree:
        """The norm of the unscaled gradients that a step would use, or a tree of such norms."""

    def used(self, params: PyTree, options: Options) -> Leaves:
        """For each trained parameter, whether it is active. That may be traced."""

    def rates(self, params: PyTree, state: PyTree) -> Array:
        """The next step's learning rate, for each param group of the state dict."""

    def step(
        self, grads: PyTree, params: PyTree, state: PyTree, options: Options
    ) -> tuple[PyTree, PyTree]:
        """The new parameters or their updates, and the new state. It reuses `options.norm`."""


def take_step(
    stepper: Stepper, grads: PyTree, params: PyTree, state: PyTree, options: Options
) -> tuple[PyTree, ...]:
    """Steps, and sees to `metrics=True` and `found_inf="auto"`."""
    for key in () if options.emits_updates else options.extras.keys() - {"metrics"}:
        # optax ignores what it does not know, so a slip would pass unnoticed.
        if key in {*HYPERPARAMETERS, "learning_rate"} or get_close_matches(
            key, OPTIONS, cutoff=0.8
        ):
            warn(f"{key}= goes to optax, which may ignore it. fnopt takes {', '.join(OPTIONS)}.")
    if options.metrics or options.auto:
        options = options.measured(stepper.norm(grads, params, options))
    results = stepper.step(grads, params, state, options)
    return (*results, options.report(stepper.rates(params, state))) if options.metrics else results


class Optimizer(ABC):
    """The inside of a transformation. It is immutable, and equal to one with equal settings."""

    @property
    def takes_extras(self) -> bool:
        """Whether an optax member may want keywords that fnopt does not know."""
        return False

    @abstractmethod
    def init(self, params: PyTree) -> PyTree: ...

    @abstractmethod
    def check_state(self, state: PyTree, call: str) -> None:
        """Raises if this is plainly not its state. `call` shows the right order of arguments."""

    @abstractmethod
    def stepper(self, hyperparams: Values | None = None) -> Stepper: ...

    def step_param(self, name: str, *_: PyTree) -> tuple[PyTree, ...]:
        """Takes the name, gradient, parameter, state, `hyperparams` and `Options`."""
        raise TypeError(
            f"step_param cannot step {name!r} alone, since it belongs to a chain or an optax "
            "transformation. Use step."
        )

    @abstractmethod
    def tables(self) -> list[Table]: ...

    @abstractmethod
    def dump(self, state: PyTree, params: PyTree) -> StateDict: ...

    @abstractmethod
    def restore(self, saved: Saved, params: PyTree) -> PyTree:
        """The saved state, in new buffers. What was not saved is at step 0."""

    def changed_settings(self, _saved: Saved, _params: Leaves) -> list[str]:
        """Names each saved value that this optimizer contradicts."""
        return []

    # The rest serves NamedOptimizer, whose editable dicts stand in for the optimizer's own groups.

    @property
    def has_groups(self) -> bool:
        return False

    @abstractmethod
    def param_groups(self, params: Leaves) -> list[ParamGroup]:
        """Its own groups, spelled out."""

    @abstractmethod
    def completed(self, group: ParamGroup, params: Leaves) -> ParamGroup:
        """A user's group with the defaults filled in."""

    @abstractmethod
    def regrouped(self, groups: list[ParamGroup], params: Leaves) -> "Optimizer":
        """An optimizer whose state dict has just these groups. It freezes the other parameters."""

    def adopting(self, saved: Saved, _params: Leaves) -> tuple["Optimizer", list[ParamGroup]]:
        """This one with the saved settings that hold for all groups, and the checked groups."""
        return self, saved.groups


def check_tuple(state: PyTree, length: int, call: str) -> None:
    if type(state) is not tuple or len(state) != length:
        raise TypeError(
            f"The state must be the tuple of {length} that `init` returns, but it is a "
            f"{type(state).__name__}. Mind the order of the arguments: {call}."
        )
