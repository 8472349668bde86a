"""`state_dtype="int8"`: the code itself, the hard cases, and every way in and out of it."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import interop, sharding
from fnopt.optim.encoding import from_codes, to_codes
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import arrays, both_forms, by_update, gradients, normal, train
from tests.optim.test_kernel import instruction_set  # noqa: F401
from tests.sharding.helpers import both_axis_types

INT8 = {"state_dtype": "int8", "rounding": "stochastic"}
M_CODES, V_CODES = np.meshgrid(
    np.arange(-127, 128, dtype=np.int8), np.arange(256, dtype=np.uint8), indexing="ij"
)
NOISE = np.arange(2**16, dtype=np.uint32)


def test_the_codes_mean_what_the_format_says():
    fine = [2.0**octave * (1 + k / 4) for octave in range(-54, 0) for k in range(4)]
    v = np.array([0, *2.0 ** np.arange(-65, -54), *fine, *2.0 ** np.arange(28)])
    sizes = np.array([2.0**octave * (1 + k / 16) for octave in range(-4, 4) for k in range(16)])
    units = 2 ** np.floor(np.log2(np.maximum(v, 2.0**-66)) / 2)
    m = np.sign(M_CODES) * (sizes[np.abs(M_CODES)] - 1 / 16) * units[V_CODES]
    np.testing.assert_array_equal(from_codes(M_CODES, V_CODES), (m, v[V_CODES]))


@pytest.mark.parametrize("noise", [0, 0x8080, 0xFFFF])
def test_no_noise_moves_a_value_that_has_a_code(noise):
    assert_same_bits(to_codes(*from_codes(M_CODES, V_CODES), np.uint32(noise)), (M_CODES, V_CODES))


def test_rounding_has_no_bias():
    rng = np.random.default_rng(0)
    v = (2 ** rng.uniform(-65, 27, (64, 1))).astype(np.float32)
    m = (np.sqrt(v) * rng.choice([-1, 1], v.shape) * 2 ** rng.uniform(-8, 2, v.shape)).astype("f4")
    rounded = from_codes(*to_codes(*np.broadcast_arrays(m, v, NOISE[None])))
    mean_m, mean_v = (np.asarray(x, float).mean(1, keepdims=True) for x in rounded)
    np.testing.assert_allclose(mean_v, v, rtol=2**-16)
    # Eight bits of noise decide between codes that are a 16th of `|m| + sqrt(v) / 16` apart.
    assert (np.abs(mean_m - m) <= (np.abs(m) + np.sqrt(v) / 16) * 2**-12).all()


def test_values_out_of_range_take_the_nearest_code():
    m, v = np.float32([1e30, -1e30, 3e38, 0]), np.float32([1, 1, 3e38, 1e-37])
    np.testing.assert_array_equal(to_codes(m, v), ([127, -127, 127, 0], [228, 228, 255, 1]))


@both_forms
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_moment_that_is_not_finite_stays_nan(bad, fused):
    tx, good = fnopt.adamw(**INT8, fused=fused), jnp.ones(70)
    params, state = train(tx, {"w": good}, [{"w": good.at[::2].set(bad)}] + [{"w": good}] * 3)
    saved = tx.state_dict(state)["state"]["w"]
    for array in params["w"], saved["exp_avg"], saved["exp_avg_sq"]:
        np.testing.assert_array_equal(np.isnan(array), np.arange(70) % 2 == 0)
    assert_same_bits(tx.load_state_dict(tx.state_dict(state), params), state)


@both_forms
@pytest.mark.parametrize("scale", [1e5, 1e12])
def test_huge_gradients_take_steps_of_float32s_size(scale, fused):
    grads = [{"w": scale * normal(i, shapes={"w": (512,)})["w"]} for i in range(30)]
    moved = [
        jnp.linalg.norm(
            train(fnopt.adamw(fused=fused, **settings), {"w": jnp.zeros(512)}, grads)[0]["w"]
        )
        for settings in (INT8, {})
    ]
    assert 0.8 < moved[0] / moved[1] < 1.2


def test_huge_saved_moments_keep_the_size_of_their_step():
    wide, narrow, ones = fnopt.adamw(), fnopt.adamw(**INT8), {"w": jnp.ones(4)}
    params, state = train(wide, ones, [{"w": 1e7 * ones["w"]}])
    entry = narrow.state_dict(narrow.load_state_dict(wide.state_dict(state), params))["state"]["w"]
    np.testing.assert_allclose(entry["exp_avg"] / entry["exp_avg_sq"] ** 0.5, 10**0.5, rtol=0.05)


STEP, COLUMN = np.arange(2000).reshape(-1, 1, 1), np.arange(32).reshape(1, 1, -1)
# The size of each gradient, by step, row and column.
HARD_CASES = {
    "rare rows": 0.1 * (np.random.default_rng(1).random((2000, 64, 1)) < 0.005),
    "an outlier among the elements": np.where(COLUMN == 5, 10, 0.01),
    "an outlier among the steps": np.where(STEP == 700, 1, 0.001),
    "a drop": np.where(STEP < 500, 0.1, 0.001),
    "sizes": np.logspace(-9, 3, 32)[COLUMN],
}


@both_forms
@pytest.mark.parametrize("sizes", HARD_CASES.values(), ids=HARD_CASES)
def test_the_hard_cases_step_as_float32_does(sizes, fused):
    grads = np.float32(sizes * np.random.default_rng(0).normal(0.3, 1, (2000, 64, 32)))

    def run(**options):
        tx, zeros = fnopt.adamw(1.0, eps=1e-12, fused=fused, **options), jnp.zeros((64, 32))

        def step(state, grad):
            return tx.step({"w": grad}, {"w": zeros}, state)[::-1]

        state, steps = jax.lax.scan(step, tx.init({"w": zeros}), grads)
        v = tx.state_dict(state)["state"]["w"]["exp_avg_sq"]
        # By column, so that neither an outlier's neighbours nor any one size can hide.
        return np.abs(steps["w"]).max((0, 1)), np.sum(steps["w"], (0, 1)), np.sqrt(v).mean(0)

    (largest, travel, root), (true_largest, true_travel, true_root) = run(**INT8), run()
    # Outside this range the second moment has a quarter of the codes, and twice the noise.
    is_fine = (true_root > 2**-27) & (true_root < 0.5)
    assert (largest < np.where(is_fine, 1.5, 2.5) * true_largest.max()).all()
    for ours, true in (travel, true_travel), (root, true_root):
        assert (np.abs(ours / true - 1) < np.where(is_fine, 0.16, 0.37)).all()


@pytest.mark.parametrize("rule", [fnopt.adamw, fnopt.adam])
def test_kernel_and_xla_give_the_same_codes(rule, instruction_set):  # noqa: F811
    """From every pair of codes, and in each of the kernel's three pairs of dtypes."""
    m_codes = np.append(M_CODES, np.int8([-128] * 3))
    v_codes = np.append(V_CODES, np.uint8([0, 100, 255]))
    size = np.sqrt(np.nan_to_num(from_codes(m_codes, v_codes)[1]))
    pairs = {"a": ("float32",) * 2, "b": ("bfloat16",) * 2, "c": ("bfloat16", "float32")}
    rng = np.random.default_rng(0)
    params = {n: jnp.array(rng.standard_normal(size.shape), p) for n, (p, _) in pairs.items()}
    grads = {n: jnp.array(rng.normal(0, size), g) for n, (_, g) in pairs.items()}
    results = []
    for fused in (True, False):
        tx = rule(0.1, weight_decay=0.1, fused=fused, **INT8)
        codes = {"exp_avg": m_codes, "exp_avg_sq": v_codes}
        state = tx.init(params)._replace(**{k: dict.fromkeys(pairs, x) for k, x in codes.items()})
        results.append(tx.step(grads, params, state))
    (params, state), (xla_params, xla_state) = results
    # XLA fuses a product into a sum, which can tip a rounding.
    for a, b in zip(*map(jax.tree.leaves, (state, xla_state)), strict=True):
        assert np.mean(a != b) < 1e-3
    for name in pairs:
        a, b = np.float32(params[name]), np.float32(xla_params[name])
        assert np.mean(~np.isclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True)) < 1e-3


