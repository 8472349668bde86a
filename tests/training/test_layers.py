import jax
import jax.numpy as jnp
import pytest

from fnopt.training import scan_layers
from tests.helpers import assert_close

W, X = jax.random.normal(jax.random.key(0), (4, 3, 3)), jnp.ones((2, 3))


def layer(h, weights):
    return weights["activation"](h @ weights["w"])


def test_it_equals_a_loop_and_keeps_only_each_layers_input():
    def scanned(w):
        return scan_layers(layer, X, {"w": w, "activation": jnp.sin}).sum()

    def unrolled(w):
        h = X
        for row in w:
            h = jnp.sin(h @ row)
        return h.sum()

    assert_close(jax.value_and_grad(scanned)(W), jax.value_and_grad(unrolled)(W), 1e-5)
    kept = jax.tree.leaves(jax.vjp(scanned, W)[1])
    assert sorted(x.shape for x in kept if x.ndim) == [(4, 2, 3), (4, 3, 3)]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"w": W, "b": X}, r"'b' of shape \(2, 3\) and 'w'"),
        ({"w": W[0, 0, 0]}, "'w'"),
        ({}, "no array"),
    ],
)
def test_what_is_no_stack_is_named(layers, message):
    with pytest.raises(ValueError, match=message):
        scan_layers(layer, X, layers)


def test_a_layer_that_changes_its_own_state_is_refused():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    keys = jax.random.split(jax.random.key(0), 2)
    layers = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(keys)
    with pytest.raises(ValueError, match="changed its own state"):
        scan_layers(lambda h, layer: layer(h), jnp.ones(64), layers)
    dropped = scan_layers(lambda h, x: x[0](h, rngs=nnx.Rngs(x[1])), jnp.ones(64), (layers, keys))
    assert set(dropped.tolist()) == {0, 4}
