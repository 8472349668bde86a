"""A step that gathers its weights follows one device, and sends no activations."""

from functools import partial
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fnopt
from fnopt import accumulate, checkpoint, scan_layers, sharding
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.sharding import transformer
from tests.sharding.helpers import assert_same_shardings, both_axis_types, shaped
from tests.sharding.transformer import QUICK_COMPILE, TINY

X = np.random.default_rng(0).standard_normal((40, 16), "f4")
quick_jit = partial(jax.jit, compiler_options=QUICK_COMPILE)


def by_rows(tree, mesh, axes=None):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(axes or mesh.axis_names)))


def run_and_check(function, params, batch):
    """Returns the results of a program that must send only weights and numbers."""
    compiled = quick_jit(function).lower(params, batch).compile()
    report = sharding.report(compiled)
    assert all(c.has_weight_shape or c.shape in [(), (2,)] for c in report.collectives), report
    return compiled(params, batch)


@pytest.fixture(scope="module")
def one_device():
    params, batch = quick_jit(
        lambda: (transformer.init(TINY), transformer.make_batch(TINY, 16, 6))
    )()
    loss = partial(transformer.loss, TINY, transformer.only_cast)
    return params, batch, quick_jit(jax.value_and_grad(loss))(params, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "axis_types", "sizes"),
    [
        ("full", (AxisType.Auto,) * 2, (2, 2)),
        ("full", (AxisType.Explicit,) * 2, (2, 2)),
        ("hybrid", (AxisType.Explicit, AxisType.Auto), (2, 2)),
        ("optimizer_state", (AxisType.Auto,) * 2, (2, 1)),
        ("replicate", (AxisType.Explicit,) * 2, (2, 1)),
        ("full", (AxisType.Auto,) * 2, (1, 1)),
    ],
)
def test_an_accumulated_transformer_follows_one_device(strategy, axis_types, sizes, one_device):
    params, batch, expected = one_device
    mesh = jax.make_mesh(sizes, ("a", "b"), axis_types)
    plan = sharding.plan(params, mesh, strategy=strategy, min_size=0)
    loss = partial(transformer.loss, TINY, plan.gather)
    differentiate = accumulate(loss, 2, weight=transformer.count_tokens)
    params = sharding.fully_shard(params, plan)
    with jax.set_mesh(mesh):
        found = quick_jit(differentiate)(params, by_rows(batch, mesh))
    assert_close(found, expected, 1e-5)
    assert_same_shardings(found[1], params)


def test_the_manuals_step_sends_no_activations(capsys):
    page = (Path(__file__).parents[2] / "docs/sharding.md").read_text("utf-8")
    code = page.partition("```python")[2].partition("params, state, value = ")[0]
    exec(code, {})
    assert "weights" in (output := capsys.readouterr().out)
    assert "ACTIVATIONS" not in output
    exec(code.replace("plan.gather", "only_cast"), {"only_cast": transformer.only_cast})
    assert "ACTIVATIONS" in capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_step_sends_no_activations_and_would_without_gather():
    sizes, devices = transformer.Sizes(3, 96, 160, 4, 2, 200), jax.devices()[:4]
    compile_step = partial(transformer.compile_step, sizes, devices, 8, 72, flags=QUICK_COMPILE)
    gathered, left_to_xla = (sharding.report(compile_step(gathered=x)) for x in (True, False))
    assert "ACTIVATIONS" not in str(gathered)
    assert "ACTIVATIONS" in str(left_to_xla)
    # A CPU all-reduces the gradients, which costs two reduce-scatters.
    assert gathered.sent_bytes <= 4 * 4 * sizes.parameters() * 3 / 4 < left_to_xla.sent_bytes


@both_axis_types
def test_only_floats_are_cast_and_tensor_parallel_axes_stay(axis_type):
    mesh = make_mesh(axis_type, data=4, model=2)
    tree = {"w": nn.Partitioned(jnp.ones((8, 8)), (None, "model")), "ids": jnp.arange(8)}
    plan = sharding.plan(tree, mesh, min_size=0)
    params = sharding.fully_shard(tree, plan)
    whole = jax.jit(partial(plan.gather, dtype="bfloat16"))(params)
    assert (whole["w"].value.dtype, whole["ids"].dtype) == ("bfloat16", "int32")
    assert whole["w"].value.sharding.shard_shape((8, 8)) == (8, 4)
    assert whole["ids"].is_fully_replicated
    total = jax.grad(lambda w: plan.gather(w, "w", dtype="bfloat16").value.sum())
    with jax.set_mesh(mesh):
        grad = jax.jit(total)(params["w"])
    assert_same_bits(grad, params["w"])
    assert_same_shardings(grad, params["w"])


def test_a_layer_beside_tensor_parallelism_follows_one_device():
    def loss(gather, params, x):
        def layer(h, w):
            w = nn.unbox(gather(w))
            return h + jnp.tanh(h @ w["up"]) @ w["down"]

        return jnp.mean(scan_layers(layer, x, params) ** 2)

    up, down = jax.random.normal(jax.random.key(0), (2, 3, 16, 16)) / 4
    tree = {
        "up": nn.Partitioned(up, (None, None, "tp")),
        "down": nn.Partitioned(down, (None, "tp")),
    }
    plan = sharding.plan(tree, make_mesh(data=4, tp=2), min_size=0)
    args = sharding.fully_shard(tree, plan), by_rows(X, plan.mesh, "data")
    found = jax.jit(accumulate(partial(loss, plan.gather), 2))(*args)
    assert_close(found, jax.value_and_grad(partial(loss, dict))(tree, X), 1e-5)


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _=None):
        return h + nn.Dense(16)(nn.tanh(nn.Dense(32)(h))), None


