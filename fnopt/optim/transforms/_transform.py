"""The object that a rule's function returns."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import jax
import optax
from jax import Array

from fnopt._common.names import PyTree, listing, map_named
from fnopt.optim import state_dict
from fnopt.optim.rules import State, Values
from fnopt.optim.state_dict import Names, StateDict
from fnopt.optim.step import (
    OPTIONS,
    FlatState,
    Options,
    RuleStep,
    Settings,
    assign,
    mirrored,
    moments_by_name,
    unboxed,
)

S = TypeVar("S", bound=State)


# `init` and `update` are the two fields of optax's NamedTuple. As dataclasses, they
# make transforms with equal settings equal, so that jit does not compile them twice.
@dataclass(frozen=True)
class _Init:
    settings: Settings

    def __call__(self, params: PyTree) -> State:
        return self.settings.structure().init(params)

    def __reduce__(self) -> tuple:
        return getattr, (transform(self.settings), "init")


@dataclass(frozen=True)
class _Update:
    settings: Settings

    def __call__(
        self, updates: PyTree, state: State, params: PyTree = None, **options: Any
    ) -> PyTree:
        call = "update(grads, state, params)"
        self.settings.rule.check_state(state, call)
        if params is None:
            raise ValueError(f"{self.settings.rule.name} needs the parameters: call {call}.")
        # optax.chain sends every keyword to every member.
        options = {key: value for key, value in options.items() if key in OPTIONS}
        step = RuleStep.of(self.settings, options.pop("hyperparams", None))
        return step.step(updates, params, state, Options(**options, emits_updates=True))

    def __reduce__(self) -> tuple:
        return getattr, (transform(self.settings), "update")


class Transform(optax.GradientTransformationExtraArgs, Generic[S]):
    """An optax transformation that can also step in one pass, and has state dicts.

    `step`, `step_param` and `update` take these keywords, all of which may be traced:

    - `active`: Booleans, as a tree or by name. `False` skips a parameter as a `None`
      gradient does. A parameter that is not mentioned is active.
    - `hyperparams`: Replaces defaults for this call, as in `{"lr": 0.1}`. A group's
      own value still wins.
    - `grad_scale`: Divides the gradients, before any clipping.
    - `found_inf`: If it is true, nothing changes, not even the counts.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def init(self, params: PyTree) -> S: ...
        def update(
            self, updates: PyTree, state: S, params: PyTree = None, **options: Any
        ) -> tuple[PyTree, S]: ...

    @property
    def _settings(self) -> Settings:
        return self[1].settings

    def step(self, grads: PyTree, params: PyTree, state: S, **options: Any) -> tuple[PyTree, S]:
        """Returns the new `params` and `state`, in one pass over memory.

        Donate both to work in place, and return them in this order: JAX pairs donated
        buffers with results by position. A gradient of `None` skips its parameter.
        """
        self._settings.rule.check_state(state, "step(grads, params, state)")
        step = RuleStep.of(self._settings, options.pop("hyperparams", None))
        return step.step(grads, params, state, Options.of(options))

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: S, **options: Any
    ) -> tuple[Array, S]:
        """Steps one parameter, and returns it with the new state.

        It leaves `state.count` alone, and reads schedules at the parameter's own count.
        """
        self._settings.rule.check_state(state, "step_param(name, grad, param, state)")
        step = RuleStep.of(self._settings, options.pop("hyperparams", None))
        mirror = getattr(state, self._settings.rule.slots[0])
        own, found = Options.of(options).only_flag_of(name, mirror), moments_by_name(state)
        grad, array = unboxed(name, grad), unboxed(name, param)
        group_of = assign(step.structure.groups, {name: array}, whole=False)
        if group_of and name not in (known := mirrored(state)):
            raise ValueError(f"No parameter is named {name!r}. The state has {listing(known)}.")
        if not group_of or grad is None:
            return param, state
        # Only this parameter's moments enter the compiled call, which would copy the others.
        flat = FlatState.of(step.structure, state, group_of, {name: array}, whole=False)
        row = list(found).index(name) if name in found else None
        array, flat = _step_one(step, name, group_of[name], row, grad, array, flat, own)
        return map_named(lambda *_: array, param), flat.into(state)

    def state_dict(self, state: S, params: PyTree = None) -> StateDict:
        """Returns `{"state": ..., "param_groups": ...}` as PyTorch has it, keyed by name.

        It holds the state's own arrays, so donating `state` invalidates them. Pass
        `params` if a group's predicate looks at dtypes, which moments need not share.
        """
        self._settings.rule.check_state(state, "state_dict(state)")
        return state_dict.dump(self._settings, state, params)

    def load_state_dict(self, saved: Values, params: PyTree, *, names: Names = None) -> S:
        """Returns the state that a state dict describes, in new buffers placed like `params`.

        A transform cannot change its settings, so this warns where a saved constant
        differs. `fnopt.from_state_dict` adopts them.

        Args:
            saved: A state dict of fnopt or of PyTorch.
            params: The parameters that it belongs to.
            names: The parameter's name for each saved key: a mapping, or a list in
                the order of the saved groups. Integer keys need this or `param_names`.
        """
        return cast(S, state_dict.load(self._settings, saved, params, names))

    def __repr__(self) -> str:
        arguments = (f"{key}={value!r}" for key, value in self._settings.arguments().items())
        return f"{self._settings.rule.name}({', '.join(arguments)})"

    def _repr_html_(self) -> str:
        return self._settings.table().html()

    def __reduce__(self) -> tuple:
        return partial(function_of(self._settings.rule.name), **self._settings.arguments()), ()


_step_one = jax.jit(RuleStep.step_one, static_argnames=("name", "group", "row"), inline=True)


def transform(settings: Settings) -> Transform:
    return Transform(_Init(settings), _Update(settings))


def function_of(rule: str) -> Callable[..., Transform]:
    """The public function for a rule. Those import this module, so it is looked up late."""
    return getattr(importlib.import_module("fnopt.optim"), rule)
