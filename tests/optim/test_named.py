import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import Group, NamedOptimizer
from tests.helpers import assert_close, assert_same_bits
from tests.optim import helpers
from tests.optim.helpers import both_forms, train

pytestmark = pytest.mark.filterwarnings("ignore:Only the parameters listed")

SHAPES = {"a": (5, 3), "b": (5, 3), "c": (4,)}


def arrays(seed, dtype="float32"):
    return helpers.arrays(seed, dtype, shapes=SHAPES)


def grouped(rule=fnopt.adamw, **settings):
    groups = [{"params": ["b", "c"], "lr": 0.1, "label": "head"}, {"params": "a"}]
    return NamedOptimizer(arrays(0), rule, groups, **settings)


def snapshot(opt):
    return jax.tree.map(jnp.copy, (opt.params, opt.state))


@both_forms
@pytest.mark.parametrize(
    "settings", [{}, {"state_dtype": "bfloat16", "rounding": "stochastic", "max_grad_norm": 1.0}]
)
def test_equals_the_pure_step(settings, fused):
    settings |= {"groups": [Group("b", lr=optax.linear_schedule(0.1, 0.0, 5))], "fused": fused}
    grads = [arrays(1), arrays(2) | {"a": None}, arrays(3)]
    opt = NamedOptimizer(arrays(0), fnopt.adamw, **settings)
    for g in grads:
        opt.step(g, grad_scale=2.0)
    assert_close(snapshot(opt), train(fnopt.adamw(**settings), arrays(0), grads, grad_scale=2.0))


def test_a_step_without_jit():
    opt = NamedOptimizer(arrays(0))
    with jax.disable_jit():
        opt.step(arrays(1))
    assert_close(snapshot(opt), train(fnopt.adamw(), arrays(0), [arrays(1)]))


def test_step_param():
    opt, params = NamedOptimizer(arrays(0), fnopt.adamw), arrays(0)
    state = fnopt.adamw().init(params)
    for name in "bcb":
        opt.step_param(name, arrays(1)[name])
        params[name], state = fnopt.adamw().step_param(name, arrays(1)[name], params[name], state)
    assert_close(snapshot(opt), (params, state))


def test_closure():
    opt = NamedOptimizer({"w": jnp.full(2, 3.0)}, lr=0.1)
    losses = [opt.step(closure=jax.value_and_grad(lambda p: p["w"] @ p["w"])) for _ in range(2)]
    assert losses[0] == 18 > losses[1]


def test_reading_the_state_dict_changes_nothing():
    one, other = grouped(), grouped()
    assert one.state_dict()["state"]["a"]["step"] == 0
    one.step(arrays(1))
    other.step(arrays(1))
    assert_same_bits(snapshot(one), snapshot(other))
    assert one.state.steps.tolist() == [1, 1, 1]


def test_an_edited_rate_applies_without_a_compile_and_survives_a_load(compiles):
    edited, untouched, grads = grouped(), grouped(), arrays(1)
    for opt in (edited, untouched):
        opt.step(grads)
    before = compiles()
    edited.param_groups[0] |= {"lr": 0.05, "betas": (0.8, 0.9), "maximize": True}
    for opt in (edited, untouched):
        opt.step(grads)
    assert compiles() == before
    assert_same_bits(edited.params["a"], untouched.params["a"])
    assert (edited.params["b"] != untouched.params["b"]).all()

    resumed = NamedOptimizer(edited.params, param_groups=[{"params": "a"}, {"params": ["c", "b"]}])
    held = resumed.param_groups[1]
    resumed.load_state_dict(edited.state_dict())
    assert (held["lr"], held["label"]) == (0.05, "head")
    for opt in (edited, resumed):
        opt.step(grads)
    assert_same_bits(snapshot(resumed), snapshot(edited))


def test_loading_splits_groups_adopts_modes_and_keeps_schedules():
    source = grouped(weight_decay=optax.linear_schedule(0.5, 0, 4), state_dtype="bfloat16")
    source.step(arrays(1))
    target = NamedOptimizer(source.params, weight_decay=source.param_groups[0]["weight_decay"])
    target.load_state_dict(source.state_dict())
    assert [(g["params"], g["lr"]) for g in target.param_groups] == [
        (["a"], 1e-3),
        (["b", "c"], 0.1),
    ]
    for opt in (source, target) * 2:
        opt.step(arrays(2))
    assert_same_bits(snapshot(target), snapshot(source))


def test_only_listed_parameters_train_until_a_group_is_added():
    with pytest.warns(UserWarning, match="Only the parameters listed"):
        opt = NamedOptimizer(arrays(0), fnopt.adamw, [{"params": ["b"]}], eps=1e-3)
    opt.step(arrays(1))
    assert_same_bits(opt.params["a"], arrays(0)["a"])
    assert opt.state.exp_avg["a"] is None

    opt.add_param_group({"params": "[ac]", "amsgrad": True})
    opt.step(arrays(2))
    tx = fnopt.adamw(eps=1e-3, groups=[Group("a", "c", amsgrad=True)])
    grads = [arrays(1) | {"a": None, "c": None}, arrays(2)]
    assert_close(snapshot(opt), train(tx, arrays(0), grads))


def test_members_and_amsgrad_can_be_edited():
    opt = grouped()
    opt.step(arrays(1))
    opt.param_groups[0]["params"].remove("c")
    opt.param_groups[0]["amsgrad"] = True
    opt.step(arrays(2))
    entries = opt.state_dict()["state"]
    assert {name: (entry["step"], len(entry)) for name, entry in entries.items()} == {
        "a": (2, 3),
        "b": (2, 4),
    }


