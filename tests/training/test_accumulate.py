import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from fnopt import accumulate, sharding
from tests.helpers import assert_close, make_mesh

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.standard_normal((5, 3), "f4"), "b": RNG.standard_normal((1, 3), "f4")}
X = RNG.standard_normal((24, 5), "f4")


def loss(params, batch, scale=1.0):
    outputs = jnp.tanh(batch["x"] @ params["w"] + params["b"])
    mean = (outputs.sum(1) * batch["mask"]).sum() / batch["mask"].sum()
    return scale * mean, {"mean": mean, "tokens": batch["mask"].sum(), "outputs": outputs}


def tokens(batch):
    return batch["mask"].sum()


@pytest.mark.parametrize("microbatches", [1, 3, 24])
def test_the_result_is_that_of_the_whole_batch(microbatches):
    mask = np.random.default_rng(microbatches).random(24) < 0.6
    mask[1::3] = False  # Whole micro-batches, whose loss is 0 / 0.
    batch = {"x": X, "mask": jnp.asarray(mask)}
    found = accumulate(loss, microbatches, has_aux=True, weight=tokens)(PARAMS, batch, scale=2.0)
    assert_close(found, jax.value_and_grad(loss, has_aux=True)(PARAMS, batch, 2.0), 1e-5)


@pytest.mark.parametrize("rearrange", [jnp.ravel, jnp.transpose])
def test_aux_whose_rows_are_not_the_examples_is_refused(rearrange):
    with pytest.raises(ValueError, match="one row for each example"):
        accumulate(lambda w, x: (w * x.mean(), rearrange(x)), 2, has_aux=True)(1.0, X)


def test_a_batch_without_any_weight_gives_zeros():
    batch = {"x": X, "mask": np.zeros(24, bool)}
    (value, _), grads = accumulate(loss, 2, has_aux=True, weight=tokens)(PARAMS, batch)
    assert not any(x.any() for x in (value, *grads.values()))


def test_bfloat16_gradients_are_summed_in_float32():
    x = jnp.ones(1024, "bfloat16")
    value, grad = accumulate(lambda w, x: (w * x).mean(), 1024)(x[0], x)
    assert (value, grad, value.dtype, grad.dtype) == (1, 1, "bfloat16", "bfloat16")


def test_each_microbatch_gets_its_own_key():
    keys = jax.random.split(jax.random.key(0), 4)
    batch = {"x": X, "key": keys}
    value, _ = accumulate(lambda w, batch: w * jax.random.normal(batch["key"][0]), 4)(1.0, batch)
    assert value == pytest.approx(float(jax.vmap(jax.random.normal)(keys).mean()), abs=1e-6)


def test_an_equinox_module_gets_gradients_for_its_floats():
    def mean(model, x):
        return jax.vmap(model)(x).mean()

    model = eqx.nn.MLP(5, 2, 4, 1, key=jax.random.key(0))
    assert_close(accumulate(mean, 2)(model, X), eqx.filter_value_and_grad(mean)(model, X), 1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_no_row_leaves_its_device(axis_type):
    x = jax.device_put(X, jax.NamedSharding(make_mesh(axis_type, x=4), jax.P("x")))
    step = jax.jit(accumulate(lambda w, x: jnp.sin(x @ w).mean(), 3))
    with jax.set_mesh(x.sharding.mesh):
        compiled = step.lower(PARAMS["w"], x).compile()
    report = sharding.report(compiled)
    assert {c.kind for c in report.collectives} == {"all-reduce"}
    assert all(c.has_weight_shape or not c.shape for c in report.collectives)
    assert_close(compiled(PARAMS["w"], x), step(PARAMS["w"], X), 1e-5)
    if axis_type == AxisType.Explicit:
        with pytest.raises(ValueError, match=r"6 rows on each device.*\[1, 2, 3, 6\]"):
            accumulate(jnp.dot, 4)(PARAMS["w"], x)


def test_the_microbatches_weights_are_not_reported_as_activations():
    x = jax.device_put(X, jax.NamedSharding(make_mesh(x=4), jax.P("x")))
    step = accumulate(lambda w, x: jnp.sin(x @ w).mean(), 2, weight=lambda x: (x > 0).sum())
    table = str(sharding.report(jax.jit(step).lower(PARAMS["w"], x).compile()))
    assert ("numbers" in table, "ACTIVATIONS" in table) == (True, False)


def test_there_is_no_second_copy_of_the_gradient():
    def deep(w, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0].mean()

    w, x = jax.ShapeDtypeStruct((32, 64, 64), "f4"), jax.ShapeDtypeStruct((2, 64), "f4")
    memory = jax.jit(accumulate(deep, 2)).lower(w, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("count", "options", "extra", "message"),
    [
        (5, {}, {}, r"'mask' in the batch has 24 rows.*\[1, 2, 3, 4, 6, 8, 12, 24\]"),
        (0, {}, {}, "positive integer"),
        (2, {}, {"step": 3}, "'step' in the batch has no rows.*further argument"),
        (2, {"has_aux": False}, {}, "pass has_aux=True"),
        (2, {"weight": lambda batch: batch["mask"]}, {}, r"one number.*\(12,\)"),
    ],
)
def test_bad_input_is_named(count, options, extra, message):
    batch = {"x": X, "mask": np.ones(24), **extra}
    with pytest.raises((ValueError, TypeError), match=message):
        accumulate(loss, count, **{"has_aux": True} | options)(PARAMS, batch)
