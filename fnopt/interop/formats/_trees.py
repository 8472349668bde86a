"""Walks the containers that PyTorch's checkpoints hold.

Unlike `jax.tree`, these functions keep the order of a dict, and allow keys of mixed types.
"""

import argparse
import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from fnopt._common.names import Pattern, listing, matches, name_of, walk
from fnopt._common.paths import MAX_DEPTH
from fnopt.interop.formats._pickle import Placeholder

_NAMESPACES = argparse.Namespace, types.SimpleNamespace
_UNSELECTED = object()


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array of NumPy or JAX, or one that is still on disk."""
    return isinstance(getattr(leaf, "dtype", None), np.dtype) and hasattr(leaf, "__array__")


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """Replaces each leaf with `function(name, leaf)`. A placeholder is a leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child, _join(name, key)) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)([map_leaves(function, x, _join(name, i)) for i, x in enumerate(tree)])
    if isinstance(tree, _NAMESPACES):
        namespace = type(tree)()
        vars(namespace).update(map_leaves(function, vars(tree), name))
        return namespace
    return function(name, tree)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Returns each leaf with its name. Keys that have dots can make two names equal."""
    leaves: list[tuple[str, Any]] = []
    map_leaves(lambda name, leaf: leaves.append((name, leaf)), tree)
    return leaves


def select(tree: Any, keys: Pattern | Iterable[Pattern]) -> Any:
    """Keeps the subtrees that `keys` match. In a list, `None` holds the place of the others."""
    patterns = [keys] if isinstance(keys, str) or callable(keys) else list(keys)
    unused = set(patterns)
    # Looking names up, and not trying each in turn, keeps a long list of them linear.
    literals = {pattern for pattern in patterns if isinstance(pattern, str)}
    globs = [pattern for pattern in literals if not set(pattern).isdisjoint("*?[")]
    predicates = [pattern for pattern in patterns if callable(pattern)]

    def prune(node: Any, name: str, chosen: bool) -> Any:
        is_leaf = not isinstance(node, dict | list | tuple)
        if is_leaf or name:
            # A state dict's keys have dots of their own, so a prefix may end within one.
            prefixes = itertools.accumulate(name.split("."), "{}.{}".format)
            tried: Iterable[Any] = [*globs, *predicates] if is_leaf else globs
            hits = literals.intersection(prefixes) | {p for p in tried if matches(p, name, node)}
            chosen |= bool(hits)
            unused.difference_update(hits)
        if is_leaf:
            return node if chosen else _UNSELECTED
        children = node.items() if isinstance(node, dict) else enumerate(node)
        pruned = {key: prune(child, _join(name, key), chosen) for key, child in children}
        kept = {key: child for key, child in pruned.items() if child is not _UNSELECTED}
        if not kept and not chosen:
            return _UNSELECTED
        return kept if isinstance(node, dict) else type(node)(map(kept.get, pruned))

    selected = prune(tree, "", chosen=False)
    if unused or not patterns:
        found = f" It has {listing(tree)}." if isinstance(tree, dict) else ""
        raise ValueError(f"Nothing matches the keys [{listing(unused)}].{found}")
    return selected


def plain(tree: Any, depth: int = 0) -> Any:
    """Reduces any pytree, or what `read` returns, to dicts, lists and tuples around leaves."""
    if depth > MAX_DEPTH:
        raise ValueError(f"It is nested past the limit of {MAX_DEPTH} levels, or contains itself.")
    child = functools.partial(plain, depth=depth + 1)
    match tree:
        case Mapping():
            keys = [_plain_key(key) for key in tree]
            if twice := [key for key, times in Counter(keys).items() if times > 1]:
                raise ValueError(f"Several keys of one dict would be spelled {listing(twice)}.")
            return dict(zip(keys, map(child, tree.values()), strict=True))
        case list() | tuple() if not hasattr(tree, "_fields"):
            return (list if isinstance(tree, list) else tuple)(map(child, tree))
        case set() | frozenset():
            return plain(sorted(tree, key=repr), depth)
        case argparse.Namespace() | types.SimpleNamespace():
            return plain(vars(tree), depth)
        case Placeholder(name, args, state, items):
            parts = {"class": name, "args": args or None, "state": state, "items": items or None}
            return plain({key: part for key, part in parts.items() if part is not None}, depth)
        case np.generic():
            return tree.item()
        case np.ndarray() if tree.dtype.kind in "SU" and not np.ma.is_masked(tree):
            return tree.tolist()
        case bytearray():
            return bytes(tree)
        case PurePath() | np.dtype():
            return str(tree)
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = {name_of(path): child(x) for path, x in walk(tree, lambda node: node is not tree)}
    return children.get("", children)  # A Flax box adds no key.


def _plain_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    return key if type(key) in (str, int, float, bool, type(None)) else str(plain(key))


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)
