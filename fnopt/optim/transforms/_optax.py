"""Any optax transformation as an `Optimizer`. It steps through `update`."""

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.interpreters import partial_eval

from fnopt._common import codes
from fnopt._common.errors import warn
from fnopt._common.names import PyTree, flatten, index, key_of, listing, map_named, name_difference
from fnopt._common.tables import Table
from fnopt._common.transfers import (
    OFFLOADED,
    fetched,
    is_offloaded,
    returned,
    to_device_like,
    to_host,
)
from fnopt.optim.backends import no_update
from fnopt.optim.rules import HYPERPARAMETERS, RULES, Values, number
from fnopt.optim.state_dict import ParamGroup, Saved, StateDict
from fnopt.optim.step import (
    Exactly,
    Leaves,
    Options,
    as_arrays,
    grad_norm,
    match_active,
    match_grads,
)
from fnopt.optim.transforms._optimizer import Optimizer, Stepper
from fnopt.optim.transforms._partition import Partition
from fnopt.optim.transforms._rule import MISTAKEN

_STATIC = {"static": True}
_STATE_TYPES = tuple(rule.state_type for rule in RULES.values())


def is_transformation(tx: object) -> bool:
    """`optax.MultiSteps` has the two methods, but not the class."""
    return not isinstance(tx, type) and all(
        callable(getattr(tx, m, None)) for m in ("init", "update")
    )


def takes_keywords(tx: optax.GradientTransformation) -> bool:
    return isinstance(tx, optax.GradientTransformationExtraArgs | optax.MultiSteps)


def has_learning_rate(factory: Callable) -> bool:
    return "learning_rate" in inspect.signature(factory).parameters


def _rules_and_leaves(state: PyTree) -> list:
    """The states of fnopt's rules within an optax state, and all its other leaves."""
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _STATE_TYPES))


def holds_rule(state: PyTree) -> bool:
    return any(isinstance(node, _STATE_TYPES) for node in _rules_and_leaves(state))


def updated(
    update: Callable, grads: PyTree, state: PyTree, params: PyTree, options: Options
) -> tuple[PyTree, PyTree]:
    """Calls optax's `update`. The state stays in its memory, and as it is if the step is skipped.

    A rule fetches its own offloaded moments, a few at a time. optax cannot, and neither can
    the choice between two states, so for those the whole state comes to the device.
    """
    touched = _rules_and_leaves(state) if options.found_inf is None else jax.tree.leaves(state)
    old = fetched(state) if any(map(is_offloaded, touched)) else state
    updates, new = update(grads, old, params)
    new = options.unless_skipped(new, old)
    return updates, new if old is state else returned(new, like=state)


def finished(updates: PyTree, params: PyTree, used: Leaves, options: Options) -> PyTree:
    """The new parameters, or the updates if those are wanted. Only the `used` parameters move."""

    def masked(name: str, update: Array) -> Array:
        flag = used.get(name, False)
        return update if flag is True else jnp.where(flag, update, no_update(update))

    updates = map_named(masked, updates)
    if options.emits_updates:
        return options.unless_skipped(updates, jax.tree.map(no_update, updates))
    return options.unless_skipped(optax.apply_updates(params, updates), params)


