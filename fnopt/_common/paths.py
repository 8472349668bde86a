"""Flattens a tree into named leaves, with the paths that can rebuild it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from jax import tree_util

from fnopt._common import names
from fnopt._common.names import PyTree

MAX_DEPTH = 100

_TOO_DEEP = f"The tree is nested more than {MAX_DEPTH} levels deep, or contains itself."


class Level(NamedTuple):
    """One level of a path: a `"dict"`, `"list"` or `"tuple"`, and the key within it."""

    container: str
    key: Any


LeafPath: TypeAlias = tuple[Level, ...]


def flatten(tree: PyTree) -> dict[str, tuple[LeafPath, Any]]:
    """Returns each leaf with its path, by name. `None` and empty containers count as leaves."""
    _check_depth(tree)
    tuples, flat = set(_tuple_paths(tree, ())), {}
    for name, (keys, leaf) in names.index(tree, is_leaf=is_empty).items():
        if len(keys) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if name.encode(errors="replace").decode() != name:
            raise ValueError(f"The name {name!r} is not valid Unicode.")
        levels = (_level(key, bool(tuples) and keys[:i] in tuples) for i, key in enumerate(keys))
        flat[name] = tuple(levels), leaf
    return flat


def nest(leaves: Iterable[tuple[LeafPath, Any]]) -> PyTree:
    """Builds plain containers around leaves. A gap in a list or tuple holds `None`."""
    branches: dict[Any, list[tuple[LeafPath, Any]]] = {}
    container = "dict"
    for path, leaf in leaves:
        if not path:
            return leaf
        container = path[0].container
        branches.setdefault(path[0].key, []).append((path[1:], leaf))
    children = {key: nest(branch) for key, branch in branches.items()}
    if container == "dict":
        return children
    items = [children.get(i) for i in range(max(children) + 1)]
    return items if container == "list" else tuple(items)


def name_of(path: LeafPath) -> str:
    """The name of the leaf at `path`."""
    return ".".join(str(level.key) for level in path)


def is_empty(node: Any) -> bool:
    """Whether `node` is `None` or a container with nothing in it."""
    return node is None or (isinstance(node, list | tuple | Mapping) and not len(node))


def _check_depth(tree: PyTree) -> None:
    """Comes before JAX's recursion, which leaves Python unusable once it overflows."""
    level = [tree]
    for _ in range(2 * MAX_DEPTH):  # A Flax box is a level that adds nothing to the path.
        nodes = {id(node): node for node in level if not tree_util.all_leaves([node])}
        level = [child for node in nodes.values() for child in _children(node)]
    if level:
        raise ValueError(_TOO_DEEP)


def _children(node: Any) -> Iterable[Any]:
    # Keys that JAX cannot sort are for `walk` to report, which knows where they are.
    return node.values() if isinstance(node, dict) else tree_util.flatten_one_level(node)[0]


def _tuple_paths(tree: PyTree, prefix: names.Path) -> Iterator[names.Path]:
    """Finds the tuples, as JAX's keys do not tell them from lists."""
    for keys, node in names.walk(tree, is_leaf=lambda node: type(node) is tuple):
        if type(node) is tuple:
            yield (*prefix, *keys)
            yield from _tuple_paths(list(node), (*prefix, *keys))


def _level(key: Any, in_tuple: bool) -> Level:
    if isinstance(key, tree_util.SequenceKey):
        return Level("tuple" if in_tuple else "list", key.idx)
    if isinstance(key, tree_util.DictKey) and is_storable_key(key.key):
        return Level("dict", key.key)
    return Level("dict", names.name_of((key,)))


def is_storable_key(key: Any) -> bool:
    """Whether a dict's key is stored as it is. Any other is stored as its text."""
    return type(key) in (str, int, bool, type(None)) or (type(key) is float and math.isfinite(key))
