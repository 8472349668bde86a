from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import Group, scan_layers, step_in_backward
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import arrays
from tests.sharding import transformer

FLAT = arrays(0, scale=0.4, shapes={"embed": (6, 8), "gain": (), "w": (3, 8, 8), "b": (3, 8)})
PARAMS = {"embed": FLAT["embed"], "gain": FLAT["gain"], "layers": {"w": FLAT["w"], "b": FLAT["b"]}}
BATCH = arrays(1, shapes={"x": (5, 6)})["x"]


def loss(params, x):
    """The embedding is tied, and every layer shares `gain`."""

    def layer(h, weights):
        return h + params["gain"] * jnp.tanh(h @ weights["w"] + weights["b"][None])

    h = scan_layers(layer, x.astype(params["embed"].dtype) @ params["embed"], params["layers"])
    return jnp.mean((h @ params["embed"].T - 1).astype("float32") ** 2)


def both_steps(tx, loss=loss, jit=jax.jit, **options):
    def ordinary(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        params, state, *metrics = tx.step(grads, params, state, **options)
        return params, state, value, *metrics

    return jit(ordinary), jit(partial(step_in_backward, tx, loss, **options))


def run(steps, params, state, batch=BATCH):
    for step in steps:
        params, state, *others = step(params, state, batch)
    return params, state, *others


def assert_same_run(actual, expected, start=PARAMS):
    """Within 2e-6 of the furthest that a weight has moved."""
    ours, theirs, first = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
        for tree in (actual[0], expected[0], start)
    )
    furthest = np.abs(theirs - first).max()
    assert np.abs(ours - theirs).max() <= 2e-6 * furthest
    assert furthest > 0
    assert_close(actual[1:], expected[1:], 1e-4)


SCHEDULE = optax.linear_schedule(0.05, 0.01, 20)
SMALL = Group(lambda _, leaf: leaf.size < 100, weight_decay=0.0)  # A row of `w` is that small too.
CASES = {
    "adamw": (fnopt.adamw(SCHEDULE, weight_decay=0.5, groups=[SMALL]), {"metrics": True}),
    "adam": (fnopt.adam(0.05, amsgrad=True, max_grad_norm=0.1), {"metrics": True}),
    "adamax": (fnopt.chain(fnopt.adamax(0.05, groups=[Group("*.w", frozen=True)])), {}),
    "sgd": (fnopt.sgd(), {"hyperparams": {"lr": 0.5}, "grad_scale": 4.0, "found_inf": "auto"}),
    "partition": (
        fnopt.partition(
            {"*.w": fnopt.sgd(0.1, momentum=0.9)}, rest=fnopt.adamw(0.05), max_grad_norm=0.1
        ),
        {"active": {"layers.b": False}, "metrics": True},
    ),
}


@pytest.mark.parametrize(("tx", "options"), CASES.values(), ids=CASES)
def test_twenty_steps_equal_the_ordinary_ones_and_mix_with_them(tx, options):
    ordinary, in_backward = both_steps(tx, **options)
    expected = run([ordinary] * 20, PARAMS, tx.init(PARAMS))
    assert_same_run(run([in_backward] * 20, PARAMS, tx.init(PARAMS)), expected)
    assert_same_run(run([in_backward, ordinary] * 10, PARAMS, tx.init(PARAMS)), expected)


def test_muon_steps_each_layers_matrix():
    tx = fnopt.partition({"*.w": fnopt.muon(0.05, axes=(1, 2))}, rest=fnopt.adamw(0.05))
    ordinary, in_backward = (run([step] * 3, PARAMS, tx.init(PARAMS)) for step in both_steps(tx))
    assert_same_run(in_backward, ordinary)


