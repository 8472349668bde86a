import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

import fnopt
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import both_rules, train

MODEL = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model")))


def create(cls, tx):
    return cls.create(
        apply_fn=MODEL.apply, params=MODEL.init(jax.random.key(0), jnp.ones(2)), tx=tx
    )


@both_rules
@pytest.mark.parametrize("cls", [train_state.TrainState, fnopt.flax.TrainState])
def test_follows_the_pure_step(cls, rule):
    tx = fnopt.chain(optax.clip(0.5), rule(groups=[fnopt.Group("params.kernel", lr=0.1)]))
    state = create(cls, tx)
    grads = jax.tree.map(jnp.ones_like, state.params)
    expected = train(tx, state.params, [grads] * 2)
    step = jax.jit(lambda state: state.apply_gradients(grads=grads), donate_argnums=0)
    state = step(serialization.from_bytes(create(cls, tx), serialization.to_bytes(step(state))))
    assert_close((state.params, state.opt_state), expected)
    assert int(state.step) == 2
    assert state.opt_state[-1].exp_avg["params"]["kernel"].names == (None, "model")


def test_a_donated_state_is_stepped_in_place():
    params = {"w": jnp.ones(2**16), "v": jnp.ones(2**16)}
    state = fnopt.flax.TrainState.create(apply_fn=None, params=params, tx=fnopt.adamw(fused=True))
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    assert step.lower(state, params).compile().memory_analysis().temp_size_in_bytes < 2**12


def test_keywords_reach_the_step_or_replace_fields():
    class WithStats(fnopt.flax.TrainState):
        stats: int

    state = WithStats.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=fnopt.adamw(), stats=0)
    new = state.apply_gradients(grads=state.params, found_inf=True, stats=1)
    assert_same_bits((new.params, new.opt_state), (state.params, state.opt_state))
    assert new.stats == 1


def test_fp8_scales_are_overwritten_as_in_flax():
    params = {"params": {"w": jnp.ones(2)}, OVERWRITE_WITH_GRADIENT: {"scale": jnp.ones(1)}}
    ours, stock = (
        cls.create(apply_fn=None, params=params, tx=fnopt.adamw())
        .apply_gradients(grads=optax.tree.scale(3.0, params))
        .params
        for cls in (fnopt.flax.TrainState, train_state.TrainState)
    )
    assert_close(ours, stock)


def test_any_optax_transformation_steps_as_in_flax():
    tx = optax.MultiSteps(optax.lion(0.1), 2)
    ours, stock = create(fnopt.flax.TrainState, tx), create(train_state.TrainState, tx)
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    assert_close(*(step(step(state)).params for state in (ours, stock)))


def test_metrics_are_returned_unless_they_are_a_field():
    class WithMetrics(fnopt.flax.TrainState):
        metrics: object

    arguments = {"apply_fn": None, "params": {"w": jnp.ones(4)}, "tx": fnopt.sgd(0.5)}
    state = fnopt.flax.TrainState.create(**arguments)
    new, metrics = state.apply_gradients(grads=state.params, metrics=True)
    assert (new.params["w"][0], metrics.grad_norm, metrics.lr.tolist()) == (0.5, 2, [0.5])
    state = WithMetrics.create(**arguments, metrics=None)
    assert state.apply_gradients(grads=state.params, metrics=True).metrics is True


@pytest.mark.parametrize("found_inf", [True, "auto"])
def test_an_overflow_stays_out_of_the_fp8_history(found_inf):
    params = {"params": {"w": jnp.ones(2)}, OVERWRITE_WITH_GRADIENT: {"amax": jnp.ones(4)}}
    state = fnopt.flax.TrainState.create(apply_fn=None, params=params, tx=fnopt.adamw())
    new = state.apply_gradients(grads=optax.tree.scale(jnp.inf, params), found_inf=found_inf)
    assert_same_bits(new.params, params)


def test_a_keyword_that_is_no_field_reaches_optax():
    tx = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    state = fnopt.flax.TrainState.create(apply_fn=None, params={"w": jnp.ones(())}, tx=tx)
    state = jax.jit(lambda s: s.apply_gradients(grads=s.params, value=3.0))(state)
    assert state.opt_state[1].best_value == 3
