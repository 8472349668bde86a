"""An optimizer inside optax's wrappers and JAX's transformations."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import fnopt
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import (
    arrays,
    both_routes,
    both_rules,
    by_step,
    by_update,
    gradients,
    normal,
    train,
)


def only(tree, names):
    return {name: tree[name] for name in names}


def test_chain():
    clipped = [jax.tree.map(lambda g: g.clip(-0.5, 0.5), grads) for grads in gradients(3)]
    expected = train(fnopt.adamw(), arrays(0), clipped, active={"c": False})
    members = optax.clip(0.5), fnopt.adamw()
    for tx, route in [
        (optax.chain(*members), by_update),
        (fnopt.chain(*members), by_update),
        (fnopt.chain(*members), by_step),
    ]:
        params, state = train(tx, arrays(0), gradients(3), route, active={"c": False})
        assert_close((params, state[-1]), expected)


def test_chain_passes_keywords_to_the_members_that_take_them():
    scale = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, _, *, by, **__: (optax.tree.scale(by, g), s)
    )
    _, state = train(fnopt.chain(scale, fnopt.adamw()), 1.0, [1.0], by=3.0)
    assert float(state[-1].exp_avg) == pytest.approx(0.3)
    with pytest.raises(TypeError, match="no option 'by'"):
        train(fnopt.chain(optax.clip(1.0), fnopt.adamw()), 1.0, [1.0], by=3.0)


def test_partition_and_masked():
    labels = {"a": "slow", "b": "fast", "c": "slow"}
    tx = optax.partition(
        {"slow": fnopt.adamw(1e-3), "fast": fnopt.adamw(0.1), "unused": fnopt.adamw()}, labels
    )
    expected, _ = train(fnopt.adamw(groups=[fnopt.Group("b", lr=0.1)]), arrays(0), gradients(3))
    assert_close(train(tx, arrays(0), gradients(3), by_update)[0], expected)

    tx = optax.masked(fnopt.adamw(), {"a": True, "b": False, "c": True})
    masked, _ = train(tx, arrays(0), gradients(3), by_update)
    assert_close(only(masked, "ac"), only(expected, "ac"))


def test_flags_may_name_what_is_masked_or_filtered_out():
    params = {"enc": {"w": jnp.ones(())}, "head": jnp.ones(()), "filtered": None}
    flags = {"enc.w": False, "head": True, "filtered": True}
    split = optax.partition(
        {"x": fnopt.adamw(), "y": fnopt.adamw()}, {"enc": "x", "head": "y", "filtered": "y"}
    )
    for tx in (split, fnopt.adamw()):
        new, _ = train(tx, params, [params], by_update, active=flags)
        assert new["head"] < new["enc"]["w"] == 1


@both_routes
def test_loss_scaling_holds_for_a_whole_chain(route):
    tx = fnopt.chain(optax.clip(1.0), optax.ema(0.5), fnopt.adamw())
    expected = train(tx, jnp.ones(()), [0.5], route)
    assert_close(train(tx, jnp.ones(()), [512.0], route, grad_scale=1024.0), expected)
    assert_same_bits(route(tx, np.nan, *expected, found_inf=True), expected)


def test_multi_steps():
    grads = gradients(4)
    means = [jax.tree.map(lambda x, y: (x + y) / 2, *grads[i : i + 2]) for i in (0, 2)]
    expected = train(fnopt.adamw(), arrays(0), means, active={"b": False})
    tx = optax.MultiSteps(fnopt.adamw(), 2)
    params, state = train(tx, arrays(0), grads, by_update, active={"b": False})
    assert_close((params, state.inner_opt_state), expected)


def test_apply_if_finite():
    first, second = gradients(2)
    grads = [first, first | {"c": np.float32("nan")}, second]
    params, state = train(optax.apply_if_finite(fnopt.adamw(), 3), arrays(0), grads, by_update)
    assert_close((params, state.inner_state), train(fnopt.adamw(), arrays(0), [first, second]))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_inject_hyperparams(jit):
    settings = {"lr": 0.01, "weight_decay": 0.1, "groups": [fnopt.Group("b", eps=1e-3)]}
    tx = optax.inject_hyperparams(fnopt.adamw)(**settings)
    step = jit(lambda *args: by_update(tx, *args))
    params, state = train(tx, arrays(0), gradients(3), lambda _, *args: step(*args))
    assert_close(
        (params, state.inner_state), train(fnopt.adamw(**settings), arrays(0), gradients(3))
    )

    state.hyperparams["lr"] = jnp.zeros(())
    assert_same_bits(step(normal(1), params, state)[0], params)


def test_inject_hyperparams_with_16_bit_settings():
    settings = {"state_dtype": "bfloat16", "rounding": "stochastic", "max_grad_norm": 1.0}
    tx = optax.inject_hyperparams(fnopt.adamw, hyperparam_dtype=jnp.float32)(**settings)
    injected, _ = train(tx, arrays(0, "bfloat16"), gradients(3), by_update)
    plain, _ = train(fnopt.adamw(**settings), arrays(0, "bfloat16"), gradients(3), by_update)
    assert_same_bits(injected, plain)


def test_tree_map_params():
    tx = fnopt.adamw(groups=[fnopt.Group("a", frozen=True)])
    _, state = train(tx, arrays(0), gradients(1))
    mapped = optax.tree_map_params(tx, lambda _: "moment", state, transform_non_params=lambda _: 0)
    assert jax.tree.leaves(mapped) == [0, 0, *["moment"] * 4]


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: optax.MultiSteps(tx, 2), lambda tx: optax.apply_if_finite(tx, 1), lambda tx: tx],
)
def test_bfloat16_weights_keep_the_state_types_under_scan(wrap):
    tx, params = wrap(fnopt.adamw()), arrays(0, "bfloat16")
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *gradients(2))
    carry = params, tx.init(params)
    result, _ = jax.lax.scan(lambda c, grads: (by_update(tx, grads, *c), None), carry, stacked)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, carry)


def test_scan_through_the_kernel():
    tx, params = fnopt.adamw(fused=True), arrays(0)
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *gradients(5))
    result, _ = jax.lax.scan(
        lambda c, g: (tx.step(g, *c), None), (params, tx.init(params)), stacked
    )
    assert_close(result, train(tx, params, gradients(5)))


@both_routes
def test_vmap(route):
    def run(lr, params, active):
        return train(fnopt.adamw(lr, max_grad_norm=1.0), params, gradients(2), route, active=active)

    runs = [(0.1, arrays(0), {"a": True}), (0.01, arrays(1), {"a": False})]
    batched = jax.vmap(run)(*jax.tree.map(lambda *xs: jnp.array(xs), *runs))
    for i, args in enumerate(runs):
        assert_close(jax.tree.map(lambda x, i=i: x[i], batched), run(*args))


@both_rules
@both_routes
def test_grad_matches_finite_differences(rule, route, x64):
    def loss(lr, scale):
        grads = [jax.tree.map(lambda g: g * scale, g) for g in gradients(2, "float64")]
        grads = [g | {"c": 0.0} for g in grads]  # Its second moment stays at 0.
        params, _ = train(rule(lr, eps=0.1), arrays(0, "float64"), grads, route)
        return sum(jnp.sum(p**2) for p in params.values())

    h = 1e-6
    expected = [loss(0.1 + h, 1.0) - loss(0.1 - h, 1.0), loss(0.1, 1 + h) - loss(0.1, 1 - h)]
    actual = jax.jit(jax.grad(loss, (0, 1)))(0.1, 1.0)
    np.testing.assert_allclose(actual, np.array(expected) / (2 * h), rtol=1e-6)


def test_grad_through_clipping_is_finite_at_a_norm_of_zero():
    slope = jax.grad(lambda g: train(fnopt.adamw(max_grad_norm=1.0), 1.0, [g])[1].exp_avg)(0.0)
    assert float(slope) == pytest.approx(0.1)


def test_shard_map():
    tx, params = fnopt.adamw(), arrays(0, shapes={"w": (8, 3)})
    mesh, split = jax.sharding.Mesh(jax.devices()[:4], "x"), jax.P("x")
    local = jax.shard_map(
        lambda p: tx.step(p, p, tx.init(p))[0], mesh=mesh, in_specs=split, out_specs=split
    )
    assert_close(jax.jit(local)(params), train(tx, params, [params])[0])


def test_without_jit():
    with jax.disable_jit():
        eager = train(fnopt.adamw(), normal(0) | {"c": float(normal(0)["c"])}, gradients(2))
        assert fnopt.adamw().step_param("w", 1.0, 1.0, fnopt.adamw().init({"w": 1.0}))[0] < 1
    assert_close(eager, train(fnopt.adamw(), arrays(0), gradients(2)))


def test_serialization():
    tx = fnopt.adamw(groups=[fnopt.Group("a", frozen=True)])
    params, state = train(tx, arrays(0), gradients(2))
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    copied = pickle.loads(pickle.dumps(tx))
    assert_same_bits(copied.step(normal(1), params, restored), tx.step(normal(1), params, state))


def test_equinox():
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    tx = fnopt.adamw(0.1, groups=[fnopt.Group("layers.0.*", frozen=True)])

    @eqx.filter_jit
    def step(tx, model, state):
        grads = eqx.filter_grad(lambda m: m(jnp.ones(2)).sum())(model)
        params, state = tx.step(grads, eqx.filter(model, eqx.is_array), state)
        return eqx.combine(params, model), state

    new, _ = step(tx, model, tx.init(eqx.filter(model, eqx.is_array)))
    assert_same_bits(new.layers[0], model.layers[0])
    np.testing.assert_allclose(new.layers[1].bias, model.layers[1].bias - 0.1, atol=1e-3)


@both_rules
def test_the_hessian_is_finite_at_a_gradient_of_zero(rule):
    hessian = jax.hessian(lambda g: train(rule(max_grad_norm=1.0), jnp.ones(2), [g])[0].sum())
    assert jnp.isfinite(jax.jit(hessian)(jnp.zeros(2))).all()


@both_routes
@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
def test_stochastic_rounding_has_the_slope_of_the_unrounded_step(route, grad_dtype):
    def total(lr, dtype, **settings):
        params, grads = jnp.ones(8, dtype), [jnp.ones(8, grad_dtype)]
        return train(fnopt.adamw(lr, **settings), params, grads, route)[0].sum(dtype="float32")

    slope = jax.grad(total)(1e-4, "bfloat16", state_dtype="bfloat16", rounding="stochastic")
    np.testing.assert_allclose(slope, jax.grad(total)(1e-4, "float32"), rtol=1e-6)
    assert slope < -7.9


@pytest.mark.parametrize(("rule", "route"), [(fnopt.adamw, by_step), (fnopt.adamax, by_update)])
def test_the_hessian_by_the_rate_is_finite_from_a_gradient_of_zero(rule, route):
    def loss(w):
        return jnp.sum(jnp.array([0.0, 1.0]) * w**2)

    def after_three_steps(lr):
        tx = rule(lr, max_grad_norm=1.0)
        start = jnp.ones(2), tx.init(jnp.ones(2))
        end, _ = jax.lax.scan(
            lambda c, _: (route(tx, jax.grad(loss)(c[0]), *c), None), start, length=3
        )
        return jnp.sum(end[0] ** 2)

    assert jnp.isfinite(jax.jit(jax.hessian(after_three_steps))(0.1))