@pytest.mark.parametrize(("state_dtype", "fused"), [("bfloat16", False), ("int8", True)])
def test_stochastic_rounding_draws_the_same_noise(state_dtype, fused):
    def exact(params, x):
        """Its gradients are the same bits however it is compiled."""
        return scan_layers(lambda h, layer: h + layer["w"].sum(dtype=h.dtype), x, params["layers"])

    tx, params = (
        fnopt.adamw(state_dtype=state_dtype, fused=fused),
        optax.tree.cast(PARAMS, "bfloat16"),
    )
    ordinary, in_backward = (
        run([step] * 5, params, tx.init(params), jnp.float32(0)) for step in both_steps(tx, exact)
    )
    assert_same_bits(in_backward[:2], ordinary[:2])
    assert 0.1 < (ordinary[0]["layers"]["w"] != params["layers"]["w"]).mean() < 1


def test_an_overflow_changes_nothing():
    tx = fnopt.adamw()
    step = both_steps(tx, found_inf="auto", metrics=True)[1]
    *after, _, metrics = step(PARAMS, tx.init(PARAMS), BATCH.at[0, 0].set(jnp.inf))
    assert_same_bits(after, [PARAMS, tx.init(PARAMS)])
    assert metrics.skipped


def test_the_loss_may_be_jitted_and_vmapped_and_have_keys_and_aux():
    @jax.jit
    def model(params, x):
        def layer(carry, inputs):
            (h, depth), (weights, key) = carry, inputs
            return jnp.tanh(h @ weights["w"]) * jax.random.bernoulli(key, 0.8, h.shape), depth + 1

        keys = jax.random.split(jax.random.key(0), 3)
        return scan_layers(layer, (x @ params["embed"], 0), (params["layers"], keys))

    def with_aux(params, x):
        h, depth = jax.vmap(model, (None, 0))(params, x)
        return jnp.sum(h**2), {"depth": depth[0]}

    tx = fnopt.sgd(0.1, weight_decay=0.1)
    result, grads = jax.jit(jax.value_and_grad(with_aux, has_aux=True))(PARAMS, BATCH)
    step = jax.jit(partial(step_in_backward, tx, with_aux, has_aux=True))
    actual = step(PARAMS, tx.init(PARAMS), BATCH)
    assert_same_run(actual, (*tx.step(grads, PARAMS, tx.init(PARAMS)), result))


def test_one_jitted_function_may_be_called_before_and_after_the_scan():
    scale = jax.jit(lambda params, h: h * params["gain"])

    def twice(params, x):
        h = scale(params, x.sum())
        return h + scale(params, scan_layers(lambda h, w: h * w["b"][0], h, params["layers"]))

    tx = fnopt.sgd(0.1)
    expected, actual = (run([step], PARAMS, tx.init(PARAMS)) for step in both_steps(tx, twice))
    assert_same_run(actual, expected)


