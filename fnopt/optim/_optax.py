"""Any optax transformation as an `Optimizer`. It steps through `update`."""

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.interpreters import partial_eval

from fnopt._common.names import PyTree, flatten, listing, map_named, name_difference
from fnopt._common.optimizer_state import coded_names, mirrors
from fnopt._common.tables import Table
from fnopt._common.transfers import (
    OFFLOADED,
    fetched,
    is_offloaded,
    returned,
    to_device_like,
    to_host,
)
from fnopt.optim._inputs import STATIC, StepOptions, as_arrays, is_float, match_active, match_grads
from fnopt.optim._optimizer import Optimizer, grad_norm
from fnopt.optim.backends import no_update
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Values, number
from fnopt.optim.rules import State
from fnopt.optim.state import has_hidden_sharding, shard_like_param
from fnopt.optim.state_dict import SavedState, StateDict


def is_transformation(tx: object) -> bool:
    """Goes by the two methods, since `optax.MultiSteps` is not of optax's class."""
    methods = (getattr(tx, name, None) for name in ("init", "update"))
    return not isinstance(tx, type) and all(map(callable, methods))


def takes_keywords(tx: optax.GradientTransformation) -> bool:
    """Whether `tx.update` accepts keywords. `optax.chain` would pass none to a `MultiSteps`."""
    return isinstance(tx, optax.GradientTransformationExtraArgs | optax.MultiSteps)


def has_learning_rate(factory: Callable) -> bool:
    return "learning_rate" in inspect.signature(factory).parameters


def _rules_and_leaves(state: PyTree) -> list:
    """The states of fnopt's rules within an optax state, and all its other leaves."""
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, State))


def holds_rule(state: PyTree) -> bool:
    """Whether the optax transformation with this state wraps one of fnopt's rules."""
    return any(isinstance(node, State) for node in _rules_and_leaves(state))


def update(
    members: Sequence[optax.GradientTransformation],
    grads: PyTree,
    states: tuple,
    params: PyTree,
    options: StepOptions,
) -> tuple[PyTree, tuple]:
    """Passes `grads` through optax transformations. A skipped step leaves their states as they are.

    A rule inside one of them gets the options that are meant for rules. It fetches its offloaded
    moments itself, a few at a time. optax cannot, and neither can the `where` that undoes a skipped
    step, so in those cases the whole state comes to the device.
    """
    specs = options.axis_name and {name: jax.P(*axes) for name, axes in options.axis_name}
    for_rules = {"active": options.active, "hyperparams": options.hyperparams, "axis_name": specs}
    new_states = []
    for tx, state in zip(members, states, strict=True):
        touched = _rules_and_leaves(state) if options.found_inf is None else jax.tree.leaves(state)
        old = fetched(state) if any(map(is_offloaded, touched)) else state
        keywords = {key: x for key, x in for_rules.items() if x is not None and holds_rule(state)}
        keywords = {**options.extras, **keywords} if takes_keywords(tx) else {}
        grads, new = tx.update(grads, old, params, **keywords)
        new = options.unless_skipped(new, old)
        new_states.append(new if old is state else returned(new, like=state))
    return grads, tuple(new_states)


def apply_masked_updates(
    updates: PyTree, params: PyTree, flags: Leaves, options: StepOptions
) -> PyTree:
    """The new parameters, or the updates. Only a parameter with a true flag moves."""

    def masked(name: str, update: Array) -> Array:
        flag = flags.get(name, False)
        return update if flag is True else jnp.where(flag, update, no_update(update))

    updates = map_named(masked, updates)
    if options.as_updates:
        return options.unless_skipped(updates, jax.tree.map(no_update, updates))
    return options.unless_skipped(optax.apply_updates(params, updates), params)


