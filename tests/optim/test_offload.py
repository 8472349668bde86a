"""Moments in the host's memory. A CPU shows values and memory kinds, but not the scratch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, make_single_device_sharding

import fnopt
from fnopt import Group, checkpoint, sharding
from fnopt.tree import flatten
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import by_step, by_update, normal

# The largest leaf is a wave of its own, and the other two share one.
SHAPES = {"a": (8, 4), "b": (8, 4), "c": (32, 4)}
GRADS = normal(1, shapes=SHAPES)
ADAMW = fnopt.adamw(0.1)
INT8 = fnopt.adamw(0.1, state_dtype="int8", rounding="stochastic")
RULES = {
    "adamw": ADAMW,
    "adam": fnopt.adam(0.1, groups=[Group("c", amsgrad=True), Group("b", frozen=True)]),
    "adamax": fnopt.adamax(0.1, max_grad_norm=1.0),
    "sgd": fnopt.sgd(0.1, momentum=0.9, groups=[Group("a", momentum=0.0)]),
    "muon": fnopt.muon(0.1, ns_steps=1),
    "int8": INT8,
}
COMBINED = {
    "chain": fnopt.chain(optax.trace(0.5), ADAMW, optax.ema(0.5)),
    "partition": fnopt.partition({"a": optax.lion(0.1), "b": fnopt.sgd(0.1)}, rest=ADAMW),
    "wrapped rule": fnopt.chain(optax.MultiSteps(ADAMW, 2)),
}
PLACES = {
    "one device": lambda: make_single_device_sharding(jax.devices()[1]),
    "a mesh of one": lambda: jax.NamedSharding(make_mesh(x=1), jax.P()),
    "auto": lambda: jax.NamedSharding(make_mesh(x=2), jax.P("x")),
    "explicit": lambda: jax.NamedSharding(make_mesh(AxisType.Explicit, x=2), jax.P("x")),
}


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def placed(place="one device"):
    return jax.device_put(normal(0, shapes=SHAPES), PLACES[place]())


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def offloaded(tx, params, **options):
    return sharding.init_optimizer(tx, params, offload=True, **options)


def assert_offloaded(state):
    """The moments are on the host and the counts are not, by their shardings and their types."""
    for name, x in flatten(state).items():
        is_moment = x.dtype != jnp.int32
        assert (x.sharding.memory_kind == "pinned_host") == is_moment, name
        assert (jax.typeof(x).memory_space == jax.memory.Space.Host) == is_moment, name


def assert_steps_alike(tx, step, params, state=None, grads=GRADS):
    """Two steps give the same with and without offload, and move nothing."""
    state = offloaded(tx, params) if state is None else state
    assert_offloaded(state)
    layout = jax.tree.map(lambda x: x.sharding, (params, state))
    resident = jax.tree.map(lambda s: s.with_memory_kind("device"), layout)
    expected = jax.device_put(jax.tree.map(np.array, (params, state)), resident)
    grads = jax.tree.map(
        lambda g, p: g if g is None else jax.device_put(g, p.sharding),
        grads,
        params,
        is_leaf=lambda g: g is None,
    )
    for _ in range(2):
        params, state = step(grads, params, state)
        expected = step(grads, *expected)
    assert_offloaded(state)
    assert_close((params, state), expected)
    for x, before in zip(jax.tree.leaves((params, state)), jax.tree.leaves(layout), strict=True):
        assert x.sharding.is_equivalent_to(before, x.ndim)
    return params, state


def jitted(route, tx, **options):
    return jax.jit(partial(route, tx, **options), donate_argnums=(1, 2))


@cases("tx", RULES)
def test_every_rule(tx):
    assert_steps_alike(tx, jitted(by_update, tx), placed("explicit"))


def test_the_kernel_steps_offloaded_moments():
    tx = fnopt.adamw(0.1, fused=True)
    assert_steps_alike(tx, jitted(by_step, tx), placed())


@pytest.mark.parametrize("place", PLACES)
def test_eagerly(place):
    assert_steps_alike(ADAMW, partial(by_update, ADAMW), placed(place))


@pytest.mark.parametrize("place", ["one device", "auto"])
def test_a_donated_state_is_reused_and_compiles_once(place, compiles):
    params, step = placed(place), jitted(by_step, ADAMW)
    grads, first = placed(place), offloaded(ADAMW, params)
    params, state = step(grads, params, first)
    before = compiles()
    assert_offloaded(step(grads, params, state)[1])
    assert compiles() == before
    assert first.exp_avg["c"].is_deleted()


def test_a_plan_shards_the_moments_of_replicated_parameters():
    plan = sharding.plan(placed(), make_mesh(x=2), min_size=0, strategy="optimizer_state")
    params = sharding.fully_shard(placed(), plan)
    state = offloaded(ADAMW, params, plan=plan)
    assert state.exp_avg["c"].sharding.shard_shape((32, 4)) == (16, 4)
    assert_steps_alike(ADAMW, jitted(by_step, ADAMW), params, state)


def test_step_param():
    def step(grads, params, state):
        param, state = ADAMW.step_param("c", grads["c"], params["c"], state)
        return params | {"c": param}, state

    assert_steps_alike(ADAMW, step, placed())
    assert_steps_alike(ADAMW, jax.jit(step), placed("auto"))


def test_skipped_parameters_keep_their_moments():
    step = jitted(by_step, ADAMW, active={"c": jnp.array(False)}, found_inf="auto")
    _, state = assert_steps_alike(ADAMW, step, placed("auto"), grads=GRADS | {"a": None})
    assert state.steps.tolist() == [0, 2, 0]
    assert [bool(np.asarray(x).any()) for x in state.exp_avg.values()] == [False, True, False]


@cases("tx", COMBINED)
def test_with_optax_members(tx):
    step = jitted(by_step, tx, found_inf="auto")
    params, state = assert_steps_alike(tx, step, placed("auto"))
    before = jax.tree.map(np.array, (params, state))
    after = step(jax.tree.map(lambda p: p * jnp.nan, params), params, state)
    assert_offloaded(after[1])
    assert_same_bits(after, before)


def test_a_rule_within_optax_fetches_its_own_moments():
    tx = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    assert_steps_alike(tx, jitted(by_update, tx), placed("auto"))


@pytest.mark.parametrize(
    ("tx", "name"), [(optax.adam(0.1), "0.mu.a"), (optax.MultiSteps(ADAMW, 2), "acc_grads.a")]
)
def test_what_optax_cannot_fetch_is_refused(tx, name):
    with pytest.raises(ValueError, match=rf"offload=True would put '{name}'.*fnopt\.chain\(tx\)"):
        offloaded(tx, placed())


def test_parameters_on_several_devices_need_a_mesh():
    params = dict(zip("ab", jax.device_put([1.0, 2.0], jax.devices()[:2]), strict=True))
    with pytest.raises(ValueError, match="No parameter is on a mesh"):
        offloaded(ADAMW, params)


def test_counts_stay_on_the_device_whatever_the_parameters_are_named():
    params = {"count": jnp.ones(()), "steps": jnp.ones(3), "empty": jnp.ones(0)}
    assert_steps_alike(ADAMW, ADAMW.step, params, grads=params)


def test_train_state():
    def step(grads, params, state):
        old = fnopt.flax.TrainState.create(apply_fn=None, params=params, tx=ADAMW, opt_state=state)
        new = apply(old, grads)
        return new.params, new.opt_state

    apply = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    assert_steps_alike(ADAMW, step, placed("auto"))


def test_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    params = nnx.state(model, nnx.Param)
    grads = jax.tree.map(jnp.ones_like, params)
    expected = flatten(ADAMW.step(grads, params, ADAMW.init(params)))
    state = offloaded(ADAMW, params)
    optimizer = fnopt.flax.Optimizer(model, ADAMW, wrt=nnx.Param, opt_state=state)
    nnx.jit(lambda m, o: o.update(m, grads), donate_argnums=(0, 1))(model, optimizer)
    assert_offloaded(optimizer.opt_state)
    assert_close(flatten((nnx.state(model, nnx.Param), optimizer.opt_state)), expected)


@pytest.mark.parametrize("place", PLACES)
def test_checkpoints_give_the_state_back_on_the_host(place, tmp_path):
    params, step = placed(place), jitted(by_step, ADAMW)
    params, state = step(placed(place), params, offloaded(ADAMW, params))
    saved = jax.tree.map(np.array, state)
    checkpoint.save(tmp_path / "plain", state)
    with checkpoint.Manager(tmp_path / "run") as manager:
        manager.save_async(1, state)
        params, state = step(placed(place), params, state)
        manager.wait()
        loaded = [manager.resume(offloaded(ADAMW, abstract(params)))[1]]
    loaded += [checkpoint.load(tmp_path / "plain", like) for like in (state, abstract(state))]
    for one in loaded:
        assert_offloaded(one)
        assert_same_bits(one, saved)
        assert_offloaded(ADAMW.step(params, params, one)[1])


@pytest.mark.parametrize(
    ("tx", "place"), [(ADAMW, "one device"), (ADAMW, "a mesh of one"), (INT8, "explicit")]
)
def test_a_state_dict_loads_where_its_parameters_are_said_to_be(tx, place):
    params = placed(place)
    _, state = tx.step(params | {"b": None}, params, offloaded(tx, params))
    saved = tx.state_dict(state)
    assert_offloaded([entry["exp_avg"] for entry in saved["state"].values()])
    del saved["state"]["b"]
    host = PLACES[place]().with_memory_kind("pinned_host")
    like = jax.tree.map(lambda x: x.update(sharding=host), abstract(params))
    as_numpy = saved | {"state": jax.tree.map(np.array, saved["state"])}
    for loaded in tx.load_state_dict(saved, like), fnopt.from_state_dict(as_numpy, like)[1]:
        assert_offloaded(loaded)
        assert_same_bits(loaded, state)
        assert loaded.steps.sharding.is_equivalent_to(state.steps.sharding, 1)
    resident = tx.load_state_dict(saved, params)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(resident)} == {"device"}
    assert_same_bits(resident, state)


def test_a_state_dict_with_optax_members():
    tx, params = fnopt.partition({"a": optax.lion(0.1)}, rest=COMBINED["chain"]), placed()
    _, state = tx.step(params, params, offloaded(tx, params))
    host = PLACES["one device"]().with_memory_kind("pinned_host")
    like = jax.tree.map(lambda x: x.update(sharding=host), abstract(params))
    loaded = tx.load_state_dict(tx.state_dict(state, params), like)
    assert_offloaded(loaded)
    assert_same_bits(loaded, state)


@pytest.mark.parametrize("place", ["one device", "explicit"])
def test_an_accelerator_is_told_to_move_each_moment_both_ways(place):
    params = abstract(placed(place))
    state = offloaded(ADAMW, params)
    assert_offloaded(state)
    traced = jax.jit(ADAMW.step).trace(params, params, state)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('mhlo.memory_kind = "pinned_host"') == 2 * 6
    assert text.count('_xla_buffer_placement = "device"') >= 6


def test_the_members_of_a_partition_fetch_their_moments_in_turn():
    rule, params = fnopt.sgd(momentum=0.9, fused=False), dict.fromkeys("ab", jnp.ones(2))
    tx = fnopt.partition({"a": rule}, rest=rule)
    for state, barriers in (offloaded(tx, params), 2), (tx.init(params), 0):
        text = jax.jit(tx.step).lower(params, params, state).as_text()
        assert text.count("optimization_barrier") == barriers
