import itertools
import math
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import fnopt
from fnopt import sharding
from fnopt.tree import flatten
from tests.helpers import make_mesh
from tests.sharding.helpers import shaped, specs


def model():
    block = {"attn": shaped(w=(64, 64)), "mlp": shaped(w=(64, 256), b=(256,))}
    return {"embed": shaped(w=(1000, 64)), "layers": [block, block]}


def unit_names(plan):
    return [unit.name for unit in plan.units]


def test_the_first_divisible_dimension_is_split_and_the_rest_explained():
    tree = shaped(a=(7, 4), b=(2, 64), c=(7,), d=(8, 4))
    plan = sharding.plan(tree, make_mesh(x=4), min_size=0)
    assert specs(plan) == {"a": (None, "x"), "b": (None, "x"), "c": (), "d": ("x", None)}
    assert "c      (7,)   no dimension is divisible by 4" in str(plan)
    assert "fewer than 4096 elements" in str(sharding.plan(tree, make_mesh(x=4)))


def test_the_axis_of_stacked_layers_is_never_split():
    layers = shaped(w=(8, 4, 16), odd=(8, 3, 3), scale=(8, 4), gate=(8,))
    plan = sharding.plan(layers | shaped(embed=(12, 16)), make_mesh(x=4), min_size=0)
    stacks = {"w": (None, "x", None), "odd": (), "scale": (None, "x"), "gate": ()}
    assert specs(plan) == stacks | {"embed": ("x", None)}
    assert "no dimension after the layers is divisible by 4" in str(plan)


@pytest.mark.parametrize(
    ("options", "spec", "param_bytes", "state_bytes"),
    [
        ({"strategy": "full"}, (("a", "b"), None), 2048, 4096),
        ({"strategy": "full", "axis": "a"}, ("a", None), 8192, 16384),
        ({"strategy": "hybrid"}, ("b", None), 4096, 8192),
        ({"strategy": "replicate"}, (), 16384, 32768),
        ({"strategy": "optimizer_state"}, (), 16384, 4096),
    ],
)
def test_strategies(options, spec, param_bytes, state_bytes):
    plan = sharding.plan(shaped(w=(64, 64)), make_mesh(a=2, b=4), **options)
    (unit,) = plan.units
    assert specs(plan) == {"w": spec}
    assert (unit.names, unit.shapes) == (("w",), ((64, 64),))
    assert (unit.bytes_per_device, unit.state_bytes_per_device) == (param_bytes, state_bytes)


@pytest.mark.parametrize(
    "tx",
    [
        fnopt.adamw(state_dtype="int8", rounding="stochastic"),
        fnopt.adamw(amsgrad=True, groups=[fnopt.Group("embed.*", frozen=True)]),
        fnopt.partition({"*.b": fnopt.sgd()}, rest=fnopt.muon(state_dtype="bfloat16")),
        optax.adafactor(1e-3, min_dim_size_to_factor=32),
        optax.scale_by_lbfgs(3),
    ],
    ids=["int8", "amsgrad", "partition", "adafactor", "lbfgs"],
)
def test_a_plan_counts_the_bytes_that_its_optimizer_takes(tx):
    tree = model() | {"tokens": jax.ShapeDtypeStruct((), "int32")}
    plan = sharding.plan(tree, make_mesh(x=8), tx=tx).wrap("layers.1", strategy="replicate")
    state = flatten(sharding.init_optimizer(tx, model(), plan=plan))
    for unit in plan.units:
        own = [x for name, x in state.items() if name.endswith(unit.names)]
        sizes = (math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in own)
        assert unit.state_bytes_per_device == sum(sizes)


@pytest.mark.parametrize(
    ("policy", "units"),
    [
        (None, [""]),
        ("layers.*", ["", "layers.0", "layers.1"]),
        (["embed", "*.mlp"], ["", "embed", "layers.0.mlp", "layers.1.mlp"]),
        (lambda name, node: name.endswith("attn"), ["", "layers.0.attn", "layers.1.attn"]),
    ],
)
def test_policies(policy, units):
    plan = sharding.plan(model(), make_mesh(x=8), policy=policy)
    assert unit_names(plan) == units
    assert sorted(name for unit in plan.units for name in unit.names) == sorted(flatten(model()))
    assert jax.tree.structure(plan.shardings) == jax.tree.structure(model())


def test_nested_wraps_equal_the_policy_in_any_order():
    mesh = make_mesh(x=8)
    wraps = {
        "layers.0": {"strategy": "replicate"},
        "layers.0.mlp": {"min_size": 0},
        "embed.w": {"strategy": "optimizer_state"},
    }
    expected = sharding.plan(model(), mesh, policy=lambda name, _: wraps.get(name))
    assert expected == sharding.plan(model(), mesh, policy=wraps) != sharding.plan(model(), mesh)
    assert (specs(expected)["layers.0.attn.w"], specs(expected)["layers.0.mlp.b"]) == ((), ("x",))
    for order in itertools.permutations(wraps):
        plan = sharding.plan(model(), mesh)
        for pattern in order:
            plan = plan.wrap(pattern, **wraps[pattern])
        assert plan == expected


def test_equinox_classes_pick_units_and_survive():
    mlp, mesh = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0)), make_mesh(x=8)
    plan = sharding.plan(mlp, mesh, policy=eqx.nn.Linear, min_size=0)
    assert unit_names(plan) == ["layers.0", "layers.1"]
    assert eqx.tree_equal(sharding.fully_shard(mlp, plan), mlp)


