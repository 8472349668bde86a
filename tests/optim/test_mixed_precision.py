import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.dynamic_scale import DynamicScale

import fnopt
from fnopt.optim.encoding import mix, unbiased_update
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import (
    arrays,
    both_forms,
    both_routes,
    both_rules,
    by_step,
    by_update,
    gradients,
    normal,
    train,
)

STOCHASTIC = {"state_dtype": "bfloat16"}
# `update` takes the kernel only where the moments are not rounded.
every_path = pytest.mark.parametrize(
    ("route", "fused"), [(by_step, True), (by_step, False), (by_update, None)]
)


def repeat(tx, route, param, grad, steps):
    def body(_, carry):
        return route(tx, grad, *carry)

    return jax.lax.fori_loop(0, steps, body, (param, tx.init(param)))


def mean(x):
    return np.asarray(x, np.float64).mean()


@both_forms
@both_routes
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_are_computed_in_float32_and_rounded_once(dtype, route, fused):
    tx, params = (
        fnopt.adamw(0.1, weight_decay=0.3, fused=fused, rounding="nearest"),
        arrays(0, dtype),
    )
    narrow, state = train(tx, params, gradients(1), route)
    wide, wide_state = train(tx, jax.tree.map(jnp.float32, params), gradients(1), route)
    assert_same_bits(narrow, jax.tree.map(lambda p: p.astype(dtype), wide))
    assert_close(state, wide_state)


def test_updates_have_the_gradients_dtype():
    tx, params = fnopt.adamw(groups=[fnopt.Group("c", frozen=True)]), arrays(0, "bfloat16")
    for dtype in ("bfloat16", "float32"):
        updates, _ = tx.update(normal(1, dtype), tx.init(params), params)
        assert {update.dtype.name for update in updates.values()} == {dtype}


@every_path
@pytest.mark.parametrize("settings", [{}, STOCHASTIC])
def test_the_second_moment_does_not_stall(settings, route, fused):
    ones = jnp.ones(4096, "bfloat16")
    _, state = repeat(fnopt.adamw(fused=fused, **settings), route, ones, ones, 1000)
    assert mean(state.exp_avg_sq) == pytest.approx(1 - 0.999**1000, abs=2e-3)


@every_path
@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
def test_stochastic_weights_keep_learning(grad_dtype, route, fused):
    weights, grad = jnp.ones(4096, "bfloat16"), jnp.ones(4096, grad_dtype)
    stuck, _ = repeat(
        fnopt.adamw(weight_decay=0, fused=fused, rounding="nearest"), route, weights, grad, 1000
    )
    moved, _ = repeat(
        fnopt.adamw(weight_decay=0, fused=fused, **STOCHASTIC), route, weights, grad, 1000
    )
    assert mean(stuck) == 1
    assert abs(mean(moved)) < 5e-3


@every_path
@pytest.mark.parametrize("start", [1.0, -0.3, 1.04e-3, 1e-6, 0.0])
def test_one_stochastic_step_is_unbiased(start, route, fused):
    weights, grad = jnp.full(2**18, start, "bfloat16"), jnp.ones(2**18, "bfloat16")
    tx = fnopt.adamw(weight_decay=0.7, fused=fused, **STOCHASTIC)
    new, state = train(tx, weights, [grad], route)
    exact = train(fnopt.adamw(weight_decay=0.7), jnp.float32(weights[0]), [1.0])
    for rounded, value in zip((new, *state[2:4]), (exact[0], *exact[1][2:4]), strict=True):
        draws = np.asarray(rounded, np.float64)
        assert abs(draws.mean() - float(value)) < 4 * draws.std() / 2**9


@every_path
@pytest.mark.parametrize("start", [1.0, -0.3, 6.2e-5, 1e-6, 0.0])
def test_float16_weights_are_rounded_without_bias(start, route, fused):
    """The step is far below float16's spacing, which is 6e-8 among its subnormals."""
    weights, lr = jnp.full(2**16, start, "float16"), max(1e-5 * abs(start), 1e-8)
    new, _ = train(fnopt.sgd(lr, fused=fused), weights, [jnp.ones_like(weights)], route)
    draws = np.asarray(new, np.float64)
    assert len(set(draws)) == 2
    assert abs(draws.mean() - (float(weights[0]) - lr)) < 4 * draws.std() / 2**8


def test_a_state_dict_keeps_its_rounding():
    narrow = arrays(0, "bfloat16")
    for tx in fnopt.adamw(), fnopt.adamw(rounding="nearest"), fnopt.adamw(rounding="stochastic"):
        assert fnopt.from_state_dict(tx.state_dict(tx.init(narrow)), narrow)[0] == tx


