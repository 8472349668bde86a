"""An optimizer's settings, and the part of them that shapes the compiled step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.patterns import Pattern
from fnopt._common.tables import Table
from fnopt.optim.rules import (
    SCHEDULED,
    Encoding,
    Moments,
    Rule,
    Scalar,
    State,
    Values,
    checked,
    flag,
    number,
)
from fnopt.optim.step._groups import Exactly, Group, Leaves, assign
from fnopt.optim.step._inputs import beside, counter, dtype_of, zeros_for

# The settings that affect results, and that no group can override.
SHARED = ("state_dtype", "rounding", "max_grad_norm")


class Structure(NamedTuple):
    """The settings without their numbers, so that no change of a number causes a compile.

    `variants` and `schedules` have an entry for each group, and a last one for the defaults.
    """

    rule: Rule
    groups: tuple[Group, ...]
    variants: tuple[Hashable, ...]
    schedules: tuple[tuple[Callable | None, ...], ...]
    fused: bool | None
    encoding: Encoding

    def slots(self, group: int) -> tuple[str, ...]:
        return self.rule.slots_of(self.variants[group])

    def counted(self, group_of: Mapping[str, int]) -> list[str]:
        """The parameters that have moments, and with them an element of `steps`."""
        return [name for name, group in group_of.items() if self.slots(group)]

    def listed(self, group_of: Mapping[str, int]) -> list[int]:
        """The groups of the state dict: those with a parameter, and any that is a list of names."""
        lists = (
            i for i, g in enumerate(self.groups) if g.patterns == (Exactly(),) and not g.frozen
        )
        return sorted({*group_of.values(), *lists})

    def moment_dtypes(self, group: int, name: str, param: object) -> dict[str, jnp.dtype]:
        """How a parameter's moments are stored, by slot. Raises if it cannot be trained."""
        self.encoding.check_param(name, dtype := dtype_of(name, param))
        return {slot: self.encoding.dtype(dtype, slot) for slot in self.slots(group)}

    def trained(self, params: Leaves) -> dict[str, int]:
        """The group of each parameter that is not frozen, having checked that it can train."""
        group_of = assign(self.groups, params, whole=True)
        dtypes = {name: dtype_of(name, params[name]) for name in group_of}
        for name, group in group_of.items():
            self.encoding.check_param(name, dtypes[name])
            self.rule.check_param(self.variants[group], name, params[name])
        rounds = self.encoding.is_lossy or jnp.bfloat16 in dtypes.values()
        if self.encoding.stochastic and group_of and not rounds:
            raise ValueError(
                "rounding='stochastic' has nothing to round: no trained parameter is bfloat16, "
                "and state_dtype is neither 'bfloat16' nor 'int8'. Pass rounding='nearest'."
            )
        return group_of

    def init(
        self,
        params: PyTree,
        saved: Callable[[str, tuple[str, ...], Array], Moments | None] = lambda *_: None,
    ) -> State:
        """Returns the state at step 0, placed as the parameters are.

        `saved(name, slots, param)` may give a parameter's moments in place of zeros.
        """
        group_of, moments = self.trained(leaves := flatten(params)), {}
        for name, group in group_of.items():
            dtypes = self.moment_dtypes(group, name, param := leaves[name])
            with beside(param):
                zeros = (zeros_for(param, dtype) for dtype in dtypes.values())
                given = saved(name, tuple(dtypes), param)
                moments[name] = dict(zip(dtypes, given or zeros, strict=True))

        def tree(slot: str) -> PyTree:
            def moment(name: str, _: Array) -> Array | None:
                # Unlike None, this tells a state dict that the parameter is trained.
                empty = moments.get(name) == {}
                return optax.EmptyState() if empty else moments.get(name, {}).get(slot)

            used = any(slot in self.rule.slots_of(variant) for variant in self.variants)
            return map_named(moment, params) if used or slot == self.rule.slots[0] else None

        # Orbax refuses an empty array.
        steps = counter(params, (max(1, len(self.counted(group_of))),))
        return self.rule.state_type(counter(params, ()), steps, *map(tree, self.rule.slots))


