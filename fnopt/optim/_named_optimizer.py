"""A stateful optimizer in PyTorch's style, as a shell around the pure step."""

import copy
from collections import Counter
from collections.abc import Callable, ItemsView, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fnopt._common.errors import warn
from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table, Tabular
from fnopt.optim import _param_groups
from fnopt.optim._inputs import StepOptions, as_arrays
from fnopt.optim._optax import Optax
from fnopt.optim._optimizer import Metrics, Optimizer
from fnopt.optim._resume import check_nothing_dropped
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.factories import adamw
from fnopt.optim.hyperparameters import Values
from fnopt.optim.state_dict import Names, ParamGroup, SavedState, StateDict, read
from fnopt.optim.transforms import step_param, transformation_of

_step = jax.jit(Optimizer.step, donate_argnames=("params", "state"))


class _Held(NamedTuple):
    """All that a call can change, apart from the param groups, so that one assignment does it."""

    base: Optimizer  # The optimizer as it was given.
    optimizer: Optimizer  # That one with the param groups, as they were last seen.
    order: np.ndarray  # For each param group, its index in the state dict of `optimizer`.
    params: PyTree
    state: PyTree
    # The floats that optax has copied into the state: an index in `_optax_parts`, a key, a value.
    uneditable: list[tuple[int, str, float]]


