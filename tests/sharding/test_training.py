"""Sharded steps follow single-device ones, keep every sharding, and trace once."""

import importlib.util
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fnopt
from fnopt import checkpoint, sharding
from fnopt.tree import flatten
from tests import processes
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import both_routes, by_step, by_update, normal, train
from tests.sharding.helpers import (
    MLP,
    assert_same_shardings,
    both_axis_types,
    init_mlp,
    shard_shapes,
)

STRATEGIES = ["full", "hybrid", "replicate", "optimizer_state"]
TX = fnopt.adamw(0.01, eps=1e-4, amsgrad=True, max_grad_norm=1.0)


def gradient(params):
    x = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    if jax.typeof(jax.tree.leaves(params)[0]).sharding.mesh.explicit_axes:
        params = jax.reshard(params, jax.P())
    return jax.grad(lambda p: jnp.mean((MLP().apply(p, x) - x[:, :3]) ** 2))(params)


def start(mesh, strategy, tx=TX):
    key = jax.random.key(0)
    plan = sharding.plan(jax.eval_shape(init_mlp, key), mesh, strategy=strategy, min_size=8)
    params = sharding.materialize(init_mlp, key, plan=plan)
    return params, sharding.init_optimizer(tx, params, plan=plan)


def run(carry, steps=5, route=by_step):
    traces = []

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        traces.append(1)
        return route(TX, gradient(params), params, state)

    for _ in range(steps):
        carry = step(*carry)
    assert len(traces) == 1
    return carry


@pytest.fixture(scope="module")
def expected():
    params = init_mlp(jax.random.key(0))
    return run((params, TX.init(params)))


@both_axis_types
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_follows_one_device(strategy, axis_type, expected):
    mesh = make_mesh(axis_type, a=2, b=4)
    carry = start(mesh, strategy)
    for route in (by_step, by_update):
        with jax.set_mesh(mesh):
            result = run(jax.device_put(carry, may_alias=False), route=route)
        assert_close(result, expected, 1e-5)
        assert_same_shardings(result, carry)


@both_axis_types
def test_the_stateful_shells_keep_their_shardings(axis_type, compiles):
    params, state = start(make_mesh(axis_type, x=8), "full")
    grads = jax.tree.map(jnp.ones_like, params)
    named = fnopt.NamedOptimizer(params, lr=0.01, eps=1e-4, amsgrad=True, max_grad_norm=1.0)
    named.load_state_dict(TX.state_dict(state))
    flax = fnopt.flax.TrainState.create(apply_fn=None, params=params, tx=TX)
    assert flax.create(apply_fn=None, params=params, tx=TX, opt_state=state).opt_state is state
    step = jax.jit(lambda flax, grads: flax.apply_gradients(grads=grads))
    before = compiles()
    for _ in range(3):
        named.step(grads)
        flax = step(flax, grads)
    assert compiles() - before == 2
    for result in ((named.params, named.state), (flax.params, flax.opt_state)):
        assert_same_shardings(result, (params, state))
        assert_close(result, train(TX, params, [grads] * 3))


@both_axis_types
@pytest.mark.parametrize(("max_grad_norm", "collectives"), [(None, []), (1.0, ["all-reduce"])])
def test_only_clipping_communicates(axis_type, max_grad_norm, collectives):
    tx = fnopt.adamw(max_grad_norm=max_grad_norm, state_dtype="bfloat16", rounding="stochastic")
    params, state = start(make_mesh(axis_type, x=8), "full", tx)
    text = jax.jit(tx.step).lower(params, params, state).compile().as_text()
    assert re.findall(r" (all-\w+(?:-all)?|collective-\w+|reduce-scatter)\(", text) == collectives


@both_axis_types
def test_stochastic_rounding_draws_the_same_noise_on_any_mesh(axis_type):
    # With these settings the arithmetic is exact, so only the noise could differ.
    tx = fnopt.adamw(2.0**-10, betas=(0, 0), eps=0, weight_decay=0, rounding="stochastic")
    tree = normal(0, "bfloat16", shapes={"rows": (64, 6), "columns": (3, 5, 64)})
    grads = jax.tree.map(np.ones_like, tree)
    plan = sharding.plan(tree, make_mesh(axis_type, x=8), min_size=0)
    sharded, _ = train(tx, sharding.fully_shard(tree, plan), [grads] * 3)
    assert shard_shapes(sharded) == {"rows": (8, 6), "columns": (3, 5, 8)}
    assert_same_bits(sharded, train(tx, tree, [grads] * 3)[0])


