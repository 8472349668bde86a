import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import sharding
from fnopt.tree import flatten
from tests.helpers import assert_same_bits, make_mesh
from tests.sharding.helpers import (
    both_axis_types,
    init_mlp,
    measuring_jit,
    shaped,
    shard_shapes,
)


@both_axis_types
def test_fully_shard_copies_host_and_device_arrays(axis_type):
    tree = {
        "host": np.arange(32.0).reshape(8, 4),
        "device": jnp.ones((4, 8)),
        "small": jnp.arange(3),
    }
    tree |= {"key": jax.random.key(1), "label": "kept"}
    placed = sharding.fully_shard(tree, sharding.plan(tree, make_mesh(axis_type, x=4), min_size=8))
    assert placed.pop("label") == "kept"
    assert shard_shapes(placed) == {"host": (2, 4), "device": (1, 8), "small": (3,), "key": ()}
    assert (np.asarray(placed["host"]) == tree["host"]).all()
    assert_same_bits(*(jax.random.key_data(t["key"]) for t in (placed, tree)))
    jax.jit(lambda tree: tree, donate_argnums=0)(placed)
    assert tree["small"].tolist() == [0, 1, 2]


@both_axis_types
def test_materialize_equals_the_unsharded_init(axis_type):
    key, mesh = jax.random.key(0), make_mesh(axis_type, x=8)
    plan = sharding.plan(jax.eval_shape(init_mlp, key), mesh, min_size=0)
    with jax.set_mesh(mesh):
        params = sharding.materialize(init_mlp, key, plan=plan)
    assert_same_bits(params, jax.jit(init_mlp)(key))
    assert jax.tree.map(lambda x: x.sharding, params) == plan.shardings


@both_axis_types
@pytest.mark.parametrize("route", ["materialize", "fill", "init_optimizer"])
def test_no_device_holds_a_whole_parameter(axis_type, route, monkeypatch):
    """Every program that the call runs needs, on one device, a fraction of the whole."""
    size, peaks = 1024, []

    def init(key, size):
        return {"w": jax.random.normal(key, (size, size))}

    tree = shaped(w=(size, size))
    for devices in (2, 8):
        plan = sharding.plan(tree, make_mesh(axis_type, x=devices))
        params = sharding.fully_shard({"w": np.zeros((size, size), np.float32)}, plan)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "jit", measuring_jit(peaks))
            if route == "materialize":
                sharding.materialize(init, jax.random.key(0), size, plan=plan)
            elif route == "fill":
                sharding.fill(tree, lambda *_: init(jax.random.key(0), size)["w"], plan=plan)
            else:
                sharding.init_optimizer(fnopt.adamw(), params)
    on_two, on_eight = peaks
    assert sum(on_eight) < 0.26 * sum(on_two)
    assert sum(on_eight) < 4 * size * size


@both_axis_types
def test_a_sharded_argument_is_not_gathered(axis_type, monkeypatch):
    plan, peaks = sharding.plan(shaped(w=(64, 64)), make_mesh(axis_type, x=8)), []
    tree = sharding.fully_shard({"w": np.ones((64, 64), "float32")}, plan)
    monkeypatch.setattr(jax, "jit", measuring_jit(peaks))
    assert_same_bits(sharding.materialize(lambda tree: tree, tree, plan=plan), tree)
    assert sum(peaks[0]) < tree["w"].nbytes


def test_fill_initializes_only_abstract_leaves():
    tree = shaped(traced=(8, 4), read=(4, 8)) | {"kept": jnp.arange(8.0)}
    plan, calls = sharding.plan(tree, make_mesh(x=4), min_size=0), []

    def init(name, leaf):
        calls.append(name)
        return (jnp if name == "traced" else np).full(leaf.shape, len(name), leaf.dtype)

    filled = sharding.fill(tree, init, plan=plan)
    assert calls == ["read", "traced"]
    assert {name: float(x.mean()) for name, x in filled.items()} == {
        "traced": 6,
        "read": 4,
        "kept": 3.5,
    }
    assert shard_shapes(filled) == {"traced": (2, 4), "read": (1, 8), "kept": (2,)}
    with pytest.raises(ValueError, match=r"float32\[4, 8\] for 'read'"):
        sharding.fill(tree, lambda *_: jnp.ones(3), plan=plan)
    with pytest.raises(ValueError, match="another tree: missing 'kept'"):
        sharding.materialize(
            lambda: {"traced": jnp.ones((8, 4)), "read": jnp.ones((4, 8))}, plan=plan
        )


TRANSFORMS = {
    "fnopt": fnopt.adamw(amsgrad=True),
    "chain": optax.chain(optax.clip(1.0), optax.adamw(optax.constant_schedule(0.1))),
    "partition": optax.partition({0: optax.adam(0.1), 1: fnopt.adamax()}, {"w": 1, "v": {"w": 0}}),
    "multi steps": optax.MultiSteps(optax.inject_hyperparams(fnopt.adamw)(), 2),
}


@both_axis_types
@pytest.mark.parametrize("strategy", ["full", "optimizer_state"])
@pytest.mark.parametrize("tx", TRANSFORMS.values(), ids=TRANSFORMS)
def test_init_optimizer(tx, strategy, axis_type):
    tree, mesh = {"w": jnp.ones((8, 4)), "v": {"w": jnp.ones((3, 8))}}, make_mesh(axis_type, x=4)
    plan = sharding.plan(tree, mesh, min_size=0, strategy=strategy)
    params = sharding.fully_shard(tree, plan)
    state = sharding.init_optimizer(tx, params, plan=None if strategy == "full" else plan)
    assert_same_bits(state, tx.init(tree))
    for name, leaf in flatten(state).items():
        assert leaf.sharding.mesh == mesh
        expected = {(8, 4): (2, 4), (3, 8): (3, 2)}.get(leaf.shape, leaf.shape)
        assert shard_shapes(state)[name] == expected
    abstract = sharding.init_optimizer(tx, jax.eval_shape(lambda: tree), plan=plan)
    assert shard_shapes(abstract) == shard_shapes(state)


def test_a_python_number_among_the_parameters_does_not_hide_their_moments():
    tree = {"w": jnp.ones((64, 64)), "temperature": 1.0}
    params = sharding.fully_shard(tree, sharding.plan(tree, make_mesh(x=8)))
    assert shard_shapes(sharding.init_optimizer(optax.adam(0.1), params))["0.mu.w"] == (8, 64)


def test_stacked_copies_of_a_parameter_are_sharded():
    plan = sharding.plan(shaped(w=(64, 64)), make_mesh(x=8))
    state = sharding.init_optimizer(optax.scale_by_lbfgs(3), shaped(w=(64, 64)), plan=plan)
    assert shard_shapes(state)["diff_params_memory.w"] == (3, 8, 64)


@both_axis_types
def test_an_eager_init_follows_the_parameters(axis_type):
    tree = {"w": jnp.ones((8, 4))}
    params = sharding.fully_shard(tree, sharding.plan(tree, make_mesh(axis_type, x=4), min_size=0))
    state = fnopt.adamw().init(params)
    assert shard_shapes(state) == {
        "count": (),
        "steps": (1,),
        "exp_avg.w": (2, 4),
        "exp_avg_sq.w": (2, 4),
    }
    assert state.count.sharding.mesh == params["w"].sharding.mesh
    with pytest.raises(ValueError, match="No parameter is on a mesh"):
        sharding.init_optimizer(fnopt.adamw(), tree)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda p: sharding.init_optimizer(fnopt.adamw(), p, offload=True))(tree)
