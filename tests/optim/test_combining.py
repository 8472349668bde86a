"""Partitions, chains and optax's transformations, wherever a rule can stand."""

import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import fnopt
from fnopt import Group, NamedOptimizer, checkpoint
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import by_step, by_update, normal, train

pytestmark = pytest.mark.filterwarnings("ignore:Only the parameters listed")

SHAPES = {"a.bias": (3,), "a.w": (2, 3), "b.w": (2, 3)}
PARAMS, FIRST, SECOND = (jax.tree.map(jnp.array, normal(i, shapes=SHAPES)) for i in range(3))
MATRICES = fnopt.sgd(0.2, momentum=0.9, groups=[Group("b.w", lr=0.3)])
TX = fnopt.partition({"*.w": MATRICES}, rest=fnopt.adamw(0.1), max_grad_norm=1.0)
MIXED = fnopt.partition({("a.w", "b.w"): optax.lion(0.2)}, rest=fnopt.adamw(0.1))


def clipped(grads):
    return optax.tree.scale(1 / optax.tree.norm(grads), grads)


def test_a_partition_clips_by_one_norm():
    grads = [clipped(FIRST), clipped(SECOND)]
    expected = train(MATRICES, PARAMS, grads)[0]
    expected["a.bias"] = train(fnopt.adamw(0.1), PARAMS, grads)[0]["a.bias"]
    scaled = [optax.tree.scale(8.0, g) for g in (FIRST, SECOND)]
    for route in (by_step, by_update):
        params, state = train(TX, PARAMS, scaled, route, grad_scale=8.0)
        assert_close(params, expected)
    assert [type(own) for own in state] == [fnopt.SGDState, fnopt.AdamWState]
    assert pickle.loads(pickle.dumps(TX)) == TX
    assert repr(TX).startswith("partition({'*.w': sgd(lr=0.2")


def test_a_partitions_metrics_follow_its_state_dict():
    step = jax.jit(partial(TX.step, metrics=True, found_inf="auto"))
    grads, off = FIRST | {"b.w": FIRST["b.w"] * np.nan}, {"b.w": False}
    params, state, metrics = step(grads, PARAMS, TX.init(PARAMS), active=off)
    rates = jnp.array([group["lr"] for group in TX.state_dict(state)["param_groups"]])
    assert_close(tuple(metrics), (optax.tree.norm(FIRST | {"b.w": None}), rates, jnp.array(False)))
    assert_close(rates, jnp.array([0.3, 0.2, 0.1]))
    *after, metrics = step(grads, params, state, active={"b.w": True})
    assert_same_bits(after, [params, state])
    assert metrics.skipped


@pytest.mark.parametrize(
    ("tx", "passes"),
    [
        (fnopt.adamw(max_grad_norm=1.0), 1),
        (fnopt.chain(fnopt.adamw(max_grad_norm=1.0), optax.ema(0.5)), 1),
        # One for each member's own gradients.
        (
            fnopt.partition(
                {"*.w": MATRICES}, rest=fnopt.adamw(max_grad_norm=0.5), max_grad_norm=1
            ),
            2,
        ),
    ],
    ids=["rule", "chain", "partition"],
)
def test_metrics_add_no_pass_to_a_step_that_clips(tx, passes):
    step = jax.jit(partial(tx.step, metrics=True, found_inf="auto"))
    text = step.lower(FIRST, PARAMS, tx.init(PARAMS)).as_text()
    assert len(re.findall("custom_call @fnopt_squares", text)) == passes


def test_a_member_may_clip_again_and_take_hyperparams_of_its_own():
    tx = fnopt.partition({"a": fnopt.sgd(max_grad_norm=0.3)}, rest=fnopt.sgd(2.0), max_grad_norm=1)
    zeros, grads = {"a": 0.0, "b": 0.0}, {"a": 3.0, "b": 4.0}
    params, _ = train(tx, zeros, [grads], hyperparams={"lr": [1.0, None]})
    np.testing.assert_allclose([params["a"], params["b"]], [-0.3, -1.6], rtol=1e-5)


def test_a_partitions_state_dict_continues_the_run():
    params, state = train(TX, PARAMS, [FIRST])
    saved, expected = TX.state_dict(state), TX.step(SECOND, params, state)
    assert [(g["member"], g["rule"]) for g in saved["param_groups"]] == [
        (0, "sgd"),
        (0, "sgd"),
        (1, "adamw"),
    ]
    assert_same_bits(TX.load_state_dict(saved, params), state)
    rebuilt, loaded = fnopt.from_state_dict(saved, params)
    assert_same_bits(rebuilt.step(SECOND, params, loaded), expected)
    assert "adamw(lr=0.5" in repr(fnopt.from_state_dict(saved, params, lr=[None, 0.5])[0])
    with pytest.raises(ValueError, match="2 members, so lr= must be a list"):
        fnopt.from_state_dict(saved, params, lr=0.5)


