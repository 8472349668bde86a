"""The interface that a rule, an optax transformation, a chain and a partition all have."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnopt._common.names import PyTree, flatten
from fnopt._common.tables import Table
from fnopt.optim import backends
from fnopt.optim._inputs import StepOptions, match_active
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Scalar
from fnopt.optim.rules import sqrt
from fnopt.optim.state_dict import SavedState, StateDict


class Metrics(NamedTuple):
    """What a step returns with `metrics=True`."""

    grad_norm: Array
    """The 2-norm of the gradients that the step uses, unscaled and before any clipping."""
    lr: Array
    """The rate of each param group of the state dict, in that order. NaN where it is unknown."""
    skipped: Array
    """Whether `found_inf` kept the step from changing anything."""


class Optimizer(ABC):
    """The inside of a transformation: an immutable pytree whose leaves are its numbers.

    All else is static. So `jit` can take an optimizer, and a new rate needs no new compile.
    Chains and partitions nest. The rules and optax transformations in them are their parts.
    """

    @abstractmethod
    def init(self, params: PyTree) -> PyTree: ...

    def step(
        self,
        grads: PyTree,
        params: PyTree,
        state: PyTree,
        options: StepOptions,
        norm: PyTree = None,
    ) -> tuple[PyTree, ...]:
        """`apply`, with `metrics=True` and `found_inf="auto"`. Every step starts here."""
        if norm is None and (options.metrics or options.detects_inf):
            norm = self.norm(grads, params, options)
        if options.detects_inf:
            options = replace(options, found_inf=~jnp.isfinite(joint_norm(norm)), detects_inf=False)
        results = self.apply(grads, params, state, options, norm)
        if not options.metrics:
            return results
        rates = self.rates(params, state, options)
        return *results, Metrics(joint_norm(norm), rates, options.skipped())

    @abstractmethod
    def apply(
        self, grads: PyTree, params: PyTree, state: PyTree, options: StepOptions, norm: PyTree
    ) -> tuple[PyTree, PyTree]:
        """The new parameters, or optax's updates, and the new state.

        `norm` is the result of `self.norm`, or `None` if nobody has computed that yet.
        """

    def step_param(self, name: str, *_: PyTree) -> tuple[PyTree, ...] | None:
        """Takes the name, gradient, parameter, state and options, and steps that one parameter.

        Returns what `step` does, or `None` if the parameter is frozen or has no gradient.
        """
        raise TypeError(
            f"step_param cannot step {name!r} alone, since it belongs to a chain or an optax "
            "transformation. Use step."
        )

    @abstractmethod
    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> PyTree:
        """The norm of the unscaled gradients that a step would use, or one for each member."""

    @abstractmethod
    def rates(self, params: PyTree, state: PyTree, options: StepOptions) -> Array:
        """The next step's learning rate, for each param group of the state dict."""

    def check_state(self, state: PyTree, call: str) -> None:  # noqa: B027
        """Raises if this is plainly not its state. `call` shows the right order of arguments."""

    def takes_extras(self) -> bool:
        """Whether an optax member may want keywords that fnopt does not know."""
        return False

    def trained(self, params: Leaves) -> Collection[str]:
        """The names of the parameters that are not frozen."""
        return [name for part, leaves in self.parts(params) for name in part.trained(leaves)]

    def map_parts(
        self, function: Callable[["Optimizer", Leaves], "Optimizer"], params: Leaves
    ) -> "Optimizer":
        """Replaces each part with `function(part, its parameters)`."""
        return function(self, params)

    def parts(self, params: Leaves) -> list[tuple["Optimizer", Leaves]]:
        """Each part with its parameters."""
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
    def dump(self, state: PyTree, params: PyTree) -> StateDict:
        """The state dict. `params` may be `None` if the state shows all that is needed."""

    @abstractmethod
    def restore(self, saved: SavedState, params: PyTree) -> PyTree:
        """The saved state, in new buffers. A parameter that was not saved is at step 0."""


def wrong_state(state: PyTree, expected: str, call: str) -> TypeError:
    """The error for a state of another type, which usually means swapped arguments."""
    return TypeError(
        f"The state must be the {expected} that `init` returns, but it is a "
        f"{type(state).__name__}. Mind the order of the arguments: {call}."
    )


def scalar_dtype(params: Leaves) -> np.dtype:
    """The dtype of a step's scalars."""
    wide = any(jnp.finfo(param.dtype).bits == 64 for param in params.values())
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def grad_norm(grads: Leaves, params: PyTree, options: StepOptions, fused: bool | None) -> Array:
    """The norm of the unscaled `grads` that are active, over all shards."""
    flags, leaves = match_active(options.active, params), flatten(params)
    dtype = scalar_dtype({name: leaves[name] for name in grads})
    by_axes = defaultdict(list)
    for name, grad in grads.items():
        by_axes[options.split_axes(name, grad)].append(name)
    factor, sums = 1 / options.loss_scale(dtype), []
    for axes, names in by_axes.items():
        squares = backends.squares(fused, factor, [grads[n] for n in names])
        if flags:
            squares = jnp.where(jnp.stack([flags.get(name, True) for name in names]), squares, 0)
        sums.append(lax.psum(jnp.sum(squares), axes) if axes else jnp.sum(squares))
    return sqrt(sum(sums[1:], sums[0])) if sums else jnp.zeros((), dtype)


def joint_norm(norms: PyTree) -> Array:
    """The norm of all the gradients behind a tree of norms."""
    if len(leaves := jax.tree.leaves(norms)) == 1:
        return leaves[0]
    return sqrt(jnp.sum(jnp.array(leaves) ** 2))


def clip_factor(norm: Array, max_grad_norm: Scalar) -> Array:
    """The factor of PyTorch's `clip_grad_norm_`."""
    return jnp.minimum(1, jnp.asarray(max_grad_norm, norm.dtype) / (norm + 1e-6))