@both_axis_types
def test_the_mesh_changes_no_bit_and_adds_no_collective(axis_type):
    shapes = {"w": (16, 24), "b": (24,)}
    tx, params = fnopt.adamw(0.1, fused=False, **INT8), arrays(0, "bfloat16", shapes=shapes)
    grads = gradients(3, "bfloat16", shapes=shapes)
    expected = train(tx, params, grads)
    plan = sharding.plan(params, make_mesh(axis_type, a=2, b=4), min_size=0)
    params, *grads = (sharding.fully_shard(tree, plan) for tree in (params, *grads))
    params, state = train(tx, params, grads, state=sharding.init_optimizer(tx, params))
    assert_same_bits((params, state), expected)
    assert "all-" not in jax.jit(tx.step).lower(params, params, state).compile().as_text()
    loaded = tx.load_state_dict(tx.state_dict(state), params)
    assert_same_bits(loaded, state)
    assert loaded.exp_avg["w"].sharding.is_equivalent_to(params["w"].sharding, 2)


def test_update_keeps_the_state_that_step_does():
    tx, params, grads = fnopt.adamw(0.1, fused=False, **INT8), arrays(0), gradients(3)
    (stepped, state), (updated, same) = (
        train(tx, params, grads),
        train(tx, params, grads, by_update),
    )
    assert_same_bits(same, state)
    assert_close(updated, stepped)