def test_an_nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(FLAT["w"][:, :6, :6])

        def __call__(self, h):
            return h @ self.kernel

    class Model(nnx.Module):
        def __init__(self):
            self.blocks, self.gain = Block(), nnx.Param(jnp.float32(2))

    def loss(model, x):
        h = scan_layers(lambda h, block: jnp.tanh(block(h)), x, model.blocks)
        return jnp.mean((model.gain * h - 1) ** 2)

    graph, params = nnx.split(Model())
    tx = fnopt.adamw(0.1)
    of_state = lambda params, x: loss(nnx.merge(graph, params), x)  # noqa: E731
    expected = both_steps(tx, of_state)[0](params, tx.init(params), BATCH)
    step = jax.jit(partial(step_in_backward, tx, layers="blocks"), static_argnums=0)
    assert_same_run(step(of_state, params, tx.init(params), BATCH), expected, params)
    model = nnx.merge(graph, params)
    assert_close(nnx.state(step(loss, model, tx.init(model), BATCH)[0]), expected[0], 1e-5)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_transformer(axis_type):
    sizes, mesh = transformer.TINY, make_mesh(axis_type, data=4)
    # The weights must move far enough that the tolerance is more than their last bit.
    tx = fnopt.sgd(4.0, momentum=0.9, max_grad_norm=0.1)
    rng, shapes = np.random.default_rng(0), sizes.shapes()
    draw = partial(rng.standard_normal, dtype="float32")
    start = jax.tree.map(lambda shape: draw(shape) / 6, shapes, is_leaf=transformer.is_shape)
    plan = fnopt.sharding.plan(start, mesh, min_size=64)
    params = fnopt.sharding.fully_shard(start, plan)
    x, y, mask = rng.integers(sizes.vocabulary, size=(3, 4, 6), dtype="int32")
    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    batch = jax.device_put({"x": x, "y": y, "mask": mask % 4 > 0}, by_rows)
    jit = partial(jax.jit, compiler_options=transformer.QUICK_COMPILE)
    with jax.set_mesh(mesh):
        steps = both_steps(tx, partial(transformer.loss, sizes, plan.gather), jit)
        expected, actual = (run([step] * 3, params, tx.init(params), batch) for step in steps)
    for new, old in zip(jax.tree.leaves(actual[0]), jax.tree.leaves(params), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert_same_run(*jax.device_get((actual, expected, start)))


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}, {"fused": False}])
def test_the_whole_gradient_never_exists(settings):
    def deep(params, x):
        return scan_layers(lambda h, w: jnp.tanh(h @ w), x, params["layers"]).sum()

    tx, params = (
        fnopt.adamw(**settings),
        {"layers": jax.ShapeDtypeStruct((48, 128, 128), "float32")},
    )
    step = jax.jit(partial(step_in_backward, tx, deep), donate_argnums=(0, 1))
    compiled = step.lower(
        params, jax.eval_shape(tx.init, params), np.ones((1, 128), "float32")
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.75 * params["layers"].size


def backwards(params):
    return jax.lax.scan(lambda h, _: (h, None), 0.0, params["layers"], reverse=True)[0]


def scan(params, stack=None, extra=lambda: 0):
    layers = params["layers"] if stack is None else stack
    return scan_layers(lambda h, layer: h + layer["w"].sum() + extra(), 0.0, layers)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p: scan(p) + p["layers"]["b"].sum(), "applies `reduce_sum` to 'layers.b'"),
        (lambda p: scan(p) + scan(p), "2 times"),
        (lambda p: p["gain"], "0 times"),
        (lambda p: scan(optax.tree.cast(p, "bfloat16")), "Cast or gather"),
        (lambda p: scan(p, {"w": p["layers"]["w"]}, p["layers"]["b"].sum), "closes a layer over"),
        (lambda p: scan(p, None, p["layers"]["w"].sum), "scans and also reads"),
        (lambda p: jax.checkpoint(scan)(p), "jax.checkpoint"),
        (jax.named_call(backwards, name="my_scan_layers"), "applies `scan`"),
        (lambda p: fnopt.accumulate(loss, 5)(p, BATCH)[0], "fnopt.accumulate"),
        (lambda p: (scan(p), p["layers"]), "returns 'layers"),
        (lambda p: (scan(p), 1), "has_aux=True"),
    ],
)
def test_a_misuse_of_the_stack_is_an_error(loss, message):
    with pytest.raises((ValueError, TypeError), match=message):
        step_in_backward(fnopt.sgd(), loss, PARAMS, fnopt.sgd().init(PARAMS))


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (optax.adam(0.1), {}, "optax transformation"),
        (fnopt.chain(optax.clip(1.0), fnopt.sgd()), {}, "a chain's member"),
        (
            fnopt.partition({"gain": optax.MultiSteps(fnopt.sgd(), 2)}, rest=fnopt.sgd()),
            {},
            "Multi",
        ),
        (
            fnopt.partition({"*.b": fnopt.muon()}, rest=fnopt.sgd()),
            {},
            "axis of layers of 'layers.b'",
        ),
        (fnopt.sgd(), {"layers": "blocks"}, "'blocks' names no subtree.*'layers'"),
        (fnopt.sgd(), {"foundinf": True}, "no option 'foundinf'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tx, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        step_in_backward(tx, scan, PARAMS, tx.init(PARAMS), **options)


def test_offloaded_moments_are_refused():
    state = fnopt.sharding.init_optimizer(fnopt.adamw(), PARAMS, offload=True)
    with pytest.raises(ValueError, match="offload=True"):
        step_in_backward(fnopt.adamw(), scan, PARAMS, state)