def test_two_of_torchs_optimizers_become_a_partition():
    torch = pytest.importorskip("torch")
    params = {name: torch.tensor(np.array(x)) for name, x in PARAMS.items()}
    optimizers = [
        torch.optim.SGD([params["a.w"]], momentum=0.9),
        torch.optim.AdamW([params["a.bias"]]),
    ]

    def step(grads):
        for name, param in params.items():
            param.grad = torch.tensor(np.array(grads[name]))
        for optimizer in optimizers:
            optimizer.step()
        return {name: jnp.array(param.numpy()) for name, param in params.items()}

    ours, saved = step(FIRST), [optimizer.state_dict() for optimizer in optimizers]
    tx, state = fnopt.from_state_dict(saved, ours, names=[["a.w"], ["a.bias"]], count=1)
    assert_close(tx.step(SECOND, ours, state)[0], step(SECOND))
    with pytest.raises(ValueError, match="Two of the optimizers have 'a.w'"):
        fnopt.from_state_dict(saved, ours, names=[["a.w"], ["a.w"]])


def test_a_partitions_state_goes_through_checkpoints(tmp_path):
    params, state = train(TX, PARAMS, [FIRST | {"a.w": None}, SECOND])
    checkpoint.save(tmp_path / "ours", state)
    like = TX.init({"a.bias": params["a.bias"], "b.w": params["b.w"], "c.w": params["a.w"]})
    loaded = checkpoint.load(tmp_path / "ours", like, rename=lambda n: n.replace("a.w", "c.w"))
    assert (state[0].steps.tolist(), loaded[0].steps.tolist()) == ([1, 2], [2, 1])
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "theirs", state)
        orbax.wait_until_finished()
        assert_same_bits(orbax.restore(tmp_path / "theirs", TX.init(PARAMS)), state)


def test_an_optax_member():
    params, state, metrics = MIXED.step(FIRST, PARAMS, MIXED.init(PARAMS), metrics=True)
    assert_close(params["a.w"], train(optax.lion(0.2), PARAMS, [FIRST], by_update)[0]["a.w"])
    np.testing.assert_allclose(metrics.lr, [np.nan, 0.1])
    np.testing.assert_allclose(metrics.grad_norm, optax.tree.norm(FIRST), rtol=1e-6)
    saved = MIXED.state_dict(state, params)
    assert (list(saved["state"]["a.w"]), saved["param_groups"][0]["state"]) == (
        ["mu"],
        {"count": 1},
    )
    assert_same_bits(MIXED.load_state_dict(saved, params), state)
    with pytest.raises(ValueError, match="optax transformation, which a state dict cannot"):
        fnopt.from_state_dict(saved, params)


@pytest.mark.parametrize(
    "members",
    [
        (optax.clip(0.5), fnopt.adamw(0.1), optax.ema(0.5)),
        (optax.clip(0.5), optax.MultiSteps(fnopt.adamw(0.1), 2)),
        (optax.lion(0.1),),
    ],
    ids=["ema", "MultiSteps", "lion"],
)
def test_a_chain_takes_any_transformation(members):
    tx = fnopt.chain(*members)
    step = jax.jit(partial(tx.step, grad_scale=4.0, found_inf="auto"))
    carry = PARAMS, tx.init(PARAMS)
    # The clip would make the overflow finite, so the raw gradients must decide.
    for scale, grads in [(4.0, FIRST), (np.inf, FIRST), (4.0, SECOND)]:
        carry = step(optax.tree.scale(scale, grads), *carry)
    reference = jax.jit(partial(by_update, optax.chain(*members)))
    assert_close(carry, reference(SECOND, *reference(FIRST, PARAMS, tx.init(PARAMS))))


