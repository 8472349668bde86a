import math

import jax
import jax.numpy as jnp
import optax
import pytest

import fnopt
from fnopt import Group
from tests.optim.helpers import arrays, both_routes, normal, train


@pytest.mark.parametrize("value", [-1e-3, math.nan, math.inf, jnp.array(-1.0), "0.1", jnp.ones(2)])
@pytest.mark.parametrize("key", ["lr", "eps", "weight_decay", "max_grad_norm"])
def test_bad_numbers_are_named(key, value):
    with pytest.raises((ValueError, TypeError), match=key):
        fnopt.adamw(**{key: value})
    with pytest.raises((ValueError, TypeError), match=key):
        Group("a", **{key: value})
    with pytest.raises((ValueError, TypeError), match=key):
        train(fnopt.adamw(), arrays(0), [normal(1)], hyperparams={key: value})


@pytest.mark.parametrize(
    "setting",
    [
        {"betas": (1.0, 0.9)},
        {"betas": (0.9, -0.1)},
        {"betas": (math.nan, 0.9)},
        {"betas": 0.9},
        {"maximize": "no"},
        {"fused": "yes"},
        {"groups": Group("a")},
        {"groups": [{"params": ["a"]}]},
        {"rounding": "up"},
        {"state_dtype": jnp.float16},
        {"state_dtype": 16},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        fnopt.adamw(**setting)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Group(), "one or more"),
        (lambda: Group(["a", "b"]), r"Group\(\*names\)"),
        (lambda: Group("a", frozen=True, lr=1.0), "frozen.*'lr'"),
        (lambda: fnopt.adamax(groups=[Group("a", amsgrad=True)]), "adamax cannot set 'amsgrad'"),
        (lambda: fnopt.adamw(groups=[Group("a", "z*")]), r"'z\*' matches no parameter"),
        (lambda: fnopt.adamw(groups=[Group("a"), Group("*")]), "'a' is in two groups"),
        (lambda: fnopt.adamw(learning_rate=0.1), "no learning_rate=. Use lr="),
        (lambda: fnopt.adam(b1=0.8), r"betas=\(b1, b2\)"),
        (lambda: fnopt.adamw(mask=None), r"groups=\[fnopt.Group"),
        (lambda: fnopt.muon(mu_dtype="bfloat16"), "state_dtype="),
        (lambda: Group("a", learning_rate=0.1), "It can set lr"),
        (lambda: fnopt.adamw(jnp.bfloat16(0.1)), "hyperparam_dtype='float32'"),
    ],
)
def test_bad_combinations(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make().init(arrays(0))


@pytest.mark.parametrize(
    ("leaf", "settings"),
    [
        (jnp.arange(2), {}),
        (jnp.ones(2, bool), {}),
        (jnp.ones(2, "float8_e4m3fn"), {}),
        (jnp.tanh, {}),
        (jnp.ones(2, "complex64"), {"state_dtype": "bfloat16"}),
    ],
)
def test_untrainable_parameters_are_named(leaf, settings):
    with pytest.raises((ValueError, TypeError), match=r"'layer\.x'"):
        fnopt.adamw(**settings).init({"layer": {"x": leaf}})


@both_routes
@pytest.mark.parametrize(
    ("grads", "options", "message"),
    [
        ({"a": None, "b": None, "d": 1.0}, {}, "missing 'c'; unexpected 'd'"),
        (normal(0) | {"b": jnp.ones(1)}, {}, r"'b' is float32\[1\].*float32\[129\]"),
        (normal(0) | {"c": 1}, {}, "'c' is int32"),
        (normal(0) | {"c": 1j}, {}, "'c' is complex64"),
        (normal(0), {"active": {"d": True}}, "active=.*'d'"),
        (normal(0), {"active": {"b": jnp.ones(129, bool)}}, "active=.*'b'"),
        (normal(0), {"hyperparams": {"amsgrad": True}}, "cannot set 'amsgrad'"),
        (normal(0), {"grad_scale": jnp.ones(2)}, "grad_scale must be one number"),
    ],
)
def test_bad_step_arguments_are_named(grads, options, message, route):
    with pytest.raises(ValueError, match=message):
        train(fnopt.adamw(), arrays(0), [grads], route, **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (fnopt.adamax(), "AdamWState.*AdamaxState"),
        (fnopt.adamw(amsgrad=True), "amsgrad"),
        (fnopt.adamw(groups=[Group("b", frozen=True)]), "missing 'b'"),
        (fnopt.adamw(state_dtype="bfloat16"), "exp_avg of 'a' is bfloat16"),
    ],
)
def test_a_state_of_another_optimizer(other, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fnopt.adamw().step(normal(1), arrays(0), other.init(arrays(0)))


@pytest.mark.parametrize("tx", [fnopt.adamw(), fnopt.chain(optax.ema(0.5), fnopt.adamax())])
def test_swapped_params_and_state(tx):
    params = arrays(0)
    with pytest.raises(TypeError, match=r"order of the arguments: step\(grads, params, state\)"):
        tx.step(params, tx.init(params), params)
    with pytest.raises(TypeError, match=r"order of the arguments: update\(grads, state, params\)"):
        tx.update(params, params, tx.init(params))


def test_update_ignores_unknown_keywords_and_step_refuses_them():
    tx, params = fnopt.adamw(), arrays(0)
    assert int(tx.update(params, tx.init(params), params, value=1.0)[1].count) == 1
    with pytest.raises(TypeError, match="no option 'value'"):
        tx.step(params, params, tx.init(params), value=1.0)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))


