"""Parameter groups, and which parameter belongs to which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fnopt._common.names import listing
from fnopt._common.patterns import Pattern, select
from fnopt.optim.rules import HYPERPARAMETERS, Values, checked, flag

Leaves: TypeAlias = Mapping[str, Any]  # A tree's leaves by name.


@dataclass(frozen=True, init=False, repr=False)
class Group:
    """Parameters with settings of their own.

    Args:
        *patterns: Names, globs in which `*` crosses dots, or predicates
            `(name, leaf) -> bool`. A predicate may see a tracer as the leaf.
        frozen: Never step these parameters, and keep no state for them.
        **overrides: Hyperparameters of the optimizer, such as `lr` or `weight_decay`.

    Example:
        >>> Group("*.bias", "*.scale", weight_decay=0)
        Group('*.bias', '*.scale', weight_decay=0.0)
    """

    patterns: tuple[Pattern, ...]
    frozen: bool
    overrides: tuple[tuple[str, object], ...]

    def __init__(self, *patterns: Pattern, frozen: bool = False, **overrides: object) -> None:
        if not patterns or not all(isinstance(p, str) or callable(p) for p in patterns):
            raise TypeError(
                f"Group takes one or more strings or predicates, but it got {patterns!r}. "
                "Unpack a list with Group(*names)."
            )
        if flag("frozen", frozen) and overrides:
            raise ValueError(
                f"A frozen Group takes no steps, so it cannot set {listing(overrides)}."
            )
        overrides = checked(overrides, HYPERPARAMETERS, "a Group")
        vars(self).update(
            patterns=patterns, frozen=frozen, overrides=tuple(sorted(overrides.items()))
        )

    def __getstate__(self) -> Values:
        plain = tuple(frozenset(p) if isinstance(p, Exactly) else p for p in self.patterns)
        return vars(self) | {"patterns": plain}

    def __setstate__(self, state: Values) -> None:
        patterns = tuple(Exactly(p) if type(p) is frozenset else p for p in state["patterns"])
        vars(self).update(state, patterns=patterns)

    def __repr__(self) -> str:
        keywords = (("frozen", True),) if self.frozen else self.overrides
        arguments = [*map(repr, self.patterns), *(f"{key}={value!r}" for key, value in keywords)]
        return f"Group({', '.join(arguments)})"


class Exactly(frozenset[str]):
    """A predicate for a list of names, none of which is read as a glob. It may be empty."""

    def __call__(self, name: str, _leaf: object) -> bool:
        return name in self


def assign(groups: Sequence[Group], leaves: Leaves, *, whole: bool) -> dict[str, int]:
    """Returns the index of each trained parameter's group, or `len(groups)` if it has none.

    If `leaves` is the `whole` model, a pattern that matches nothing is an error.
    """
    patterns = [group.patterns for group in groups]
    found = owners(patterns, leaves, "groups", lambda i: str(groups[i]), whole=whole)
    return {
        name: found.get(name, len(groups))
        for name in sorted(leaves)
        if name not in found or not groups[found[name]].frozen
    }


def owners(
    patterns: Sequence[Sequence[Pattern]],
    leaves: Leaves,
    noun: str,
    label: Callable[[int], str],
    *,
    whole: bool,
) -> dict[str, int]:
    """Returns, for each matched parameter, the index of the one set of patterns that has it.

    `noun` and `label` name the sets in the error for an overlap. `whole` is as in `assign`.
    """
    found: dict[str, int] = {}
    for i, own in enumerate(patterns):
        for pattern in own:
            names = select(pattern, leaves)
            # optax probes `init` with a tree that has no leaves.
            if whole and leaves and not names and pattern != Exactly():
                raise ValueError(
                    f"The pattern {pattern!r} matches no parameter among {listing(leaves)}."
                )
            for name in names:
                if found.setdefault(name, i) != i:
                    both = f"{label(found[name])} and {label(i)}"
                    raise ValueError(
                        f"Parameter {name!r} is in two {noun}: {both}. Their order does not "
                        "decide, so narrow one pattern, or use a predicate f(name, leaf)."
                    )
    return found
