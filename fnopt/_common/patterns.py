"""Selects leaves by glob or by predicate."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

Pattern: TypeAlias = str | Callable[[str, Any], bool]


def check_pattern(pattern: Pattern) -> Pattern:
    """Refuses an NNX filter. It can be called as a predicate can, but would select wrongly."""
    kind = pattern if isinstance(pattern, type) else type(pattern)
    if any(base.__module__.startswith("flax.nnx") for base in kind.__mro__):
        raise TypeError(
            f"{pattern!r} is a filter of NNX, but fnopt selects parameters by name. To train only "
            "some Variables, pass the filter as wrt= to fnopt.flax.Optimizer, or to nnx.state."
        )
    return pattern


def matches(pattern: Pattern, name: str, leaf: Any) -> bool:
    """Whether a predicate accepts the leaf, or a glob its name. `*` crosses dots."""
    if callable(pattern):
        return bool(pattern(name, leaf))
    # A name such as "w[0]" is also a glob, and one that would not match it.
    return name == pattern or fnmatchcase(name, pattern)


def select(pattern: Pattern, leaves: Mapping[str, Any]) -> list[str]:
    """Returns the names of the leaves that `pattern` matches."""
    if isinstance(pattern, str) and set(pattern).isdisjoint("*?["):
        return [pattern] if pattern in leaves else []  # A long list of names stays linear.
    check_pattern(pattern)
    return [name for name, leaf in leaves.items() if matches(pattern, name, leaf)]