def test_no_array_of_the_callers_is_invalidated():
    tied = jnp.ones(3)
    opt = NamedOptimizer({"a": tied, "b": tied, "c": jnp.ones(2)})
    grads, saved = {"a": tied, "b": tied, "c": None}, opt.state_dict()
    opt.load_state_dict(saved)
    opt.step(grads)
    opt.step(opt.params)
    opt.step_param("c", opt.params["c"])
    assert not any(x.is_deleted() for x in (tied, *jax.tree.leaves(saved)) if hasattr(x, "shape"))
    assert not saved["state"]["c"]["exp_avg"].any()


def test_an_option_may_be_one_of_the_parameters():
    opt = NamedOptimizer({"scale": 4.0, "w": 1.0})
    opt.step({"scale": None, "w": 4.0}, grad_scale=opt.params["scale"])
    assert float(opt.state.exp_avg["w"]) == pytest.approx(0.1)


def test_edits_after_a_load_leave_the_state_dict_alone():
    opt = grouped()
    saved = opt.state_dict()
    saved["param_groups"][0] |= {"lr": np.array(0.5), "tags": []}
    opt.load_state_dict(saved)
    opt.param_groups[0]["lr"] /= 2
    opt.param_groups[0]["tags"].append("halved")
    assert (saved["param_groups"][0]["lr"], saved["param_groups"][0]["tags"]) == (0.5, [])


def wrong_shape():
    saved = grouped(lr=0.7).state_dict()
    saved["state"]["c"]["exp_avg"] = jnp.ones(9)
    return saved


def negative_rate():
    saved = grouped().state_dict()
    saved["param_groups"][1]["lr"] = -1.0
    return saved


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt: opt.step(arrays(1) | {"c": jnp.ones(5)}), "gradient of 'c'"),
        (lambda opt: opt.step({"a": None}), "missing 'b', 'c'"),
        (lambda opt: opt.step(), "either"),
        (lambda opt: opt.step(lambda params: (0.0, params)), "closure=f"),
        (lambda opt: opt.step(arrays(1), hyperparams={"lr": 1.0}), "param_groups"),
        (lambda opt: jax.jit(opt.step)(arrays(1)), "under jit"),
        (lambda opt: jax.jit(lambda: opt.step(helpers.normal(1, shapes=SHAPES)))(), "under jit"),
        (lambda opt: jax.jit(lambda: opt.step_param("c", np.ones(4)))(), "under jit"),
        (lambda opt: opt.step_param("c", {"w": 1.0}), "one array for 'c'"),
        (lambda opt: opt.step_param("z", 1.0), "named 'z'"),
        (lambda opt: opt.add_param_group({"params": ["a"]}), "'a' more than once"),
        (
            lambda opt: opt.load_state_dict(grouped(fnopt.adamax).state_dict()),
            "not a state dict of",
        ),
        (lambda opt: opt.load_state_dict(wrong_shape()), "exp_avg of 'c'"),
        (lambda opt: opt.load_state_dict(negative_rate()), "lr"),
    ],
)
def test_a_failed_call_changes_nothing(call, message):
    opt = grouped()
    opt.step(arrays(1))
    before, groups = snapshot(opt), opt.state_dict()["param_groups"]
    with pytest.raises((ValueError, TypeError), match=message):
        call(opt)
    assert_same_bits(snapshot(opt), before)
    assert opt.state_dict()["param_groups"] == groups


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": {}}, "allow_empty"),
        ({"param_groups": []}, "allow_empty"),
        ({"param_groups": [["a"]]}, "must be a dict"),
        ({"param_groups": [{"lr": 0.1}]}, "needs the key 'params'"),
        ({"param_groups": [{"params": ["z"]}]}, "lists 'z'"),
        ({"param_groups": [{"params": [jnp.ones(2)]}]}, "by name"),
        ({"param_groups": [{"params": ["a"], "learning_rate": 0.1}]}, "'learning_rate'"),
        ({"param_groups": [{"params": ["a"]}], "groups": [Group("a")]}, "not both"),
        ({"params": {"ids": jnp.arange(2)}}, "'ids' has dtype int32"),
        ({"optimizer": "adamw"}, "has `init` and `update`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NamedOptimizer(**{"params": arrays(0)} | arguments)


def test_allow_empty():
    opt = NamedOptimizer(arrays(0), param_groups=[], allow_empty=True)
    opt.step(arrays(1))
    opt.add_param_group({"params": ["c"]})
    opt.step(arrays(1))
    assert (int(opt.state.count), opt.state.steps.tolist()) == (2, [1])


def test_parameters_may_be_pairs_of_a_name_and_an_array():
    params = arrays(0)
    for pairs in (params.items(), list(params.items()), iter(params.items())):
        opt = NamedOptimizer(pairs, param_groups=[{"params": [("b", params["b"])]}])
        assert_same_bits(opt.params, params)
        assert opt.param_groups[0]["params"] == ["b"]
    with pytest.raises(ValueError, match="'a' more than once"):
        NamedOptimizer([("a", 1.0), ("a", 2.0)])


def test_another_rules_hyperparameter_is_refused():
    with pytest.raises(ValueError, match="adamw cannot set 'momentum'"):
        NamedOptimizer(arrays(0), param_groups=[{"params": "*", "momentum": 0.9}])
