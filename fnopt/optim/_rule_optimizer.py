"""One of fnopt's rules with its settings and groups. This is where a step happens."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from fnopt._common.names import PyTree, flatten, listing, map_named, name_difference
from fnopt._common.tables import Table
from fnopt.optim import backends, state_dict
from fnopt.optim._inputs import (
    StepOptions,
    as_arrays,
    dtype_of,
    is_float,
    match_active,
    match_grads,
    types_hide_shards,
)
from fnopt.optim._optimizer import Optimizer, clip_factor, grad_norm, scalar_dtype, wrong_state
from fnopt.optim.encoding import Encoding, noise_keys, noise_offset
from fnopt.optim.groups import Group, Leaves, NameSet, assign, describe
from fnopt.optim.hyperparameters import (
    Layout,
    Scalar,
    Values,
    checked,
    flag,
    optional_number,
    read_table,
    tabulate,
)
from fnopt.optim.rules import Moments, Rule, State
from fnopt.optim.state import (
    moments_by_name,
    on_device_of,
    one_moment_each,
    with_moments,
    zero_counts,
    zeros_for,
)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["numbers", "max_grad_norm"],
    meta_fields=["rule", "selectors", "variants", "layout", "encoding", "fused"],
    drop_fields=["defaults", "groups"],
)
@dataclass(frozen=True)
class RuleOptimizer(Optimizer):
    """What `fnopt.adamw` and its kin hold: a rule, with hyperparameters for each group.

    Groups are numbered in their order. The parameters that are in none get the next number.
    """

    rule: Rule
    selectors: tuple[Group, ...]  # The groups without their hyperparameters.
    variants: tuple[Hashable, ...]  # By group, the settings that are compiled in, as `amsgrad` is.
    layout: Layout  # This and `numbers` hold all other hyperparameters: see `tabulate`.
    numbers: PyTree = field(compare=False)
    encoding: Encoding
    fused: bool | None
    max_grad_norm: Scalar | None
    # The hyperparameters as the user gave them. The pytree omits both, so no new rate recompiles.
    defaults: tuple[tuple[str, Any], ...] = ()
    groups: tuple[Group, ...] = ()

    @classmethod
    def create(
        cls,
        rule: Rule,
        groups: Sequence[Group] = (),
        fused: bool | None = None,
        state_dtype: DTypeLike | None = None,
        rounding: str | None = None,
        max_grad_norm: Scalar | None = None,
        **defaults: object,
    ) -> "RuleOptimizer":
        """Validates the arguments of a function such as `adamw`."""
        defaults = checked(defaults, rule.hyperparameters, rule.name)
        if not isinstance(groups, Sequence) or not all(isinstance(g, Group) for g in groups):
            raise TypeError(f"groups must be a list of fnopt.Group, but it is {groups!r}.")
        for group in groups:
            checked(dict(group.overrides), rule.hyperparameters, f"A Group of {rule.name}")
        resolved, encoding = _resolve(defaults, groups), Encoding.checked(state_dtype, rounding)
        for variant in (variants := tuple(map(rule.variant, resolved))):
            encoding.check_slots(rule.name, rule.slots_of(variant))
        layout, numbers = tabulate(resolved, omit=rule.structural)
        return cls(
            rule=rule,
            selectors=tuple(
                Group(*g.patterns, frozen=g.frozen, optional=g.optional) for g in groups
            ),
            variants=variants,
            layout=layout,
            numbers=numbers,
            encoding=encoding,
            fused=None if fused is None else flag("fused", fused),
            max_grad_norm=optional_number("max_grad_norm", max_grad_norm),
            defaults=tuple((key, defaults[key]) for key in rule.hyperparameters),
            groups=tuple(groups),
        )

    def arguments(self) -> dict[str, Any]:
        """The keywords with which `create` gives this optimizer."""
        others = {
            **self.encoding._asdict(),
            "max_grad_norm": self.max_grad_norm,
            "groups": list(self.groups) or None,
            "fused": self.fused,
        }
        return dict(self.defaults) | {key: x for key, x in others.items() if x is not None}

    def with_arguments(self, **changes: Any) -> "RuleOptimizer":
        return self.create(self.rule, **self.arguments() | changes)

    def resolved(self) -> list[dict[str, Any]]:
        """Each group's hyperparameters in full, and then the defaults."""
        return _resolve(dict(self.defaults), self.groups)

    def _with_hyperparams(self, hyperparams: Values | None) -> "RuleOptimizer":
        """This optimizer with the `hyperparams=` of one step in place of its defaults."""
        if hyperparams is None:
            return self
        rule = self.rule
        checks = {k: check for k, check in rule.hyperparameters.items() if k not in rule.structural}
        defaults = dict(self.defaults) | checked(hyperparams, checks, "hyperparams")
        resolved = _resolve(defaults, self.groups)
        for group, values in enumerate(resolved):
            if len(rule.slots_of(rule.variant(values))) > len(self.slots(group)):
                raise ValueError(
                    f"hyperparams cannot switch {rule.slot_option} on, since the state has no "
                    f"place for it. Give {rule.name} a {rule.slot_option} other than 0."
                )
        layout, numbers = tabulate(resolved, omit=rule.structural)
        return replace(self, layout=layout, numbers=numbers)

    def with_fixed_groups(self, params: Leaves) -> "RuleOptimizer":
        """This optimizer with its patterns matched once, so that no predicate sees other shapes."""
        group_of = self.trained(params)
        names = [NameSet(n for n in group_of if group_of[n] == i) for i in range(len(self.groups))]
        frozen = NameSet(params.keys() - group_of.keys())
        selectors = (
            Group(frozen, frozen=True) if group.frozen else Group(names[i])
            for i, group in enumerate(self.groups)
        )
        return replace(self, selectors=tuple(selectors))

    def slots(self, group: int) -> tuple[str, ...]:
        """The moments that the parameters of a group have."""
        return self.rule.slots_of(self.variants[group])

    def names_with_moments(self, group_of: Mapping[str, int]) -> list[str]:
        """The parameters that have moments, and with them an element of `steps`."""
        return [name for name, group in group_of.items() if self.slots(group)]

    def listed_groups(self, group_of: Mapping[str, int]) -> list[int]:
        """The state dict's groups: those with a parameter, and a `NamedOptimizer`'s empty ones."""
        empty = (i for i, group in enumerate(self.selectors) if group == Group(NameSet()))
        return sorted({*group_of.values(), *empty})

    def trained(self, params: Leaves) -> dict[str, int]:
        """The group of each parameter that is not frozen, having checked that it can train."""
        for name, group in (group_of := assign(self.selectors, params)).items():
            self.encoding.check_param(name, dtype_of(name, params[name]))
            self.rule.check_param(self.variants[group], name, params[name])
        return group_of

    def init(
        self, params: PyTree, saved: Callable[[str, Sequence[str]], Moments] = lambda *_: ()
    ) -> State:
        """The state at step 0. `saved(name, slots)` may give a parameter's moments."""
        group_of, moments = self.trained(leaves := flatten(params)), {}
        for name, group in group_of.items():
            param, slots = leaves[name], self.slots(group)
            with on_device_of(param):
                dtypes = (self.encoding.dtype(jnp.result_type(param), slot) for slot in slots)
                arrays = saved(name, slots) or (zeros_for(param, dtype) for dtype in dtypes)
                moments[name] = dict(zip(slots, arrays, strict=True))

        def tree(slot: str) -> PyTree:
            def moment(name: str, _: Array) -> Array | None:
                # Unlike None, EmptyState tells a state dict that the parameter is trained.
                is_empty = moments.get(name) == {}
                return optax.EmptyState() if is_empty else moments.get(name, {}).get(slot)

            used = any(slot in self.rule.slots_of(variant) for variant in self.variants)
            return map_named(moment, params) if used or slot == self.rule.slots[0] else None

        size = max(1, len(self.names_with_moments(group_of)))  # Orbax refuses an empty array.
        counts = zero_counts(params, ()), zero_counts(params, (size,))
        return self.rule.state_type(*counts, *map(tree, self.rule.slots))

    def check_state(self, state: PyTree, call: str) -> None:
        if not isinstance(state, self.rule.state_type):
            raise wrong_state(state, self.rule.state_type.__name__, call)

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> Array:
        return _norm(self, as_arrays(grads), as_arrays(params), _for_jit(options))

    def rates(self, params: PyTree, state: State, options: StepOptions) -> Array:
        groups = np.array(self.listed_groups(assign(self.selectors, flatten(params))), int)
        current = self._with_hyperparams(options.hyperparams)
        lr = read_table(current.layout, current.numbers, state.count, jnp.result_type(float))["lr"]
        return jnp.asarray(lr.value[groups])

    def apply(
        self, grads: PyTree, params: PyTree, state: State, options: StepOptions, norm: Array | None
    ) -> tuple[PyTree, State]:
        current = self._with_hyperparams(options.hyperparams)
        if isinstance(state.count, jax.core.Tracer):
            # The caller compiles, and XLA does that much faster with the numbers as constants.
            return current._apply(grads, params, state, options, norm)
        try:
            # One cached dispatch for any numbers, with the names checked only while tracing.
            return _jitted_apply(current, grads, params, state, _for_jit(options), norm)
        except TypeError:
            as_arrays(params)  # Raises a clearer error than jit does for a leaf that is no array.
            raise

    def _apply(
        self, grads: PyTree, params: PyTree, state: State, options: StepOptions, norm: Array | None
    ) -> tuple[PyTree, State]:
        """Matches everything by name, and hands the arithmetic to a back end."""
        all_grads, params, state = as_arrays(grads), as_arrays(params), as_arrays(state)
        group_of = self.trained(leaves := flatten(params))
        moments = self._checked_moments(state, group_of, leaves)
        grads = match_grads(all_grads, params, group_of)
        flags = match_active(options.active, params)

        # Leaves of one shape are adjacent, so that a GPU can step them in one kernel.
        names = sorted(grads, key=lambda name: (leaves[name].shape, leaves[name].dtype.name))
        results, steps = {}, state.steps
        if names:
            counted, groups = self.names_with_moments(group_of), [group_of[n] for n in names]
            t, active, steps = _advance(state, counted, names, flags, options)

            # The step's scalars make a table, with a row for each of `names`.
            dtype = scalar_dtype({name: leaves[name] for name in names})
            by_group = read_table(self.layout, self.numbers, state.count, dtype)
            by_leaf = jax.tree.map(lambda column: _take(column, np.array(groups)), by_group)
            factor = 1 / options.loss_scale(dtype)  # One factor unscales, clips and maximizes.
            if self.max_grad_norm is not None:
                norm = grad_norm(grads, params, options, self.fused) if norm is None else norm
                factor = factor * clip_factor(norm.astype(dtype), self.max_grad_norm)
            maximize = by_leaf.get("maximize")
            sign = np.ones(len(names), dtype) if maximize is None else 1 - 2 * maximize.value
            coefficients = self.rule.coefficients(by_leaf, t.astype(dtype))
            table = backends.Scalars(sign * factor, coefficients, active.astype(dtype))

            stochastic = any(self.encoding.needs_noise(leaves[name].dtype) for name in names)
            masked = isinstance(active, Array)
            kind = backends.StepKind(
                self.rule, self.variants, self.encoding, stochastic, masked, options.as_updates
            )
            self._check_whole_matrices(names, leaves, options)
            keys = _noise_keys(names, t, leaves, options)
            inputs = [(grads[name], leaves[name], moments[name]) for name in names]
            stepped = backends.step(kind, self.fused, groups, table, keys, inputs)
            for name, (result, new_moments) in zip(names, stepped, strict=True):
                results[name], moments[name] = result, new_moments

        if options.as_updates:
            # Every update has its gradient's dtype, even that of a parameter that takes no step.
            dtypes = {name: x.dtype for name, x in flatten(all_grads).items() if is_float(x)}
            for name in (name for name in leaves if name not in results):
                like = leaves[name].astype(dtypes.get(name, leaves[name].dtype))
                results[name] = backends.no_update(like)
        count = options.unless_skipped(_increment(state.count), state.count)
        return map_named(results.get, params), with_moments(state, count, steps, moments)

    def _checked_moments(
        self, state: State, group_of: Mapping[str, int], params: Leaves
    ) -> dict[str, Moments]:
        """The moments of each trained parameter, if `init` could have made them."""
        found = moments_by_name(state)
        if difference := name_difference(expected=self.names_with_moments(group_of), found=found):
            raise ValueError(f"The state was made for other parameters or groups: {difference}.")
        for name, moments in found.items():
            if difference := name_difference(expected=self.slots(group_of[name]), found=moments):
                option = self.rule.slot_option
                raise ValueError(
                    f"The state of {name!r} was made with another {option}: {difference}."
                )
            for slot, moment in moments.items():
                shape, dtype = params[name].shape, self.encoding.dtype(params[name].dtype, slot)
                if (moment.shape, moment.dtype) != (shape, dtype):
                    raise ValueError(
                        f"{slot} of {name!r} is {moment.dtype}{list(moment.shape)}, but this "
                        f"parameter and state_dtype call for {dtype}{list(shape)}. "
                        "To convert a state, pass it through state_dict and load_state_dict."
                    )
        return {name: tuple(found.get(name, {}).values()) for name in group_of}

    def _check_whole_matrices(self, names: list[str], params: Leaves, options: StepOptions) -> None:
        for name in () if self.rule.elementwise else names:
            if axes := options.split_axes(name, params[name]):
                raise ValueError(
                    f"{self.rule.name} needs each matrix whole, but shard_map has split {name!r} "
                    f"over {listing(axes)}. Step outside shard_map. If only an axis of stacked "
                    "matrices is split, pass axis_name=()."
                )

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: State, options: StepOptions
    ) -> tuple[PyTree, ...] | None:
        """Takes an ordinary step of a model that has only this parameter, at its own count."""
        flags = match_active(options.active, getattr(state, self.rule.slots[0]))
        group, found = (
            assign(self.groups, {name: param}, whole=False).get(name),
            moments_by_name(state),
        )
        if group is not None and name not in (known := one_moment_each(state)):
            raise ValueError(f"No parameter is named {name!r}. The state has {listing(known)}.")
        if group is None or grad is None:
            return None
        if self.max_grad_norm is not None:
            raise ValueError("step_param cannot clip: max_grad_norm needs all gradients at once.")
        current = self._with_hyperparams(options.hyperparams)
        has_schedule = any(g == group for _, g, _ in current.layout.schedules)
        if name not in found and (has_schedule or self.encoding.needs_noise(dtype_of(name, param))):
            raise ValueError(
                f"step_param needs the count of {name!r} for a schedule or stochastic rounding, "
                "but a parameter without moments has none. Use step."
            )
        # The other groups stay, so that `hyperparams` means the same, but they match nothing.
        unused = Group(NameSet(), frozen=True)
        selectors = (
            Group(NameSet([name])) if i == group else unused for i in range(len(self.groups))
        )
        row = list(found).index(name) if name in found else 0
        trees = ({name: found.get(name, {}).get(slot)} for slot in self.rule.slots)
        small = self.rule.state_type(state.steps[row], state.steps[row : row + 1], *trees)
        options = replace(options, active={name: flags[name]} if name in flags else None)
        alone = replace(self, selectors=tuple(selectors))
        new, small, *metrics = alone.step({name: grad}, {name: param}, small, options)
        moments = {name: tuple(x.values()) for name, x in moments_by_name(small).items()}
        steps = state.steps.at[row].set(small.steps[0])
        return new[name], with_moments(state, state.count, steps, moments), *metrics

    def tables(self) -> list[Table]:
        """The groups in their order, and then the defaults unless the groups list every name."""
        keys = self.rule.hyperparameters

        def row(label: str, values: Values | None) -> tuple[object, ...]:
            if values is None:
                return label, "frozen", *[""] * (len(keys) - 1)
            shown = jax.tree.map(
                lambda x: "schedule" if callable(x) else x, values, is_leaf=callable
            )
            return label, *(shown[key] for key in keys)

        *by_group, defaults = self.resolved()
        rows = [
            row(describe(group.patterns), None if group.frozen else values)
            for group, values in zip(self.groups, by_group, strict=True)
            if group.patterns != (NameSet(),)
        ]
        if not self.groups or not isinstance(self.groups[0].patterns[0], NameSet):
            rows.append(row("(all others)" if rows else "(all)", defaults))
        shared = (f"{key}={x}" for key, x in self.arguments().items() if key in state_dict.SHARED)
        return [Table(", ".join((self.rule.name, *shared)), ("parameters", *keys), rows)]

    def dump(self, state: State, params: PyTree) -> state_dict.StateDict:
        return state_dict.dump_rule(self, state, params)

    def restore(self, saved: state_dict.SavedState, params: PyTree) -> State:
        return state_dict.restore_rule(self, saved, params)


