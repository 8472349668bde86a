"""The object that `adamw` and `adamax` return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optax
from jax import Array

from fnopt._common.names import PyTree, listing, map_named
from fnopt.optim import _display, _state, _state_dict, _steps
from fnopt.optim._advance import OPTIONS, prepare
from fnopt.optim._groups import assign
from fnopt.optim._saved import Names
from fnopt.optim._settings import Settings


# `init` and `update` are the two fields of optax's NamedTuple. As dataclasses, they
# make transforms with equal settings equal, so that jit does not compile them twice.
@dataclass(frozen=True)
class _Init:
    settings: Settings

    def __call__(self, params: PyTree) -> Any:
        return _state.init(self.settings.layout(), params)


@dataclass(frozen=True)
class _Update:
    settings: Settings

    def __call__(self, updates: PyTree, state: Any, params: PyTree = None, **options: Any) -> Any:
        call = "update(grads, state, params)"
        _state.check_type(self.settings.rule, state, call)
        if params is None:
            raise ValueError(f"{self.settings.rule.name} needs the parameters: call {call}.")
        # optax.chain sends every keyword to every member.
        options = {key: value for key, value in options.items() if key in OPTIONS}
        return _steps.step(
            *prepare(self.settings, **options), updates, params, state, emits_updates=True
        )


class Transform(optax.GradientTransformationExtraArgs):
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

    @property
    def _settings(self) -> Settings:
        return self.update.settings

    def step(self, grads: PyTree, params: PyTree, state: Any, **options: Any) -> tuple[PyTree, Any]:
        """Returns the new `params` and `state`, in one pass over memory.

        Donate both to work in place, and return them in this order: JAX pairs donated
        buffers with results by position. A gradient of `None` skips its parameter.
        """
        _state.check_type(self._settings.rule, state, "step(grads, params, state)")
        return _steps.step(
            *prepare(self._settings, **known(options)), grads, params, state, emits_updates=False
        )

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: Any, **options: Any
    ) -> tuple[Array, Any]:
        """Steps one parameter, and returns it with the new state.

        It leaves `state.count` alone, and reads schedules at the parameter's own count.
        """
        _state.check_type(self._settings.rule, state, "step_param(name, grad, param, state)")
        layout, controls = prepare(self._settings, **known(options))
        found = _state.moments_by_name(state)
        controls = _steps.for_one(controls, name, state.exp_avg)
        grad, array = _steps.unboxed(name, grad), _steps.unboxed(name, param)
        group = assign(layout.groups, {name: array}, whole=False).get(name)
        if group is not None and name not in found:
            raise ValueError(f"No parameter is named {name!r}. The state has {listing(found)}.")
        if group is None or grad is None:
            return param, state
        moments = _state.checked_moments(layout, group, name, array, found[name])
        # Only this parameter's moments enter the compiled call, which would copy the others.
        progress = _state.Progress(state.count, state.steps, {(name,): moments})
        row = list(found).index(name)
        array, progress = _steps.step_one(layout, controls, name, group, row, grad, array, progress)
        return map_named(lambda *_: array, param), _state.from_progress(progress, state)

    def state_dict(self, state: Any, params: PyTree = None) -> dict[str, Any]:
        """Returns `{"state": ..., "param_groups": ...}` as PyTorch has it, keyed by name.

        It holds the state's own arrays, so donating `state` invalidates them. Pass
        `params` if a group's predicate looks at dtypes, which moments need not share.
        """
        _state.check_type(self._settings.rule, state, "state_dict(state)")
        return _state_dict.dump(self._settings, state, params)

    def load_state_dict(
        self, saved: Mapping[str, Any], params: PyTree, *, names: Names = None
    ) -> Any:
        """Returns the state that a state dict describes, in new buffers placed like `params`.

        A transform cannot change its settings, so this warns where a saved constant
        differs. `fnopt.from_state_dict` adopts them.

        Args:
            saved: A state dict of fnopt or of PyTorch.
            params: The parameters that it belongs to.
            names: The parameter's name for each saved key: a mapping, or a list in
                the order of the saved groups. Integer keys need this or `param_names`.
        """
        return _state_dict.load(self._settings, saved, params, names)

    def __repr__(self) -> str:
        settings = self._settings
        values = dict(settings.defaults) | settings.shared()
        values |= {"groups": list(settings.groups)} if settings.groups else {}
        values |= {} if settings.fused is None else {"fused": settings.fused}
        return f"{settings.rule.name}({', '.join(f'{k}={v!r}' for k, v in values.items())})"

    def _repr_html_(self) -> str:
        return _display.table(self._settings).html()


def transform(settings: Settings) -> Transform:
    return Transform(_Init(settings), _Update(settings))


def known(options: dict[str, Any]) -> dict[str, Any]:
    """Returns `options` if a step knows them all."""
    if unknown := options.keys() - set(OPTIONS):
        raise TypeError(f"A step has no option {listing(unknown)}. It takes {', '.join(OPTIONS)}.")
    return options