@pytest.mark.parametrize(
    ("saved", "loaded", "overrides", "nearest"),
    [
        ("bfloat16", "bfloat16", {}, True),
        ("float32", "bfloat16", {}, False),
        ("float32", "float32", STOCHASTIC, False),
        ("bfloat16", "bfloat16", {"state_dtype": "int8"}, False),
    ],
)
def test_a_run_from_pytorch_keeps_only_the_rounding_that_it_had(saved, loaded, overrides, nearest):
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, dtype=getattr(torch, saved))
    weight.grad, optimizer = weight.clone(), torch.optim.AdamW([("w", weight)])
    optimizer.step()
    tx, _ = fnopt.from_state_dict(optimizer.state_dict(), {"w": jnp.ones(2, loaded)}, **overrides)
    named = fnopt.NamedOptimizer({"w": jnp.ones(2, loaded)}, **overrides)
    named.load_state_dict(optimizer.state_dict())
    assert ("nearest" in repr(tx)) == ("nearest" in repr(named)) == nearest


def test_a_bfloat16_update_is_unbiased_for_any_jump():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, 200, 1)) * 2.0 ** rng.integers(-12, 1, (2, 200, 1))
    start, target = jnp.asarray(values, "bfloat16").astype("float32")
    update = unbiased_update(
        start, target, mix(jnp.arange(2**14, dtype="uint32"))[None], jnp.bfloat16
    )
    assert (update.astype("bfloat16").astype("float32") == update).all()
    landed = np.asarray((start + update).astype("bfloat16"), np.float64)
    error = np.abs(landed.mean(1) - np.asarray(target[:, 0]))
    spacing = 2.0 ** (np.floor(np.log2(np.abs(target - start)[:, 0])) - 7)
    assert (error <= 0.02 * spacing).all()


@both_rules
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_kernel_and_xla_round_alike(rule, dtype, rounding):
    shapes = {"a": (3, 50, 1001), "b": (77,)}
    params, grads = arrays(0, dtype, shapes=shapes), gradients(1, dtype, shapes=shapes)
    settings = {"state_dtype": "bfloat16", "rounding": rounding}
    kernel, xla = (train(rule(fused=fused, **settings), params, grads) for fused in (True, False))
    assert kernel[1].exp_avg["a"].dtype == "bfloat16"
    for a, b in zip(*map(jax.tree.leaves, (kernel, xla)), strict=True):
        if a.dtype == "bfloat16":
            assert np.mean(a != b) < 1e-3
        else:
            assert_close(a, b)


def test_noise_depends_on_name_count_and_position_only():
    tx = fnopt.adamw(weight_decay=0, rounding="stochastic")
    ones = jnp.ones(512, "bfloat16")

    def stepped(params, steps=0):
        state = tx.init(params)
        # Moments that make the update the same at every count.
        tx_step = fnopt.adamw(weight_decay=0, betas=(0, 0), rounding="stochastic").step
        return tx_step(params, params, state._replace(steps=state.steps + steps))[0]

    both = stepped({"a": ones, "b": ones})
    assert_same_bits(stepped({"b": ones})["b"], both["b"])
    assert_same_bits(stepped({"b": ones.reshape(4, 8, 16)})["b"].ravel(), both["b"])
    assert (both["a"] != both["b"]).any()
    assert (stepped({"b": ones}, steps=1)["b"] != both["b"]).any()


@both_forms
@both_routes
def test_overflow_changes_nothing(route, fused):
    tx = fnopt.adamw(max_grad_norm=1.0, fused=fused)
    before = train(tx, arrays(0), gradients(1))
    grads = jax.tree.map(lambda g: g * np.inf, normal(1))
    assert_same_bits(route(tx, grads, *before, found_inf=jnp.ones(1), grad_scale=8.0), before)


@both_forms
def test_clipping_follows_unscaling_and_ignores_skipped_gradients(fused):
    tx = fnopt.adamw(max_grad_norm=5.0, fused=fused, groups=[fnopt.Group("frozen", frozen=True)])
    params = dict.fromkeys(["a", "b", "frozen", "off"], jnp.ones(()))
    grads = {"a": 6 * 2.0**80, "b": 8 * 2.0**80, "frozen": 1e30, "off": np.nan}
    _, state = train(tx, params, [grads], grad_scale=2.0**80, active={"off": False})
    np.testing.assert_allclose([state.exp_avg["a"], state.exp_avg["b"]], [0.3, 0.4], rtol=1e-6)


def test_dynamic_scale():
    tx, params = fnopt.adamw(0.1), {"w": jnp.full(4, 3.0)}

    @jax.jit
    def step(params, state, scale):
        def loss(params):
            return jnp.sum(params["w"].astype("float16") ** 2).astype("float32")

        scale, finite, _, grads = scale.value_and_grad(loss)(params)
        return *tx.step(grads, params, state, found_inf=~finite), scale

    carry = params, tx.init(params), DynamicScale(scale=2.0**16)
    for _ in range(5):
        carry = step(*carry)
    # The gradient is 6, so the scales 2**16, 2**15 and 2**14 overflow float16.
    assert int(carry[1].count) == 2
    np.testing.assert_allclose(carry[0]["w"], 2.794, atol=1e-3)
