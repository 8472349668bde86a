"""One optimizer step. Every step of a rule ends in `RuleStep`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt._common.names import PyTree, flatten, unflatten
from fnopt.optim import backends
from fnopt.optim.rules import SCHEDULED, Scalar, Values, noise_keys
from fnopt.optim.step._groups import Leaves, assign
from fnopt.optim.step._inputs import (
    as_arrays,
    checked_grad,
    match_active,
    match_grads,
)
from fnopt.optim.step._options import Options, clipping, grad_norm, scalar_dtype
from fnopt.optim.step._settings import Settings, Structure
from fnopt.optim.step._state import FlatState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RuleStep:
    """A rule's settings as a pytree: jit compiles for the structure, and traces the numbers."""

    structure: Structure = field(metadata={"static": True})
    # `lr`, `weight_decay`, the sign for `maximize` and the rule's own, each a vector by group.
    numbers: PyTree
    max_grad_norm: Scalar | None

    @classmethod
    def of(cls, settings: Settings, hyperparams: Values | None = None) -> "RuleStep":
        rows = [
            [
                *(0.0 if callable(values[key]) else values[key] for key in SCHEDULED),
                1.0 - 2.0 * values.get("maximize", False),
                *settings.rule.numbers(values),
            ]
            for values in settings.resolve(hyperparams)
        ]
        numbers: PyTree = [
            (jnp if any(isinstance(x, Array) for x in column) else np).array(column, float)
            for column in zip(*rows, strict=True)
        ]
        if not any(isinstance(column, Array) for column in numbers):
            numbers = np.array(numbers)  # One argument for jit to transfer, and not nine.
        return cls(settings.structure(hyperparams), numbers, settings.max_grad_norm)

    def norm(self, grads: PyTree, params: PyTree, options: Options) -> Array:
        return _compiled_norm(
            self, as_arrays(grads), as_arrays(params), replace(options, extras={})
        )

    def _norm(self, grads: PyTree, params: PyTree, options: Options) -> Array:
        matched = match_grads(grads, params, self.structure.trained(leaves := flatten(params)))
        options = replace(options, active=match_active(options.active, params))
        return grad_norm(matched, leaves, options, self.structure.fused)

    def used(self, params: PyTree, options: Options) -> Leaves:
        flags = match_active(options.active, params)
        trained = assign(self.structure.groups, flatten(params), whole=True)
        return {name: flags.get(name, True) for name in trained}

    def rates(self, params: PyTree, state: PyTree) -> Array:
        listed = self.structure.listed(assign(self.structure.groups, flatten(params), whole=True))
        return self._rates(listed, state.count)

    def _rates(self, groups: Sequence[int], count: Array) -> Array:
        return jnp.asarray(self._columns(count, jnp.result_type(float))[0][np.array(groups, int)])

    def step(
        self, grads: PyTree, params: PyTree, state: PyTree, options: Options
    ) -> tuple[PyTree, PyTree]:
        """Returns the new parameters or their updates, and the new `State` or `FlatState`."""
        if isinstance(state.count, jax.core.Tracer):
            # The caller compiles, and XLA does that much faster with the numbers as constants.
            return self._step_tree(grads, params, state, options)
        try:
            # One cached dispatch for any numbers, with the names checked only while tracing.
            return _compiled(self, grads, params, state, replace(options, extras={}))
        except TypeError:
            as_arrays(params)  # For a leaf that is no array, jit would advise static_argnums.
            raise

    def _step_tree(
        self, grads: PyTree, params: PyTree, state: PyTree, options: Options
    ) -> tuple[PyTree, PyTree]:
        grads, params = as_arrays(grads), as_arrays(params)
        leaves, old = flatten(params), state
        group_of = self.structure.trained(leaves)
        if not isinstance(state, FlatState):
            old = FlatState.of(self.structure, as_arrays(state), group_of, leaves, whole=True)
        options = replace(options, active=match_active(options.active, params))
        matched = match_grads(grads, params, group_of)
        results, new = self._step_flat(group_of, matched, leaves, old, options)
        if options.emits_updates:
            given = flatten(grads)
            leaves = {n: no_step(given.get(n), p) for n, p in leaves.items() if n not in results}
        return unflatten(leaves | results, like=params), new if old is state else new.into(state)

    def step_one(
        self,
        name: str,
        group: int,
        row: int | None,
        grad: Array,
        param: Array,
        state: FlatState,
        options: Options,
    ) -> tuple:
        """Steps one parameter, whose count is at `row` and serves as the schedules' count too.

        `state` has only the buffers that hold its moments, and `options` is from `only_flag_of`.
        """
        if self.max_grad_norm is not None:
            raise ValueError(
                "step_param cannot clip: max_grad_norm needs all the gradients at once."
            )
        if row is None and (
            self.structure.encoding.stochastic or any(self.structure.schedules[group])
        ):
            raise ValueError(
                f"step_param needs the count of {name!r} for a schedule or stochastic rounding, "
                "but a parameter without moments has none. Use step."
            )
        grad, param = jnp.asarray(grad), jnp.asarray(param)
        ((members, moments),) = state.moments.items()
        at = members.index(name) if len(members) > 1 else ...
        steps = state.steps[row or 0][None]
        own = FlatState(steps[0], steps, {(name,): tuple(moment[at] for moment in moments)})
        grads = {name: checked_grad(name, grad, param)}
        if options.metrics or options.auto:
            options = options.measured(
                grad_norm(grads, {name: param}, options, self.structure.fused)
            )
        metrics = [options.report(self._rates([group], own.count))] if options.metrics else []
        results, own = self._step_flat({name: group}, grads, {name: param}, own, options)
        moments = tuple(
            new if at is ... else old.at[at].set(new)
            for old, new in zip(moments, own.moments[name,], strict=True)
        )
        steps = state.steps if row is None else state.steps.at[row].set(own.steps[0])
        return results[name], FlatState(state.count, steps, {members: moments}), *metrics

    def _step_flat(
        self,
        group_of: Mapping[str, int],
        grads: Leaves,
        params: Leaves,
        state: FlatState,
        options: Options,
    ) -> tuple[dict[str, Array], FlatState]:
        """Steps the parameters that are in `grads`, and returns their new values or updates.

        `group_of` has the parameters in the order of their names. `options.active` is by
        now a dict of booleans by name, with any of those names.
        """
        count, skipped = options.unless_skipped(_next(state.count), state.count), options.skipped()
        if not grads:
            return {}, state._replace(count=count)

        active: Any = np.array([name in grads for name in group_of])
        if options.active:
            active = active & jnp.stack([options.active.get(name, True) for name in group_of])
        if skipped is not None:
            active = active & ~skipped
        batch = [members for members in state.moments if not grads.keys().isdisjoint(members)]
        batch.sort(key=lambda members: (params[members[0]].shape, params[members[0]].dtype.name))
        stepped = [name for members in batch for name in members]
        position = {name: i for i, name in enumerate(group_of)}
        order = np.array([position[name] for name in stepped])
        groups, rows = [group_of[name] for name in stepped], self.structure.counted(group_of)
        if len(rows) == len(group_of):
            steps, advances = _take(_next(state.steps), order), active
        else:  # A parameter without moments goes by the state's count.
            row_of = {name: row for row, name in enumerate(rows)}
            own = np.array([row_of.get(name, -1) for name in stepped])
            steps = _take(_next(jnp.append(state.steps, state.count)), own)
            advances = active[np.array([position[name] for name in rows])] if rows else False

        dtype = scalar_dtype({name: params[name] for name in stepped})
        factor = options.unscaling(dtype)  # One factor both unscales and clips.
        if self.max_grad_norm is not None:
            norm = options.norm
            norm = grad_norm(grads, params, options, self.structure.fused) if norm is None else norm
            factor = factor * clipping(norm.astype(dtype), self.max_grad_norm)
        table = self._table(groups, state.count, steps.astype(dtype), factor, _take(active, order))
        packs = [
            backends.Pack(
                # A pack is stepped whole. A member without a gradient is inactive in it.
                tuple(grads[n] if n in grads else jnp.zeros_like(params[n]) for n in members),
                tuple(params[n] for n in members),
                state.moments[members],
            )
            for members in batch
        ]
        rule, fused, encoding = self.structure.rule, self.structure.fused, self.structure.encoding
        masked = isinstance(active, Array) or len(stepped) > len(grads)
        kind = backends.StepKind(
            rule, self.structure.variants, encoding, masked, options.emits_updates
        )
        results = backends.step(kind, fused, groups, table, noise_keys(stepped, steps), packs)

        outputs: dict[str, Array] = {}
        moments = dict(state.moments)
        for members, (arrays, moments[members]) in zip(batch, results, strict=True):
            outputs.update(zip(members, arrays, strict=True))
        steps = jnp.where(advances, _next(state.steps), state.steps)
        return outputs, FlatState(count, steps, moments)

    def _table(
        self, groups: Sequence[int], count: Array, t: Array, factor: Array, active: Array
    ) -> backends.Scalars:
        """The scalars of each parameter's step number `t`, with the schedules read at `count`.

        A column that follows from NumPy values alone is NumPy's, and compiles to constants.
        """
        columns = self._columns(count, t.dtype)
        lr, weight_decay, sign, *own = (_take(column, np.array(groups)) for column in columns)
        coefficients = self.structure.rule.coefficients(lr, weight_decay, own, t)
        return backends.Scalars(sign * factor, coefficients, active.astype(t.dtype))

    def _columns(self, count: Array, dtype: np.dtype) -> list[Array]:
        columns = [column.astype(dtype) for column in self.numbers]
        for group, pair in enumerate(self.structure.schedules):
            for k, schedule in enumerate(pair):
                if schedule is not None:
                    value = jnp.asarray(schedule(count), dtype)
                    columns[k] = jnp.asarray(columns[k]).at[group].set(value)
        return columns


_compiled_norm = jax.jit(RuleStep._norm, inline=True)
_compiled = jax.jit(RuleStep._step_tree)


def _take(vector: Array, rows: np.ndarray) -> Array:
    """`vector[rows]`, kept apart from the arithmetic that follows.

    On a GPU, two of XLA's passes would move a gather's reshape back and forth across that, and
    take the caller's whole program through 25 rounds of simplification.
    """
    is_gather = isinstance(vector, Array) and len(vector) > 1
    return jax.lax.optimization_barrier(vector[rows]) if is_gather else vector[rows]


def _next(count: Array) -> Array:
    """One more, but never past the largest int32."""
    return jnp.minimum(count, 2**31 - 2) + 1


def no_step(grad: Array | None, param: Array) -> Array:
    """The update of a parameter that takes no step."""
    if grad is not None and jnp.issubdtype(grad.dtype, jnp.inexact):
        param = param.astype(grad.dtype)
    return backends.no_update(param)
