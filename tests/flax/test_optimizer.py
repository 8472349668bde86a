import jax
import jax.numpy as jnp
import optax
import pytest

import fnopt
from fnopt.tree import flatten
from tests.helpers import assert_close
from tests.optim.helpers import both_rules, train

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def make_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))


def ones(model):
    return jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))


@both_rules
@pytest.mark.parametrize("cls", [nnx.Optimizer, fnopt.flax.Optimizer])
def test_follows_the_pure_step_in_one_trace(cls, rule):
    groups = [fnopt.Group("layers.0.kernel", lr=0.1), fnopt.Group("layers.0.bias", frozen=True)]
    tx, model, options = rule(groups=groups), make_model(), {"active": {"layers.1.bias": False}}
    expected = train(
        tx, flatten(nnx.state(model, nnx.Param)), [flatten(ones(model))] * 3, **options
    )
    optimizer, traces = cls(model, tx, wrt=nnx.Param), []

    @nnx.jit
    def step(model, optimizer):
        traces.append(1)
        optimizer.update(model, ones(model), **options)

    for _ in range(3):
        step(model, optimizer)
    assert_close(flatten((nnx.state(model, nnx.Param), optimizer.opt_state)), flatten(expected))
    assert (int(optimizer.step[...]), len(traces)) == (3, 1)
    assert tx.state_dict(optimizer.opt_state)["state"]["layers.0.kernel"]["step"] == 3


def test_a_donated_model_is_stepped_in_place():
    model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
    optimizer = fnopt.flax.Optimizer(model, fnopt.adamw(fused=True), wrt=nnx.Param)
    step = nnx.jit(lambda m, o, grads: o.update(m, grads), donate_argnums=(0, 1))
    compiled = step.lower(model, optimizer, ones(model)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**12


def test_a_partition_with_members_of_every_kind():
    members = {"*.kernel": fnopt.muon(ns_steps=1), "*.scale": optax.MultiSteps(optax.lion(0.1), 2)}
    tx, model = fnopt.partition(members, rest=fnopt.sgd(0.1), max_grad_norm=1.0), make_model()
    reference = jax.jit(lambda params, grads: train(tx, params, [grads] * 2))
    expected = reference(flatten(nnx.state(model, nnx.Param)), flatten(ones(model)))
    optimizer = fnopt.flax.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, ones(model), metrics=True))
    step(model, optimizer)
    assert float(step(model, optimizer).grad_norm) == pytest.approx(15**0.5)
    assert_close(flatten((nnx.state(model, nnx.Param), optimizer.opt_state)), flatten(expected))
    saved = tx.state_dict(optimizer.opt_state, nnx.state(model, nnx.Param))
    assert saved["param_groups"][-1]["params"] == ["layers.0.bias", "layers.1.bias"]
