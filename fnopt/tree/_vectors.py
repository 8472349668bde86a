"""Vectors that hold one element for each leaf of a neighbouring subtree.

An optimizer keeps all its step counts in one vector. Code that renames, drops or
adds leaves has to move those elements too, and learns here which name each
position stands for, without knowing what an optimizer is.
"""

from collections import defaultdict
from typing import NamedTuple

from fnopt.tree._names import PyTree, name_of, walk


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


def vector_names(tree: PyTree) -> dict[str, tuple[str, ...]]:
    """Maps each declared vector in `tree` to the leaves behind its elements, by full name.

    A vector over no leaves has one element all the same, which stands for nothing.
    """
    leaves = {
        tuple(name_of((key,)) for key in path): leaf
        for path, leaf in walk(tree, is_leaf=lambda node: node is None)
    }
    found = {}
    for vector, subtree, beside in _declarations:
        members: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path, leaf in leaves.items():
            for depth, key in enumerate(path):
                if key == subtree:
                    members[path[:depth]] += [] if leaf is None else [".".join(path)]
        for node, names in members.items():
            shape = getattr(leaves.get((*node, vector)), "shape", None)
            if (*node, beside) in leaves and shape == (max(len(names), 1),):
                found[".".join((*node, vector))] = tuple(sorted(names))
    return found