_jitted_apply = jax.jit(RuleOptimizer._apply)


@jax.jit(inline=True)
def _norm(optimizer: RuleOptimizer, grads: PyTree, params: PyTree, options: StepOptions) -> Array:
    matched = match_grads(grads, params, optimizer.trained(flatten(params)))
    return grad_norm(matched, params, options, optimizer.fused)


def _resolve(defaults: Values, groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [*({**defaults, **dict(group.overrides)} for group in groups), dict(defaults)]


def _for_jit(options: StepOptions) -> StepOptions:
    """The options without those that may hold more than arrays."""
    return replace(options, hyperparams=None, extras={})


def _advance(
    state: State, counted: list[str], names: list[str], flags: Leaves, options: StepOptions
) -> tuple[Array, Array, Array]:
    """The step number of each of `names`, whether each is active, and the new `steps`.

    `counted` has the name for each element of `steps`. Any other parameter goes by `count`.
    """
    stepped = set(names)

    def are_active(some: list[str]) -> Array:
        active: Any = np.array([name in stepped for name in some])
        if flags:
            active = active & jnp.stack([flags.get(name, True) for name in some])
        return active if options.found_inf is None else active & ~options.skipped()

    row_of = {name: row for row, name in enumerate(counted)}
    rows = np.array([row_of.get(name, len(state.steps)) for name in names])
    counts = state.steps if stepped <= row_of.keys() else jnp.append(state.steps, state.count)
    advances = are_active(counted) if counted else False
    steps = jnp.where(advances, _increment(state.steps), state.steps)
    return _take(_increment(counts), rows), are_active(names), steps


def _noise_keys(names: list[str], t: Array, params: Leaves, options: StepOptions) -> Array:
    """Each parameter's key, moved to the start of the part of it that this step has."""
    keys = noise_keys(names, t)
    if options.row is not None:
        keys += jnp.stack([noise_offset(params[name], options.row) for name in names])
    if options.axis_name is not None and types_hide_shards():
        shard = {n: jnp.asarray(lax.axis_index(options.split_axes(n, params[n]))) for n in names}
        keys += jnp.stack([noise_offset(params[name], shard[name]) for name in names])
    return keys


def _take(vector: Array, rows: np.ndarray) -> Array:
    """`vector[rows]`, kept apart from the arithmetic that follows.

    On a GPU, two of XLA's passes would move a gather's reshape back and forth across that
    arithmetic, and take the caller's whole program through 25 rounds of simplification.
    """
    is_gather = isinstance(vector, Array) and len(vector) > 1
    return lax.optimization_barrier(vector[rows]) if is_gather else vector[rows]


def _increment(count: Array) -> Array:
    """One more, but never past the largest int32."""
    return jnp.minimum(count, 2**31 - 2) + 1
