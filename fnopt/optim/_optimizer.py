"""The interface that a rule, an optax transformation, a chain and a partition all have."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree
from fnopt._common.tables import Table
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Values
from fnopt.optim.options import Metrics, StepOptions, joint_norm
from fnopt.optim.state_dict import SavedState, StateDict


class Optimizer(ABC):
    """The inside of a transformation: an immutable pytree whose leaves are its numbers.

    All else is static. So `jit` can take an optimizer, and a new rate needs no new compile.
    """

    @property
    def takes_extras(self) -> bool:
        """Whether an optax member may want keywords that fnopt does not know."""
        return False

    @abstractmethod
    def with_hyperparams(self, hyperparams: Values | None) -> "Optimizer":
        """This optimizer with a step's `hyperparams=`. The result serves only to step."""

    @abstractmethod
    def init(self, params: PyTree) -> PyTree: ...

    @abstractmethod
    def check_state(self, state: PyTree, call: str) -> None:
        """Raises if this is plainly not its state. `call` shows the right order of arguments."""

    @abstractmethod
    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> PyTree:
        """The norm of the unscaled gradients that a step would use, or one for each member."""

    @abstractmethod
    def active_flags(self, params: PyTree, options: StepOptions) -> Leaves:
        """For each trained parameter, whether it takes this step. A flag may be traced."""

    @abstractmethod
    def rates(self, params: PyTree, state: PyTree) -> Array:
        """The next step's learning rate, for each param group of the state dict."""

    @abstractmethod
    def apply(
        self,
        grads: PyTree,
        params: PyTree,
        state: PyTree,
        options: StepOptions,
        norm: PyTree,
        as_updates: bool,
    ) -> tuple[PyTree, PyTree]:
        """The new parameters, or optax's updates, and the new state.

        `norm` is the result of `self.norm`, or `None` if nobody has computed that yet.
        """

    def step(
        self,
        grads: PyTree,
        params: PyTree,
        state: PyTree,
        options: StepOptions,
        norm: PyTree = None,
        as_updates: bool = False,
    ) -> tuple[PyTree, ...]:
        """`apply`, with `metrics=True` and `found_inf="auto"`. Every step starts here."""
        if norm is None and (options.metrics or options.auto):
            norm = self.norm(grads, params, options)
        if options.auto:
            options = replace(options, found_inf=~jnp.isfinite(joint_norm(norm)), auto=False)
        results = self.apply(grads, params, state, options, norm, as_updates)
        if not options.metrics:
            return results
        return *results, Metrics(joint_norm(norm), self.rates(params, state), options.skipped())

    def step_param(self, name: str, *_: PyTree) -> tuple[PyTree, ...]:
        """Takes the name, gradient, parameter, state and options, and steps that one parameter."""
        raise TypeError(
            f"step_param cannot step {name!r} alone, since it belongs to a chain or an optax "
            "transformation. Use step."
        )

    def map_parts(
        self, function: Callable[["Optimizer", Leaves], "Optimizer"], params: Leaves
    ) -> "Optimizer":
        """Replaces each innermost optimizer with `function(optimizer, its parameters)`."""
        return function(self, params)

    def parts(self, params: Leaves) -> list[tuple["Optimizer", Leaves]]:
        """The innermost optimizers, each with its parameters."""
        found = []

        def collect(part: Optimizer, leaves: Leaves) -> Optimizer:
            found.append((part, leaves))
            return part

        self.map_parts(collect, params)
        return found

    @abstractmethod
    def tables(self) -> list[Table]:
        """The settings, as `repr` and a notebook show them."""

    @abstractmethod
    def dump(self, state: PyTree, params: PyTree) -> StateDict: ...

    @abstractmethod
    def restore(self, saved: SavedState, params: PyTree) -> PyTree:
        """The saved state, in new buffers. A parameter that was not saved is at step 0."""


def prepare(
    optimizer: Optimizer, state: PyTree, keywords: Values, call: str, takes_extras: bool = False
) -> tuple[Optimizer, StepOptions]:
    """Checks a call's arguments. Returns the optimizer with its `hyperparams`, and its options."""
    optimizer.check_state(state, call)
    options = StepOptions.of(
        {k: x for k, x in keywords.items() if k != "hyperparams"}, takes_extras
    )
    return optimizer.with_hyperparams(keywords.get("hyperparams")), options


def check_type(state: PyTree, fits: bool, expected: str, call: str) -> None:
    """The error for a state of another type, which usually means swapped arguments."""
    if not fits:
        raise TypeError(
            f"The state must be the {expected} that `init` returns, but it is a "
            f"{type(state).__name__}. Mind the order of the arguments: {call}."
        )


def skip_param(param: PyTree, state: PyTree, options: StepOptions) -> tuple[PyTree, ...]:
    """The result of a `step_param` that has nothing to do."""
    metrics = [Metrics(jnp.zeros(()), jnp.zeros(0), options.skipped())] if options.metrics else []
    return param, state, *metrics
