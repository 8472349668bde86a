"""What the optimizer tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

SHAPES = {"a": (37, 5), "b": (129,), "c": ()}

both_rules = pytest.mark.parametrize("rule", [fnopt.adamw, fnopt.adamax], ids=["adamw", "adamax"])
# True raises unless the kernel is what runs.
both_forms = pytest.mark.parametrize("fused", [True, False], ids=["kernel", "xla"])


def normal(seed, dtype="float32", scale=1.0, shapes=SHAPES):
    """A dict of seeded NumPy arrays."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        x = rng.standard_normal(shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            x = x + 1j * rng.standard_normal(shape)
        return np.array(scale * x, jnp.dtype(dtype))

    return {name: draw(shape) for name, shape in shapes.items()}


def arrays(*args, **kwargs):
    return jax.tree.map(jnp.array, normal(*args, **kwargs))


def by_step(tx, grads, params, state, **options):
    return tx.step(grads, params, state, **options)


def by_update(tx, grads, params, state, **options):
    updates, state = tx.update(grads, state, params, **options)
    return optax.apply_updates(params, updates), state


both_routes = pytest.mark.parametrize("route", [by_step, by_update], ids=["step", "update"])


def train(tx, params, gradients, route=by_step, state=None, **options):
    state = tx.init(params) if state is None else state
    for grads in gradients:
        params, state = route(tx, grads, params, state, **options)
    return params, state


def gradients(n, dtype="float32", **kwargs):
    return [normal(100 + i, dtype, **kwargs) for i in range(n)]