def test_a_run_resumes_on_another_mesh(tmp_path, expected):
    checkpoint.save(tmp_path / "run", run(start(make_mesh(a=2, b=4), "hybrid"), steps=2))
    mesh = make_mesh(AxisType.Explicit, x=4)
    like = start(mesh, "optimizer_state")
    with jax.set_mesh(mesh):
        result = run(checkpoint.load(tmp_path / "run", like), steps=3)
    assert_close(result, expected, 1e-5)
    assert_same_shardings(result, like)


def test_a_step_lowers_to_the_same_text_each_time():
    params, state = start(make_mesh(x=8), "optimizer_state")

    def text():
        jax.clear_caches()
        return jax.jit(lambda p, s: TX.step(p, *TX.step(p, p, s))).lower(params, state).as_text()

    assert text() == text()


@both_routes
def test_leaves_on_two_explicit_meshes(route):
    tx = fnopt.adamw(max_grad_norm=1.0, state_dtype="bfloat16", rounding="stochastic")
    tree = normal(0, shapes={"u": (8, 4), "v": (8, 4)})
    shardings = {
        "u": jax.NamedSharding(make_mesh(AxisType.Explicit, x=8), jax.P("x")),
        "v": jax.NamedSharding(make_mesh(AxisType.Explicit, a=2, b=4), jax.P("a", "b")),
    }
    params = jax.device_put(tree, shardings)
    stepped, _ = train(tx, params, [params] * 2, route, found_inf=False)
    assert_close(stepped, train(tx, tree, [tree] * 2)[0])
    assert_same_shardings(stepped, params)


def whole(tree):
    mesh = jax.tree.leaves(tree)[0].sharding.mesh
    return jax.device_get(
        jax.jit(lambda t: t, out_shardings=jax.NamedSharding(mesh, jax.P()))(tree)
    )


def local_values(process):
    values = normal(process, shapes={"w": (8, 4), "small": (3,)})
    values["w"][0, 0] = -0.0
    return values | {"steps": np.int32(process + 1), "mask": np.arange(4) == process}


def on_two_processes():
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes most of the time.
    mesh, process = make_mesh(a=2, b=2), jax.process_index()
    trained = {strategy: whole(run(start(mesh, strategy))) for strategy in STRATEGIES}

    tree = local_values(process) | {"key": jax.random.key(process)}
    tree["small"] = jnp.asarray(tree["small"])
    plan = sharding.plan(tree, mesh, min_size=4)
    synced = sharding.fully_shard(tree, plan, sync=True)
    synced["key"] = jax.random.key_data(synced["key"])

    with pytest.raises(ValueError, match="sync=True") as error:
        sharding.fully_shard(tree | {"w": np.ones((8, 4 + process), "float32")}, plan, sync=True)
    load_without_the_other_process(mesh)
    return trained, whole(synced), str(error.value)


def load_without_the_other_process(mesh):
    """Had the load any collective, process 0 would wait for good."""
    values = normal(0, shapes={"w": (8, 4)})
    params = sharding.fully_shard(values, sharding.plan(values, mesh, min_size=0))
    saved = TX.state_dict(TX.init(params))
    convert = importlib.import_module("torch" if importlib.util.find_spec("torch") else "numpy")
    saved["state"]["w"] |= dict.fromkeys(fnopt.AdamWState._fields[2:], convert.asarray(values["w"]))
    if jax.process_index() == 0:
        _, state = fnopt.from_state_dict(saved, params)
        assert_same_shardings(state.exp_avg, params)
        for shard in state.exp_avg["w"].addressable_shards:
            np.testing.assert_array_equal(shard.data, values["w"][shard.index])


@pytest.mark.slow
def test_two_real_processes(expected):
    for trained, synced, error in processes.run(on_two_processes, 2, timeout=400):
        for result in trained.values():
            assert_close(flatten(result), flatten(expected), 1e-5)
        assert_same_bits(synced, local_values(0) | {"key": jax.random.key_data(jax.random.key(0))})
        assert "'w' is float32[8, 4] on process 0 and float32[8, 5] on process 1" in error
