"""Reads and rebuilds a model's arrays, whichever library the model is written in."""

import sys
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import tree_util
from jax.sharding import Sharding

from fnopt._common.names import Key, PyTree, box_types, flatten, index, key_of, map_named
from fnopt._common.optimizer_state import mirrors

Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct


def arrays(tree: PyTree) -> dict[str, Shaped]:
    """Returns the real and abstract arrays by name. A shared NNX Variable appears once."""
    leaves = flatten(_split(tree)[0])
    return {name: x for name, x in leaves.items() if hasattr(x, "shape") and hasattr(x, "dtype")}


def abstract(array: Shaped, sharding: Sharding | None = None) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that `array` has in JAX, with this sharding or its own."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    sharding = sharding or getattr(array, "sharding", None)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)


def keys(tree: PyTree) -> dict[str, Key]:
    """Returns the path of each leaf, by name."""
    return {name: key_of(path) for name, (path, _) in index(_split(tree)[0]).items()}


def trainable(tree: PyTree) -> PyTree:
    """Returns the tree as an optimizer gets it, with `None` for all but floating-point arrays."""

    def keep(leaf: PyTree) -> PyTree:
        return leaf if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact) else None

    return jax.tree.map(keep, _split(tree)[0])


def owners(state: PyTree, tree: PyTree) -> dict[str, tuple[str, int | None]]:
    """Maps the leaves of any optax state to their parameters and to their extra leading axes.

    L-BFGS stacks several copies of a parameter, so its leaves have one extra axis. The number
    is `None` for a leaf of an unrelated shape, such as one of Adafactor's factors.
    """
    found, leaves, params = {}, arrays(state), arrays(tree)
    for name, (param, _) in mirrors(_split(state)[0], keys(tree)).items():
        if param is not None and param in params and name in leaves:
            extra = leaves[name].ndim - params[param].ndim
            fits = leaves[name].shape[extra:] == params[param].shape
            found[name] = param, extra if fits else None
    return found


def rebuild(tree: PyTree, arrays: Mapping[str, object], *, share_state: bool = False) -> PyTree:
    """Returns a copy of `tree` with other arrays, and with its classes and its other leaves.

    With `share_state`, the result shares the NNX Variables that a layer updates as it runs.
    """
    state, merge = _split(tree)
    nnx = sys.modules.get("flax.nnx")
    shared = (nnx.RngState, nnx.BatchStat, nnx.Cache) if share_state and nnx else ()

    def choose(old: PyTree, new: PyTree) -> PyTree:
        return old if isinstance(old, shared) else new

    new = map_named(arrays.get, state)
    return merge(jax.tree.map(choose, state, new, is_leaf=lambda node: isinstance(node, shared)))


def subtrees(tree: PyTree, key: Key = ()) -> dict[Key, PyTree]:
    """Returns every node by its path, from the root down to the Flax boxes and the leaves."""
    nodes = {key: tree}
    if not isinstance(tree, box_types()) and not tree_util.all_leaves([tree]):
        for step, child in tree_util.flatten_one_level_with_keys(tree)[0]:
            nodes |= subtrees(child, key + key_of((step,)))
    return nodes


def annotations(tree: PyTree) -> dict[str, jax.P]:
    """Returns the partition specs that Flax boxes declare, by name."""
    nodes = subtrees(_split(tree)[0])
    boxes = {".".join(key): node for key, node in nodes.items() if isinstance(node, box_types())}
    return {name: spec for name, box in boxes.items() if (spec := _annotation(box))}


def _annotation(box: PyTree) -> jax.P | None:
    from flax import linen

    if isinstance(box, linen.LogicallyPartitioned):
        return linen.logical_to_mesh_axes(box.names, box.rules)
    if isinstance(box, linen.meta.AxisMetadata):
        return box.get_partition_spec() if isinstance(box, linen.Partitioned) else None
    from flax import nnx

    return nnx.get_partition_spec(box).get_value()


def _split(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Replaces NNX modules with their state, since as pytrees they lose shared Variables."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return tree, lambda state: state
    nodes, outer = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    parts = [nnx.split(x, graph=True) if isinstance(x, nnx.Pytree) else (None, x) for x in nodes]
    graphs = [graph for graph, _ in parts]

    def merge(state: PyTree) -> PyTree:
        places = jax.tree.unflatten(outer, range(len(graphs)))
        return jax.tree.map(
            lambda i, x: x if graphs[i] is None else nnx.merge(graphs[i], x), places, state
        )

    return jax.tree.unflatten(outer, [state for _, state in parts]), merge
