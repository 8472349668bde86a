import jax
import jax.numpy as jnp
import pytest

import fnopt
from fnopt import sharding
from fnopt.tree import flatten
from tests.helpers import assert_close, make_mesh
from tests.sharding.helpers import (
    assert_same_shardings,
    both_axis_types,
    measuring_jit,
    specs,
)

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(16, 16, rngs=rngs)
        self.second = nnx.Linear(16, 16, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def make(seed=0):
    return Model(nnx.Rngs(seed))


@both_axis_types
def test_a_module_keeps_its_classes_values_and_shared_variables(axis_type):
    plan = sharding.plan(
        nnx.eval_shape(make), make_mesh(axis_type, x=8), policy=nnx.Linear, min_size=0
    )
    assert [unit.name for unit in plan.units] == ["", "first", "second"]
    for model in (sharding.materialize(make, plan=plan), sharding.fully_shard(make(), plan)):
        assert type(model) is Model
        assert model.second.kernel is model.first.kernel
        assert model.first.kernel.sharding.spec == jax.P("x", None)
        assert_close(*(flatten(nnx.state(m, (nnx.Param, nnx.BatchStat))) for m in (model, make())))


def test_a_module_inside_a_container_keeps_its_shared_variables():
    tree = {"model": make(), "extra": jnp.ones(8)}
    model = sharding.fully_shard(tree, sharding.plan(tree, make_mesh(x=8)))["model"]
    assert model.second.kernel is model.first.kernel


@both_axis_types
def test_an_annotated_module_is_born_with_all_its_axes(axis_type, monkeypatch):
    def annotated():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        return nnx.Linear(256, 256, kernel_init=init, rngs=nnx.Rngs(0))

    mesh, peaks = make_mesh(axis_type, data=4, model=2), []
    with jax.set_mesh(mesh):
        plan = sharding.plan(nnx.eval_shape(annotated), mesh)
    assert specs(plan) == {"kernel": ("data", "model"), "bias": ()}
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", measuring_jit(peaks))
        model = sharding.materialize(annotated, plan=plan)
    assert sum(peaks[0]) < model.kernel.nbytes
    assert jax.tree.structure(model) == jax.tree.structure(plan.shardings)

    tx = fnopt.adamw()
    for state in (None, sharding.init_optimizer(tx, nnx.state(model, nnx.Param))):
        optimizer = fnopt.flax.Optimizer(model, tx, wrt=nnx.Param, opt_state=state)
        optimizer.update(model, nnx.state(model, nnx.Param))
        for variable in (model.kernel, optimizer.opt_state.exp_avg["kernel"]):
            assert variable.sharding.spec == jax.P("data", "model")


@both_axis_types
@pytest.mark.parametrize("strategy", ["full", "optimizer_state"])
def test_the_optimizer_keeps_shardings_and_traces_once(strategy, axis_type):
    mesh = make_mesh(axis_type, x=8)
    plan = sharding.plan(nnx.eval_shape(make), mesh, min_size=0, strategy=strategy)
    model, tx, traces = sharding.materialize(make, plan=plan), fnopt.adamw(), []
    params = nnx.state(model, nnx.Param)
    state = sharding.init_optimizer(tx, params, plan=plan)
    optimizer = fnopt.flax.Optimizer(model, tx, wrt=nnx.Param, opt_state=state)

    @nnx.jit
    def step(model, optimizer):
        traces.append(1)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))

    for _ in range(3):
        step(model, optimizer)
    assert len(traces) == 1
    assert_same_shardings((nnx.state(model, nnx.Param), optimizer.opt_state), (params, state))
