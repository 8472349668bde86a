import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import interop

PARAMS = {"w": jnp.linspace(-1, 1, 6).reshape(2, 3), "b": jnp.ones(3)}
SCHEDULE = optax.linear_schedule(0.1, 0.0, 30)
PAIRS = {
    "adam": (optax.adam(0.1), fnopt.adam(0.1)),
    "adamax": (optax.adamax(0.1), fnopt.adamax(0.1)),
    "masked decay": (
        optax.adamw(SCHEDULE, weight_decay=0.1, mask={"w": True, "b": False}),
        fnopt.adamw(SCHEDULE, weight_decay=0.1, groups=[fnopt.Group("b", weight_decay=0.0)]),
    ),
    "clipped and injected": (
        optax.chain(optax.clip(0.5), optax.inject_hyperparams(optax.adamw)(SCHEDULE)),
        fnopt.adamw(SCHEDULE, weight_decay=1e-4),
    ),
    "frozen": (
        optax.partition({0: optax.adam(0.1), 1: optax.set_to_zero()}, {"w": 0, "b": 1}),
        fnopt.adamw(0.1, weight_decay=0.0, groups=[fnopt.Group("b", frozen=True)]),
    ),
    "two rates": (
        optax.partition({0: optax.adam(0.1), 1: optax.adam(0.01)}, {"w": 0, "b": 1}),
        fnopt.adamw(0.1, weight_decay=0.0, groups=[fnopt.Group("b", lr=0.01)]),
    ),
}


@functools.partial(jax.jit, static_argnums=0)
def step(update, params, state, t):
    grads = jax.tree.map(lambda p: 0.5 * jnp.sin(3 * p + t), params)
    updates, state = update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, state, steps):
    for t in steps:
        params, state = step(tx.update, params, state, t)
    return params, state


@pytest.mark.parametrize("pair", PAIRS)
def test_a_run_continues_there_and_back(pair):
    theirs, ours = PAIRS[pair]
    params, saved = train(theirs, PARAMS, theirs.init(PARAMS), range(5))
    expected, _ = train(theirs, params, saved, range(5, 15))

    state = interop.from_optax(saved, params, algorithm=pair if "adam" in pair else "adamw")
    assert jax.tree.structure(state) == jax.tree.structure(ours.init(params))
    params, state = train(ours, params, state, range(5, 10))
    params, _ = train(theirs, params, interop.to_optax(state, theirs.init(params)), range(10, 15))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), params, expected)


def test_adam_with_decay_goes_on_in_optax():
    ours = fnopt.adam(0.1, weight_decay=0.1)
    theirs = optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1))
    params, state = train(ours, PARAMS, ours.init(PARAMS), range(5))
    expected, _ = train(ours, params, state, range(5, 10))
    params, _ = train(theirs, params, interop.to_optax(state, theirs.init(params)), range(5, 10))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), params, expected)


def test_the_result_is_safe_to_donate_and_keeps_its_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    params = {"w": jax.device_put(jnp.ones(8), sharding)}
    saved = optax.adam(0.1).init(params)
    state = interop.from_optax(saved, params, algorithm="adamw")
    back = interop.to_optax(state, saved)
    shardings = [jax.tree.map(lambda x: x.sharding, s) for s in (state, fnopt.adamw().init(params))]
    assert shardings[0] == shardings[1]
    jax.tree.map(lambda x: x.delete(), state)
    assert saved[0].mu["w"].tolist() == back[0].mu["w"].tolist() == [0] * 8
    assert back[0].mu["w"].sharding == sharding


def test_narrow_moments_are_widened_and_never_rounded():
    tx = optax.adam(0.1, mu_dtype="bfloat16")
    params, saved = train(tx, PARAMS, tx.init(PARAMS), range(2))
    state = interop.from_optax(saved, params, algorithm="adamw")
    assert state.exp_avg["w"].dtype == "float32"
    jax.tree.map(np.testing.assert_array_equal, interop.to_optax(state, saved), saved)
    _, state = train(fnopt.adamw(), params, state, [2])
    with pytest.raises(ValueError, match="bfloat16.* cannot hold exactly"):
        interop.to_optax(state, saved)


@pytest.mark.parametrize(
    ("tx", "cause"),
    [
        (optax.amsgrad(0.1), "exact counterpart"),
        (optax.sgd(0.1), "no moments"),
        (optax.lion(0.1), "exact counterpart"),
        (optax.adabelief(0.1), "exact counterpart"),
        (optax.MultiSteps(optax.adam(0.1), 2), "acc_grads"),
        (optax.chain(optax.adam(0.1), optax.ema(0.9)), "ema"),
        (optax.chain(optax.scale_by_adam(), optax.adam(0.1)), "two sets of moments"),
    ],
)
def test_other_optax_states_are_refused(tx, cause):
    with pytest.raises(ValueError, match=cause):
        interop.from_optax(tx.init(PARAMS), PARAMS, algorithm="adamw")
    with pytest.raises(ValueError, match=cause):
        interop.to_optax(fnopt.adamw().init(PARAMS), tx.init(PARAMS))


def test_a_state_that_was_loaded_without_a_template():
    with pytest.raises(ValueError, match="as the template"):
        interop.from_optax([optax.adam(0.1).init(PARAMS)[0]._asdict()], PARAMS, algorithm="adam")


def test_what_optax_cannot_hold():
    tx, like = fnopt.adamw(), optax.adam(0.1).init(PARAMS)
    _, uneven = tx.step(PARAMS | {"b": None}, PARAMS, tx.init(PARAMS))
    for state, cause in [
        (uneven, r"at steps \[0, 1\]"),
        (fnopt.adamw(amsgrad=True).init(PARAMS), "AMSGrad"),
        (fnopt.adamw(groups=[fnopt.Group("b", frozen=True)]).init(PARAMS), "missing 'b'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            interop.to_optax(state, like)


def test_complex_parameters_and_other_parameters_are_refused():
    params = {"z": jnp.ones(2, "complex64")}
    saved = optax.adam(0.1).init(params)
    with pytest.raises(ValueError, match="'z' is complex"):
        interop.from_optax(saved, params, algorithm="adamw")
    with pytest.raises(ValueError, match="'z', which `params` lacks"):
        interop.from_optax(saved, PARAMS, algorithm="adam")


def test_the_algorithm_is_never_assumed():
    saved = optax.lamb(0.1).init(PARAMS)
    with pytest.raises(TypeError, match="algorithm"):
        interop.from_optax(saved, PARAMS)
    with pytest.raises(ValueError, match="not 'lamb'"):
        interop.from_optax(saved, PARAMS, algorithm="lamb")