def initial(init: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """`init(params)`, with the state of each offloaded parameter in the host's memory."""
    away = {name for name, x in flatten(params).items() if is_offloaded(x)}
    if not away:
        return init(params)

    def resident(name: str, x: Any) -> Any:
        """optax calls `zeros_like`, which can fail for an array in the host's memory."""
        if name not in away or isinstance(x, Array):
            return fetched(x)
        sharding = x.sharding.with_memory_kind("device")
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def placed(name: str, x: Array) -> Array:
        is_moment = places[name][0] in away and x.dtype != jnp.int32
        return jax.device_put(x, x.sharding.with_memory_kind(OFFLOADED)) if is_moment else x

    state = init(map_named(resident, params))
    places = _places(state, params)
    return map_named(placed, state)


def filled(what: str, like: PyTree, saved: Values, *, whole: bool) -> PyTree:
    """Returns the state `like` with copies of the leaves in `saved`, which may have to fill it."""
    if whole and (difference := name_difference(expected=flatten(like), found=saved)):
        raise ValueError(f"The saved state is not that of {what}: {difference}.")
    saved = {name: to_host(x) if hasattr(x, "detach") else x for name, x in saved.items()}
    wanted = {name for name in codes.coded_names(flatten(like)) if saved.get(name) is not None}
    if recoded := wanted ^ codes.coded_names(saved):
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

    def own(old: Array) -> Array:
        """An optax state may hold one array twice, or the parameters, and could not be donated."""
        return to_device_like(old, old) if is_offloaded(old) else jnp.array(old)

    return map_named(leaf, jax.tree.map(own, like))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optax(Optimizer):
    """A finished transformation, or a factory with its keywords. It is its own `Stepper`."""

    source: Any = field(metadata=_STATIC)
    # A factory's keywords, with `lr` for `learning_rate`. Its floats are in `numbers`, as data.
    fixed: tuple[tuple[str, Any], ...] = field(default=(), metadata=_STATIC)
    numbers: Values | None = None
    hyperparams: Values | None = None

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

    @property
    def takes_extras(self) -> bool:
        return self.numbers is not None or takes_keywords(self.source)

    def init(self, params: PyTree) -> PyTree:
        return self._tx().init(params)

    def check_state(self, state: PyTree, call: str) -> None:
        """An optax state may be anything."""

    def stepper(self, hyperparams: Values | None = None) -> Stepper:
        return replace(self, hyperparams=hyperparams)

    def _matched(self, grads: PyTree, params: PyTree) -> tuple[Leaves, Leaves]:
        """The parameters that can have a gradient, and the gradients that they have."""
        floats = {n: x for n, x in flatten(params).items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        return floats, match_grads(as_arrays(grads), params, floats)

    def norm(self, grads: PyTree, params: PyTree, options: Options) -> Array:
        options = replace(options, active=match_active(options.active, params))
        floats, given = self._matched(grads, as_arrays(params))
        return grad_norm(given, floats, options, fused=False)

    def used(self, params: PyTree, options: Options) -> Leaves:
        flags = match_active(options.active, params)
        return {name: flags.get(name, True) for name in flatten(params)}

    def _kept_in_state(self, params: PyTree) -> list[str]:
        """The floats that `init` reads, as `rprop` and `inject_hyperparams` do. Edits miss them."""
        if not self.numbers:
            return []
        jaxpr = jax.make_jaxpr(lambda x: replace(self, numbers=x).init(params))(self.numbers).jaxpr
        _, read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return list(itertools.compress(sorted(self.numbers), read))

    def rates(self, params: PyTree, _state: PyTree) -> Array:
        known = {} if "lr" in self._kept_in_state(params) else self.numbers or {}
        return jnp.full(1, known.get("lr", math.nan), float)

    def step(
        self, grads: PyTree, params: PyTree, state: PyTree, options: Options
    ) -> tuple[PyTree, PyTree]:
        tx, params = self._tx(), as_arrays(params)
        floats, given = self._matched(grads, params)
        if skipped := floats.keys() - given.keys():
            raise ValueError(
                f"The gradient of {listing(skipped)} is None, and {self.title} cannot skip a "
                "parameter. Pass zeros, or leave the parameter out of the optimizer."
            )
        flags = self.used(params, options)
        own = {
            "active": {n: x for n, x in flags.items() if n in floats and x is not True},
            "hyperparams": self.hyperparams,
        }
        own = {key: value for key, value in own.items() if value}
        if own and not (takes_keywords(tx) and holds_rule(state)):
            raise ValueError(
                f"Only fnopt's rules take {listing(own)}, and {self.title} hands it on to none."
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

        keywords = {**options.extras, **own} if takes_keywords(tx) else {}
        update = partial(tx.update, **keywords)
        updates, new = updated(update, map_named(gradient, params), state, params, options)
        return finished(updates, params, flags, options), new

    def tables(self) -> list[Table]:
        values = ["a function" if callable(x) else x for x in self.keywords.values()]
        return [Table(self.title, list(self.keywords), [values] if values else [])]

    def dump(self, state: PyTree, params: PyTree) -> StateDict:
        if params is None:
            raise ValueError(
                "The state of an optax transformation does not tell its parameters' names. "
                "Call state_dict(state, params)."
            )
        owned: dict[str | None, dict[str, Array]] = {None: {}}
        leaves = flatten(state)
        for name, (owner, slot) in _places(state, params).items():
            owned.setdefault(owner, {})[slot] = leaves[name]
        values = {key: value for key, value in self.keywords.items() if not callable(value)}
        factory = {} if self.numbers is None else {"factory": self.title}
        group = {"rule": "optax", **factory, "params": sorted(flatten(params)), **values}
        return {"state": owned, "param_groups": [group | {"state": owned.pop(None)}]}

    def restore(self, saved: Saved, params: PyTree) -> PyTree:
        like, groups = initial(self.init, params), [g for g in saved.groups if g["params"]]
        if any(group.get("rule") != "optax" for group in groups):
            raise ValueError(f"This is not a state dict of {self.title}, nor of any from optax.")
        if len(groups) > 1 and not saved.is_carried:
            raise ValueError(
                f"The state dict has {len(groups)} groups, each with a state of its own, and here "
                f"{self.title} has one for all. Make the optimizer with the same groups."
            )
        largest = max(groups, key=lambda group: len(group["params"]), default={})
        if not groups and (kept := self._kept_in_state(params)):
            warn(f"{self.title} keeps {listing(kept)} in its state, so an edit will do nothing.")
        owned: dict[str | None, Values] = {None: largest.get("state", {})}
        owned.update(saved.entries.items())
        places = _places(like, params)
        if groups and not saved.is_carried:
            listed = {None, *largest["params"]}
            expected = (
                f"{slot} of {n or 'the group'}" for n, slot in places.values() if n in listed
            )
            found = (
                f"{slot} of {n or 'the group'}" for n, slots in owned.items() for slot in slots
            )
            if difference := name_difference(expected=expected, found=found):
                raise ValueError(f"This is not a state dict of {self.title}: {difference}.")
        if self.numbers is not None and largest.get("factory", self.title) != self.title:
            warn(f"The state was saved from {largest['factory']}, and is loaded into {self.title}.")
        values = {name: owned.get(owner, {}).get(slot) for name, (owner, slot) in places.items()}
        for name, (owner, slot) in places.items():
            if values[name] is None and owner is None and slot.endswith(".count"):
                values[name] = owned[None].get("count")  # A schedule that an edit brought in.
        return filled(self.title, like, values, whole=False)

    def param_groups(self, params: Leaves) -> list[ParamGroup]:
        return [{"params": list(params), **self.keywords}] if params else []

    def completed(self, group: ParamGroup, _params: Leaves) -> ParamGroup:
        return {"params": group["params"], **self.keywords, **group}

    def regrouped(self, groups: list[ParamGroup], params: Leaves) -> Optimizer:
        members = tuple(map(self._for_group, groups))
        keys = tuple((Exactly(group["params"]),) for group in groups)
        if keys == ((Exactly(params),),):
            return members[0]
        return Partition(keys, members, None, tuple(range(len(groups))))

    def _for_group(self, group: ParamGroup) -> "Optax":
        known = set(self.keywords)
        if self.numbers is not None:
            names = inspect.signature(self.source).parameters
            known |= {"lr" if name == "learning_rate" else name for name in names} - {"params"}
        if mistaken := group.keys() & {*MISTAKEN, *HYPERPARAMETERS} - known:
            hint = "Pass its factory instead, such as optax.lion."
            raise ValueError(
                f"A param group of {self.title} cannot set {listing(mistaken)}. "
                + (hint if self.numbers is None else f"It can set {', '.join(sorted(known))}.")
            )
        values = self.keywords | {key: group[key] for key in known & group.keys()}
        return self if self.numbers is None else self.of_factory(self.source, values)


def _places(state: PyTree, params: PyTree) -> dict[str, tuple[str | None, str]]:
    """For each leaf of an optax state: the parameter that it mirrors, if any, and its slot."""
    names, keys = flatten(params), {name: key_of(path) for name, (path, _) in index(state).items()}
    # A subtree mirrors the parameters if all its leaves have their names.
    foreign = {
        key[:n]
        for key in keys.values()
        for n in range(len(key) + 1)
        if ".".join(key[n:]) not in names
    }
    places = {}
    for name, key in keys.items():
        n = next((n for n in range(len(key) + 1) if key[:n] not in foreign), None)
        places[name] = (None, key) if n is None else (".".join(key[n:]), key[:n])
    # The first `mu` in a chain is just that, and a second keeps its position, as in `2.mu`. So no
    # slot changes its name when a later member comes or goes.
    short = {key: ".".join(k for k in key if not k.isdigit()) for _, key in places.values()}
    first = {text: key for key, text in reversed(short.items()) if text}
    return {
        name: (owner, short[key] if first.get(short[key]) == key else ".".join(key))
        for name, (owner, key) in places.items()
    }
