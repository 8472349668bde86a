"""Parameter groups, and which parameter belongs to which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fnopt._common.names import Pattern, check_pattern, listing, select
from fnopt.optim.hyperparameters import Values, checked, flag
from fnopt.optim.rules import HYPERPARAMETERS

Leaves: TypeAlias = Mapping[str, Any]  # A tree's leaves by name.


@dataclass(frozen=True, init=False, repr=False)
class Group:
    """Parameters with settings of their own.

    Args:
        *patterns: Names, globs in which `*` crosses dots, or predicates
            `(name, leaf) -> bool`. A predicate may see a tracer as the leaf.
        frozen: Never step these parameters, and keep no state for them. This wins over the
            settings of any other group that matches them.
        optional: Accept a pattern that matches nothing, so that one list of groups can serve
            several models.
        **overrides: Hyperparameters of the optimizer, such as `lr` or `weight_decay`.

    Example:
        >>> Group("*.bias", "*.scale", weight_decay=0)
        Group('*.bias', '*.scale', weight_decay=0.0)
    """

    patterns: tuple[Pattern, ...]
    frozen: bool
    overrides: tuple[tuple[str, object], ...]
    optional: bool = False

    def __init__(
        self, *patterns: Pattern, frozen: bool = False, optional: bool = False, **overrides: object
    ) -> None:
        if not patterns or not all(isinstance(p, str) or callable(p) for p in patterns):
            raise TypeError(
                f"Group takes one or more strings or predicates, but it got {patterns!r}. "
                "Unpack a list with Group(*names)."
            )
        if flag("frozen", frozen) and overrides:
            raise ValueError(
                f"A frozen Group takes no steps, so it cannot set {listing(overrides)}."
            )
        vars(self).update(
            patterns=tuple(map(check_pattern, patterns)),
            frozen=frozen,
            overrides=tuple(sorted(checked(overrides, HYPERPARAMETERS, "a Group").items())),
            optional=flag("optional", optional),
        )

    # A pickle has a plain frozenset for a `NameSet`, so that it names no private class.
    def __getstate__(self) -> Values:
        plain = tuple(frozenset(p) if isinstance(p, NameSet) else p for p in self.patterns)
        return vars(self) | {"patterns": plain}

    def __setstate__(self, state: Values) -> None:
        patterns = tuple(NameSet(p) if type(p) is frozenset else p for p in state["patterns"])
        vars(self).update(state, patterns=patterns)

    def __repr__(self) -> str:
        flags = [(key, True) for key in ("frozen", "optional") if getattr(self, key)]
        keywords = (f"{key}={value!r}" for key, value in (*flags, *self.overrides))
        return f"Group({', '.join([*map(repr, self.patterns), *keywords])})"


class NameSet(frozenset[str]):
    """A predicate for a list of names, none of which is read as a glob. It may be empty."""

    def __call__(self, name: str, _leaf: object) -> bool:
        return name in self


def _members(group: Group, leaves: Leaves, whole: bool) -> list[str]:
    names = []
    for pattern in group.patterns:
        names += (found := select(pattern, leaves))
        # optax probes `init` with a tree that has no leaves.
        if whole and leaves and not (found or group.optional or pattern == NameSet()):
            raise ValueError(
                f"The pattern {pattern!r} matches no parameter among {listing(leaves)}. "
                "A Group with optional=True accepts that."
            )
    return names


def assign(
    groups: Sequence[Group], leaves: Leaves, *, whole: bool = True, noun: str = "groups"
) -> dict[str, int]:
    """Returns, by sorted name, each trained parameter's group, or `len(groups)` if it has none.

    If `leaves` is the `whole` model, a pattern that matches nothing is an error. `noun` names
    the groups in the error for an overlap.
    """
    matched = [_members(group, leaves, whole) for group in groups]
    frozen = {
        n for group, names in zip(groups, matched, strict=True) if group.frozen for n in names
    }
    group_of: dict[str, int] = {}
    for i, names in enumerate(matched):
        for name in names:
            if name not in frozen and group_of.setdefault(name, i) != i:
                both = " and ".join(describe(groups[k].patterns) for k in (group_of[name], i))
                raise ValueError(
                    f"Parameter {name!r} is in two {noun}: {both}. Their order does not "
                    "decide, so narrow one pattern, or use a predicate f(name, leaf)."
                )
    return {name: group_of.get(name, len(groups)) for name in sorted(leaves) if name not in frozen}


def describe(patterns: Sequence[Pattern]) -> str:
    """Spells out patterns for a table or an error."""

    def spell(pattern: Pattern) -> str:
        if isinstance(pattern, NameSet):
            return listing(pattern, most=3)
        return repr(pattern) if isinstance(pattern, str) else "(a predicate)"

    more = [f"and {len(patterns) - 10} more"] if patterns[10:] else []
    return ", ".join([*map(spell, patterns[:10]), *more])
