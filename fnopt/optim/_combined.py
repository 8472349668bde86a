"""Optimizers that are made of others: a chain in series, and a partition side by side."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table
from fnopt._common.transfers import is_offloaded
from fnopt.optim import _optax
from fnopt.optim._inputs import (
    STATIC,
    StepOptions,
    as_arrays,
    grads_by_name,
    is_float,
    match_active,
)
from fnopt.optim._optimizer import Optimizer, clip_factor, joint_norm, wrong_state
from fnopt.optim.backends import no_update
from fnopt.optim.groups import Group, Leaves, NameSet, assign, describe
from fnopt.optim.hyperparameters import Scalar, Values
from fnopt.optim.state_dict import JOINT_NORM, SavedState, StateDict


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chained(Optimizer):
    """`optax.chain`, as a core between other transformations. A rule at the end takes one pass.

    The core is the last member that fnopt made, or else the last of all. The groups, the rates
    and the choice of gradients that count toward the norm are the core's.
    """

    before: tuple[optax.GradientTransformation, ...] = field(metadata=STATIC)
    core: Optimizer
    after: tuple[optax.GradientTransformation, ...] = field(metadata=STATIC)

    def init(self, params: PyTree) -> tuple:
        others = self._init_others(params)
        return *others[: len(self.before)], self.core.init(params), *others[len(self.before) :]

    def _init_others(self, params: PyTree) -> tuple:
        return tuple(_optax.init_state(tx, params) for tx in self.before + self.after)

    def _split(self, state: tuple) -> tuple[tuple, PyTree, tuple]:
        at = len(self.before)
        return state[:at], state[at], state[at + 1 :]

    def apply(
        self, grads: PyTree, params: PyTree, state: tuple, options: StepOptions, norm: PyTree
    ) -> tuple[PyTree, tuple]:
        before_state, core_state, after_state = self._split(state)
        active, given = match_active(options.active, params), flatten(grads)
        flags = {n: active.get(n, True) for n in self.trained(flatten(params)) if n in given}

        def unscaled(name: str, grad: Array) -> Array:
            """An unused gradient escapes `found_inf`, so a NaN in it must not reach any norm."""
            grad, flag = options.unscaled(grad), flags.get(name, False)
            is_safe = flag is True or not is_float(grad)
            return grad if is_safe else jnp.where(jnp.isfinite(grad) | flag, grad, 0)

        core_options, passes_updates_on = options, bool(self.after)
        if isinstance(self.core, _optax.Optax) and _optax.holds_rule(before_state):
            # An earlier member wraps the rule, as `optax.MultiSteps` does, and takes its options.
            core_options, passes_updates_on = replace(options, active=None, hyperparams=None), True
        core_options = replace(core_options, as_updates=passes_updates_on or options.as_updates)
        if self.before:
            grads = map_named(unscaled, grads)  # The other members would clip scaled gradients.
            grads, before_state = _optax.update(self.before, grads, before_state, params, options)
            core_options, norm = replace(core_options, grad_scale=None), None
        results, core_state = self.core.apply(grads, params, core_state, core_options, norm)
        if passes_updates_on:
            results, after_state = _optax.update(self.after, results, after_state, params, options)
            results = _optax.apply_masked_updates(results, params, flags, options)
        return results, (*before_state, core_state, *after_state)

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> PyTree:
        return self.core.norm(grads, params, options)

    def rates(self, params: PyTree, state: tuple, options: StepOptions) -> Array:
        return self.core.rates(params, self._split(state)[1], options)

    def check_state(self, state: PyTree, call: str) -> None:
        _check_tuple(state, len(self.before + self.after) + 1, call)
        self.core.check_state(self._split(state)[1], call)

    def takes_extras(self) -> bool:
        return self.core.takes_extras() or any(map(_optax.takes_keywords, self.before + self.after))

    def map_parts(
        self, function: Callable[[Optimizer, Leaves], Optimizer], params: Leaves
    ) -> "Chained":
        return replace(self, core=self.core.map_parts(function, params))

    def tables(self) -> list[Table]:
        suffix = f", in a chain of {len(self.before + self.after) + 1}"
        return [table._replace(caption=table.caption + suffix) for table in self.core.tables()]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        before_state, core_state, after_state = self._split(state)
        saved = self.core.dump(core_state, params)
        if group := next((group for group in saved["param_groups"] if group["params"]), None):
            # A chain within this one has put its members' leaves there too, under a lower depth.
            leaves = flatten({_chain_depth(self.core): before_state + after_state})
            group["chain"] = {**group.get("chain", {}), **leaves}
        return saved

    def restore(self, saved: SavedState, params: PyTree) -> tuple:
        depth, at = _chain_depth(self.core), len(self.before)
        leaves = {
            name: leaf
            for group in saved.groups
            for name, leaf in group.get("chain", {}).items()
            if name.startswith(f"{depth}.")
        }
        like = {depth: self._init_others(params)}
        whole = bool(saved.groups) and not saved.before_edit
        others = _optax.fill_state("this chain", like, leaves, whole=whole)[depth]
        return *others[:at], self.core.restore(saved, params), *others[at:]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partition(Optimizer):
    """Optimizers for separate parameters. Each sees the whole tree, with `None` for the others'.

    `keys` has the patterns of each member. A last member without a key takes all other
    parameters. A last key without a member is a frozen group.
    """

    keys: tuple[Group, ...] = field(metadata=STATIC)
    members: tuple[Optimizer, ...]
    max_grad_norm: Scalar | None = None

    def params_by_member(self, params: Leaves, *, whole: bool = True) -> list[dict]:
        """The parameters of each member. `whole` is as in `assign`."""
        subsets: list[dict] = [{} for _ in range(len(self.keys) + 1)]
        member_of = assign(self.keys, params, whole=whole, noun="members")
        for name in filter(member_of.__contains__, params):
            subsets[member_of[name]][name] = params[name]
        if len(subsets) > len(self.members) and subsets[-1]:
            raise ValueError(
                f"No pattern of the partition matches {listing(subsets[-1])}. Pass rest=, an "
                "optimizer for all other parameters."
            )
        return subsets[: len(self.members)]

    def _views(self, params: PyTree) -> Iterator[tuple[Optimizer, PyTree]]:
        """Each member with its view of `params`."""
        views = (keep_leaves(params, subset) for subset in self.params_by_member(flatten(params)))
        return zip(self.members, views, strict=True)

    def _inputs(
        self, grads: PyTree, params: PyTree, options: StepOptions
    ) -> Iterator[tuple[Optimizer, PyTree, PyTree, StepOptions]]:
        """Each member with its gradients, parameters and options."""
        given, flags = grads_by_name(grads, params), match_active(options.active, params)
        for i, (member, view) in enumerate(self._views(params)):
            active = {name: flags[name] for name in flatten(view) if name in flags}
            its_options = replace(self._options_of(i, options), active=active or None)
            yield member, keep_leaves(view, given), view, its_options

    def _options_of(self, member: int, options: StepOptions) -> StepOptions:
        """In `hyperparams`, a list has a value for each member, and anything else is for all."""
        if not isinstance(options.hyperparams, Mapping):
            return options
        lists = {key: x for key, x in options.hyperparams.items() if isinstance(x, list)}
        common = {k: x for k, x in options.hyperparams.items() if k not in lists and x is not None}
        hyperparams = common | member_values(lists, member, len(self.members))
        return replace(options, hyperparams=hyperparams or None)

    def init(self, params: PyTree) -> tuple:
        return tuple(member.init(view) for member, view in self._views(params))

    def apply(
        self, grads: PyTree, params: PyTree, state: tuple, options: StepOptions, norm: list | None
    ) -> tuple[PyTree, tuple]:
        grads, params = as_arrays(grads), as_arrays(params)
        if self.max_grad_norm is not None:
            norm = self.norm(grads, params, options) if norm is None else norm
            # To a member, the clipping is one more loss scale.
            factor = clip_factor(joint_norm(norm), self.max_grad_norm)
            options = replace(options, grad_scale=options.loss_scale(factor.dtype) / factor)
            norm = jax.tree.map(lambda x: x * factor, norm)
        results: dict[str, Array] = {}
        states: list[PyTree] = []
        inputs = self._inputs(grads, params, options)
        for i, (member, its_grads, view, its_options) in enumerate(inputs):
            its_state, its_norm = state[i], None if norm is None else norm[i]
            traced = (x for x in jax.tree.leaves(its_state) if isinstance(x, jax.core.Tracer))
            if any(map(is_offloaded, traced)):
                # One member at a time, or each would have a wave of moments on the device.
                its_state, states = lax.optimization_barrier((its_state, states))
            stepped, its_state = member.apply(its_grads, view, its_state, its_options, its_norm)
            results |= flatten(stepped)
            states.append(its_state)
        if options.as_updates:
            results |= {n: no_update(x) for n, x in flatten(params).items() if n not in results}
        return map_named(results.get, params), tuple(states)

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: tuple, options: StepOptions
    ) -> tuple[PyTree, ...] | None:
        if self.max_grad_norm is not None:
            raise ValueError("step_param cannot clip: max_grad_norm needs all gradients at once.")
        for i, subset in enumerate(self.params_by_member({name: param}, whole=False)):
            arguments = name, grad, param, state[i], self._options_of(i, options)
            if subset and (results := self.members[i].step_param(*arguments)):
                param, new, *metrics = results
                return param, (*state[:i], new, *state[i + 1 :]), *metrics
        return None

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> list:
        return [member.norm(*inputs) for member, *inputs in self._inputs(grads, params, options)]

    def rates(self, params: PyTree, state: tuple, options: StepOptions) -> Array:
        views = enumerate(self._views(params))
        rates = (m.rates(view, state[i], self._options_of(i, options)) for i, (m, view) in views)
        return jnp.concatenate([jnp.zeros(0), *rates])

    def check_state(self, state: PyTree, call: str) -> None:
        _check_tuple(state, len(self.members), call)
        for member, its_state in zip(self.members, state, strict=True):
            member.check_state(its_state, call)

    def takes_extras(self) -> bool:
        return any(member.takes_extras() for member in self.members)

    def map_parts(
        self, function: Callable[[Optimizer, Leaves], Optimizer], params: Leaves
    ) -> "Partition":
        """The result has names for keys, so that no predicate sees the parameters again."""
        subsets = self.params_by_member(params)
        members = (m.map_parts(function, x) for m, x in zip(self.members, subsets, strict=True))
        return Partition(keys_for(subsets, params), tuple(members), self.max_grad_norm)

    def tables(self) -> list[Table]:
        labels = [*(describe(key.patterns) for key in self.keys), "The rest"]
        norm = "" if self.max_grad_norm is None else f", joint max_grad_norm={self.max_grad_norm}"
        return [
            table._replace(caption=f"{label}: {table.caption}{norm}")
            for label, member in zip(labels, self.members, strict=False)
            for table in member.tables()
        ]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        views = [(m, None) for m in self.members] if params is None else self._views(params)
        norm = {} if self.max_grad_norm is None else {JOINT_NORM: self.max_grad_norm}
        entries: dict[str, Values] = {}
        groups = []
        for i, (member, view) in enumerate(views):
            saved = member.dump(state[i], view)
            entries |= saved["state"]
            groups += [{**group, "member": i, **norm} for group in saved["param_groups"]]
        return {"state": entries, "param_groups": groups}

    def restore(self, saved: SavedState, params: PyTree) -> tuple:
        return tuple(m.restore(saved.part(flatten(x)), x) for m, x in self._views(params))


def inner(optimizer: Optimizer) -> tuple[Optimizer, ...]:
    """The optimizers directly inside this one."""
    if isinstance(optimizer, Chained):
        return (optimizer.core,)
    return optimizer.members if isinstance(optimizer, Partition) else ()


def _chain_depth(optimizer: Optimizer) -> int:
    """How many chains there are in an optimizer, one inside the other."""
    return int(isinstance(optimizer, Chained)) + max(map(_chain_depth, inner(optimizer)), default=0)


def _check_tuple(state: PyTree, size: int, call: str) -> None:
    if type(state) is not tuple or len(state) != size:
        raise wrong_state(state, f"tuple of {size}", call)


def member_values(lists: Values, member: int, members: int) -> dict:
    """From keywords that each list a value or `None` for every member, those of one member."""
    for key, values in lists.items():
        if not isinstance(values, list) or len(values) != members:
            raise ValueError(
                f"There are {members} members, so {key}= must be a list with one value for each, "
                f"or None to leave it alone. It is {values!r}."
            )
    return {key: values[member] for key, values in lists.items() if values[member] is not None}


def keep_leaves(tree: PyTree, leaves: Leaves) -> PyTree:
    """`tree` with these leaves, and `None` in place of all others."""
    return map_named(lambda name, _: leaves.get(name), tree)


def keys_for(subsets: Sequence[Collection[str]], params: Leaves) -> tuple[Group, ...]:
    """The keys of a partition whose members have these names. It freezes all other parameters."""
    others = NameSet(set(params).difference(*subsets))
    return *(Group(NameSet(subset)) for subset in subsets), Group(others, frozen=True)
