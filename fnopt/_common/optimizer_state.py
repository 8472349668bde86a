"""Recognizes optimizer states inside any tree. No other module inspects a tree to find one.

A state of fnopt is known by its exact fields and not by its type, because `nnx.state`,
`flax.serialization` and a checkpoint all turn a NamedTuple into a mapping.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fnopt._common.names import Key, PyTree, index, key_of, walk

# The fields that each rule's state has beside `count` and `steps`. A test compares them with the
# rules. Without AMSGrad `max_exp_avg_sq` is None, which some conversions drop.
MOMENT_FIELDS = (
    ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    ("exp_avg", "exp_avg_sq"),
    ("exp_avg", "exp_inf"),
    ("momentum_buffer",),
)

CODE_NAME = "adam8"  # What a checkpoint's manifest calls the eight-bit code.
CODE_DTYPES = {"exp_avg": np.dtype("int8"), "exp_avg_sq": np.dtype("uint8")}


def vector_names(tree: PyTree) -> dict[str, tuple[str, ...]]:
    """Maps each `steps` vector in `tree` to the leaves that its elements count for, by full name.

    A state keeps all its step counts in that one vector, in the order of the parameters' sorted
    names. Code that renames, drops or adds parameters has to move those elements too. A state
    without any moments still has one element.
    """
    leaves = {key_of(path): leaf for path, leaf in walk(tree, lambda node: node is None)}
    states: dict[Key, dict[str, list[str]]] = {
        key[:-1]: {} for key in leaves if key[-1:] == ("steps",) and _has_counts(leaves, key[:-1])
    }
    for key, leaf in leaves.items() if states else ():
        for depth, field in enumerate(key):
            if key[:depth] in states and field not in ("count", "steps"):
                names = states[key[:depth]].setdefault(field, [])
                names += [] if leaf is None else [".".join(key)]
    vectors = {}
    for state, moments in states.items():
        if (fields := tuple(sorted(moments))) in MOMENT_FIELDS:
            names = sorted(moments[fields[0]])
            if leaves[*state, "steps"].shape[-1] == max(len(names), 1):
                vectors[".".join((*state, "steps"))] = tuple(names)
    return vectors


def _has_counts(leaves: Mapping[Key, Any], state: Key) -> bool:
    """Whether there is an int32 vector `steps`, and a `count` with its `vmap` axes, if any."""
    count, steps = leaves.get((*state, "count")), leaves[*state, "steps"]
    is_vector = getattr(steps, "dtype", None) == np.int32 and len(steps.shape) > 0
    return is_vector and count is not None and getattr(count, "shape", ()) == steps.shape[:-1]


def coded_names(leaves: Mapping[str, Any]) -> set[str]:
    """The leaves that hold eight-bit codes in place of values, and so must never be cast."""
    dtypes = {name: getattr(x, "dtype", None) for name, x in leaves.items() if "exp_avg" in name}
    slot_of = {n: s for n, found in dtypes.items() for s, d in CODE_DTYPES.items() if found == d}
    return {
        name
        for name, slot in slot_of.items()
        for prefix, field, partner in _moment_pairs(name)
        if field == slot != slot_of.get(partner, slot)
        and {prefix + "count", prefix + "steps"} <= leaves.keys()
    }


def unpaired_moment_errors(coded: Iterable[str], taken: Collection[str]) -> list[str]:
    """An error's text for each `coded` leaf whose partner is not among `taken`.

    A parameter's two codes have a value only together.
    """
    partners = {name: {partner for *_, partner in _moment_pairs(name)} for name in sorted(coded)}
    return [
        f"{name!r} holds eight-bit codes, which have no value without those of "
        f"{min(candidates)!r}. Take both or neither."
        for name, candidates in partners.items()
        if candidates and not any(partner in taken for partner in candidates)
    ]


def _moment_pairs(name: str) -> Iterator[tuple[str, str, str]]:
    """Each way to read a name as a moment: the state's prefix, the field, and the partner."""
    parts = name.split(".")
    for i, part in enumerate(parts):
        if part in CODE_DTYPES:
            (other,) = CODE_DTYPES.keys() - {part}
            yield ".".join([*parts[:i], ""]), part, ".".join([*parts[:i], other, *parts[i + 1 :]])


def mirrors(state: PyTree, params: Collection[str]) -> dict[str, tuple[str | None, Key]]:
    """Finds the parameter that each leaf of any optax or fnopt state belongs to.

    A subtree mirrors the parameters if every leaf in it has a parameter's name. The result maps a
    leaf's name to its parameter and the path of that subtree, or to `None` and the leaf's own
    path. The shapes are not compared, since Adafactor's and L-BFGS's differ from the parameter's.
    """
    keys = {name: key_of(path) for name, (path, _) in index(state).items()}
    not_mirrors = {
        key[:depth]
        for key in keys.values()
        for depth in range(len(key) + 1)
        if ".".join(key[depth:]) not in params
    }
    found: dict[str, tuple[str | None, Key]] = {}
    for name, key in keys.items():
        depth = next((n for n in range(len(key) + 1) if key[:n] not in not_mirrors), None)
        found[name] = (None, key) if depth is None else (".".join(key[depth:]), key[:depth])
    return found


def is_optax_adam(node: object) -> bool:
    """Whether `node` is the state of optax's Adam. AdaBelief's has the same fields."""
    return type(node).__name__ == "ScaleByAdamState"


def optax_parts(state: PyTree) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Divides an optax state into Adam's states, the other counts, and the names of the rest.

    The values that `inject_hyperparams` keeps are settings and not state, so they are left out.
    """
    nodes = {name: node for name, (_, node) in index(state, is_optax_adam).items()}
    adams = {name: node for name, node in nodes.items() if is_optax_adam(node)}
    counts = {name: node for name, node in nodes.items() if name.split(".")[-1] == "count"}
    others = nodes.keys() - adams.keys() - counts.keys()
    return list(adams.values()), counts, [n for n in others if "hyperparams" not in n.split(".")]
