"""What only SGD has: a buffer that exists or not by its momentum."""

import jax
import jax.numpy as jnp
import optax
import pytest

import fnopt
from fnopt import Group
from tests.optim.helpers import by_update, train

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2), "filtered": None}


def test_only_groups_with_momentum_have_buffers_and_counts():
    tx = fnopt.sgd(0.5, groups=[Group("b", momentum=0.5)])
    params, state = train(tx, PARAMS, [PARAMS | {"b": None}, PARAMS, PARAMS])
    assert (params["a"][0], params["b"][0]) == (-0.5, -0.25)
    assert (state.steps.tolist(), len(jax.tree.leaves(state.momentum_buffer))) == ([2], 1)
    saved = tx.state_dict(state)
    assert (list(saved["state"]), [g["params"] for g in saved["param_groups"]]) == (
        ["b"],
        [["b"], ["a"]],
    )


def test_a_momentum_of_zero_for_one_step_leaves_the_buffer_alone():
    tx = fnopt.sgd(1.0, momentum=0.5, dampening=0.5)
    param, state = tx.step(1.0, *train(tx, 0.0, [4.0]), hyperparams={"momentum": 0.0})
    assert (param, state.momentum_buffer) == (-5, 4)


def test_an_injected_momentum_may_start_at_zero():
    tx = optax.inject_hyperparams(fnopt.sgd)(1.0)
    step = jax.jit(lambda *carry: by_update(tx, 1.0, *carry))
    param, state = step(0.0, tx.init(0.0))
    state.hyperparams["momentum"] = jnp.float32(0.5)
    assert step(*step(param, state))[0] == -3.5


def test_named_optimizer_makes_a_buffer_when_momentum_is_switched_on():
    opt = fnopt.NamedOptimizer({"w": 0.0}, fnopt.sgd, lr=1.0)
    opt.step_param("w", 1.0)
    opt.param_groups[0] |= {"momentum": 0.5, "dampening": 0.5}
    opt.step({"w": 4.0})
    assert (opt.params["w"], opt.state.momentum_buffer["w"]) == (-5, 4)


def by_shape():
    tx = fnopt.sgd(groups=[Group(lambda _, leaf: leaf.ndim == 1, lr=1.0)])
    return tx.state_dict(tx.init(PARAMS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fnopt.sgd(nesterov=True), "needs a momentum and no dampening"),
        (
            lambda: fnopt.sgd(momentum=0.9, dampening=0.1, groups=[Group("a", nesterov=True)]),
            "no dampening",
        ),
        (lambda: fnopt.sgd(momentum=-1), "momentum"),
        (lambda: fnopt.sgd(groups=[Group("a", betas=(0, 0))]), "sgd cannot set 'betas'"),
        (lambda: train(fnopt.sgd(), 1.0, [1.0], hyperparams={"momentum": 0.9}), "no place for it"),
        (lambda: fnopt.sgd(momentum=0.9).step(1.0, 1.0, fnopt.sgd().init(1.0)), "other parameters"),
        (
            lambda: fnopt.sgd(abs).step_param("w", 1.0, 1.0, fnopt.sgd().init({"w": 1.0})),
            "count of 'w'",
        ),
        (by_shape, r"state_dict\(state, params\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
