"""`optax.chain`, which keeps the one-pass step of a rule at its end."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.names import PyTree, flatten, map_named
from fnopt._common.tables import Table
from fnopt.optim.rules import Values
from fnopt.optim.state_dict import ParamGroup, Saved, StateDict
from fnopt.optim.step import Leaves, Options
from fnopt.optim.transforms._optax import (
    Optax,
    filled,
    finished,
    holds_rule,
    initial,
    takes_keywords,
    updated,
)
from fnopt.optim.transforms._optimizer import Optimizer, Stepper, check_tuple

Members = tuple[optax.GradientTransformation, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chained(Optimizer):
    """An optimizer between other transformations. With a `Stepper` for it, this is one too.

    The core is the last member that fnopt made, or else the last of all. The groups, the rates
    and the choice of gradients that count toward the norm are the core's.
    """

    before: Members = field(metadata={"static": True})
    core: Any
    after: Members = field(metadata={"static": True})
    hyperparams: Values | None = None

    @property
    def takes_extras(self) -> bool:
        return self.core.takes_extras or any(map(takes_keywords, self.before + self.after))

    @property
    def _depth(self) -> int:
        """How many chains there are within this one, one inside the other."""
        return _nesting(self.core)

    def _split(self, state: tuple) -> tuple[tuple, PyTree, tuple]:
        at = len(self.before)
        return state[:at], state[at], state[at + 1 :]

    def init(self, params: PyTree) -> tuple:
        return tuple(member.init(params) for member in (*self.before, self.core, *self.after))

    def check_state(self, state: PyTree, call: str) -> None:
        check_tuple(state, len(self.before) + 1 + len(self.after), call)
        self.core.check_state(self._split(state)[1], call)

    def stepper(self, hyperparams: Values | None = None) -> Stepper:
        return replace(self, core=self.core.stepper(hyperparams), hyperparams=hyperparams)

    def norm(self, grads: PyTree, params: PyTree, options: Options) -> PyTree:
        return self.core.norm(grads, params, options)

    def used(self, params: PyTree, options: Options) -> Leaves:
        return self.core.used(params, options)

    def rates(self, params: PyTree, state: tuple) -> Array:
        return self.core.rates(params, self._split(state)[1])

    def step(
        self, grads: PyTree, params: PyTree, state: tuple, options: Options
    ) -> tuple[PyTree, tuple]:
        own = {
            "active": options.active,
            "hyperparams": self.hyperparams,
            "found_inf": options.found_inf,
        }
        keywords = {**options.extras, **{key: x for key, x in own.items() if x is not None}}

        # The other members know nothing of loss scaling: they would clip scaled gradients, and
        # remember an overflow.
        def through(members: Members, updates: PyTree, state: tuple) -> tuple[PyTree, tuple]:
            if not members:
                return updates, ()
            # optax.chain would hand no keyword to a MultiSteps, which is not of this class.
            extra = optax.GradientTransformationExtraArgs
            wrapped = (extra(m.init, m.update) if takes_keywords(m) else m for m in members)
            update = partial(optax.chain(*wrapped).update, **keywords)
            return updated(update, updates, state, params, options)

        def harmless(name: str, grad: Array) -> Array:
            """An unused gradient is in no check, so it must not spoil the others through a norm."""
            grad, flag = options.unscaled(grad), used.get(name, False)
            if flag is True or not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
                return grad
            return jnp.where(jnp.isfinite(grad) | flag, grad, 0)

        first, middle, last = self._split(state)
        core, inner, used, given = self.core, options, self.used(params, options), flatten(grads)
        # If the rule is inside an earlier member, that one gets its options.
        elsewhere = isinstance(core, Optax) and holds_rule(first)
        if elsewhere:
            core, inner = replace(core, hyperparams=None), replace(inner, active=None)
        if self.before:
            grads, first = through(self.before, map_named(harmless, grads), first)
            inner = replace(inner, grad_scale=None, norm=None)
        if self.after or elsewhere:
            updates, middle = core.step(grads, params, middle, replace(inner, emits_updates=True))
            updates, last = through(self.after, updates, last)
            results = finished(updates, params, {n: used[n] for n in given if n in used}, options)
        else:
            results, middle = core.step(grads, params, middle, inner)
        return results, (*first, middle, *last)

    def tables(self) -> list[Table]:
        size = len(self.before) + 1 + len(self.after)
        return [
            t._replace(caption=f"{t.caption}, in a chain of {size}") for t in self.core.tables()
        ]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        first, middle, last = self._split(state)
        saved = self.core.dump(middle, params)
        if group := next((group for group in saved["param_groups"] if group["params"]), None):
            # A chain within this one has left the leaves of its own members there.
            group["chain"] = {**group.get("chain", {}), **flatten({self._depth: first + last})}
        return saved

    def restore(self, saved: Saved, params: PyTree) -> tuple:
        like = {self._depth: tuple(initial(m.init, params) for m in self.before + self.after)}
        leaves = {
            name: leaf
            for group in saved.groups
            for name, leaf in group.get("chain", {}).items()
            if name.startswith(f"{self._depth}.")
        }
        whole = bool(saved.groups) and not saved.is_carried
        others, at = filled("this chain", like, leaves, whole=whole)[self._depth], len(self.before)
        return *others[:at], self.core.restore(saved, params), *others[at:]

    def changed_settings(self, saved: Saved, params: Leaves) -> list[str]:
        return self.core.changed_settings(saved, params)

    @property
    def has_groups(self) -> bool:
        return self.core.has_groups

    def param_groups(self, params: Leaves) -> list[ParamGroup]:
        return self.core.param_groups(params)

    def completed(self, group: ParamGroup, params: Leaves) -> ParamGroup:
        return self.core.completed(group, params)

    def regrouped(self, groups: list[ParamGroup], params: Leaves) -> Optimizer:
        return replace(self, core=self.core.regrouped(groups, params))

    def adopting(self, saved: Saved, params: Leaves) -> tuple[Optimizer, list[ParamGroup]]:
        core, groups = self.core.adopting(saved, params)
        return replace(self, core=core), groups


def _nesting(optimizer: Optimizer) -> int:
    if isinstance(optimizer, Chained):
        return 1 + _nesting(optimizer.core)
    return max(map(_nesting, getattr(optimizer, "members", ())), default=0)
