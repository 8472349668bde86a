"""Checks the trees that a step is given, and matches them to the parameters by name."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fnopt._common import names
from fnopt._common.names import PyTree, flatten, index, listing, name_difference, name_of
from fnopt.optim.groups import Leaves

_ABSENT = object()


def dtype_of(name: str, leaf: PyTree) -> np.dtype:
    """The dtype that JAX gives a leaf. Raises if it is no array or number."""
    plain = isinstance(leaf, Array | jax.ShapeDtypeStruct | int | float | complex)
    if not plain and not isinstance(getattr(leaf, "dtype", None), np.dtype):
        raise TypeError(
            f"{name!r} is a {type(leaf).__name__}, not a JAX or NumPy array. Convert it, filter "
            "it out (with Equinox, eqx.filter(model, eqx.is_array)), or register its class as a "
            "pytree (see jax.tree_util.register_dataclass)."
        )
    return jnp.result_type(leaf)


def as_arrays(tree: PyTree) -> PyTree:
    """Converts Python's and NumPy's numbers, and refuses any other leaf by name."""

    def as_array(name: str, leaf: Array) -> Array:
        # A frozen integer parameter has a gradient of dtype float0, which JAX cannot hold.
        return leaf if dtype_of(name, leaf) == jax.dtypes.float0 else jnp.asarray(leaf)

    return names.map_named(as_array, tree)


def unboxed(name: str, value: PyTree) -> PyTree:
    """Returns one parameter or gradient without its Flax box."""
    flat = flatten({name: value})
    if flat.keys() - {name}:
        raise TypeError(f"step_param takes one array for {name!r}, not a {type(value).__name__}.")
    return flat.get(name)


def match_grads(grads: PyTree, params: PyTree, trained: Collection[str]) -> dict[str, Array]:
    """Returns the gradients of the `trained` parameters, less those that are `None`."""
    given, leaves = grads_by_name(grads, params), flatten(params)
    return {
        name: _checked_grad(name, given[name], leaves[name]) for name in trained if name in given
    }


def grads_by_name(grads: PyTree, params: PyTree) -> Leaves:
    """Returns the gradients that are not `None`, having checked that the others are."""
    given = {name: grad for name, (_, grad) in index(grads, lambda x: x is None).items()}
    entries = index(params)
    skipped = {name: None for name, grad in given.items() if grad is None}
    found = {name for name, grad in given.items() if grad is not None}
    expected = [
        name
        for name, (path, _) in entries.items()
        if name in found or _lookup(skipped, path) is _ABSENT
    ]
    if difference := name_difference(expected=expected, found=found):
        raise ValueError(
            f"The gradients do not have the parameters' names: {difference}. "
            "To skip a parameter, give None as its gradient."
        )
    return {name: given[name] for name in found}


def _checked_grad(name: str, grad: Array, param: Array) -> Array:
    """Returns `grad` if it has the shape of `param` and is real or complex as that is."""
    kind = jnp.complexfloating if jnp.iscomplexobj(param) else jnp.floating
    if grad.shape != param.shape or not jnp.issubdtype(grad.dtype, kind):
        raise ValueError(
            f"The gradient of {name!r} is {grad.dtype}{list(grad.shape)}, "
            f"but the parameter is {param.dtype}{list(param.shape)}."
        )
    return grad if jnp.finfo(grad.dtype).bits >= 16 else grad.astype(jnp.float32)


def match_active(active: PyTree, params: PyTree) -> dict[str, Array]:
    """Returns the flags in `active` by parameter. One flag can stand for a whole subtree."""
    given = flatten(active)
    if not given:
        return {}
    for name, flag in given.items():
        if jnp.shape(flag) != () or jnp.result_type(flag) != jnp.bool:
            raise ValueError(
                f"active= takes one boolean for each name, but for {name!r} it has "
                f"{jnp.result_type(flag)}{list(jnp.shape(flag))}."
            )
    empty = type(None), optax.MaskedNode, optax.EmptyState
    nodes = list(names.walk(params, lambda node: isinstance(node, empty)))
    named = {name_of(path[:depth]) for path, _ in nodes for depth in range(len(path) + 1)}
    # optax.masked and optax.partition hide part of the model, but pass on all its flags.
    whole = not any(isinstance(node, optax.MaskedNode) for _, node in nodes)
    if whole and (unknown := given.keys() - named - {""}):
        raise ValueError(f"active= has names that match no parameter: {listing(unknown)}.")
    flags = {name_of(path): _lookup(given, path) for path, _ in nodes}
    return {name: flag for name, flag in flags.items() if flag is not _ABSENT}


def _lookup(given: Leaves, path: names.Path) -> PyTree:
    """The entry for this leaf, or else for the nearest subtree that holds it."""
    for depth in reversed(range(len(path) + 1 if given else 0)):
        if (name := name_of(path[:depth])) in given:
            return given[name]
    return _ABSENT
