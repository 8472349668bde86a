"""The values and behaviour that the documentation promises, with no PyTorch at hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core.meta import Partitioned

import fnopt
from tests.helpers import assert_close, assert_same_bits
from tests.optim.helpers import (
    arrays,
    both_forms,
    both_routes,
    both_rules,
    by_step,
    gradients,
    normal,
    train,
)


@both_forms
@both_routes
@pytest.mark.parametrize(
    ("rule", "options", "start", "grads", "expected"),
    [
        (fnopt.adamw, {"amsgrad": True, "weight_decay": 0}, 1.0, [1.0, 0.0], 0.83303),
        (fnopt.adamax, {"weight_decay": 0.1}, 1.0, [0.0], 0.9),
        (fnopt.adamw, {}, 1.0, [0.0], 0.999),
        (fnopt.adamw, {}, 0j, [3 + 4j], -0.1 - 0.1j),
        (fnopt.adamw, {}, -np.inf, [0.0], -np.inf),
        (fnopt.adamax, {}, -np.inf, [0.0], -np.inf),
        (fnopt.adamw, {"betas": (0, 0), "eps": 0, "weight_decay": 0}, 1.0, [1.0, 1e-9], 0.8),
    ],
)
def test_known_values(rule, options, start, grads, expected, route, fused):
    result, _ = train(rule(0.1, fused=fused, **options), start, grads, route)
    np.testing.assert_allclose(result, expected, atol=5e-6)


@both_forms
@both_routes
@pytest.mark.parametrize("how", ["none", "active"])
def test_a_skipped_parameter_is_untouched_and_starts_at_step_one(how, route, fused):
    tx = fnopt.adamw(0.1, weight_decay=0.1, fused=fused)
    start = arrays(0)
    start["b"] = start["b"].at[0].set(-0.0)
    nan = np.full(start["b"].shape, np.nan, np.float32)
    grads = [g | {"b": None if how == "none" else nan} for g in gradients(3)]
    options = {"active": {"b": jnp.array(False)}} if how == "active" else {}
    params, state = train(tx, start, grads, route, **options)
    assert_same_bits(params["b"], start["b"])
    assert not state.exp_avg["b"].any()
    assert (int(state.count), state.steps.tolist()) == (3, [3, 0, 3])

    late, _ = route(tx, normal(1), params, state)
    first, _ = route(tx, normal(1), start, tx.init(start))
    assert_same_bits(late["b"], first["b"])


@pytest.mark.parametrize(
    ("grads", "options"),
    [
        ({"enc": None, "head": 1.0}, {}),
        ({"enc.w": None, "enc.b": None, "head": 1.0}, {}),
        ({"enc": {"w": 1.0, "b": 1.0}, "head": 1.0}, {"active": {"enc": False}}),
        ({"enc.w": 1.0, "enc.b": 1.0, "head": 1.0}, {"active": {"enc.w": False, "enc.b": False}}),
    ],
)
@both_routes
def test_gradients_and_flags_match_by_name_or_subtree(grads, options, route):
    params = {"enc": {"w": jnp.ones(()), "b": jnp.ones(())}, "head": jnp.ones(()), "gone": None}
    new, state = train(fnopt.adamw(), params, [grads], route, **options)
    assert state.steps.tolist() == [0, 0, 1]
    assert_same_bits(new["enc"], params["enc"])


@both_routes
def test_frozen_parameters_have_no_state(route):
    params = arrays(0) | {"ids": jnp.arange(3)}
    grads = jax.grad(lambda p: sum(x.sum() for x in p.values()), allow_int=True)(params)
    tx = fnopt.adamw(groups=[fnopt.Group("a", "ids", frozen=True)])
    new, state = train(tx, params, [grads], route)
    assert (state.exp_avg["a"], state.exp_avg["ids"], state.steps.tolist()) == (None, None, [1, 1])
    assert_same_bits((new["a"], new["ids"]), (params["a"], params["ids"]))
    assert_same_bits(tx.step_param("a", grads["a"], params["a"], state), (params["a"], state))


@both_routes
@pytest.mark.parametrize("params", [{}, {"a": jnp.ones(2)}])
def test_nothing_to_train(params, route):
    tx = fnopt.adamw(groups=[fnopt.Group("*", frozen=True)], max_grad_norm=1.0)
    new, state = train(tx, params, [params], route, active=True, found_inf=False)
    assert_same_bits(new, params)
    assert (int(state.count), state.steps.tolist()) == (1, [0])


def test_amsgrad_state_exists_only_where_it_is_used():
    params = arrays(0)
    assert fnopt.adamw().init(params).max_exp_avg_sq is None
    peaks = fnopt.adamw(groups=[fnopt.Group("b", amsgrad=True)]).init(params).max_exp_avg_sq
    assert [name for name, peak in peaks.items() if peak is not None] == ["b"]


def test_steps_follow_sorted_names_and_not_leaf_order():
    params = [jnp.ones(()) for _ in range(11)]
    _, state = train(fnopt.adamw(), params, [[None] * 10 + [1.0]])
    assert state.steps.tolist().index(1) == sorted(map(str, range(11))).index("10")


@both_routes
def test_hyperparams_replace_defaults_but_not_a_groups_own(route):
    groups = [fnopt.Group("a", lr=0.5), fnopt.Group("b", eps=1e-3)]
    new = {"lr": 0.01, "betas": (0.5, 0.6), "maximize": True}
    actual = train(fnopt.adamw(groups=groups), arrays(0), gradients(2), route, hyperparams=new)
    assert_same_bits(
        actual, train(fnopt.adamw(groups=groups, **new), arrays(0), gradients(2), route)
    )


@both_rules
def test_every_scalar_may_be_traced(rule):
    settings = {"lr": 0.01, "betas": (0.5, 0.75), "eps": 1e-3, "weight_decay": 0.1}
    settings |= {"maximize": True, "max_grad_norm": 1.0}

    def run(settings):
        return train(rule(**settings), arrays(0), gradients(2))

    assert_close(jax.jit(run)(settings), run(settings))


def test_schedules_follow_count_and_in_step_param_the_own_count():
    tx = fnopt.adamw(lambda n: 0.5 ** (n + 1), weight_decay=lambda n: 1.0 / (n + 1))
    params, state = train(tx, {"a": 1.0, "b": 1.0}, [{"a": 0.0, "b": None}] * 2)
    assert float(params["a"]) == (1 - 0.5) * (1 - 0.25 / 2)
    assert float(tx.step_param("b", 0.0, params["b"], state)[0]) == 1 - 0.5


def test_a_schedule_need_not_be_hashable(compiles):
    @dataclasses.dataclass
    class Constant:
        value: float

        def __call__(self, count):
            return self.value

    tx, params = fnopt.adamw(Constant(0.5), weight_decay=1.0), jnp.ones((), "float32")
    state, before = tx.init(params), compiles()
    params, _ = train(tx, params, [0.0] * 2, state=state)
    assert (compiles() - before, float(params)) == (1, 0.25)


def test_step_param_takes_boxes_and_a_subtrees_flag():
    box, tx = Partitioned(jnp.ones(2), ("x",)), fnopt.adamw()
    state = tx.init({"enc": {"w": box}})
    on, off = (tx.step_param("enc.w", box, box, state, active={"enc": x})[0] for x in (True, False))
    assert on.value[0] < off.value[0] == 1
    with pytest.raises(ValueError, match="match no parameter: 'dec'"):
        tx.step_param("enc.w", box, box, state, active={"dec": False})


def test_equal_settings_give_equal_transforms():
    def make(lr):
        return fnopt.chain(
            fnopt.adamw(lr, betas=[0.9, 0.99], groups=[fnopt.Group("a", eps=0.0, lr=1)])
        )

    assert isinstance(fnopt.adamw(), optax.GradientTransformationExtraArgs)
    assert len({make(0.5), make(np.float32(0.5)), make(0.25)}) == 2


def test_eager_steps_share_one_compiled_call_and_keep_their_inputs(compiles):
    params = arrays(0, shapes={f"w{i}": (2,) for i in range(200)})
    state = fnopt.adamw().init(params)
    before = compiles()
    for lr in (0.1, 0.2, 0.3):
        train(fnopt.adamw(lr), params, [params, params], state=state)
    assert compiles() - before == 1
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))


@both_forms
def test_a_fresh_state_can_be_donated(fused):
    tx, params = fnopt.adamw(fused=fused), arrays(0)
    expected = by_step(tx, normal(1), params, tx.init(params))
    state = tx.init(params)
    assert_close(jax.jit(tx.step, donate_argnums=(1, 2))(normal(1), params, state), expected)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))


@both_routes
def test_strict_dtype_promotion(route):
    params = arrays(0, "bfloat16") | {"z": jnp.ones(2, "complex64")}
    with jax.numpy_dtype_promotion("strict"):
        new, _ = train(fnopt.adamw(max_grad_norm=1.0, fused=False), params, [params], route)
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, params)


def test_64_bit_mode_keeps_32_bit_parameters(x64):
    params = arrays(0) | {"wide": jnp.ones(3, "float64")}
    new, state = train(fnopt.adamw(), params, [normal(1, "float64") | {"wide": np.ones(3)}])
    assert (new["a"].dtype, state.exp_avg["a"].dtype, state.steps.dtype) == ("float32",) * 2 + (
        "int32",
    )
    assert new["wide"].dtype == state.exp_avg["wide"].dtype == "float64"


@both_rules
@both_forms
def test_the_counts_saturate(rule, fused):
    tx, largest = rule(0.1, weight_decay=0, fused=fused), 2**31 - 1
    state = tx.init(1.0)._replace(count=jnp.int32(largest), steps=jnp.full(1, largest, "int32"))
    param, state = tx.step(1.0, 1.0, state)
    assert (int(state.count), state.steps.tolist()) == (largest, [largest])
    assert 0 < param < 1


def test_a_number_may_be_an_array_of_one_element():
    lr, betas = np.array([[0.5]]), (jnp.array([0.5]), np.array([0.75]))
    assert fnopt.adamw(lr, betas=betas) == fnopt.adamw(0.5, betas=(0.5, 0.75))


def test_freezing_wins_and_an_optional_group_may_match_nothing():
    groups = [
        fnopt.Group("a", "b", lr=0.5),
        fnopt.Group("a", frozen=True),
        fnopt.Group("*.bias", optional=True, lr=9.0),
    ]
    params = dict.fromkeys("abc", 1.0)
    assert train(fnopt.sgd(1.0, groups=groups), params, [params])[0] == {"a": 1, "b": 0.5, "c": 0}


@both_forms
def test_a_denormal_second_moment_gives_no_huge_step(fused):
    new, _ = train(fnopt.adamw(1.0, eps=1e-30, fused=fused), jnp.zeros(2), [jnp.full(2, 1e-19)])
    assert ((new < 0) & (new >= -1)).all()
