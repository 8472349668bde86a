import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import fnopt
from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def model_of(layers, seed):
    rngs = nnx.Rngs(seed)
    linears = [nnx.Linear(2, 2, rngs=rngs) for _ in range(layers)]
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), *linears)


def test_model_and_optimizer(path):
    def states(layers, seed, steps):
        model = model_of(layers, seed)
        optimizer = nnx.Optimizer(model, fnopt.adamw(), wrt=nnx.Param)
        for _ in range(steps):
            optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}

    trained = states(1, seed=0, steps=1)
    checkpoint.save(path, trained)
    assert "model.layers.1.kernel" in checkpoint.metadata(path)
    assert_same(checkpoint.load(path, states(1, seed=1, steps=0), strict=True), trained)
    grown = checkpoint.load(path, states(2, seed=1, steps=0), allow_partial=True)
    assert grown["optimizer"]["opt_state"]["steps"][...].tolist() == [1, 1, 0, 0]


def test_a_state_that_plain_orbax_saved(path):
    state = nnx.state(model_of(1, seed=0))
    ocp.v1.save(path, state)
    like = nnx.state(model_of(1, seed=1))
    assert_same(checkpoint.load(path, like, rename=lambda n: n.removesuffix(".value")), state)


def test_counts_follow_a_rename_from_plain_orbax(path):
    def state_of(*names):
        model = nnx.Dict({name: nnx.Param(jnp.ones(2)) for name in names})
        return nnx.state(nnx.Optimizer(model, fnopt.adamw(), wrt=nnx.Param))["opt_state"]

    state = state_of("a", "m")
    state["steps"][...] = jnp.array([5, 1])
    ocp.v1.save(path, state)
    loaded = checkpoint.load(
        path, state_of("m", "z"), rename=lambda n: n.removesuffix(".value").replace(".a", ".z")
    )
    assert loaded["steps"][...].tolist() == [1, 5]