class NamedOptimizer(Tabular):
    """Holds parameters and their optimizer state, and steps them in place.

    It works on its own copy of `params`. An array read from `params` or `state`
    lives until the next step; use `jnp.copy` to keep one longer.

    Args:
        params: Any pytree of arrays, or `(name, array)` pairs.
        optimizer: A function such as `fnopt.adamw` or `optax.lion`, or a finished
            transformation of either library. Each group has its own instance of optax's.
        param_groups: Dicts with the key "params", a list of names or patterns, and
            any hyperparameters. Only the listed parameters are optimized.
        allow_empty: Accept that there is nothing to optimize yet.
        **hyperparameters: The arguments of the function. `lr` is optax's `learning_rate`.

    Attributes:
        param_groups: One dict for each group. An edit holds from the next step on,
            and a changed float causes no compile.

    Example:
        >>> import fnopt, jax, jax.numpy as jnp
        >>> opt = NamedOptimizer({"w": jnp.ones(())}, fnopt.adamw, lr=0.1, weight_decay=0)
        >>> loss = opt.step(closure=jax.value_and_grad(lambda params: params["w"] ** 2))
        >>> float(loss), round(float(opt.params["w"]), 4)
        (1.0, 0.9)
    """

    def __init__(
        self,
        params: PyTree,
        optimizer: Callable | optax.GradientTransformation = adamw,
        param_groups: Iterable[ParamGroup] | None = None,
        allow_empty: bool = False,
        **hyperparameters: Any,
    ) -> None:
        base = _param_groups.base_optimizer(optimizer, hyperparameters)
        params = jax.tree.map(jnp.array, as_arrays(_as_tree(params)))
        leaves = flatten(params)
        if param_groups is None:
            groups = _param_groups.initial_groups(base, leaves)
        elif any(getattr(part, "groups", ()) for part, _ in base.parts(leaves)):
            raise ValueError("Give either groups= or param_groups=, not both.")
        else:
            groups = [_param_groups.complete(base, group, leaves) for group in param_groups]
        if not allow_empty and not any(group["params"] for group in groups):
            raise ValueError("The parameter list is empty. Pass allow_empty=True if that is meant.")

        self.param_groups = groups
        self._held = _restore(base, groups, SavedState.of({}, []), params)
        if param_groups is not None and sum(len(g["params"]) for g in groups) < len(leaves):
            warn("Only the parameters listed in param_groups will be optimized.")

    @property
    def params(self) -> PyTree:
        """The current parameters, in the structure that was given."""
        return jax.tree.map(lambda leaf: leaf, self._held.params)

    @property
    def state(self) -> PyTree:
        """The current state, such as an `AdamWState`.

        With several groups for an optax transformation, it is a tuple of one state for each.
        """
        return jax.tree.map(lambda leaf: leaf, self._held.state)

    def step(
        self,
        grads: PyTree = None,
        *,
        closure: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
        **options: Any,
    ) -> PyTree:
        """Takes one step, on `grads` or on those from `closure(params) -> (loss, grads)`.

        The options are those of `tx.step`, but for `hyperparams`. Returns the closure's loss,
        or with `metrics=True` the pair of that and the metrics.
        """
        if (grads is None) == (closure is None) or (
            callable(grads) and jax.tree_util.all_leaves([grads])
        ):
            raise TypeError("Call either step(grads) or step(closure=f).")
        loss, grads = (None, grads) if closure is None else closure(self.params)
        held = self._before_step(options)
        parsed = StepOptions.parse(options, held.base.takes_extras())
        optimizer, grads, parsed = _unaliased((held.optimizer, grads, parsed), held)
        with deferred_signals():  # The step donates the old arrays, so its results must be kept.
            params, state, *metrics = _step(optimizer, grads, held.params, held.state, parsed)
            self._keep(params, state)
        return (loss, metrics[0]._replace(lr=metrics[0].lr[held.order])) if metrics else loss

    def step_param(self, name: str, grad: Array | None, **options: Any) -> Metrics | None:
        """Steps one parameter. Schedules are read at that parameter's own count."""
        held = self._before_step(options)
        if name not in (leaves := flatten(held.params)):
            raise ValueError(f"No parameter is named {name!r}. The names are {listing(leaves)}.")
        new, state, *metrics = step_param(
            held.optimizer, name, grad, leaves[name], held.state, options
        )
        self._keep(map_named({name: new}.get, held.params), state)
        return metrics[0] if metrics else None

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Starts to optimize more of the parameters, from their step 0."""
        group = _param_groups.complete(self._held.base, param_group, flatten(self._held.params))
        groups = [*self.param_groups, group]
        self._adopt(self._for_groups(groups), groups, groups)

    def state_dict(self) -> StateDict:
        """Returns a copy of the state and the groups, in PyTorch's shape and keyed by name."""
        held = self._held = self._for_groups(self.param_groups)
        saved, groups = held.optimizer.dump(jax.tree.map(jnp.copy, held.state), held.params), []
        for group, index in zip(self.param_groups, held.order, strict=True):
            dumped = saved["param_groups"][index]
            # No count is known at which to read an optax factory's schedules.
            given = {k: x for k, x in group.items() if dumped["rule"] != "optax" or not callable(x)}
            groups.append(given | dumped | {k: given[k] for k in ("params", "rule") if k in given})
        return {"state": saved["state"], "param_groups": copy.deepcopy(groups)}

    def load_state_dict(
        self, state_dict: Values, *, names: Names = None, strict: bool = True
    ) -> None:
        """Adopts the saved moments, counts and hyperparameters, matched by name in any order.

        A schedule stays, and continues from the saved count. A group is split if its parameters
        were saved in several. `names` and `strict` are as in `tx.load_state_dict`.
        """
        saved = read(state_dict, leaves := flatten(params := self._held.params), names)
        base = _param_groups.adopt_settings(self._held.base, saved, leaves)
        adopted = _param_groups.adopt_groups(self.param_groups, saved)
        split_off = [part for parts in adopted for part in parts[1:]]
        groups = [parts[0] for parts in adopted] + split_off
        held = _restore(base, groups, saved, params)
        if strict:
            check_nothing_dropped(held.optimizer, saved, leaves)
        self._adopt(held, [*self.param_groups, *split_off], groups)

    def __getstate__(self) -> Values:
        base, saved = self._held.base, self._snapshot()
        keywords = base.keywords if isinstance(base, Optax) else {}
        pickled = {
            "optimizer": (transformation_of(base), keywords),
            "params": self.params,
            "saved": (saved.entries, saved.groups, saved.count),
        }
        return {key: x for key, x in vars(self).items() if key != "_held"} | {"_pickled": pickled}

    def __setstate__(self, attributes: Values) -> None:
        vars(self).update(attributes)
        pickled = vars(self).pop("_pickled")
        base = _param_groups.base_optimizer(*pickled["optimizer"])
        saved = SavedState(*pickled["saved"])._replace(before_edit=True)
        self._held = _restore(base, self.param_groups, saved, pickled["params"])

    def _tables(self) -> list[Table]:
        base, _, _, params, state, _ = self._held
        tables = _param_groups.with_groups(base, self.param_groups, flatten(params))[0].tables()
        at = f", at step {int(state.count)}" if isinstance(base, RuleOptimizer) else ""
        return [table._replace(caption=table.caption + at) for table in tables]

    def _before_step(self, options: Values) -> _Held:
        """Takes in any edits of `param_groups`."""
        if "hyperparams" in options:
            raise TypeError("NamedOptimizer takes no hyperparams=. Edit its param_groups.")
        self._held = self._for_groups(self.param_groups)
        return self._held

    def _keep(self, params: PyTree, state: PyTree) -> None:
        # Under jit the results are traced, even if no input is.
        _refuse_tracers(jax.tree.leaves((params, state)))
        self._held = self._held._replace(params=params, state=state)

    def _for_groups(self, groups: list[ParamGroup]) -> _Held:
        """The optimizer for `groups` as they are now, with the state converted if it must be."""
        held, leaves = self._held, flatten(self._held.params)
        optimizer, order = _param_groups.with_groups(held.base, groups, leaves)
        with deferred_signals():  # JAX would report a Ctrl-C in this comparison as a ValueError.
            changed = jax.tree.structure(optimizer) != jax.tree.structure(held.optimizer)  # type: ignore[operator]
        if changed:
            return _restore(held.base, groups, self._snapshot(), held.params)
        for i, key, value in held.uneditable:
            if _optax_parts(optimizer)[i].keywords[key] != value:
                raise ValueError(
                    f"The optax factory keeps {key!r} in its state, so editing it in param_groups "
                    "would do nothing. Set it back, or make a new NamedOptimizer."
                )
        return held._replace(optimizer=optimizer, order=order)

    def _snapshot(self) -> SavedState:
        _, optimizer, _, params, state, _ = self._held
        dumped = optimizer.dump(state, params)
        saved = SavedState.of(dumped["state"], dumped["param_groups"])._replace(before_edit=True)
        # With no group to hold it, a rule's count would be lost.
        return saved.with_count(int(state.count)) if isinstance(optimizer, RuleOptimizer) else saved

    def _adopt(self, held: _Held, groups: list[ParamGroup], values: list[ParamGroup]) -> None:
        """Holds `held`, and updates each of `groups` with its element of `values`."""
        with deferred_signals():
            # Callers may hold the dicts and the list, as PyTorch's schedulers do.
            self._held, self.param_groups[:] = held, groups
            for group, new in zip(groups, values, strict=True):
                group.update(new)


