"""Gives a pytree's leaves dotted names, and selects leaves by a glob or a predicate."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

import jax
from jax import tree_util

PyTree: TypeAlias = Any
Path: TypeAlias = tree_util.KeyPath
Key: TypeAlias = tuple[str, ...]
IsLeaf: TypeAlias = Callable[[Any], bool] | None
Pattern: TypeAlias = str | Callable[[str, Any], bool]
T = TypeVar("T")

_BOXES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


def flatten(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of `tree` by name, in JAX's leaf order.

    A name is the leaf's path joined with dots. Flax boxes (`nnx.Variable`,
    `nn.Partitioned`) add nothing to it, and `None` is no leaf.

    Raises:
        ValueError: If two paths spell the same name.

    Example:
        >>> flatten({"encoder": [{"w": 1.0}, {"w": 2.0}], "head": None})
        {'encoder.0.w': 1.0, 'encoder.1.w': 2.0}
    """
    return {name: leaf for name, (_, leaf) in index(tree).items()}


def unflatten(flat: Mapping[str, Any], *, like: T) -> T:
    """Returns a tree with the structure of `like` and the leaves of `flat`.

    Raises:
        ValueError: If `flat` and `like` do not have the same names.

    Example:
        >>> unflatten({"encoder.0.w": 5.0}, like={"encoder": [{"w": 1.0}]})
        {'encoder': [{'w': 5.0}]}
    """
    if difference := name_difference(expected=index(like), found=flat):
        raise ValueError(f"`flat` does not have the names of `like`: {difference}.")
    return map_named(lambda name, _: flat[name], like)


def map_named(function: Callable[[str, Any], Any], tree: T) -> T:
    """Replaces each leaf with `function(name, leaf)`."""
    leaves = [function(name, leaf) for name, leaf in flatten(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def index(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, tuple[Path, Any]]:
    """Returns each leaf with its path, by name."""
    entries: dict[str, tuple[Path, Any]] = {}
    for path, leaf in walk(tree, is_leaf):
        name = name_of(path)
        if name in entries:
            raise ValueError(
                f"Two leaves have the name {name!r}: {tree_util.keystr(entries[name][0])} and "
                f"{tree_util.keystr(path)}. Rename one of the keys."
            )
        entries[name] = path, leaf
    return entries


def walk(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[tuple[Path, Any]]:
    """Yields what `jax.tree.leaves_with_path` returns, less the keys that boxes add."""
    boxes = box_types()

    def stops(node: Any) -> bool:
        return isinstance(node, boxes) or (is_leaf is not None and is_leaf(node))

    def below(prefix: Path, subtree: PyTree) -> Iterator[tuple[Path, Any]]:
        try:
            nodes = jax.tree.leaves_with_path(subtree, is_leaf=stops)
        except (TypeError, ValueError):
            _refuse_mixed_keys(prefix, subtree)
            raise
        for path, node in nodes:
            if isinstance(node, boxes):
                for content in tree_util.flatten_one_level(node)[0]:
                    yield from below((*prefix, *path), content)
            else:
                yield (*prefix, *path), node

    return below((), tree)


def _refuse_mixed_keys(prefix: Path, tree: PyTree) -> None:
    """Names the dict whose keys JAX failed to sort, if that is what went wrong."""

    def is_mixed(node: Any) -> bool:
        return isinstance(node, dict) and 0 < sum(isinstance(k, str) for k in node) < len(node)

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_mixed):
        if is_mixed(node):
            where = f" at {name_of((*prefix, *path))!r}" if prefix or path else ""
            raise ValueError(
                f"The dict{where} mixes strings with other keys, which JAX cannot sort: "
                f"{listing(node)}. Give its keys one type."
            )


def box_types() -> tuple[type, ...]:
    """Flax's boxes. None exists before Flax is imported, so there is no need to import it here."""
    return tuple(getattr(sys.modules[m], cls) for m, cls in _BOXES if m in sys.modules)


def key_of(path: Path) -> Key:
    """Spells out each step of a path."""
    return tuple(name_of((step,)) for step in path)


def name_of(path: Path) -> str:
    """Joins a path with dots."""
    return tree_util.keystr(path, simple=True, separator=".")


def name_difference(*, expected: Iterable[str], found: Iterable[str]) -> str:
    """Says how two sets of names differ, for an error. Empty if they do not."""
    expected, found = set(expected), set(found)
    sides = {"missing": expected - found, "unexpected": found - expected}
    return "; ".join(f"{side} {listing(names)}" for side, names in sides.items() if names)


def listing(names: Iterable[Any], most: int = 10) -> str:
    """Quotes some names, for an error."""
    quoted = sorted(map(repr, names))
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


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


def natural_order(name: str) -> list[str | int]:
    """A sort key by which "layers.10" follows "layers.9"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