def test_tensor_parallel_axes_are_kept():
    mesh, w = make_mesh(data=4, model=2), jnp.ones((64, 128))
    tree = {
        "boxed": nn.Partitioned(w, (None, "model")),
        "logical": nn.LogicallyPartitioned(w, ("embed", "mlp"), rules=(("mlp", "model"),)),
        "placed": jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, "model"))),
        "bias": nn.Partitioned(jnp.ones(4096), ("model",)),
        "plain": w,
    }
    expected = dict.fromkeys(["boxed", "logical", "placed"], ("data", "model"))
    expected |= {"bias": (("model", "data"),), "plain": ("data", None)}
    plan = sharding.plan(tree, mesh)
    assert specs(plan) == expected
    again = sharding.plan(sharding.fully_shard(tree, plan), mesh, axis="data", strategy="replicate")
    assert (specs(again)["placed"], specs(again)["plain"]) == ((None, "model"), ())


def test_logical_rules_outlive_their_context():
    tree = {"w": nn.LogicallyPartitioned(jnp.ones((64, 128)), ("embed", "mlp"))}
    with nn.logical_axis_rules([("mlp", "model")]):
        plan = sharding.plan(tree, make_mesh(data=4, model=2))
    assert specs(plan.wrap("w")) == {"w": ("data", "model")}


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_split_evenly_whenever_they_can(seed):
    rng = random.Random(seed)
    shapes = {f"w{i}": tuple(rng.choices(range(1, 25), k=rng.randrange(4))) for i in range(30)}
    plan = sharding.plan(shaped(**shapes), make_mesh(x=4), min_size=16)
    elements, depths = 0, {shape[:1] for shape in shapes.values() if len(shape) > 2}
    for name, shape in shapes.items():
        can = math.prod(shape) >= 16 and any(n % 4 == 0 for n in shape[shape[:1] in depths :])
        assert ("x" in specs(plan)[name]) == can
        elements += math.prod(shape) // (4 if can else 1)
    assert plan.units[0].bytes_per_device == 4 * elements


def test_names_stay_text_when_shown():
    plan = sharding.plan({"<b>\x1b[2J": jnp.ones(3)}, make_mesh(x=2))
    assert "<b>\\x1b[2J" in str(plan)
    assert "&lt;b&gt;" in plan._repr_html_()


def on(mesh, *spec):
    return jax.device_put(jnp.ones((8, 8)), jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sharding.plan(model(), m, axis="y"), "axis 'y'"),
        (lambda m: sharding.plan(model(), m, axis=0), "axis 0"),
        (lambda m: sharding.plan(nn.Dense(3), m), "Dense has none"),
        (lambda m: sharding.plan(model(), m, strategy="zero3"), "strategy 'zero3'"),
        (lambda m: sharding.plan(model(), m, strategy="hybrid"), "'hybrid'.*all that the mesh has"),
        (lambda m: sharding.plan(model(), m, min_size=-1), "min_size"),
        (lambda m: sharding.plan(model(), m, policy="blocks.*"), r"'blocks\.\*' matches nothing"),
        (lambda m: sharding.plan(model(), m, policy=nn.Dense), "Dense.*no classes"),
        (lambda m: sharding.plan(model(), m).wrap("embed", stratgy="full"), "not 'stratgy'"),
        (
            lambda m: sharding.plan(model(), m).wrap("embed", mesh=make_mesh(y=2)),
            "one mesh.*'embed'",
        ),
        (lambda m: sharding.plan([on(m), on(make_mesh(x=2))], m), "one mesh, but '0'.*'1'"),
        (lambda m: sharding.plan([on(make_mesh(y=2), "y")], m), "'0'.*another mesh.*'y'"),
        (lambda m: sharding.plan([nn.Partitioned(jnp.ones(8), ("y",))], m), "annotated.*'y'"),
        (
            lambda m: sharding.plan([nn.Partitioned(jnp.ones(6), ("x",))], m),
            r"'0' has shape \(6,\)",
        ),
        (lambda m: sharding.fully_shard([jnp.ones(3)], sharding.plan(model(), m)), "another tree"),
        (
            lambda m: sharding.fully_shard([jnp.ones(3)], sharding.plan([jnp.ones(4)], m)),
            "'0' has shape",
        ),
        (lambda m: sharding.fully_shard(model(), sharding.plan(model(), m)), "fill or materialize"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_mesh(x=4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sharding.plan(model(), m, policy=5), "predicates, not 5"),
        (lambda m: sharding.plan(model(), m, policy={"embed": "full"}), "'embed' must be a dict"),
        (lambda m: sharding.plan(model(), m, policy=lambda *_: "full"), "dict.*not 'full'"),
        (lambda m: sharding.fully_shard(model(), m), "plan.*is a Mesh"),
        (lambda m: sharding.materialize(model, plan=m), "plan.*is a Mesh"),
        (lambda m: sharding.fill(model(), print, plan=m), "plan.*is a Mesh"),
        (lambda m: sharding.init_optimizer(None, model(), plan=m), "plan.*is a Mesh"),
        (
            lambda m: sharding.materialize(dict, model(), plan=sharding.plan(model(), m)),
            "needs an array for ShapeDtypeStruct",
        ),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call(make_mesh(x=4))


def test_a_dimension_that_tensor_parallelism_splits_is_the_last_resort():
    mesh = make_mesh(data=2, model=4)
    shapes = shaped(free=(16, 6), odd=(16, 3))
    tree = {name: nn.Partitioned(x, ("model", None)) for name, x in shapes.items()}
    found = specs(sharding.plan(tree, mesh, min_size=0))
    assert found == {"free": ("model", "data"), "odd": (("model", "data"), None)}
