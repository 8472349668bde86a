import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.interop import ParamMap
from fnopt.interop.formats import Placeholder
from tests.interop.helpers import assert_same

LAYOUTS = {"fc.weight": "linear"}
SETTINGS = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


WEIGHTS = {"fc.weight": ramp(3, 3), "fc.bias": ramp(3), "norm.weight": ramp(3) + 5}
PARAMS = {"fc": {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)}, "norm": {"scale": jnp.ones(3)}}
MAP = ParamMap(WEIGHTS, PARAMS, layouts=LAYOUTS)


def optimizer(*groups):
    """As PyTorch saves one: numbered in group order. Each first moment equals its weight."""
    number = {name: i for i, name in enumerate(name for group in groups for name in group)}
    return {
        "state": {
            i: {"step": np.array(i + 1, "f4"), "exp_avg": WEIGHTS[n], "exp_avg_sq": WEIGHTS[n] ** 2}
            for n, i in number.items()
        },
        "param_groups": [
            {**SETTINGS, "initial_lr": 1.0, "params": [number[n] for n in g], "param_names": g}
            for g in groups
        ],
    }


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_weights_there_and_back(prefix):
    weights = {prefix + name: value for name, value in WEIGHTS.items()}
    mapping = ParamMap(weights, PARAMS, layouts=LAYOUTS)
    params = mapping.params_from_torch(weights, PARAMS)
    np.testing.assert_array_equal(params["fc"]["kernel"], WEIGHTS["fc.weight"].T)
    np.testing.assert_array_equal(params["norm"]["scale"], WEIGHTS["norm.weight"])
    assert_same(mapping.params_to_torch(params), weights)


