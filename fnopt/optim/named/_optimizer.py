"""A stateful optimizer in PyTorch's style, as a shell around the pure step."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.errors import warn
from fnopt._common.interrupts import deferred_signals
from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table
from fnopt.optim.backends import kernel_status
from fnopt.optim.named import _param_groups
from fnopt.optim.rules import Values
from fnopt.optim.state_dict import Names, ParamGroup, Saved, StateDict, check_group, read
from fnopt.optim.step import FlatState, Metrics, Options, RuleStep, as_arrays, unboxed
from fnopt.optim.transforms import (
    Optax,
    Optimizer,
    Stepper,
    adamw,
    optimizer_from,
    take_step,
    transformation_of,
)

T = TypeVar("T")


class _Held(NamedTuple):
    """All that a call can change, apart from the param groups, so that one assignment does it."""

    base: Optimizer  # As it was given. The param groups replace its own groups.
    optimizer: Optimizer  # With the groups that the state was made for.
    structure: object  # The tree structure of that one's stepper, which has all but its numbers.
    params: PyTree
    state: PyTree  # For a lone rule, a `FlatState` whose small moments are packed.
    group_of: dict[str, int]  # Only for a lone rule.


class NamedOptimizer:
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
        >>> import jax, jax.numpy as jnp
        >>> opt = NamedOptimizer({"w": jnp.ones(())}, adamw, lr=0.1, weight_decay=0)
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
        base = optimizer_from(optimizer, hyperparameters)
        params = jax.tree.map(jnp.array, as_arrays(_param_groups.as_tree(params)))
        flat = flatten(params)
        if param_groups is None:
            groups = base.param_groups(flat)
        elif base.has_groups:
            raise ValueError("Give either groups= or param_groups=, not both.")
        else:
            groups = [base.completed(_param_groups.expanded(g, flat), flat) for g in param_groups]
        if not allow_empty and not any(group["params"] for group in groups):
            raise ValueError("The parameter list is empty. Pass allow_empty=True if that is meant.")

        self.param_groups, self._shapes = groups, _shapes(params)
        self._held = _restored(groups, base, Saved.of({}, []), params)
        if param_groups is not None:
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
        held = self._held
        if not isinstance(held.state, FlatState):
            return jax.tree.map(lambda leaf: leaf, held.state)
        return held.state.unpacked().into(jax.eval_shape(held.optimizer.init, held.params))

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
        _, stepper, own = self._prepare(options, self._held.base.takes_extras)
        held, (stepper, own, grads) = self._held, self._unaliased((stepper, own, grads))

        def keep(result: tuple) -> None:
            _refuse_tracers(result[-1:])
            self._held = held._replace(params=result[0], state=result[1])

        result = _uninterrupted(partial(_step, stepper, grads, held.params, held.state, own), keep)
        return (loss, result[2]) if own.metrics else loss

    def step_param(self, name: str, grad: Array | None, **options: Any) -> Metrics | None:
        """Steps one parameter. Schedules are read at that parameter's own count."""
        optimizer, stepper, own = self._prepare(options, takes_extras=False)
        if name not in self._shapes:
            raise ValueError(
                f"No parameter is named {name!r}. The names are {listing(self._shapes)}."
            )
        held, own = self._held, own.only_flag_of(name, self._held.params)
        stepper, own, grad = self._unaliased((stepper, own, unboxed(name, grad)))
        param, state = flatten(held.params)[name], held.state
        if not isinstance(stepper, RuleStep):
            run = partial(optimizer.step_param, name, grad, param, state, None, own)
        elif grad is None or name not in held.group_of:
            return next(iter(own.report_of_nothing()), None)
        else:
            rows = stepper.structure.counted(held.group_of)
            where = name, held.group_of[name], rows.index(name) if name in rows else None
            state = state._replace(moments={k: m for k, m in state.moments.items() if name in k})
            run = partial(_step_param, stepper, *where, grad, param, state, own)

        def keep(result: tuple) -> None:
            param, state = result[:2]
            _refuse_tracers([param])
            if isinstance(state, FlatState):
                state = state._replace(moments=held.state.moments | state.moments)
            params = map_named(lambda key, old: param if key == name else old, held.params)
            self._held = held._replace(params=params, state=state)

        result = _uninterrupted(run, keep)
        return result[2] if own.metrics else None

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Starts to optimize more of the parameters, from their step 0."""
        group = _param_groups.expanded(param_group, flat := flatten(self._held.params))
        groups = [*self.param_groups, self._held.base.completed(group, flat)]
        self._adopt(self._regrouped(groups)[2], groups, groups)

    def state_dict(self) -> StateDict:
        """Returns a copy of the state and the groups, in PyTorch's shape and keyed by name."""
        optimizer, _, self._held = self._regrouped(self.param_groups)
        saved = optimizer.dump(jax.tree.map(jnp.copy, self.state), self._held.params)
        groups = []
        for group, dumped in zip(self.param_groups, saved["param_groups"], strict=True):
            # No count is known at which to read an optax factory's schedules.
            own = {k: x for k, x in group.items() if dumped["rule"] != "optax" or not callable(x)}
            groups.append(
                own | dumped | {key: own[key] for key in ("params", "rule") if key in own}
            )
        return {"state": saved["state"], "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Values, *, names: Names = None) -> None:
        """Adopts the saved moments, counts and hyperparameters, matched by name in any order.

        A schedule stays, and continues from the saved count. A group is split if its
        parameters were saved in several. For `names`, see `fnopt.from_state_dict`.
        """
        saved = read(state_dict, self._shapes, names)
        base, offered = self._held.base.adopting(saved, self._shapes)
        adopted = _param_groups.adopt(list(map(check_group, self.param_groups)), offered)
        split_off = [part for parts in adopted for part in parts[1:]]
        groups = [parts[0] for parts in adopted] + split_off
        held = _restored(groups, base, saved, self._held.params)
        self._adopt(held, [*self.param_groups, *split_off], groups)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def __getstate__(self) -> Values:
        base, saved = self._held.base, self._snapshot()
        own = {
            "optimizer": (
                transformation_of(base),
                base.keywords if isinstance(base, Optax) else {},
            ),
            "params": self.params,
            "saved": (saved.entries, saved.groups, saved.count),
        }
        public = {key: x for key, x in vars(self).items() if key not in ("_held", "_shapes")}
        return public | {"_pickled": own}

    def __setstate__(self, attributes: Values) -> None:
        vars(self).update(attributes)
        own = vars(self).pop("_pickled")
        base, saved = optimizer_from(*own["optimizer"]), Saved(*own["saved"])
        self._shapes = _shapes(own["params"])
        self._held = _carried(self.param_groups, base, saved, own["params"])

    def _tables(self) -> list[Table]:
        tables = self._held.base.regrouped(self.param_groups, self._shapes).tables()
        if not isinstance(state := self._held.state, FlatState):
            return tables
        return [t._replace(caption=f"{t.caption}, at step {int(state.count)}") for t in tables]

    def _prepare(self, options: Values, takes_extras: bool) -> tuple[Optimizer, Stepper, Options]:
        if "hyperparams" in options:
            raise TypeError("NamedOptimizer takes no hyperparams=. Edit its param_groups.")
        own = Options.of(options, takes_extras)
        optimizer, stepper, self._held = self._regrouped(self.param_groups)
        return optimizer, stepper, own

    def _regrouped(self, groups: list[ParamGroup]) -> tuple[Optimizer, Stepper, _Held]:
        """The optimizer for `groups` as they are now, its stepper, and a state that fits it."""
        held = self._held
        optimizer = held.base.regrouped(list(map(check_group, groups)), self._shapes)
        stepper = optimizer.stepper()
        with deferred_signals():  # JAX would report a Ctrl-C in this comparison as a ValueError.
            changed = jax.tree.structure(stepper) != held.structure
        if changed:
            held = _carried(groups, held.base, self._snapshot(), held.params)
        return optimizer, stepper, held

    def _snapshot(self) -> Saved:
        saved = self._held.optimizer.dump(state := self.state, self._held.params)
        parsed = Saved.of(saved["state"], saved["param_groups"])
        # With no group to hold it, a rule's count would be lost.
        return parsed.at(int(state.count)) if isinstance(self._held.state, FlatState) else parsed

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


def _shapes(params: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in flatten(params).items()}


def _restored(groups: list[ParamGroup], base: Optimizer, saved: Saved, params: PyTree) -> _Held:
    _param_groups.check_names(groups, flat := flatten(params))
    optimizer = base.regrouped(groups, flat)
    stepper, state, group_of = optimizer.stepper(), optimizer.restore(saved, params), {}
    if isinstance(stepper, RuleStep):
        structure = stepper.structure
        group_of = structure.trained(flat)
        state = FlatState.of(structure, state, group_of, flat, whole=True)
        if structure.fused is not False and structure.rule.name in kernel_status().rules:
            state = state.packed(flat)
    return _Held(base, optimizer, jax.tree.structure(stepper), params, state, group_of)


def _carried(groups: list[ParamGroup], base: Optimizer, saved: Saved, params: PyTree) -> _Held:
    """Takes the state from before an edit of the groups over to them."""
    listed = {name for group in groups for name in group["params"]}
    kept = {name: entry for name, entry in saved.entries.items() if name in listed}
    return _restored(groups, base, saved._replace(entries=kept, is_carried=True), params)


def _uninterrupted(run: Callable[[], T], keep: Callable[[T], None]) -> T:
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
    return results[0]


def _refuse_tracers(leaves: Iterable[object]) -> None:
    """Checks a step's inputs, and a result too: under jit that is traced even if no input is."""
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError("NamedOptimizer has state, so it cannot step under jit. Use tx.step.")


@partial(jax.jit, donate_argnames=("params", "state"))
def _step(
    stepper: Stepper, grads: PyTree, params: PyTree, state: PyTree, options: Options
) -> tuple:
    """The last result is there to show whether the caller is being traced."""
    return *take_step(stepper, grads, params, state, options), jnp.zeros((), bool)


_step_param = jax.jit(
    RuleStep.step_one, static_argnames=("name", "group", "row"), donate_argnames=("param", "state")
)
