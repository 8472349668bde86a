"""Runs a stack of layers, keeping only each layer's input for the backward pass."""

from collections.abc import Callable
from typing import TypeVar

import jax

from fnopt._common.names import PyTree, flatten

Carry = TypeVar("Carry")

SCOPE = "fnopt.scan_layers"  # `step_in_backward` finds the scan in a traced loss by this name.


def scan_layers(f: Callable[[Carry, PyTree], Carry], carry: Carry, layers: PyTree) -> Carry:
    """Runs `carry = f(carry, layer)` for each layer, and returns the last `carry`.

    Each layer is computed again in the backward pass, as under `jax.checkpoint`. So weights
    that `f` gathers are freed after the layer, and are gathered again for its gradient.

    Args:
        f: One layer. It must return `carry` with the same shapes and dtypes. It must not change
            `layer` in place.
        carry: The first layer's input, an array or a tree of them.
        layers: A tree or a module whose arrays all have a leading axis of layers. Other
            leaves, such as an Equinox module's functions, are the same for every layer.

    Example:
        >>> import jax.numpy as jnp
        >>> int(scan_layers(lambda x, layer: x * layer["w"], 1, {"w": jnp.array([2, 3, 4])}))
        24
    """
    leaves, structure = jax.tree.flatten(layers)
    stacks = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    lengths = {stack.shape[:1] for stack in stacks.values()}
    if len(lengths) != 1 or () in lengths:
        arrays = {name: x for name, x in flatten(layers).items() if hasattr(x, "shape")}
        examples = {x.shape[:1]: f"{name!r} of shape {x.shape}" for name, x in arrays.items()}
        raise ValueError(
            "scan_layers needs arrays that all have a leading axis of layers, but it got "
            f"{' and '.join(examples.values()) or 'no array'}. To stack a list of layers, use "
            "jax.tree.map(lambda *x: jnp.stack(x), *layers)."
        )

    def body(carry: Carry, rows: dict[int, jax.Array]) -> tuple[Carry, None]:
        layer = jax.tree.unflatten(structure, [rows.get(i, x) for i, x in enumerate(leaves)])
        before, carry = jax.tree.leaves(layer), f(carry, layer)
        if any(old is not new for old, new in zip(before, jax.tree.leaves(layer), strict=False)):
            raise ValueError(
                "A layer changed its own state, as nnx.Dropout and nnx.BatchNorm do in training, "
                "and scan_layers cannot keep that. Use nnx.scan with nnx.remat, or scan over "
                "(layers, keys) and call each layer with rngs=nnx.Rngs(key)."
            )
        return carry, None

    with jax.named_scope(SCOPE):
        # The loop already keeps XLA from merging the two computations of a layer.
        return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), carry, stacks)[0]
