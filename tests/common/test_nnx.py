import jax
import jax.numpy as jnp
import pytest

from fnopt.tree import flatten, unflatten

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(0))])
        self.value = nnx.Param(jnp.ones(2))


@pytest.mark.parametrize(
    "view", [lambda model: model, nnx.state, lambda model: nnx.as_pure(nnx.state(model))]
)
def test_variables_add_nothing_to_names(view):
    tree = view(Stack())
    names = {name: name for name in ("layers.0.bias", "layers.0.kernel", "value")}
    rebuilt = unflatten(names, like=tree)
    assert flatten(rebuilt) == names
    assert jax.tree.structure(rebuilt) == jax.tree.structure(tree)