def test_active_reaches_a_rule_within_optax():
    tx = fnopt.chain(optax.MultiSteps(fnopt.sgd(1.0), 1))
    params, _ = train(tx, {"a": 1.0, "b": 1.0}, [{"a": 1.0, "b": 1.0}], active={"b": False})
    assert params == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fnopt.partition({"*.w": MATRICES}).init(PARAMS), "'a.bias'. Pass rest="),
        (
            lambda: fnopt.partition({"*.w": MATRICES, "a.*": fnopt.sgd()}).init(PARAMS),
            "'a.w' is in two",
        ),
        (lambda: fnopt.partition({"z": MATRICES}, rest=MATRICES).init(PARAMS), "'z' matches no"),
        (lambda: fnopt.partition({"*": fnopt.sgd}), "If it is a factory, call it"),
        (lambda: fnopt.partition({0: MATRICES}), "pattern or a tuple"),
        (lambda: fnopt.partition({"*": TX}), "cannot be a partition"),
        (lambda: fnopt.partition({}), "dict from patterns"),
        (lambda: fnopt.chain(), "at least one"),
        (lambda: TX.step(FIRST, TX.init(PARAMS), PARAMS), "order of the arguments"),
        (lambda: train(TX, PARAMS, [FIRST], value=1), "no option 'value'"),
        (lambda: train(TX, PARAMS, [FIRST], active={"z": True}), "match no parameter: 'z'"),
        (lambda: train(TX, PARAMS, [FIRST], found_inf="yes"), "boolean or 'auto'"),
        (
            lambda: jax.jit(TX.step)(FIRST, PARAMS, TX.init(PARAMS), metrics=True),
            "functools.partial",
        ),
        (lambda: train(MIXED, PARAMS, [FIRST | {"a.w": None}]), "gradient of 'a.w' is None"),
        (lambda: train(MIXED, PARAMS, [FIRST], active={"a.w": False}), "take 'active'"),
        (lambda: train(MIXED, PARAMS, [FIRST], hyperparams={"lr": 1.0}), "take 'hyperparams'"),
        (
            lambda: MIXED.step_param("a.w", FIRST["a.w"], PARAMS["a.w"], MIXED.init(PARAMS)),
            "'a.w' alone",
        ),
        (lambda: MIXED.state_dict(MIXED.init(PARAMS)), r"state_dict\(state, params\)"),
        (lambda: NamedOptimizer(PARAMS, TX, lr=0.1), "finished transformation takes no lr"),
        (lambda: NamedOptimizer(PARAMS, MIXED, [{"params": ["a.*"]}]), "different members"),
        (
            lambda: NamedOptimizer(PARAMS, optax.lion(1.0), [{"params": "*", "lr": 1}]),
            "its factory",
        ),
        (
            lambda: NamedOptimizer(PARAMS, optax.lion, [{"params": "*", "betas": 1}], lr=1),
            "set b1, b2",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def snapshot(opt):
    return jax.tree.map(jnp.copy, (opt.params, opt.state))


@pytest.mark.parametrize(
    "tx",
    [TX, MIXED, fnopt.chain(optax.ema(0.5), MATRICES), optax.adam(0.1)],
    ids=["partition", "mixed", "chain", "optax"],
)
def test_named_optimizer_takes_a_finished_transformation(tx, tmp_path):
    opt = NamedOptimizer(PARAMS, tx)
    opt.step(FIRST)
    checkpoint.save(tmp_path / "opt", opt.state_dict())
    resumed = NamedOptimizer(opt.params, tx)
    resumed.load_state_dict(checkpoint.load(tmp_path / "opt", resumed.state_dict()))
    resumed.step(SECOND)
    route = jax.jit(by_update, static_argnums=0)
    assert_close(snapshot(resumed), train(tx, PARAMS, [FIRST, SECOND], route))
    assert opt.state_dict()["state"].keys() >= {"a.w", "b.w"}
    assert "<table>" in opt._repr_html_()


def test_the_groups_of_a_partition_can_be_edited_in_any_order():
    tx = fnopt.partition({"*.w": fnopt.sgd(0.2)}, rest=fnopt.adamw(0.1))
    opt = NamedOptimizer(PARAMS, tx, [{"params": "a.w"}, {"params": "a.bias"}])
    opt.add_param_group({"params": "b.w", "lr": 1.0})
    opt.param_groups[0]["lr"] = 0.0
    loss, metrics = opt.step(FIRST, metrics=True)
    assert (loss, [g["member"] for g in opt.state_dict()["param_groups"]]) == (None, [0, 1, 0])
    np.testing.assert_allclose(metrics.lr, [0, 0.1, 1])
    assert opt.step_param("b.w", SECOND["b.w"], metrics=True).lr.tolist() == [1]
    assert_same_bits(opt.params["a.w"], PARAMS["a.w"])
    assert_close(opt.params["b.w"], PARAMS["b.w"] - FIRST["b.w"] - SECOND["b.w"])
    assert_same_bits(snapshot(pickle.loads(pickle.dumps(opt))), snapshot(opt))


def test_an_optax_factory_has_an_instance_for_each_group(compiles):
    opt = NamedOptimizer(PARAMS, optax.adam, [{"params": "*.w", "b1": 0.5}], lr=0.1)
    opt.step(FIRST)
    assert_same_bits(opt.params["a.bias"], PARAMS["a.bias"])
    opt.param_groups[0]["lr"], before = 0.2, compiles()
    opt.step(SECOND)
    assert compiles() == before
    reference = optax.adam(lambda count: 0.1 * (1 + count), b1=0.5)
    expected, _ = train(reference, PARAMS, [FIRST, SECOND], jax.jit(by_update, static_argnums=0))
    assert_close(opt.params["a.w"], expected["a.w"], 1e-5)

    opt.add_param_group({"params": "a.bias", "lr": optax.constant_schedule(0.1), "b2": 0.9})
    _, metrics = opt.step(FIRST, metrics=True)
    np.testing.assert_allclose(metrics.lr, [0.2, np.nan])
    saved = pickle.loads(pickle.dumps(opt.state_dict()))
    assert list(saved["state"]["a.bias"]) == ["mu", "nu"]
    assert [group["state"] for group in saved["param_groups"]] == [
        {"count": 3},
        {"count": 1, "1.count": 1},
    ]

    groups = [{"params": "a.bias", "lr": opt.param_groups[1]["lr"]}, {"params": "*.w"}]
    resumed = NamedOptimizer(opt.params, optax.adam, groups, lr=1.0)
    resumed.load_state_dict(saved)
    assert (resumed.param_groups[1]["lr"], resumed.param_groups[0]["b2"]) == (0.2, 0.9)
    assert_same_bits(resumed.state[::-1], opt.state)
    with pytest.raises(ValueError, match="not a state dict of lion.*'nu of a.w'"):
        NamedOptimizer(PARAMS, optax.lion, [{"params": "*.w"}], lr=1.0).load_state_dict(
            {"state": {"a.w": saved["state"]["a.w"]}, "param_groups": saved["param_groups"][:1]}
        )


ONES = {"a": 1.0, "b": 1.0}


def test_a_schedule_that_replaces_a_rate_goes_on_from_the_count():
    opt = NamedOptimizer(ONES, optax.adam, lr=0.1)
    opt.step(ONES)
    opt.param_groups[0]["lr"] = optax.constant_schedule(0.1)
    assert opt.state_dict()["param_groups"][0]["state"] == {"count": 1, "1.count": 1}
    opt.param_groups[0]["lr"] = 0.1
    assert opt.state_dict()["param_groups"][0]["state"] == {"count": 1}


@pytest.mark.parametrize(
    "members",
    [
        (optax.clip_by_global_norm(9.0), fnopt.sgd(1.0)),
        (fnopt.sgd(1.0), optax.add_decayed_weights(0.0)),
        (optax.MultiSteps(fnopt.sgd(1.0), 1),),
        (optax.MultiSteps(fnopt.sgd(1.0), 1), optax.ema(0.0)),
        (optax.partition({0: fnopt.sgd(1.0), 1: optax.adamw(1.0)}, {"a": 0, "b": 1}),),
    ],
    ids=["clip", "trailing", "MultiSteps", "both", "optax.partition"],
)
def test_an_inactive_gradient_reaches_nothing_in_a_chain(members):
    tx = fnopt.chain(*members)
    step = jax.jit(partial(tx.step, found_inf="auto"))
    params, state = step({"a": 1.0, "b": np.nan}, ONES, tx.init(ONES), active={"b": False})
    assert params == {"a": 0, "b": 1}
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_a_trailing_member_moves_no_frozen_or_skipped_parameter():
    tx = fnopt.chain(
        fnopt.sgd(0.0, groups=[Group("c", frozen=True)]), optax.add_decayed_weights(1.0)
    )
    params = ONES | {"c": 1.0}
    assert train(tx, params, [params | {"b": None}])[0] == {"a": 2, "b": 1, "c": 1}


def test_what_optax_would_ignore_is_refused():
    opt = NamedOptimizer(ONES, optax.rprop, lr=0.1)
    opt.step(ONES)
    opt.param_groups[0]["lr"] = 0.2
    with pytest.raises(ValueError, match="keeps 'lr' in its state"):
        opt.step(ONES)
    saved = NamedOptimizer(ONES, optax.adamax, lr=0.1).state_dict()
    with pytest.raises(ValueError, match="from adamax, and not from adam"):
        NamedOptimizer(ONES, optax.adam, lr=0.1).load_state_dict(saved)
    with pytest.raises(TypeError, match="no option 'gradscale'"):
        train(fnopt.chain(optax.sgd(1.0)), ONES, [ONES], gradscale=2.0)


def test_a_member_without_a_group_keeps_its_count():
    opt = NamedOptimizer(
        ONES, fnopt.partition({"a": fnopt.sgd()}, rest=fnopt.sgd()), [{"params": "a"}]
    )
    opt.step(ONES)
    opt.add_param_group({"params": "b"})
    assert [int(state.count) for state in opt.state] == [1, 1]


def test_names_that_were_free_still_are():
    opt = NamedOptimizer(ONES, lambda learning_rate: fnopt.adamw(learning_rate), learning_rate=0.1)
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["eps"]) == (0.1, 1e-8)
    saved = opt.state_dict()
    saved["param_groups"][0]["member"] = 3
    del saved["param_groups"][0]["rule"]  # As the first release saved it.
    assert isinstance(fnopt.from_state_dict(saved, ONES)[1], fnopt.AdamWState)
    scale = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, _, *, metrics: (optax.tree.scale(metrics["loss"], g), s)
    )
    assert train(fnopt.chain(scale, fnopt.sgd(1.0)), 0.0, [1.0], metrics={"loss": 2.0})[0] == -2


