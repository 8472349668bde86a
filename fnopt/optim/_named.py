"""A stateful optimizer in PyTorch's style, as a shell around the pure step."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table
from fnopt.optim import (
    _display,
    _kernel,
    _packing,
    _param_groups,
    _saved,
    _state,
    _state_dict,
    _steps,
)
from fnopt.optim._adamw import adamw
from fnopt.optim._advance import Controls, prepare
from fnopt.optim._param_groups import ParamGroup
from fnopt.optim._saved import Names, Saved
from fnopt.optim._settings import Layout, Settings
from fnopt.optim._state import Progress
from fnopt.optim._transform import Transform, known

T = TypeVar("T")


class NamedOptimizer:
    """Holds parameters and their optimizer state, and steps them in place.

    It works on its own copy of `params`. An array read from `params` or `state`
    lives until the next step; use `jnp.copy` to keep one longer.

    Args:
        params: Any pytree of arrays, or `(name, array)` pairs.
        optimizer: `fnopt.adamw` or `fnopt.adamax`.
        param_groups: Dicts with the key "params", a list of names or patterns, and
            any hyperparameters. Only the listed parameters are optimized.
        allow_empty: Accept that there is nothing to optimize yet.
        **hyperparameters: The arguments of `optimizer`.

    Attributes:
        param_groups: One dict for each group. An edit holds from the next step on,
            and a changed number causes no compile.

    Example:
        >>> opt = NamedOptimizer({"w": jnp.ones(())}, adamw, lr=0.1, weight_decay=0)
        >>> loss = opt.step(closure=jax.value_and_grad(lambda params: params["w"] ** 2))
        >>> float(loss), round(float(opt.params["w"]), 4)
        (1.0, 0.9)
    """

    _base: Settings
    _layout: Layout
    _group_of: dict[str, int]
    _progress: Progress

    def __init__(
        self,
        params: PyTree,
        optimizer: Callable[..., Transform] = adamw,
        param_groups: Iterable[ParamGroup] | None = None,
        allow_empty: bool = False,
        **hyperparameters: Any,
    ) -> None:
        tx = None if isinstance(optimizer, tuple) else optimizer(**hyperparameters)
        if not isinstance(tx, Transform):
            raise TypeError(
                f"optimizer must be the function fnopt.adamw or fnopt.adamax, not {optimizer!r}."
            )
        params = _param_groups.as_tree(params)
        base, flat = tx._settings, flatten(params)
        if param_groups is None:
            groups = _param_groups.from_settings(base, flat)
        elif base.groups:
            raise ValueError("Give either groups= or param_groups=, not both.")
        else:
            groups = [_param_groups.completed(group, base, flat) for group in param_groups]
        if not allow_empty and not any(group["params"] for group in groups):
            raise ValueError("The parameter list is empty. Pass allow_empty=True if that is meant.")
        _param_groups.check_names(groups, flat)
        _state.trained(_param_groups.to_settings(groups, base, flat).layout(), flat)

        self._params = jax.tree.map(jnp.array, _steps.as_arrays(params))
        self._names = dict.fromkeys(flat)
        vars(self).update(self._restored(groups, base, Saved({}, [], 0)))
        self.param_groups = groups
        if param_groups is not None:
            warnings.warn(
                "Only the parameters listed in param_groups will be optimized.", stacklevel=2
            )

    @property
    def params(self) -> PyTree:
        """The current parameters, in the structure that was given."""
        return jax.tree.map(lambda leaf: leaf, self._params)

    @property
    def state(self) -> Any:
        """The current `AdamWState` or `AdamaxState`."""
        like = jax.eval_shape(partial(_state.init, self._layout), self._params)
        return _state.from_progress(_packing.unpack(self._progress), like)

    def step(
        self,
        grads: PyTree = None,
        *,
        closure: Callable[[PyTree], tuple[Any, PyTree]] | None = None,
        **options: Any,
    ) -> Any:
        """Takes one step, on `grads` or on those from `closure(params) -> (loss, grads)`.

        The options are `active`, `grad_scale` and `found_inf`. Returns the closure's loss.
        """
        if (grads is None) == (closure is None) or (
            callable(grads) and jax.tree_util.all_leaves([grads])
        ):
            raise TypeError("Call either step(grads) or step(closure=f).")
        loss, grads = (None, grads) if closure is None else closure(self.params)
        layout, controls = self._prepare(options)
        controls, grads = self._unaliased((controls, grads))

        def keep(result: tuple[PyTree, Progress]) -> None:
            _refuse_tracers([result[1].count])
            self._params, self._progress = result

        _uninterrupted(partial(_step, layout, controls, grads, self._params, self._progress), keep)
        return loss

    def step_param(self, name: str, grad: Array | None, **options: Any) -> None:
        """Steps one parameter. Schedules are read at that parameter's own count."""
        layout, controls = self._prepare(options)
        if name not in self._names:
            raise ValueError(
                f"No parameter is named {name!r}. The names are {listing(self._names)}."
            )
        controls, grad = self._unaliased(
            (_steps.for_one(controls, name, self._params), _steps.unboxed(name, grad))
        )
        if grad is None or name not in self._group_of:
            return
        count, steps, moments = self._progress
        members = next(members for members in moments if name in members)
        run = partial(
            _step_param,
            layout,
            controls,
            name,
            self._group_of[name],
            list(self._group_of).index(name),
            grad,
            flatten(self._params)[name],
            Progress(count, steps, {members: moments[members]}),
        )

        def keep(result: tuple[Array, Progress]) -> None:
            param, own = result
            _refuse_tracers([param])
            self._params = map_named(lambda key, old: param if key == name else old, self._params)
            self._progress = own._replace(moments=moments | own.moments)

        _uninterrupted(run, keep)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Starts to optimize more of the parameters, from their step 0."""
        group = _param_groups.completed(param_group, self._base, flatten(self._params))
        groups = [*self.param_groups, group]
        self._adopt(self._regrouped(groups)[1], groups, groups)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state and the groups, in PyTorch's shape and keyed by name."""
        settings = self._follow()
        count = int(self._progress.count)
        groups = [
            _state_dict.describe_group(settings, group | values, count)
            for group, values in zip(self.param_groups, settings.resolve(), strict=False)
        ]
        entries = _state_dict.entries(jax.tree.map(jnp.copy, self.state))
        return {"state": entries, "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any], *, names: Names = None) -> None:
        """Adopts the saved moments, counts and hyperparameters, matched by name in any order.

        A schedule stays, and continues from the saved count. A group is split if its
        parameters were saved in several. For `names`, see `fnopt.from_state_dict`.
        """
        saved = _saved.read(state_dict, self._names, names)
        _saved.check_algorithm(saved, self._base.rule)
        self._follow()
        adopted = _param_groups.adopt(self.param_groups, saved, self._base.rule)
        split_off = [part for parts in adopted for part in parts[1:]]
        groups = [parts[0] for parts in adopted] + split_off
        attributes = self._restored(groups, self._base.sharing(saved.shared()), saved)
        self._adopt(attributes, [*self.param_groups, *split_off], groups)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        table = _display.table(
            _param_groups.to_settings(self.param_groups, self._base, self._names)
        )
        return table._replace(caption=f"{table.caption}, at step {int(self._progress.count)}")

    def _prepare(self, options: dict[str, Any]) -> tuple[Layout, Controls]:
        if "hyperparams" in known(options):
            raise TypeError("NamedOptimizer takes no hyperparams=. Edit its param_groups.")
        return prepare(self._follow(), **options)

    def _follow(self) -> Settings:
        settings, attributes = self._regrouped(self.param_groups)
        vars(self).update(attributes)
        return settings

    def _adopt(
        self, attributes: dict[str, Any], groups: list[ParamGroup], values: list[ParamGroup]
    ) -> None:
        def keep(_: object) -> None:
            vars(self).update(attributes)
            # Callers may hold the dicts and the list, as PyTorch's schedulers do.
            self.param_groups[:] = groups
            for group, own in zip(groups, values, strict=True):
                group.update(own)

        _uninterrupted(tuple, keep)

    def _regrouped(self, groups: list[ParamGroup]) -> tuple[Settings, dict[str, Any]]:
        """Returns the settings for `groups`, and new attributes if their members changed."""
        settings = _param_groups.to_settings(groups, self._base, self._names)
        layout = settings.layout()
        if (layout.groups, layout.amsgrad) != (self._layout.groups, self._layout.amsgrad):
            listed = {name for group in groups for name in group["params"]}
            entries = {
                # Where amsgrad is switched on, the maximum starts from the current value.
                name: {"max_exp_avg_sq": entry.get("exp_avg_sq"), **entry}
                for name, entry in _state_dict.entries(self.state).items()
                if name in listed
            }
            saved = Saved(entries, [], int(self._progress.count))
            return settings, self._restored(groups, self._base, saved)
        return settings, {}

    def _restored(self, groups: list[ParamGroup], base: Settings, saved: Saved) -> dict[str, Any]:
        """The attributes that hold the state in `saved`."""
        flat = flatten(self._params)
        _param_groups.check_names(groups, flat)
        layout = _param_groups.to_settings(groups, base, flat).layout()
        group_of = _state.trained(layout, flat)
        state = _state_dict.restore(layout, saved, self._params)
        progress = _state.to_progress(layout, state, group_of, flat)
        if base.fused is not False and _kernel.instruction_sets():
            progress = _packing.pack(progress, flat)
        return {"_base": base, "_layout": layout, "_group_of": group_of, "_progress": progress}

    def _unaliased(self, inputs: PyTree) -> PyTree:
        """Copies any input that is one of the buffers which the step is about to donate."""
        leaves = jax.tree.leaves(inputs)
        _refuse_tracers(leaves)
        own = set(map(id, jax.tree.leaves((self._params, self._progress))))
        if own.isdisjoint(map(id, leaves)):
            return inputs
        return jax.tree.map(lambda leaf: jnp.copy(leaf) if id(leaf) in own else leaf, inputs)


def _uninterrupted(run: Callable[[], T], keep: Callable[[T], None]) -> None:
    """Calls `keep(run())`, which no Ctrl-C can cut short once `run` has donated the old arrays.

    `keep` must be safe to repeat, since a debugger can raise where no signal can.
    """
    results: list[T] = []
    with deferred_signals():
        try:
            results.append(run())
            keep(results[0])
        except KeyboardInterrupt:
            for result in results:
                keep(result)
            raise


def _refuse_tracers(leaves: list[Any]) -> None:
    """Checks a step's inputs, and a result too: under jit that is traced even if no input is."""
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError("NamedOptimizer has state, so it cannot step under jit. Use tx.step.")


_step = jax.jit(
    _steps.advance_tree, static_argnames="layout", donate_argnames=("params", "progress")
)
_step_param = jax.jit(
    _steps.advance_one,
    static_argnames=("layout", "name", "group", "row"),
    donate_argnames=("param", "progress"),
)
