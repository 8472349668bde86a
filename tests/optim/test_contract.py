"""What holds for every rule. A new rule gets all of it by a line in `CASES`."""

import doctest
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import fnopt
from fnopt import Group, checkpoint, sharding
from fnopt.optim.rules import RULES
from fnopt.tree import flatten
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import by_update, normal, train
from tests.sharding.helpers import assert_same_shardings

CASES = {
    "adamw": partial(fnopt.adamw),
    "adam": partial(fnopt.adam, weight_decay=0.1, amsgrad=True),
    "adamax": partial(fnopt.adamax, weight_decay=0.1),
    "sgd": partial(fnopt.sgd, weight_decay=0.1),
    "sgd with momentum": partial(fnopt.sgd, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "muon": partial(fnopt.muon, ns_steps=1),
}
SHAPES = dict.fromkeys("abc", (8, 3))
PARAMS, FIRST, SECOND = (jax.tree.map(jnp.array, normal(i, shapes=SHAPES)) for i in range(3))

every_rule = pytest.mark.parametrize("rule", CASES.values(), ids=CASES)


def schedule(count):
    return 0.2 / (1 + count)


GROUPS = [Group("b", lr=schedule), Group("c", frozen=True)]


def grouped(rule):
    return rule(0.1, groups=GROUPS)


def slots(state, name):
    return [x for key, x in flatten(state[2:]).items() if key.endswith(f".{name}")]


def test_every_rule_has_a_case():
    assert {rule.func.__name__ for rule in CASES.values()} == RULES.keys()


@pytest.mark.parametrize("name", RULES)
def test_the_example_in_its_docstring(name):
    """pytest does not collect these, since the functions give `fnopt` as their module."""
    factory = getattr(fnopt, name)
    example = doctest.DocTestParser().get_doctest(factory.__doc__, {name: factory}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@every_rule
def test_groups_and_schedules(rule):
    params, state = train(grouped(rule), PARAMS, [FIRST, SECOND])
    assert_close(params["a"], train(rule(0.1), PARAMS, [FIRST, SECOND])[0]["a"])
    halfway, carried = train(rule(0.2), PARAMS, [FIRST])
    expected, _ = train(rule(0.2), halfway, [SECOND], state=carried, hyperparams={"lr": 0.1})
    assert_close(params["b"], expected["b"])
    assert_same_bits(params["c"], PARAMS["c"])
    assert (int(state.count), slots(state, "c")) == (2, [])


@every_rule
def test_a_skipped_parameter_is_untouched_and_starts_at_its_first_step(rule):
    tx = rule(0.1)
    by_none = train(tx, PARAMS, [FIRST | {"b": None}])
    by_flag = train(tx, PARAMS, [FIRST | {"b": FIRST["b"] * np.nan}], active={"b": False})
    assert_close(by_flag, by_none)
    assert_same_bits(by_flag[0]["b"], PARAMS["b"])
    assert_close(tx.step(SECOND, *by_flag)[0]["b"], train(tx, PARAMS, [SECOND])[0]["b"])


@every_rule
def test_every_way_to_step_agrees(rule):
    tx = rule(0.1)
    expected = train(tx, PARAMS, [FIRST, SECOND])
    assert_close(train(rule(0.1, fused=False), PARAMS, [FIRST, SECOND]), expected)
    assert_close(train(tx, PARAMS, [FIRST, SECOND], by_update), expected)
    named = fnopt.NamedOptimizer(PARAMS, rule, lr=0.1)
    named.step(FIRST)
    assert_close(
        tx.step_param("b", SECOND["b"], named.params["b"], named.state)[0], expected[0]["b"]
    )
    named.step(SECOND)
    assert_close((named.params, named.state), expected)


@every_rule
def test_loss_scaling_clipping_and_metrics(rule):
    step = partial(
        rule(0.1, max_grad_norm=1.0).step, grad_scale=4.0, found_inf="auto", metrics=True
    )
    params, state, metrics = step(optax.tree.scale(4.0, FIRST), PARAMS, rule().init(PARAMS))
    norm = optax.tree.norm(FIRST)
    assert_close(
        (params, state), train(rule(0.1), PARAMS, [optax.tree.scale(1 / norm, FIRST)]), 1e-5
    )
    assert_close(tuple(metrics), (norm, jnp.array([0.1]), jnp.array(False)))
    for bad in (np.inf, np.nan):
        *after, metrics = step(FIRST | {"c": FIRST["c"].at[7, 2].set(bad)}, params, state)
        assert_same_bits(after, [params, state])
        np.testing.assert_array_equal([metrics.skipped, metrics.grad_norm], [True, bad])


@every_rule
def test_16_bit_weights_and_moments(rule):
    narrow = optax.tree.cast(PARAMS, "bfloat16")
    exact = train(rule(0.1), optax.tree.cast(narrow, "float32"), [FIRST])
    assert_same_bits(
        train(rule(0.1, rounding="nearest"), narrow, [FIRST])[0],
        optax.tree.cast(exact[0], "bfloat16"),
    )
    params, state = train(rule(0.1, state_dtype="bfloat16"), narrow, [FIRST])
    drawn, values = jax.tree.leaves((params, state[2:])), jax.tree.leaves((exact[0], exact[1][2:]))
    assert {x.dtype.name for x in drawn} == {"bfloat16"}
    drawn, values = np.array(drawn, "float32"), np.array(values)
    assert (np.abs(drawn - values) <= np.abs(values) / 128).all()
    assert (drawn != values.astype(jnp.bfloat16).astype("float32")).any()


@every_rule
def test_state_dicts_and_pickles_continue_the_run(rule):
    tx = grouped(rule)
    params, state = train(tx, PARAMS, [FIRST])
    saved = tx.state_dict(state)
    described = [(g["rule"], g["params"], g["count"]) for g in saved["param_groups"]]
    assert described == [(rule.func.__name__, ["b"], 1), (rule.func.__name__, ["a"], 1)]
    assert_same_bits(tx.load_state_dict(saved, params), state)
    assert pickle.loads(pickle.dumps(tx)) == tx
    rebuilt, loaded = fnopt.from_state_dict(saved, params, groups=GROUPS)
    assert (type(loaded), repr(rebuilt).split("(")[0]) == (type(state), rule.func.__name__)
    assert_same_bits(rebuilt.step(SECOND, params, loaded), tx.step(SECOND, params, state))


@every_rule
def test_a_checkpoint_follows_a_rename_and_orbax_takes_the_state(rule, tmp_path):
    tx = rule(0.1)
    params, state = train(tx, PARAMS, [FIRST | {"b": None}, FIRST | {"b": None}, SECOND])
    checkpoint.save(tmp_path / "ours", {"params": params, "state": state})
    renamed = {"a": params["a"], "c": params["c"], "z": params["b"]}
    like = {"params": renamed, "state": tx.init(renamed)}
    loaded = checkpoint.load(tmp_path / "ours", like, rename=lambda n: n.replace(".b", ".z"))[
        "state"
    ]
    assert loaded.steps.tolist() == ([3, 3, 1] if slots(state, "b") else [0])
    assert_same_bits(slots(loaded, "z"), slots(state, "b"))

    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "theirs", state)
        orbax.wait_until_finished()
        assert_same_bits(orbax.restore(tmp_path / "theirs", tx.init(PARAMS)), state)


@every_rule
def test_sharded_state(rule):
    tx = rule(0.1)
    plan = sharding.plan(PARAMS, make_mesh(x=2), strategy="optimizer_state", min_size=0)
    params = sharding.fully_shard(PARAMS, plan)
    before = params, sharding.init_optimizer(tx, params, plan=plan)
    after = tx.step(jax.device_get(FIRST), *before)
    assert_close(after, train(tx, PARAMS, [FIRST]))
    assert_same_shardings(after, before)


@every_rule
def test_traced_settings_under_vmap_and_grad(rule):
    def total(lr):
        return jnp.vdot(FIRST["a"], train(rule(lr), PARAMS["a"], [FIRST["a"]])[0])

    # One step is linear in the rate.
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(slopes, [values[1] - values[0]] * 2, rtol=1e-4)


@every_rule
def test_it_lowers_for_accelerators(rule):
    traced = jax.jit(rule().step).trace(FIRST, PARAMS, rule().init(PARAMS))
    for platform in ("cuda", "tpu"):
        assert "fnopt_" not in traced.lower(lowering_platforms=(platform,)).as_text()