def test_optax_members_load_a_state_dict_into_the_host_memory_of_the_default_device():
    rest = fnopt.chain(optax.trace(0.5), fnopt.adamw())
    tx, params = (
        fnopt.partition({"a": optax.adam(0.1)}, rest=rest),
        dict.fromkeys("ab", jnp.ones(2)),
    )
    _, state = tx.step(params, params, tx.init(params))
    host = params["a"].sharding.with_memory_kind("pinned_host")
    like = dict.fromkeys(params, jax.ShapeDtypeStruct((2,), params["a"].dtype, sharding=host))
    loaded = tx.load_state_dict(tx.state_dict(state, params), like)
    for x in jax.tree.leaves(loaded):
        assert (x.sharding.memory_kind == "pinned_host") == (x.dtype != jnp.int32)
    assert_same_bits(tx.step(params, params, loaded), tx.step(params, params, state))


def test_a_state_dict_never_casts_the_codes_inside_an_optax_member():
    params = {"a": jnp.ones(2, jnp.float32)}
    wide, narrow = (
        fnopt.partition({"a": optax.MultiSteps(rule, 2)})
        for rule in (fnopt.adamw(), fnopt.adamw(state_dtype="int8", rounding="stochastic"))
    )
    for old, new in (wide, narrow), (narrow, wide):
        saved = old.state_dict(state := old.init(params), params)
        assert_same_bits(old.load_state_dict(saved, params), state)
        with pytest.raises(ValueError, match=r"exp_avg_sq\.a' cannot be converted"):
            new.load_state_dict(saved, params)


