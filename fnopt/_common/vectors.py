"""Finds the vectors that hold one step count for each leaf of a neighbouring subtree.

An optimizer keeps all its counts in one vector, `steps`. Code that renames, drops or adds
leaves has to move those elements too, and learns here which name each position stands for.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnopt._common.names import Key, PyTree, key_of, walk


def vector_names(tree: PyTree) -> dict[str, tuple[str, ...]]:
    """Maps each such vector in `tree` to the leaves behind its last axis, by full name.

    A state is known by its fields and not by its type, since `nnx.state` and
    `flax.serialization` turn a NamedTuple into a mapping. It has the int32 arrays `count`
    and `steps`. The elements of `steps` follow the leaves of the alphabetically first other
    field, sorted by name. A vector over no leaves has one element all the same.
    """
    leaves = {key_of(path): leaf for path, leaf in walk(tree, lambda node: node is None)}
    fields: dict[Key, dict[str, list[str]]] = {
        key[:-1]: {} for key in leaves if key[-1:] == ("steps",) and _has_counts(leaves, key[:-1])
    }
    for key, leaf in leaves.items() if fields else ():
        for depth, field in enumerate(key):
            if key[:depth] in fields and field not in ("count", "steps"):
                names = fields[key[:depth]].setdefault(field, [])
                names += [] if leaf is None else [".".join(key)]
    found = {}
    for node, others in fields.items():
        if others and leaves[*node, "steps"].shape[-1] == max(len(names := others[min(others)]), 1):
            found[".".join((*node, "steps"))] = tuple(sorted(names))
    return found


def _has_counts(leaves: Mapping[Key, Any], node: Key) -> bool:
    """Under `vmap`, both have the same leading axes."""
    count, steps = leaves.get((*node, "count")), leaves[*node, "steps"]
    is_vector = getattr(steps, "dtype", None) == np.int32 and len(steps.shape) > 0
    return is_vector and count is not None and getattr(count, "shape", ()) == steps.shape[:-1]
