"""One of fnopt's rules as an `Optimizer`."""

from dataclasses import dataclass, replace

import jax

from fnopt._common.errors import warn
from fnopt._common.names import PyTree, listing, map_named
from fnopt._common.tables import Table
from fnopt.optim import state_dict
from fnopt.optim.rules import HYPERPARAMETERS, State, Values
from fnopt.optim.state_dict import ParamGroup, Saved, StateDict
from fnopt.optim.step import (
    SHARED,
    Exactly,
    FlatState,
    Group,
    Leaves,
    Options,
    RuleStep,
    Settings,
    assign,
    mirrored,
    moments_by_name,
    unboxed,
)
from fnopt.optim.transforms._optimizer import Optimizer

# A param group may carry keys of the user's own, such as a label. These would only seem to work,
# unless they are hyperparameters of its rule.
MISTAKEN = {"learning_rate", "b1", "b2", "betas", "eps", "amsgrad", "maximize", "frozen", *SHARED}

_step_one = jax.jit(RuleStep.step_one, static_argnames=("name", "group", "row"), inline=True)


@dataclass(frozen=True)
class RuleOptimizer(Optimizer):
    settings: Settings

    def init(self, params: PyTree) -> State:
        return self.settings.structure().init(params)

    def check_state(self, state: PyTree, call: str) -> None:
        self.settings.rule.check_state(state, call)

    def stepper(self, hyperparams: Values | None = None) -> RuleStep:
        return RuleStep.of(self.settings, hyperparams)

    def step_param(
        self,
        name: str,
        grad: PyTree,
        param: PyTree,
        state: State,
        hyperparams: Values | None,
        options: Options,
    ) -> tuple[PyTree, ...]:
        step, found = self.stepper(hyperparams), moments_by_name(state)
        options = options.only_flag_of(name, getattr(state, self.settings.rule.slots[0]))
        grad, array = unboxed(name, grad), unboxed(name, param)
        group_of = assign(step.structure.groups, {name: array}, whole=False)
        if group_of and name not in (known := mirrored(state)):
            raise ValueError(f"No parameter is named {name!r}. The state has {listing(known)}.")
        if not group_of or grad is None:
            return param, state, *options.report_of_nothing()
        # Only this parameter's moments enter the compiled call, which would copy the others.
        flat = FlatState.of(step.structure, state, group_of, {name: array}, whole=False)
        row = list(found).index(name) if name in found else None
        array, flat, *metrics = _step_one(
            step, name, group_of[name], row, grad, array, flat, options
        )
        return map_named(lambda *_: array, param), flat.into(state), *metrics

    def tables(self) -> list[Table]:
        return [self.settings.table()]

    def dump(self, state: State, params: PyTree) -> StateDict:
        return state_dict.dump(self.settings, state, params)

    def restore(self, saved: Saved, params: PyTree) -> State:
        rule = self.settings.rule
        if saved.is_carried:
            saved = saved._replace(entries={n: rule.carried(e) for n, e in saved.entries.items()})
        else:
            saved.check(rule)
        return state_dict.restore(self.settings.structure(), saved, params)

    def changed_settings(self, saved: Saved, params: Leaves) -> list[str]:
        return state_dict.changed_settings(self.settings, saved, params)

    @property
    def has_groups(self) -> bool:
        return bool(self.settings.groups)

    def param_groups(self, params: Leaves) -> list[ParamGroup]:
        group_of = assign(self.settings.groups, params, whole=True)
        groups = [
            {"params": [name for name in params if group_of.get(name) == i], **values}
            for i, values in enumerate(self.settings.resolve())
        ]
        return [group for group in groups if group["params"]]

    def completed(self, group: ParamGroup, _params: Leaves) -> ParamGroup:
        rule = self.settings.rule
        if idle := group.keys() & HYPERPARAMETERS.keys() - MISTAKEN - rule.hyperparameters.keys():
            warn(f"{rule.name} has no {listing(idle)}, so that does nothing in a group.")
        return {"params": group["params"], **dict(self.settings.defaults), **group}

    def regrouped(self, groups: list[ParamGroup], params: Leaves) -> "RuleOptimizer":
        rule, converted = self.settings.rule, []
        for group in groups:
            if mistaken := group.keys() & MISTAKEN - rule.hyperparameters.keys():
                raise ValueError(
                    f"A param group of {rule.name} cannot set {listing(mistaken)}. "
                    f"It can set {', '.join(rule.hyperparameters)}."
                )
            values = {key: group[key] for key in rule.hyperparameters if key in group}
            converted.append(Group(Exactly(group["params"]), **values))
        unlisted = set(params).difference(*(group["params"] for group in groups))
        frozen = Group(Exactly(unlisted), frozen=True)
        return RuleOptimizer(replace(self.settings, groups=(*converted, frozen)))

    def adopting(self, saved: Saved, _params: Leaves) -> tuple[Optimizer, list[ParamGroup]]:
        saved.check(rule := self.settings.rule)
        settings = Settings.checked(rule, **{**self.settings.arguments(), **saved.shared()})
        return RuleOptimizer(settings), list(
            map(dict.__or__, saved.groups, saved.hyperparameters(rule))
        )
