"""Steps that see only a part of each parameter, and states that are made under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.helpers import assert_close, assert_same_bits, make_mesh
from tests.optim.helpers import arrays, train

SHAPES = {"w": (8, 4), "b": (4,)}
SPECS = {"w": jax.P("x"), "b": jax.P()}
PARAMS, GRADS = arrays(0, shapes=SHAPES), arrays(1, shapes=SHAPES)
CLIPPED = fnopt.sgd(1.0, max_grad_norm=1.0)


def in_shards(tx, grads=GRADS, params=PARAMS, check_vma=True, specs=SPECS, **options):
    def step(grads, params):
        params, _, *metrics = tx.step(grads, params, tx.init(params), **options)
        return params, metrics

    mesh = make_mesh(x=4, y=2)
    sharded = jax.shard_map(
        step, mesh=mesh, in_specs=(specs, specs), out_specs=(specs, jax.P()), check_vma=check_vma
    )
    return jax.jit(sharded)(grads, params)


@pytest.mark.parametrize("options", [{}, {"check_vma": False, "axis_name": SPECS}])
@pytest.mark.parametrize(
    "tx",
    [
        CLIPPED,
        fnopt.partition({"w": fnopt.sgd(1.0)}, rest=optax.sgd(1.0), max_grad_norm=1.0),
        fnopt.chain(optax.inject_hyperparams(fnopt.sgd)(1.0, max_grad_norm=1.0)),
    ],
    ids=["rule", "partition", "wrapped"],
)
def test_the_norm_is_that_of_whole_parameters(tx, options):
    params, (metrics,) = in_shards(tx, metrics=True, **options)
    assert_close(params, train(CLIPPED, PARAMS, [GRADS])[0])
    assert_close(metrics.grad_norm, optax.tree.norm(GRADS))


def test_an_overflow_in_one_shard_skips_all():
    grads = GRADS | {"w": GRADS["w"].at[0, 0].set(jnp.inf)}
    assert_same_bits(in_shards(fnopt.adamw(), grads, found_inf="auto")[0], PARAMS)


def test_silent_types_need_axis_name_only_for_a_norm():
    assert_close(in_shards(fnopt.sgd(), check_vma=False)[0], train(fnopt.sgd(), PARAMS, [GRADS])[0])
    with pytest.raises(ValueError, match="Pass axis_name="):
        in_shards(CLIPPED, check_vma=False)
    ones = jnp.ones(4)
    for axis_name, step in ("x", 0.5), ((), 1.0):
        options = {"check_vma": False, "specs": jax.P("x"), "axis_name": axis_name}
        assert_close(in_shards(CLIPPED, 3 * ones, ones, **options)[0] - 2, -1 - step * ones)


@pytest.mark.parametrize("axis_name", [None, "batch"])
def test_pmap_clips_as_one_device_does(axis_name):
    step = jax.pmap(lambda g, p: CLIPPED.step(g, p, CLIPPED.init(p))[0], axis_name)
    twice = jax.tree.map(lambda x: np.stack([x, x]), (GRADS, PARAMS))
    second = jax.tree.map(lambda x: np.asarray(x)[1], step(*twice))
    assert_close(second, train(CLIPPED, PARAMS, [GRADS])[0])


@pytest.mark.parametrize("options", [{}, {"check_vma": False, "axis_name": SPECS}])
def test_shards_draw_the_noise_of_the_whole_parameter(options):
    params, tx = optax.tree.cast(PARAMS, "bfloat16"), fnopt.sgd(2.0**-8)
    assert_same_bits(in_shards(tx, params=params, **options)[0], train(tx, params, [GRADS])[0])


def test_muon_refuses_a_split_matrix():
    tx = fnopt.muon(groups=[fnopt.Group("b", frozen=True)])
    with pytest.raises(ValueError, match="split 'w' over 'x'"):
        in_shards(tx)
    with pytest.raises(ValueError, match="Pass axis_name="):
        in_shards(tx, check_vma=False)
    assert_close(in_shards(tx, specs=jax.P())[0], train(tx, PARAMS, [GRADS])[0], 1e-4)


@pytest.mark.parametrize(
    "tx",
    [
        fnopt.adamw(),
        fnopt.chain(optax.trace(0.9), fnopt.partition({"w": optax.adam(0.1)}, rest=fnopt.adamax())),
    ],
    ids=["rule", "combined"],
)
def test_a_jitted_init_shards_the_state_as_the_parameters(tx):
    mesh = make_mesh(x=4)
    params = {
        name: jax.device_put(x, jax.NamedSharding(mesh, SPECS[name])) for name, x in PARAMS.items()
    }
    for name, leaf in fnopt.tree.flatten(jax.jit(tx.init)(params)).items():
        assert len(leaf.sharding.device_set) == 4
        assert leaf.sharding.is_fully_replicated != name.endswith(".w")
