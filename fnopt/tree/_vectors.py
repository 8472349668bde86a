"""Vectors that hold one element for each leaf of a neighbouring subtree.

An optimizer keeps all its step counts in one vector. Code that renames, drops or
adds leaves has to move those elements too, and learns here which name each
position stands for, without knowing what an optimizer is.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from fnopt.tree._names import IsLeaf, PyTree, name_of, walk


class _Declaration(NamedTuple):
    vector: str
    subtree: str
    beside: str


_declarations: list[_Declaration] = []


def declare_vector(vector: str, *, over: str, beside: str) -> None:
    """Declares that a field `vector` follows the leaves of its sibling `over`, sorted by name.

    The node is known by these two fields and a third, `beside`, and not by its
    type: `nnx.state` and `flax.serialization` turn a NamedTuple into a mapping.
    """
    _declarations.append(_Declaration(vector, over, beside))


def vector_names(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, list[str]]:
    """Maps each declared vector in `tree` to the leaves behind its elements, by full name."""
    leaves = {tuple(name_of((key,)) for key in path): x for path, x in walk(tree, is_leaf)}
    found = {}
    for vector, subtree, beside in _declarations:
        members = defaultdict(list)
        for path, leaf in leaves.items():
            for depth, key in enumerate(path):
                if key == subtree and _shape(leaf) is not None:
                    members[path[:depth]].append(".".join(path))
        for node, names in members.items():
            if (*node, beside) in leaves and _shape(leaves.get((*node, vector))) == (len(names),):
                found[".".join((*node, vector))] = sorted(names)
    return found


def _shape(leaf: Any) -> tuple[int, ...] | None:
    return getattr(leaf, "shape", None)