@pytest.mark.parametrize(
    ("layout", "weight", "kernel"),
    [
        ("same", ramp(3, 3), ramp(3, 3)),
        ("conv", ramp(2, 3, 4, 5), ramp(2, 3, 4, 5).transpose(2, 3, 1, 0)),
        ((2, 0, 1), ramp(2, 2, 2), ramp(2, 2, 2).transpose(2, 0, 1)),
        ("linear", ramp(6, 4), ramp(6, 4).T.reshape(4, 2, 3)),
    ],
)
def test_layouts(layout, weight, kernel):
    weights, like = {"weight": weight}, {"kernel": jax.ShapeDtypeStruct(kernel.shape, "float32")}
    mapping = ParamMap(weights, like, layouts={"*": layout})
    params = mapping.params_from_torch(weights, like)
    np.testing.assert_array_equal(params["kernel"], kernel)
    assert_same(mapping.params_to_torch(params), weights)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((2, 3), {}, "layouts= does not say how"),
        ((3, 2), {"layouts": {"*": "same"}}, "does not fit"),
        ((2, 3), {"layouts": {"*": "linear"}}, "does not fit"),
        ((3, 2), {"layouts": {"*": "T"}}, "'T' does not suit"),
        ((3, 2), {"layouts": {"wieght": "linear"}}, "'wieght' matches none"),
        ((3, 2), {"rename": {"encoder.*": "*"}}, "matches none"),
    ],
)
def test_nothing_is_guessed(shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        ParamMap({"weight": ramp(2, 3)}, {"kernel": jnp.zeros(shape)}, **options)


def test_a_pickle_names_only_the_public_class():
    pickled = pickle.dumps(MAP, 2)
    named = [arg for opcode, arg, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"]
    assert named == ["fnopt.interop ParamMap"]
    assert vars(pickle.loads(pickled)) == vars(MAP)


def test_ambiguous_names():
    with pytest.raises(ValueError, match="could be any of 'kernel', 'scale'"):
        ParamMap({"weight": ramp(2)}, {"kernel": ramp(2), "scale": ramp(2)})
    with pytest.raises(ValueError, match="'a', 'b' share parameters"):
        ParamMap({"a": ramp(2), "b": ramp(2)}, {"b": ramp(2)}, rename={"a": "b"})
    with pytest.raises(ValueError, match="'model' are not tensors"):
        ParamMap({"model": WEIGHTS}, PARAMS)


def test_rules_apply_in_turn_and_inner_wrappers_are_dropped():
    weights = {"body.layers.10._checkpoint_wrapped_module.module.g": ramp(2)}
    params = {"layer_10": {"module": {"gain": ramp(2)}}}
    rules = {"body.*": "*", "layers.*.*": "layer_*.*", "*.g": "*.gain"}
    assert_same(ParamMap(weights, params, rename=rules).params_to_torch(params), weights)


def test_unmatched_names_are_reported():
    weights, params = WEIGHTS | {"module.mask": ramp(2)}, PARAMS | {"head": jnp.ones(2)}
    with pytest.raises(ValueError, match="PyTorch:\n  'mask'.*\n.* JAX:\n  'head'"):
        ParamMap(weights, params, layouts=LAYOUTS)
    mapping = ParamMap(weights, params, layouts=LAYOUTS, ignore=["mask", "head"])
    assert (mapping.unmatched_torch, mapping.unmatched_jax) == (("module.mask",), ("head",))
    loaded = mapping.params_from_torch(weights, params)
    assert loaded["head"] is params["head"]
    assert_same(mapping.params_to_torch(loaded), WEIGHTS)
    with pytest.raises(ValueError, match="unexpected 'mask'"):
        MAP.params_from_torch(weights, PARAMS)
    with pytest.raises(ValueError, match="unexpected 'head'"):
        MAP.params_to_torch(params)


@pytest.mark.parametrize("stored", [["wte.weight"], ["head.weight"], ["wte.weight", "head.weight"]])
def test_tied_weights(stored):
    weights, like = dict.fromkeys(stored, ramp(4, 2)), {"wte": {"embedding": jnp.zeros((4, 2))}}
    mapping = ParamMap(weights, like, tied={"head.weight": "wte.weight"})
    assert_same(mapping.params_to_torch(mapping.params_from_torch(weights, like)), weights)


def test_a_false_tie_is_refused_and_so_is_a_lost_one():
    weights = {"wte.weight": ramp(4, 2), "head.weight": ramp(4, 2) + 1}
    like = {"wte": {"embedding": jnp.zeros((4, 2))}}
    mapping = ParamMap(weights, like, tied={"head.weight": "wte.weight"})
    with pytest.raises(ValueError, match="'head.weight' differs"):
        mapping.params_from_torch(weights, like)
    weights["head.weight"], like["head"] = ramp(4, 2), {"kernel": jnp.zeros((2, 4))}
    layouts = {"head.*": "linear"}
    for untied in ((), "head.*"):
        with pytest.raises(ValueError, match="'wte.weight' and 'head.weight' are equal.*untied="):
            ParamMap(weights, like, layouts=layouts, untied=untied).params_from_torch(weights, like)
    mapping = pickle.loads(pickle.dumps(ParamMap(weights, like, layouts=layouts, untied="*")))
    assert_same(mapping.params_to_torch(mapping.params_from_torch(weights, like)), weights)


def test_matrices_that_start_as_zeros_are_no_lost_tie():
    weights = {"a": np.zeros((2, 2), "f4"), "b": np.zeros((2, 2), "f4")}
    assert ParamMap(weights, weights).params_from_torch(weights, weights).keys() == {"a", "b"}


def test_params_take_the_dtype_and_sharding_of_like():
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    weights = {"w": ramp(8).astype("bfloat16")}
    like = {"w": jax.ShapeDtypeStruct((8,), "float32", sharding=sharding)}
    mapping = ParamMap(weights, like)
    w = mapping.params_from_torch(weights, like)["w"]
    assert (w.dtype, w.sharding) == ("float32", sharding)
    with pytest.raises(ValueError, match="cannot hold the saved float32"):
        mapping.params_from_torch({"w": ramp(8) / 3}, weights)


def test_a_cast_is_judged_by_the_values():
    weights = {"num_batches_tracked": np.array(7, np.int64)}
    mapping = ParamMap(weights, weights)
    assert mapping.params_from_torch(weights, weights) == weights
    for value in (np.array(2**40), np.array(1 + 1e-12), np.array(1e300)):
        weights = {"num_batches_tracked": value}
        with pytest.raises(ValueError, match="32, which cannot hold the saved"):
            mapping.params_from_torch(weights, weights)


def test_what_is_no_tensor():
    sparse = Placeholder("torch._utils._rebuild_sparse_tensor")
    with pytest.raises(ValueError, match="state dict, but this is a Placeholder"):
        ParamMap(Placeholder("torch.nn.Linear"), PARAMS)
    with pytest.raises(ValueError, match="'fc.bias' is .*sparse.*, not a dense tensor"):
        ParamMap(WEIGHTS | {"fc.bias": sparse}, PARAMS, layouts=LAYOUTS)
    weights = WEIGHTS | {"fc._extra_state": {"version": 1}}
    mapping = ParamMap(weights, PARAMS, layouts=LAYOUTS, ignore="*._extra_state")
    assert_same(mapping.params_to_torch(mapping.params_from_torch(weights, PARAMS)), WEIGHTS)


def test_moments_follow_their_weights():
    saved = optimizer(["norm.weight", "fc.weight"], ["fc.bias"])
    tx, state = fnopt.from_state_dict(MAP.optimizer_from_torch(saved), PARAMS, lr=0.1)
    jax.tree.map(
        np.testing.assert_array_equal, state.exp_avg, MAP.params_from_torch(WEIGHTS, PARAMS)
    )
    assert_same(MAP.optimizer_to_torch(tx.state_dict(state), saved)["state"], saved["state"])


def test_every_slot_of_a_parameters_shape_follows_its_layout():
    entry = {"momentum_buffer": ramp(3, 3), "square_avg": ramp(3, 3) + 1, "mu": np.array(0.5)}
    saved = optimizer(["fc.weight"]) | {"state": {0: entry}}
    moved = MAP.optimizer_from_torch(saved)["state"]["fc.kernel"]
    assert_same(moved, {slot: value.T for slot, value in entry.items()})


def test_the_way_back_takes_the_order_of_like():
    saved = optimizer(["norm.weight", "fc.weight"], ["fc.bias"])
    tx, state = fnopt.from_state_dict(MAP.optimizer_from_torch(saved), PARAMS, lr=0.5)
    order = ["fc.weight", "norm.weight", "fc.bias"]
    back = MAP.optimizer_to_torch(tx.state_dict(state), optimizer(order) | {"state": {}})
    assert_same([back["state"][i]["exp_avg"] for i in range(3)], [WEIGHTS[n] for n in order])
    assert [back["state"][i]["step"] for i in range(3)] == [2, 1, 3]
    [group] = back["param_groups"]
    assert (group["lr"], group["initial_lr"], group["params"]) == (0.5, 1.0, [0, 1, 2])


@pytest.mark.parametrize(
    ("tx", "names", "cause"),
    [
        (fnopt.adamw(), ["fc.weight", "fc.bias"], "no place for the state of 'norm.scale'"),
        (fnopt.adamax(), list(WEIGHTS), "another algorithm"),
        (fnopt.adamw(groups=[fnopt.Group("fc.bias", lr=1.0)]), list(WEIGHTS), "different settings"),
    ],
)
def test_a_pytorch_optimizer_that_cannot_take_the_state(tx, names, cause):
    with pytest.raises(ValueError, match=cause):
        MAP.optimizer_to_torch(tx.state_dict(tx.init(PARAMS)), optimizer(names))


def test_numbered_parameters_need_the_right_names():
    saved = optimizer(list(WEIGHTS))
    del saved["param_groups"][0]["param_names"]
    for names, cause in [
        (None, "Pass names="),
        (
            ["fc.bias", "fc.weight", "norm.weight"],
            r"'fc.bias' has the shape \(3, 3\).*out of order",
        ),
        (["fc.weight", "fc.bias", "fc.bias"], "more than one entry for 'fc.bias'"),
        (["fc.weight", "fc.bias", "gone"], "'gone', which the map's weights lack"),
    ]:
        with pytest.raises(ValueError, match=cause):
            MAP.optimizer_from_torch(saved, names=names)


def test_the_state_of_an_ignored_weight_is_dropped_aloud():
    params = {"fc": PARAMS["fc"]}
    mapping = ParamMap(WEIGHTS, params, layouts=LAYOUTS, ignore="norm.*")
    with pytest.warns(UserWarning, match="'norm.weight' is dropped"):
        saved = mapping.optimizer_from_torch(optimizer(list(WEIGHTS)))
    assert list(saved["state"]) == saved["param_groups"][0]["params"] == ["fc.kernel", "fc.bias"]