def test_hyperparams_reach_each_members_rate_and_step_param():
    tx, options = fnopt.partition({"a": fnopt.sgd(0.5)}, rest=fnopt.sgd(0.5)), {"metrics": True}
    options["hyperparams"] = {"lr": [None, 2.0]}
    assert tx.step(ONES, ONES, tx.init(ONES), **options)[2].lr.tolist() == [0.5, 2]
    param, _, metrics = tx.step_param("b", 1.0, 1.0, tx.init(ONES), **options)
    assert (param, metrics.lr.tolist()) == (-1, [2])


def test_a_trailing_member_sees_no_update_for_an_unlisted_parameter():
    tx = fnopt.chain(fnopt.partition({"*": optax.sgd(1.0)}), optax.clip_by_global_norm(2.0))
    opt = NamedOptimizer({"a": 0.0, "b": 100.0}, tx, [{"params": "a"}])
    opt.step(ONES)
    assert opt.params == {"a": -1, "b": 100}


def test_chains_inside_one_another_keep_their_states_apart():
    tx = fnopt.chain(optax.trace(0.5), fnopt.chain(optax.trace(0.25), fnopt.sgd()))
    opt, resumed = NamedOptimizer(ONES, tx), NamedOptimizer(ONES, tx)
    opt.step(ONES)
    opt.step(ONES)
    resumed.load_state_dict(opt.state_dict())
    assert_same_bits(resumed.state, opt.state)


def test_another_joint_norm_is_warned_of():
    saved = TX.state_dict(TX.init(PARAMS))
    unclipped = fnopt.partition({"*.w": MATRICES}, rest=fnopt.adamw(0.1))
    with pytest.warns(UserWarning, match="max_grad_norm is None, but was saved as 1.0"):
        unclipped.load_state_dict(saved, PARAMS)
