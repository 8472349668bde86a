"""Matches gradients and `active=` flags to parameters, by name."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.names import (
    Path,
    PyTree,
    flatten,
    index,
    listing,
    name_difference,
    name_of,
    walk,
)

_ABSENT = object()


def match_grads(grads: PyTree, params: PyTree, trained: Collection[str]) -> dict[str, Array]:
    """Returns the gradients of the `trained` parameters, less those that are `None`."""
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
    return {
        name: checked_grad(name, given[name], entries[name][1]) for name in trained if name in found
    }


def checked_grad(name: str, grad: Array, param: Array) -> Array:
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
    nodes = list(walk(params, lambda node: node is None or isinstance(node, optax.MaskedNode)))
    known = {name_of(path[:depth]) for path, _ in nodes for depth in range(len(path) + 1)}
    # optax.masked and optax.partition hide part of the model, but pass on all its flags.
    whole = not any(isinstance(node, optax.MaskedNode) for _, node in nodes)
    if whole and (unknown := given.keys() - known - {""}):
        raise ValueError(f"active= has names that match no parameter: {listing(unknown)}.")
    flags = {name_of(path): _lookup(given, path) for path, _ in nodes}
    return {name: flag for name, flag in flags.items() if flag is not _ABSENT}


def _lookup(given: Mapping[str, Any], path: Path) -> Any:
    """The entry for this leaf, or else for the nearest subtree that holds it."""
    for depth in reversed(range(len(path) + 1 if given else 0)):
        if (name := name_of(path[:depth])) in given:
            return given[name]
    return _ABSENT
