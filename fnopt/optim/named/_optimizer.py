"""A stateful optimizer in PyTorch's style, as a shell around the pure step."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table
from fnopt.optim import state_dict
from fnopt.optim.backends import kernel_status
from fnopt.optim.named import _param_groups
from fnopt.optim.rules import State, Values
from fnopt.optim.state_dict import Names, ParamGroup, Saved, StateDict, read
from fnopt.optim.step import FlatState, Options, RuleStep, Settings, Structure, as_arrays, unboxed
from fnopt.optim.transforms import Transform, adamw, transform

T = TypeVar("T")


class _Held(NamedTuple):
    """All that a call can change, apart from the param groups, so that one assignment does it."""

    base: Settings  # Its groups play no part.
    structure: Structure
    group_of: dict[str, int]
    params: PyTree
    state: FlatState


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
        >>> import jax, jax.numpy as jnp
        >>> opt = NamedOptimizer({"w": jnp.ones(())}, adamw, lr=0.1, weight_decay=0)
        >>> loss = opt.step(closure=jax.value_and_grad(lambda params: params["w"] ** 2))
        >>> float(loss), round(float(opt.params["w"]), 4)
        (1.0, 0.9)
    """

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
        _param_groups.to_settings(groups, base, flat).structure().trained(flat)

        self._names, self.param_groups = dict.fromkeys(flat), groups
        params = jax.tree.map(jnp.array, as_arrays(params))
        self._held = _restored(groups, base, Saved({}, [], 0), params)
        if param_groups is not None:
            state_dict.warn("Only the parameters listed in param_groups will be optimized.")

    @property
    def params(self) -> PyTree:
        """The current parameters, in the structure that was given."""
        return jax.tree.map(lambda leaf: leaf, self._held.params)

    @property
    def state(self) -> State:
        """The current `AdamWState` or `AdamaxState`."""
        like = jax.eval_shape(self._held.structure.init, self._held.params)
        return self._held.state.unpacked().into(like)

    def step(
        self,
        grads: PyTree = None,
        *,
        closure: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
        **options: Any,
    ) -> PyTree:
        """Takes one step, on `grads` or on those from `closure(params) -> (loss, grads)`.

        The options are `active`, `grad_scale` and `found_inf`. Returns the closure's loss.
        """
        if (grads is None) == (closure is None) or (
            callable(grads) and jax.tree_util.all_leaves([grads])
        ):
            raise TypeError("Call either step(grads) or step(closure=f).")
        loss, grads = (None, grads) if closure is None else closure(self.params)
        step, own = self._prepare(options)
        held, (step, own, grads) = self._held, self._unaliased((step, own, grads))

        def keep(result: tuple[PyTree, FlatState]) -> None:
            _refuse_tracers([result[1].count])
            self._held = held._replace(params=result[0], state=result[1])

        _uninterrupted(partial(_step, step, grads, held.params, held.state, own), keep)
        return loss

    def step_param(self, name: str, grad: Array | None, **options: Any) -> None:
        """Steps one parameter. Schedules are read at that parameter's own count."""
        step, own = self._prepare(options)
        if name not in self._names:
            raise ValueError(
                f"No parameter is named {name!r}. The names are {listing(self._names)}."
            )
        held, own = self._held, own.only_flag_of(name, self._held.params)
        step, own, grad = self._unaliased((step, own, unboxed(name, grad)))
        if grad is None or name not in held.group_of:
            return
        moments, param = held.state.moments, flatten(held.params)[name]
        state = held.state._replace(moments={k: m for k, m in moments.items() if name in k})
        rows = held.structure.counted(held.group_of)
        where = name, held.group_of[name], rows.index(name) if name in rows else None

        def keep(result: tuple[Array, FlatState]) -> None:
            param, state = result
            _refuse_tracers([param])
            self._held = held._replace(
                params=map_named(lambda key, old: param if key == name else old, held.params),
                state=state._replace(moments=moments | state.moments),
            )

        _uninterrupted(partial(_step_param, step, *where, grad, param, state, own), keep)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Starts to optimize more of the parameters, from their step 0."""
        group = _param_groups.completed(param_group, self._held.base, flatten(self._held.params))
        groups = [*self.param_groups, group]
        self._adopt(self._regrouped(groups)[1], groups, groups)

    def state_dict(self) -> StateDict:
        """Returns a copy of the state and the groups, in PyTorch's shape and keyed by name."""
        settings, self._held = self._regrouped(self.param_groups)
        groups = [
            state_dict.describe_group(settings, group | values, int(self._held.state.count))
            for group, values in zip(self.param_groups, settings.resolve(), strict=False)
        ]
        saved = state_dict.entries(jax.tree.map(jnp.copy, self.state))
        return {"state": saved, "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Values, *, names: Names = None) -> None:
        """Adopts the saved moments, counts and hyperparameters, matched by name in any order.

        A schedule stays, and continues from the saved count. A group is split if its
        parameters were saved in several. For `names`, see `fnopt.from_state_dict`.
        """
        saved, base = read(state_dict, self._names, names), self._held.base
        saved.check(base.rule)
        adopted = _param_groups.adopt(self.param_groups, saved, base.rule)
        split_off = [part for parts in adopted for part in parts[1:]]
        groups = [parts[0] for parts in adopted] + split_off
        base = Settings.checked(base.rule, **{**base.arguments(), **saved.shared()})
        held = _restored(groups, base, saved, self._held.params)
        self._adopt(held, [*self.param_groups, *split_off], groups)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def __getstate__(self) -> Values:
        state = {"entries": state_dict.entries(self.state), "count": int(self._held.state.count)}
        own = {"tx": transform(self._held.base), "params": self.params, "state": state}
        return {
            key: value for key, value in vars(self).items() if key not in ("_held", "_names")
        } | {"_pickled": own}

    def __setstate__(self, attributes: Values) -> None:
        vars(self).update(attributes)
        own = vars(self).pop("_pickled")
        self._names = dict.fromkeys(flatten(own["params"]))
        self._held = _carried(self.param_groups, own["tx"]._settings, own["params"], **own["state"])

    def _table(self) -> Table:
        table = _param_groups.to_settings(self.param_groups, self._held.base, self._names).table()
        return table._replace(caption=f"{table.caption}, at step {int(self._held.state.count)}")

    def _prepare(self, options: Values) -> tuple[RuleStep, Options]:
        if "hyperparams" in options:
            raise TypeError("NamedOptimizer takes no hyperparams=. Edit its param_groups.")
        settings, self._held = self._regrouped(self.param_groups)
        return RuleStep.of(settings), Options.of(options)

    def _regrouped(self, groups: list[ParamGroup]) -> tuple[Settings, _Held]:
        """Returns the settings for `groups`, and a state that has their members and slots."""
        held = self._held
        settings = _param_groups.to_settings(groups, held.base, self._names)
        old, new = held.structure, settings.structure()
        if (old.groups, old.variants) != (new.groups, new.variants):
            held = _carried(
                groups,
                held.base,
                held.params,
                state_dict.entries(self.state),
                int(held.state.count),
            )
        return settings, held

    def _adopt(self, held: _Held, groups: list[ParamGroup], values: list[ParamGroup]) -> None:
        def keep(_: object) -> None:
            # Callers may hold the dicts and the list, as PyTorch's schedulers do.
            self._held, self.param_groups[:] = held, groups
            for group, own in zip(groups, values, strict=True):
                group.update(own)

        _uninterrupted(tuple, keep)

    def _unaliased(self, inputs: PyTree) -> PyTree:
        """Copies any input that is one of the buffers which the step is about to donate."""
        leaves = jax.tree.leaves(inputs)
        _refuse_tracers(leaves)
        own = set(map(id, jax.tree.leaves((self._held.params, self._held.state))))
        if own.isdisjoint(map(id, leaves)):
            return inputs
        return jax.tree.map(lambda leaf: jnp.copy(leaf) if id(leaf) in own else leaf, inputs)


def _restored(groups: list[ParamGroup], base: Settings, saved: Saved, params: PyTree) -> _Held:
    _param_groups.check_names(groups, flat := flatten(params))
    structure = _param_groups.to_settings(groups, base, flat).structure()
    group_of = structure.trained(flat)
    state = FlatState.of(
        structure, state_dict.restore(structure, saved, params), group_of, flat, whole=True
    )
    if base.fused is not False and base.rule.name in kernel_status().rules:
        state = state.packed(flat)
    return _Held(base, structure, group_of, params, state)


def _carried(
    groups: list[ParamGroup], base: Settings, params: PyTree, entries: Values, count: int
) -> _Held:
    """Takes the state from before an edit of the groups over to them."""
    listed = {name for group in groups for name in group["params"]}
    kept = {name: base.rule.carried(entry) for name, entry in entries.items() if name in listed}
    return _restored(groups, base, Saved(kept, [], count), params)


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


def _refuse_tracers(leaves: list[object]) -> None:
    """Checks a step's inputs, and a result too: under jit that is traced even if no input is."""
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError("NamedOptimizer has state, so it cannot step under jit. Use tx.step.")


_step = jax.jit(RuleStep.step, donate_argnames=("params", "state"))
_step_param = jax.jit(
    RuleStep.step_one, static_argnames=("name", "group", "row"), donate_argnames=("param", "state")
)