@dataclass(frozen=True)
class Settings:
    """The arguments of a function such as `adamw`, validated and hashable."""

    rule: Rule
    defaults: tuple[tuple[str, object], ...]
    groups: tuple[Group, ...]
    fused: bool | None
    encoding: Encoding
    max_grad_norm: Scalar | None

    @classmethod
    def checked(
        cls,
        rule: Rule,
        groups: Sequence[Group] = (),
        fused: bool | None = None,
        state_dtype: DTypeLike | None = None,
        rounding: str = "nearest",
        max_grad_norm: Scalar | None = None,
        **defaults: object,
    ) -> "Settings":
        defaults = checked(defaults, rule.hyperparameters, rule.name)
        if not isinstance(groups, Sequence) or not all(isinstance(g, Group) for g in groups):
            raise TypeError(f"groups must be a list of fnopt.Group, but it is {groups!r}.")
        for group in groups:
            checked(dict(group.overrides), rule.hyperparameters, f"A Group of {rule.name}")
        settings = cls(
            rule,
            tuple((key, defaults[key]) for key in rule.hyperparameters),
            tuple(groups),
            None if fused is None else flag("fused", fused),
            Encoding.checked(state_dtype, rounding),
            None if max_grad_norm is None else number("max_grad_norm", max_grad_norm),
        )
        settings.structure()  # Checks each group's hyperparameters against each other.
        return settings

    def shared(self) -> dict[str, Any]:
        """Those of the `SHARED` settings that are not at their defaults."""
        state_dtype, stochastic = self.encoding
        values = state_dtype, "stochastic" if stochastic else None, self.max_grad_norm
        return {key: value for key, value in zip(SHARED, values, strict=True) if value is not None}

    def arguments(self) -> dict[str, Any]:
        """The keywords that give these settings."""
        groups = {"groups": list(self.groups)} if self.groups else {}
        fused = {} if self.fused is None else {"fused": self.fused}
        return {**dict(self.defaults), **self.shared(), **groups, **fused}

    def resolve(self, hyperparams: Values | None = None) -> list[dict[str, Any]]:
        """Returns each group's hyperparameters in full, and then the defaults."""
        defaults, rule = dict(self.defaults), self.rule
        if hyperparams is not None:
            checks = {
                k: check for k, check in rule.hyperparameters.items() if k not in rule.structural
            }
            defaults |= checked(hyperparams, checks, "hyperparams")
        return [*(defaults | dict(group.overrides) for group in self.groups), defaults]

    def structure(self, hyperparams: Values | None = None) -> Structure:
        rule, resolved = self.rule, self.resolve(hyperparams)
        variants = tuple(map(rule.variant, resolved if hyperparams is None else self.resolve()))
        for variant, values in zip(variants, resolved if hyperparams else (), strict=False):
            if len(rule.slots_of(rule.variant(values))) > len(rule.slots_of(variant)):
                raise ValueError(
                    f"hyperparams cannot switch {rule.slot_option} on, since the state has no "
                    f"place for it. Give {rule.name} a {rule.slot_option} other than 0."
                )
        for variant in variants:
            self.encoding.check_slots(rule.name, rule.slots_of(variant))
        return Structure(
            self.rule,
            tuple(Group(*group.patterns, frozen=group.frozen) for group in self.groups),
            variants,
            tuple(tuple(_schedule(values[key]) for key in SCHEDULED) for values in resolved),
            self.fused,
            self.encoding,
        )

    def table(self) -> Table:
        """The groups in their order, and then the defaults unless the groups list every name."""
        keys = self.rule.hyperparameters

        def row(label: str, values: Values | None) -> tuple[object, ...]:
            if values is None:
                return label, "frozen", *[""] * (len(keys) - 1)
            return label, *("schedule" if callable(values[key]) else values[key] for key in keys)

        *own, defaults = self.resolve()
        rows = [
            row(label(group.patterns), None if group.frozen else values)
            for group, values in zip(self.groups, own, strict=True)
            if group.patterns != (Exactly(),)
        ]
        if not self.groups or not isinstance(self.groups[0].patterns[0], Exactly):
            rows.append(row("(all others)" if rows else "(all)", defaults))
        shared = (f"{key}={value}" for key, value in self.shared().items())
        return Table(", ".join((self.rule.name, *shared)), ("parameters", *keys), rows)


def label(patterns: Sequence[Pattern]) -> str:
    """Spells out patterns for a table or an error."""

    def spelled(pattern: Pattern) -> str:
        if isinstance(pattern, Exactly):
            return listing(pattern, most=3)
        return repr(pattern) if isinstance(pattern, str) else "(a predicate)"

    more = [f"and {len(patterns) - 10} more"] if patterns[10:] else []
    return ", ".join([*map(spelled, patterns[:10]), *more])


def _schedule(value: Any) -> Callable | None:
    """A schedule in a form that jit can hash, or None for a number."""
    if not callable(value):
        return None
    try:
        hash(value)
    except TypeError:
        return value.__call__  # A dataclass, say. Its bound method hashes by identity.
    return value
