"""Selects leaves by glob or by predicate."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

Pattern: TypeAlias = str | Callable[[str, Any], bool]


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
    return [name for name, leaf in leaves.items() if matches(pattern, name, leaf)]