@both_forms
def test_the_first_step_is_exact_and_a_skipped_one_changes_nothing(fused):
    tx, params, (first, second) = fnopt.adamw(0.1, fused=fused, **INT8), arrays(0), gradients(2)
    carry = train(tx, params, [first])
    assert_close(carry[0], train(fnopt.adamw(0.1), params, [first])[0])
    assert_same_bits(tx.step(second, *carry, found_inf=jnp.array(True)), carry)


def test_a_state_dict_holds_values_and_gives_the_codes_back():
    tx, (params, state) = fnopt.adam(**INT8), train(fnopt.adam(**INT8), arrays(0), gradients(3))
    saved = tx.state_dict(state)
    exact = fnopt.adam().state_dict(train(fnopt.adam(), arrays(0), gradients(3))[1])
    assert_close(saved["state"]["a"], exact["state"]["a"], 0.5)
    rebuilt, same = fnopt.from_state_dict(saved, params)
    assert rebuilt == tx
    assert_same_bits(same, state)


def test_pytorchs_state_comes_in_and_goes_out():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Linear(30, 20)
    optimizer = torch.optim.AdamW(model.named_parameters())
    for _ in range(3):
        model(torch.randn(4, 30)).square().mean().backward()
        optimizer.step()
    params = {name: jnp.array(x.detach()) for name, x in model.named_parameters()}
    mapping = interop.ParamMap(model.state_dict(), params)
    theirs = optimizer.state_dict()
    tx, state = fnopt.from_state_dict(mapping.optimizer_from_torch(theirs), params, **INT8)
    assert (state.exp_avg["weight"].dtype, state.exp_avg_sq["weight"].dtype) == ("int8", "uint8")
    back = mapping.optimizer_to_torch(tx.state_dict(state), theirs)["state"][0]
    m, v = (theirs["state"][0][slot].numpy() for slot in ("exp_avg", "exp_avg_sq"))
    np.testing.assert_allclose(back["exp_avg_sq"], v, rtol=1 / 8)
    assert (np.abs(back["exp_avg"] - m) <= (np.abs(m) + np.sqrt(v) / 8) / 31).all()


def test_optax_gets_values():
    tx, (params, state) = fnopt.adamw(**INT8), train(fnopt.adamw(**INT8), arrays(0), gradients(2))
    theirs = interop.to_optax(state, optax.adamw(1e-3).init(params))[0]
    ours = tx.state_dict(state)["state"]["a"]
    assert_same_bits((theirs.mu["a"], theirs.nu["a"]), (ours["exp_avg"], ours["exp_avg_sq"]))


def test_a_named_optimizer_keeps_its_codes_through_edits_and_pickles():
    shapes = dict.fromkeys("abc", (5, 7))
    params, grads = arrays(0, "bfloat16", shapes=shapes), gradients(3, "bfloat16", shapes=shapes)
    optimizer = fnopt.NamedOptimizer(params, lr=0.1, **INT8)
    for step in grads:
        optimizer.step(step)
        optimizer = pickle.loads(pickle.dumps(optimizer))
    expected = train(fnopt.adamw(0.1, **INT8), params, grads)
    assert_same_bits((optimizer.params, optimizer.state), expected)
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="without amsgrad"):
        optimizer.step(grads[0])
    assert_same_bits((optimizer.params, optimizer.state), expected)


def with_codes_for_values():
    tx, params = fnopt.adamw(**INT8), arrays(0)
    saved = tx.state_dict(state := tx.init(params))
    saved["state"]["a"]["exp_avg"] = state.exp_avg["a"]
    fnopt.from_state_dict(saved, params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            partial(fnopt.adamw, state_dtype="int8", rounding="nearest"),
            "needs rounding='stochastic'",
        ),
        (partial(fnopt.adamw, state_dtype="uint8", rounding="stochastic"), "'int8' or None"),
        (partial(fnopt.adamw, amsgrad=True, **INT8), "keeps exp_avg, exp_avg_sq, max_exp_avg_sq"),
        (partial(fnopt.adam, groups=[fnopt.Group("a", amsgrad=True)], **INT8), "without amsgrad"),
        (partial(fnopt.adamax, **INT8), "this adamax keeps exp_avg, exp_inf"),
        (partial(fnopt.sgd, **INT8), "this sgd keeps no moments"),
        (partial(fnopt.muon, **INT8), "this muon keeps momentum_buffer"),
        (lambda: fnopt.adamw(**INT8).init(arrays(0, "complex64")), "'a' is complex64"),
        (
            lambda: fnopt.adamw().step(arrays(0), arrays(0), fnopt.adamw(**INT8).init(arrays(0))),
            "exp_avg of 'a' is int8.*state_dict and load_state_dict",
        ),
        (with_codes_for_values, "exp_avg of 'a' is int8, so it holds .* codes"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
