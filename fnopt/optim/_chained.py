"""`optax.chain`, which keeps the one-pass step of a rule at its end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.names import PyTree, flatten, map_named
from fnopt._common.tables import Table
from fnopt.optim._optax import (
    Optax,
    apply_masked_updates,
    call_update,
    fill_state,
    holds_rule,
    init_state,
    takes_keywords,
)
from fnopt.optim._optimizer import Optimizer, check_type
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Values
from fnopt.optim.options import STATIC, StepOptions
from fnopt.optim.state_dict import SavedState, StateDict

Members = tuple[optax.GradientTransformation, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chained(Optimizer):
    """An optimizer between other transformations.

    The core is the last member that fnopt made, or else the last of all. The groups, the rates
    and the choice of gradients that count toward the norm are the core's. If fnopt made no member,
    one of them may still wrap a rule, as `optax.MultiSteps` does.
    """

    before: Members = field(metadata=STATIC)
    core: Optimizer
    after: Members = field(metadata=STATIC)
    hyperparams: Values | None = None  # A step's, for a rule that another member wraps.

    @property
    def takes_extras(self) -> bool:
        return self.core.takes_extras or any(map(takes_keywords, self.before + self.after))

    def _split(self, state: tuple) -> tuple[tuple, PyTree, tuple]:
        at = len(self.before)
        return state[:at], state[at], state[at + 1 :]

    def with_hyperparams(self, hyperparams: Values | None) -> "Chained":
        return replace(self, core=self.core.with_hyperparams(hyperparams), hyperparams=hyperparams)

    def init(self, params: PyTree) -> tuple:
        before, after = (
            [init_state(tx, params) for tx in txs] for txs in (self.before, self.after)
        )
        return *before, self.core.init(params), *after

    def check_state(self, state: PyTree, call: str) -> None:
        size = len(self.before) + 1 + len(self.after)
        check_type(state, type(state) is tuple and len(state) == size, f"tuple of {size}", call)
        self.core.check_state(self._split(state)[1], call)

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> PyTree:
        return self.core.norm(grads, params, options)

    def active_flags(self, params: PyTree, options: StepOptions) -> Leaves:
        return self.core.active_flags(params, options)

    def rates(self, params: PyTree, state: tuple) -> Array:
        return self.core.rates(params, self._split(state)[1])

    def apply(
        self,
        grads: PyTree,
        params: PyTree,
        state: tuple,
        options: StepOptions,
        norm: PyTree,
        as_updates: bool,
    ) -> tuple[PyTree, tuple]:
        before_state, core_state, after_state = self._split(state)
        core, inner, flags = self.core, options, self.active_flags(params, options)
        given_flags = {name: flags[name] for name in flatten(grads) if name in flags}

        def unscaled(name: str, grad: Array) -> Array:
            """An unused gradient escapes `found_inf`, so a NaN in it must not reach any norm."""
            grad, flag = options.unscaled(grad), flags.get(name, False)
            if flag is True or not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
                return grad
            return jnp.where(jnp.isfinite(grad) | flag, grad, 0)

        # If an earlier member wraps the rule, that one takes `active` and `hyperparams`.
        if rule_is_earlier := isinstance(core, Optax) and holds_rule(before_state):
            core, inner = core.with_hyperparams(None), replace(inner, active=None)
        if self.before:
            grads = map_named(unscaled, grads)  # The other members would clip scaled gradients.
            grads, before_state = self._update(self.before, grads, before_state, params, options)
            inner, norm = replace(inner, grad_scale=None), None
        if self.after or rule_is_earlier:
            updates, core_state = core.apply(
                grads, params, core_state, inner, norm, as_updates=True
            )
            updates, after_state = self._update(self.after, updates, after_state, params, options)
            results = apply_masked_updates(updates, params, given_flags, options, as_updates)
        else:
            results, core_state = core.apply(grads, params, core_state, inner, norm, as_updates)
        return results, (*before_state, core_state, *after_state)

    def _update(
        self, members: Members, updates: PyTree, state: tuple, params: PyTree, options: StepOptions
    ) -> tuple[PyTree, tuple]:
        """Passes `updates` through some members. A skipped step leaves their state as it is."""
        if not members:
            return updates, ()
        ours = {
            "active": options.active,
            "hyperparams": self.hyperparams,
            "found_inf": options.found_inf,
        }
        keywords = {**options.extras, **{key: x for key, x in ours.items() if x is not None}}
        keywords |= options.axis_name_keyword() if holds_rule(state) else {}
        # optax.chain would hand no keyword to a MultiSteps, which is not of this class.
        extra = optax.GradientTransformationExtraArgs
        wrapped = (extra(tx.init, tx.update) if takes_keywords(tx) else tx for tx in members)
        update = partial(optax.chain(*wrapped).update, **keywords)
        return call_update(update, updates, state, params, options)

    def map_parts(
        self, function: Callable[[Optimizer, Leaves], Optimizer], params: Leaves
    ) -> "Chained":
        return replace(self, core=self.core.map_parts(function, params))

    def tables(self) -> list[Table]:
        size = len(self.before) + 1 + len(self.after)
        return [
            t._replace(caption=f"{t.caption}, in a chain of {size}") for t in self.core.tables()
        ]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        before_state, core_state, after_state = self._split(state)
        saved = self.core.dump(core_state, params)
        if group := next((group for group in saved["param_groups"] if group["params"]), None):
            # A chain within this one has already put the leaves of its own members there.
            leaves = flatten({_nesting(self.core): before_state + after_state})
            group["chain"] = {**group.get("chain", {}), **leaves}
        return saved

    def restore(self, saved: SavedState, params: PyTree) -> tuple:
        depth, at = _nesting(self.core), len(self.before)
        like = {depth: tuple(init_state(tx, params) for tx in self.before + self.after)}
        leaves = {
            name: leaf
            for group in saved.groups
            for name, leaf in group.get("chain", {}).items()
            if name.startswith(f"{depth}.")
        }
        whole = bool(saved.groups) and not saved.before_edit
        others = fill_state("this chain", like, leaves, whole=whole)[depth]
        return *others[:at], self.core.restore(saved, params), *others[at:]


def _nesting(optimizer: Optimizer) -> int:
    """How many chains there are in an optimizer, one inside the other."""
    if isinstance(optimizer, Chained):
        return 1 + _nesting(optimizer.core)
    return max(map(_nesting, getattr(optimizer, "members", ())), default=0)