def _as_tree(params: PyTree) -> PyTree:
    """Turns `(name, parameter)` pairs into a dict, and leaves any other tree alone."""
    params = list(params) if isinstance(params, Iterator | ItemsView) else params
    is_list = isinstance(params, list | tuple) and len(params) > 0
    if not is_list or not all(map(_param_groups.is_named, params)):
        return params
    if repeated := [name for name, times in Counter(n for n, _ in params).items() if times > 1]:
        raise ValueError(f"The parameters have {listing(repeated)} more than once.")
    return dict(params)


def _restore(base: Optimizer, groups: list[ParamGroup], saved: SavedState, params: PyTree) -> _Held:
    optimizer, order = _param_groups.with_groups(base, groups, flatten(params))
    parts = enumerate(_optax_parts(optimizer))
    uneditable = [(i, key, x.keywords[key]) for i, x in parts for key in x.floats_in_state(params)]
    return _Held(base, optimizer, order, params, optimizer.restore(saved, params), uneditable)


def _optax_parts(optimizer: Optimizer) -> list[Optax]:
    nodes = jax.tree.leaves(optimizer, is_leaf=lambda node: isinstance(node, Optax))
    return [node for node in nodes if isinstance(node, Optax)]


def _unaliased(inputs: PyTree, held: _Held) -> PyTree:
    """Copies any input that is one of the buffers which the step is about to donate."""
    _refuse_tracers(leaves := jax.tree.leaves(inputs))  # Under vmap or grad, a step would donate.
    donated = set(map(id, jax.tree.leaves((held.params, held.state))))
    if donated.isdisjoint(map(id, leaves)):
        return inputs
    return jax.tree.map(lambda leaf: jnp.copy(leaf) if id(leaf) in donated else leaf, inputs)


def _refuse_tracers(leaves: Iterable[object]) -> None:
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError("NamedOptimizer has state, so it cannot step under jit. Use tx.step.")