def init_state(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """`tx.init(params)`, with each moment in the shards and the memory of its parameter."""
    leaves = flatten(params)
    if not any(is_offloaded(x) or has_hidden_sharding(x) for x in leaves.values()):
        return tx.init(params)

    def on_device(x: Any) -> Any:
        """optax calls `zeros_like`, which can fail for an array in the host's memory."""
        if isinstance(x, Array) or not is_offloaded(x):
            return fetched(x)
        return x.update(sharding=x.sharding.with_memory_kind("device"))

    def placed(name: str, x: Array) -> Array:
        if (owner := owners[name][0]) is None or x.dtype == jnp.int32:
            return x
        if is_offloaded(leaves[owner]):
            return jax.device_put(x, x.sharding.with_memory_kind(OFFLOADED))
        return shard_like_param(leaves[owner], x)

    state = tx.init(jax.tree.map(on_device, params))
    owners = mirrors(state, leaves)
    return map_named(placed, state)


def fill_state(what: str, like: PyTree, saved: Values, *, whole: bool) -> PyTree:
    """The state `like`, with copies of the leaves in `saved`. With `whole`, all are needed."""
    if whole and (difference := name_difference(expected=flatten(like), found=saved)):
        raise ValueError(f"The saved state is not that of {what}: {difference}.")
    saved = {name: to_host(x) if hasattr(x, "detach") else x for name, x in saved.items()}
    wanted = {name for name in coded_names(flatten(like)) if saved.get(name) is not None}
    if recoded := wanted ^ coded_names(saved):
        raise ValueError(
            f"Inside {what}, {listing(recoded)} cannot be converted to or from eight-bit codes. "
            "Load with the saved state_dtype. Then pass the inner optimizer's state through its "
            "own state_dict and load_state_dict."
        )

    def leaf(name: str, old: Array) -> Array:
        if (value := saved.get(name)) is None:
            return old
        if np.shape(value) != old.shape:
            shapes = f"{tuple(np.shape(value))}, but {what} needs {old.shape}"
            raise ValueError(f"The saved {name!r} has shape {shapes}.")
        is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
        return jnp.copy(value) if is_key else to_device_like(value, old)

    def copied(old: Array) -> Array:
        """An optax state may hold one array twice, or the parameters, and could not be donated."""
        return to_device_like(old, old) if is_offloaded(old) else jnp.array(old)

    return map_named(leaf, jax.tree.map(copied, like))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optax(Optimizer):
    """A finished transformation, or a factory with its keywords."""

    source: Any = field(metadata=STATIC)
    # A factory's keywords, with `lr` for `learning_rate`. The floats among them are in `numbers`,
    # so that an edit compiles nothing. A finished transformation has `None` there.
    fixed: tuple[tuple[str, Any], ...] = field(default=(), metadata=STATIC)
    numbers: Values | None = None

    @classmethod
    def of_factory(cls, factory: Callable, keywords: Values) -> "Optax":
        fixed, numbers = {}, {}
        for key, value in keywords.items():
            key = "lr" if key == "learning_rate" else key
            if key == "lr" and value is not None and not callable(value):
                numbers[key] = number(key, value)
            elif (
                isinstance(value, float | np.floating | np.ndarray | Array)
                and not np.ndim(value)
                and jnp.issubdtype(jnp.result_type(value), jnp.floating)
            ):
                numbers[key] = float(value)
            else:
                fixed[key] = value
        return cls(factory, tuple(sorted(fixed.items())), numbers)

    @property
    def keywords(self) -> dict[str, Any]:
        return {**(self.numbers or {}), **dict(self.fixed)}

    @property
    def title(self) -> str:
        return getattr(self.source, "__name__", "an optax transformation")

    def _tx(self) -> optax.GradientTransformation:
        if self.numbers is None:
            return self.source
        rate = "learning_rate" if has_learning_rate(self.source) else "lr"
        try:
            tx = self.source(**{rate if k == "lr" else k: x for k, x in self.keywords.items()})
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                f"{self.title} needs the value of one of {listing(self.numbers)}, and floats are "
                "traced. Bind that one with functools.partial."
            ) from error
        if not is_transformation(tx):
            raise TypeError(f"{self.title} must return an optax transformation, not {tx!r}.")
        return tx

    def takes_extras(self) -> bool:
        return self.numbers is not None or takes_keywords(self.source)

    def init(self, params: PyTree) -> PyTree:
        return init_state(self._tx(), params)

    def trained(self, params: Leaves) -> Collection[str]:
        return params

    def _matched(self, grads: PyTree, params: PyTree) -> tuple[Leaves, Leaves]:
        """The parameters that can have a gradient, and the gradients that they have."""
        floats = {n: x for n, x in flatten(params).items() if is_float(x)}
        return floats, match_grads(as_arrays(grads), params, floats)

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> Array:
        params = as_arrays(params)
        return grad_norm(self._matched(grads, params)[1], params, options, fused=False)

    def floats_in_state(self, params: PyTree) -> list[str]:
        """The floats that `init` copies into the state, as `optax.rprop` does with its rate."""
        if not self.numbers:
            return []
        jaxpr = jax.make_jaxpr(lambda x: replace(self, numbers=x).init(params))(self.numbers).jaxpr
        _, read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return list(itertools.compress(sorted(self.numbers), read))

    def rates(self, params: PyTree, *_: PyTree) -> Array:
        known = {} if "lr" in self.floats_in_state(params) else self.numbers or {}
        return jnp.full(1, known.get("lr", math.nan), float)

    def apply(
        self, grads: PyTree, params: PyTree, state: PyTree, options: StepOptions, _norm: PyTree
    ) -> tuple[PyTree, PyTree]:
        tx, params = self._tx(), as_arrays(params)
        floats, given = self._matched(grads, params)
        if skipped := floats.keys() - given.keys():
            raise ValueError(
                f"The gradient of {listing(skipped)} is None, and {self.title} cannot skip a "
                "parameter. Pass zeros, or leave the parameter out of the optimizer."
            )
        flags = dict.fromkeys(flatten(params), True) | match_active(options.active, params)
        active = {name: flags[name] for name in floats if flags[name] is not True}
        options = replace(options, active=active or None, hyperparams=options.hyperparams or None)
        for_rules = [key for key in ("active", "hyperparams") if getattr(options, key)]
        if for_rules and not (takes_keywords(tx) and holds_rule(state)):
            raise ValueError(
                f"Only fnopt's rules take {listing(for_rules)}, and {self.title} passes it to none."
            )
        others = flatten(grads)

        def gradient(name: str, param: Array) -> Array | None:
            if name not in given:
                return others.get(name)
            grad = given[name]
            if flags[name] is not True:  # A wrapper such as MultiSteps would accumulate it.
                grad = jnp.where(flags[name], grad, 0)
            if options.grad_scale is None:
                return grad
            # A wider gradient would widen the state too.
            dtype = max(grad.dtype, param.dtype, key=lambda dtype: dtype.itemsize)
            return options.unscaled(grad).astype(dtype)

        updates, (state,) = update([tx], map_named(gradient, params), (state,), params, options)
        return apply_masked_updates(updates, params, flags, options), state

    def tables(self) -> list[Table]:
        values = ["a function" if callable(x) else x for x in self.keywords.values()]
        return [Table(self.title, list(self.keywords), [values] if values else [])]

    def dump(self, state: PyTree, params: PyTree) -> StateDict:
        if params is None:
            raise ValueError(
                "The state of an optax transformation does not tell its parameters' names. "
                "Call state_dict(state, params)."
            )
        # A leaf that belongs to no parameter, such as a count, is saved in the group.
        by_owner: dict[str | None, dict[str, Array]] = {None: {}}
        leaves = flatten(state)
        for name, (owner, slot) in _slots(state, params).items():
            by_owner.setdefault(owner, {})[slot] = leaves[name]
        values = {key: value for key, value in self.keywords.items() if not callable(value)}
        factory = {} if self.numbers is None else {"factory": self.title}
        group = {"rule": "optax", **factory, "params": sorted(flatten(params)), **values}
        return {"state": by_owner, "param_groups": [group | {"state": by_owner.pop(None)}]}

    def restore(self, saved: SavedState, params: PyTree) -> PyTree:
        like, groups = self.init(params), [g for g in saved.groups if g["params"]]
        if any(group.get("rule") != "optax" for group in groups):
            raise ValueError(f"This is not a state dict of {self.title}, nor of any from optax.")
        if len(groups) > 1 and not saved.before_edit:
            raise ValueError(
                f"The state dict has {len(groups)} groups, each with a state of its own, and here "
                f"{self.title} has one for all. Make the optimizer with the same groups."
            )
        group = max(groups, key=lambda group: len(group["params"]), default={})
        by_owner: dict[Any, Values] = {None: group.get("state", {}), **saved.entries}
        slots = _slots(like, params)
        if groups and not saved.before_edit:
            listed = {None, *group["params"]}
            expected = (_spell(owner, slot) for owner, slot in slots.values() if owner in listed)
            found = (_spell(owner, slot) for owner, entry in by_owner.items() for slot in entry)
            if difference := name_difference(expected=expected, found=found):
                raise ValueError(f"This is not a state dict of {self.title}: {difference}.")
        if self.numbers is not None and group.get("factory", self.title) != self.title:
            raise ValueError(f"The state is from {group['factory']}, and not from {self.title}.")
        values = {}
        for name, (owner, slot) in slots.items():
            entry = by_owner.get(owner, {})
            # If an edit has brought in a schedule, its count starts at the optimizer's.
            is_count = owner is None and slot.endswith(".count")
            values[name] = entry.get(slot, entry.get("count") if is_count else None)
        return fill_state(self.title, like, values, whole=False)


def _spell(owner: str | None, slot: str) -> str:
    return f"{slot} of {owner or 'the group'}"


def _slots(state: PyTree, params: PyTree) -> dict[str, tuple[str | None, str]]:
    """For each leaf of an optax state: its parameter, if any, and its key in a state dict."""
    found = mirrors(state, flatten(params))
    # The first `mu` in a chain has the key "mu", and a second keeps its position, as in "2.mu". So
    # no key changes when a later member is added or removed.
    short = {key: ".".join(k for k in key if not k.isdigit()) for _, key in found.values()}
    first = {text: key for key, text in reversed(short.items()) if text}
    return {
        name: (owner, short[key] if first.get(short[key]) == key else ".".join(key))
        for name, (owner, key) in found.items()
    }
