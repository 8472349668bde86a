"""Takes one optimizer step in pieces: stacked parameters row by row, and then all the others."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.optimizer_state import mirrors
from fnopt._common.transfers import is_offloaded
from fnopt.optim._combined import Chained, inner, keep_leaves
from fnopt.optim._inputs import StepOptions
from fnopt.optim._optax import Optax
from fnopt.optim._optimizer import Optimizer
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Leaves
from fnopt.optim.rules import Muon
from fnopt.optim.transforms import optimizer_of


class RowSteps:
    """Each piece is an ordinary step, in which the other parameters have no gradient.

    A row keeps its leading axis, with a length of 1.

    Attributes:
        trained: The names of the parameters that are not frozen.
        needs_norm: Whether a row cannot be stepped before the whole gradient's norm is known.
        reports_norm: Whether `finish` needs that norm for the metrics.
    """

    def __init__(
        self, tx: optax.GradientTransformation, params: PyTree, state: PyTree, **options: Any
    ) -> None:
        for part in _nested(optimizer := optimizer_of(tx)):
            if isinstance(part, Optax) or (isinstance(part, Chained) and part.before + part.after):
                raise TypeError(
                    "step_in_backward cannot use an optax transformation, such as a chain's member "
                    "or optax.MultiSteps, which needs all gradients at once. Use tx.step."
                )
        optimizer.check_state(state, "step_in_backward(tx, loss, params, state)")
        self._options = StepOptions.parse(options)
        self._optimizer, self._params, self._state = optimizer, params, state
        self._by_name = optimizer.map_parts(RuleOptimizer.with_fixed_groups, flatten(params))  # type: ignore[arg-type]
        self.trained = optimizer.trained(flatten(params))
        clips = (getattr(part, "max_grad_norm", None) is not None for part in _nested(optimizer))
        self.needs_norm = self._options.detects_inf or any(clips)
        self.reports_norm = self._options.metrics

    def state_of(self, stacked: Collection[str]) -> tuple[Leaves, Leaves]:
        """The moments of the `stacked` parameters, and the counts, by their names in the state."""
        params, leaves = flatten(self._params), flatten(self._state)
        for part, its_params in self._optimizer.parts(params):
            _check_rows_are_separate(part, its_params, stacked)
        owners = mirrors(self._state, params)
        moments = {name: x for name, x in leaves.items() if owners[name][0] in stacked}
        if offloaded := [name for name, x in moments.items() if is_offloaded(x)]:
            raise ValueError(
                f"step_in_backward cannot step offloaded moments, such as {listing(offloaded, 1)}. "
                "Make the state without offload=True."
            )
        return moments, {name: x for name, x in leaves.items() if x.dtype == jnp.int32}

    def squares(self, grads: Leaves) -> PyTree:
        """The squared norm of some gradients or of their rows, for each member that has a norm."""
        params = map_named(grads.get, self._params)  # A norm reads only its shapes and dtypes.
        norm = self._by_name.norm(keep_leaves(self._params, grads), params, self._options)
        return jax.tree.map(jnp.square, norm)

    def step_row(
        self, row: Array, grads: Leaves, params: Leaves, state: Leaves, norm: PyTree
    ) -> tuple[Leaves, Leaves]:
        """Steps row number `row`. It returns new values for the leaves that it is given."""
        options = replace(self._options, row=row, metrics=False)
        new = self._step(self._by_name, grads, params, state, options, norm)
        new_params, new_state = map(flatten, new)
        return {n: new_params[n] for n in params}, {n: new_state[n] for n in state}

    def finish(
        self, grads: Leaves, stacks: Leaves, moments: Leaves, counts: Leaves, norm: PyTree
    ) -> tuple[PyTree, ...]:
        """Steps the other parameters, and returns what `tx.step` does.

        `counts` has the state's counts as the step of a row has left them.
        """
        params, state, *metrics = self._step(
            self._optimizer, grads, stacks, moments, self._options, norm
        )
        # Both steps began at the same counts, and each advanced those of its own parameters.
        state = map_named(lambda n, x: jnp.maximum(x, counts[n]) if n in counts else x, state)
        return params, state, *metrics

    def _step(
        self,
        optimizer: Optimizer,
        grads: Leaves,
        params: Leaves,
        state: Leaves,
        options: StepOptions,
        norm: PyTree,
    ) -> tuple[PyTree, ...]:
        trees = map_named(params.get, self._params), map_named(state.get, self._state)
        return optimizer.step(keep_leaves(self._params, grads), *trees, options, norm)


def _nested(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for member in inner(optimizer):
        yield from _nested(member)


def _check_rows_are_separate(part: Any, params: Leaves, stacked: Collection[str]) -> None:
    for name, group in part.trained(params).items() if isinstance(part.rule, Muon) else ():
        inputs, outputs = part.rule.sides(part.variants[group], params[name].ndim)
        if name in stacked and 0 in inputs + outputs:
            raise ValueError(
                f"{part.rule.name} takes the axis of layers of {name!r} as a side of its matrix, "
                "so its rows cannot be stepped one by one. Leave axis 0 out of axes=."
            )