@pytest.mark.parametrize(
    ("tx", "name", "message"),
    [(fnopt.adamw(), "d", "named 'd'"), (fnopt.adamw(max_grad_norm=1.0), "c", "max_grad_norm")],
)
def test_step_param_errors(tx, name, message):
    with pytest.raises(ValueError, match=message):
        tx.step_param(name, 1.0, 1.0, tx.init(arrays(0)))


def test_a_leaf_that_is_no_array_is_named_even_if_frozen():
    settings, params = {"groups": [Group("act", frozen=True)]}, {"act": jnp.tanh, "w": 1.0}
    tx = fnopt.adamw(**settings)

    def step(state):
        return tx.step({"act": None, "w": 1.0}, params, state)

    for call in (step, jax.jit(step), lambda _: fnopt.NamedOptimizer(params, **settings)):
        with pytest.raises(TypeError, match="'act' is a .*eqx.filter"):
            call(tx.init(params))


def test_hyperparams_must_be_a_dict():
    with pytest.raises(TypeError, match="hyperparams must be a dict"):
        train(fnopt.adamw(), 1.0, [1.0], hyperparams=0.0)


@pytest.mark.parametrize("keyword", ["foundinf", "gradscale", "hyperparam", "lr"])
def test_a_near_miss_of_an_option_is_an_error(keyword):
    for tx in fnopt.adamw(), fnopt.chain(optax.sgd(1.0)), optax.chain(fnopt.adamw()):
        with pytest.raises(TypeError, match=f"no option '{keyword}'"):
            tx.update(1.0, tx.init(1.0), 1.0, **{keyword: True})
        tx.update(1.0, tx.init(1.0), 1.0, value=1.0)


def test_an_nnx_filter_is_no_pattern():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    for pattern in nnx.Not(nnx.LoRAParam), nnx.LoRAParam, nnx.PathContains("a"):
        with pytest.raises(TypeError, match="wrt="):
            Group(pattern, frozen=True)
        with pytest.raises(TypeError, match="wrt="):
            fnopt.partition({pattern: fnopt.sgd()})


def test_update_refuses_to_return_metrics():
    with pytest.raises(TypeError, match="Call step"):
        fnopt.sgd().update(1.0, fnopt.sgd().init(1.0), 1.0, metrics=True)