class Linen(nn.Module):
    scanned: bool
    plan: object = None

    def unit(self, name):
        def gather(variables):
            return {"params": self.plan.gather(variables["params"], name)}

        return nn.remat(nn.map_variables(Block, "params", gather) if self.plan else Block)

    @nn.compact
    def __call__(self, h):
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(self.unit("layers"), length=3, **axes)(name="layers")(h, None)[0]
        for name in ("first", "second"):
            h, _ = self.unit(name)(name=name)(h)
        return h


@pytest.mark.parametrize("scanned", [True, False])
def test_linen(scanned):
    def loss(plan, params, x):
        return jnp.mean(Linen(scanned, plan).apply({"params": params}, x) ** 2)

    params = Linen(scanned).init(jax.random.key(0), X)["params"]
    plan = sharding.plan(params, make_mesh(x=4), min_size=0)
    args = sharding.fully_shard(params, plan), by_rows(X, plan.mesh)
    found = run_and_check(accumulate(partial(loss, plan), 2), *args)
    assert_close(found, jax.value_and_grad(partial(loss, None))(params, X), 1e-5)


def equinox_stack():
    keys = jax.random.split(jax.random.key(0), 3)
    return eqx.filter_vmap(lambda key: eqx.nn.MLP(16, 16, 32, 1, jnp.tanh, key=key))(keys)


def nnx_stack():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    keys = jax.random.split(jax.random.key(0), 3)
    return jax.vmap(lambda key: nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(key)), jnp.tanh))(
        keys
    )


@pytest.mark.parametrize("make", [equinox_stack, nnx_stack])
def test_modules(make):
    def loss(gather, arrays, x):
        layers = eqx.combine(arrays, rest)["layers"]
        return jnp.mean(scan_layers(lambda h, m: jax.vmap(gather(m, "layers"))(h), x, layers) ** 2)

    model = {"layers": make()}
    arrays, rest = eqx.partition(model, eqx.is_array)
    plan = sharding.plan(model, make_mesh(x=4), min_size=0)
    args = sharding.fully_shard(arrays, plan), by_rows(X, plan.mesh)
    found = run_and_check(accumulate(partial(loss, plan.gather), 2), *args)
    assert_close(found, jax.value_and_grad(partial(loss, lambda m, _: m))(arrays, X), 1e-5)


def test_a_gathered_nnx_layer_updates_the_models_own_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    layers = jax.vmap(make)(jax.random.split(jax.random.key(0), 3))
    plan = sharding.plan(layers, make_mesh(x=4))

    def run(gather, layers):
        layer = nnx.remat(lambda h, layer: gather(layer)(h))
        scan = nnx.jit(nnx.scan(layer, out_axes=nnx.Carry))
        return [scan(X, layers), scan(X, layers)], nnx.state(layers, nnx.BatchStat)

    found = run(plan.gather, sharding.fully_shard(layers, plan))
    assert_close(found, run(lambda layer: layer, layers), 1e-5)


@pytest.mark.parametrize(
    ("tree", "name", "message"),
    [
        (shaped(w=(4, 8)), "blocks", r"no 'blocks.w' .*\(4, 8\).*fit this tree: 'layers'"),
        (shaped(w=(4, 8)), "head", "fit this tree: 'layers'"),
        (shaped(w=(2, 3, 4, 8)), "layers", "No name fits.*'head.w', 'layers.w'"),
    ],
)
def test_a_wrong_name_gets_those_that_fit(tree, name, message):
    plan = sharding.plan({"layers": shaped(w=(3, 4, 8)), "head": shaped(w=(8, 4))}, make_mesh(x=4))
    with pytest.raises(ValueError, match=message):
        plan.gather(tree, name)
    with pytest.raises(ValueError, match="floating-point type, but it is 'int8'"):
        plan.gather(tree, "layers", dtype="int8")


def linen_state(model, tx):
    return fnopt.flax.TrainState.create(apply_fn=None, params=model, tx=tx)


def nnx_state(model, tx):
    from flax import nnx

    return nnx.state((model, fnopt.flax.Optimizer(model, tx, wrt=nnx.Param)))


def annotated_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
    return nnx.Linear(16, 16, kernel_init=init, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("make", "training_state"),
    [(lambda: Block().init(jax.random.key(0), X), linen_state), (annotated_module, nnx_state)],
)
def test_an_abstract_model_makes_a_template(make, training_state, tmp_path):
    tx, mesh = fnopt.adamw(), make_mesh(data=4, model=2)
    with jax.set_mesh(mesh):
        plan = sharding.plan(make(), mesh, min_size=0, axis="data")
    real, template = (
        training_state(x, tx) for x in (sharding.materialize(make, plan=plan), plan.abstract)
    )
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(template))
    assert_same_shardings(template, real)
    checkpoint.save(tmp_path / "step", real)
    assert_same_bits(checkpoint.load(tmp_path / "step", template), real)
