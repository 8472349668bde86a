"""A `ParamMap` that stacks, fuses and splits."""

import ast
import itertools
import pickle
import random
import re

import jax
import numpy as np
import pytest

import fnopt
from fnopt import interop
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, slices, whole
from fnopt.interop import ParamMap, formats
from tests.interop.helpers import assert_same, record_reads
from tests.interop.saved_runs import tensors

ADAMW = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}


def abstract(arrays):
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}


def optimizer(weights, *groups):
    """Each moment equals its weight."""
    step = {"step": np.array(3, "f4")}
    return {
        "state": {name: step | {"exp_avg": x, "exp_avg_sq": x} for name, x in weights.items()},
        "param_groups": [ADAMW | {"params": list(group)} for group in groups or [weights]],
    }


# Twelve layers, so that 10 must follow 9. The names are sorted as in a safetensors file.
SIZES = {"q": 4, "k": 2, "v": 2}
WEIGHTS = tensors(
    dict(sorted((f"model.layers.{i}.{p}.weight", (SIZES[p], 3)) for i in range(12) for p in "qkv"))
)
QKV = np.stack(
    [np.hstack([WEIGHTS[f"model.layers.{i}.{p}.weight"].T for p in "qkv"]) for i in range(12)]
)
PARAMS = {"layers.qkv.kernel": QKV}
OPTIONS = {
    "rename": {"model.*": "*"},
    "layouts": {"*.weight": "linear"},
    "fuse": {"*.qkv.weight": ["*.q.weight", "*.k.weight", "*.v.weight"]},
    "stack": {"layers.{i}.*": "layers.*"},
}
MAP = ParamMap(WEIGHTS, PARAMS, **OPTIONS)


def random_case(rng):
    """Weights, the parameters that NumPy makes of them, and the options that say the same."""
    ndim, grid = rng.randint(1, 3), [rng.randint(1, 3) for _ in range(rng.randrange(3))]
    axes, axis = rng.sample(range(ndim), ndim), rng.randrange(ndim)
    shape, cut = [rng.choice([1, 2, 4, 6]) for _ in range(ndim)], rng.choice(["fuse", "split", ""])
    sizes = {part: rng.choice([1, 2, 4]) for part in "abc"[: rng.randint(1, 3)]}
    stack_axes = rng.sample(range(ndim + len(grid)), len(grid))
    shape[axis] = sum(sizes.values())
    joined = np.arange(np.prod(grid + shape), dtype="f4").reshape(grid + shape)
    cuts = list(itertools.accumulate(sizes.values()))[:-1]
    parts = dict(zip(sizes, np.split(joined, cuts, len(grid) + axis), strict=True))
    ours, theirs = (parts if cut == side else {"w": joined} for side in ("fuse", "split"))
    weights = {
        "".join(f"{5 * i}." for i in at) + f"m.{name}": x[at].transpose(np.argsort(axes)).copy()
        for at in np.ndindex(*grid)
        for name, x in ours.items()
    }
    params = {}
    for name, x in theirs.items():
        x = np.moveaxis(x, range(len(grid)), stack_axes)
        heads = ([2, n // 2] if n % 2 == 0 and rng.random() < 0.4 else [n] for n in x.shape)
        params[f"m.{name}"] = x.reshape([*itertools.chain(*heads)])
    options = {"layouts": {"*": axes}}
    if cut:
        options[cut] = {"*.w": ([f"*.{part}" for part in sizes], axis - ndim * rng.randrange(2))}
    if grid:
        options["stack"] = {"{i}.{j}."[: 4 * len(grid)] + "*": ("*", stack_axes)}
    return weights, params, options


def assert_boxes_agree(lazy, expected, rng):
    for _ in range(4):
        starts = tuple(rng.randrange(n) for n in expected.shape)
        sizes = tuple(rng.randint(1, n - i) for n, i in zip(expected.shape, starts, strict=True))
        out = np.empty(sizes, "f4", order=rng.choice("CF"))
        lazy.fill(box := Chunk(starts, sizes), out)
        np.testing.assert_array_equal(out, expected[slices(box, whole(expected.shape))])


def test_random_maps_agree_with_numpy(tmp_path):
    for seed in range(150):
        weights, params, options = random_case(rng := random.Random(seed))
        mapping = pickle.loads(pickle.dumps(ParamMap(weights, abstract(params), **options)))
        found = mapping.params_from_torch(weights, abstract(params))
        assert_same(jax.tree.map(np.asarray, found), dict(sorted(params.items())))
        assert_same(mapping.params_to_torch(params), weights)

        formats.FORMATS["torch"]([weights, params], tmp_path / "both")
        lazy_weights, lazy_params = formats.open_tree(tmp_path / "both")
        for name, entry in mapping.optimizer_from_torch(optimizer(lazy_weights))["state"].items():
            assert_boxes_agree(entry["exp_avg"], params[name], rng)
        for name, tensor in mapping.params_to_torch(lazy_params).items():
            assert_boxes_agree(tensor, weights[name], rng)


def test_a_map_that_version_0_1_0_pickled():
    """Its links were `(name, axes, torch_shape, jax_shape, split, fuse, stack)`."""
    weights = tensors({f"{i}.{p}": (2, 4) for i in range(2) for p in "ab"} | {"w": (5, 2)})
    like = tensors({"ab": (2, 2, 2, 4), "x": (2, 3), "y": (2, 2)})
    links = {
        f"{i}.{p}": [("ab", (1, 0), (2, 4), (2, 2, 2, 4), None, (1, start, 4), ((0, i, 2),))]
        for i in range(2)
        for p, start in (("a", 0), ("b", 2))
    }
    links["w"] = [
        ("x", (1, 0), (5, 2), (2, 3), (1, 0, 3), None, ()),
        ("y", (1, 0), (5, 2), (2, 2), (1, 3, 2), None, ()),
    ]
    old = ParamMap.__new__(ParamMap)
    old.__setstate__({"links": links, "names": list(weights), "unmatched": ((), ())})
    rules = {"fuse": {"*.ab": ["*.a", "*.b"]}, "split": {"w": ["x", "y"]}, "stack": {"{i}.*": "*"}}
    assert vars(old) == vars(ParamMap(weights, like, layouts={"*": "linear"}, **rules))


def test_state_goes_through_the_same_links():
    params = MAP.params_from_torch(WEIGHTS, abstract(PARAMS))
    tx, state = fnopt.from_state_dict(MAP.optimizer_from_torch(saved := optimizer(WEIGHTS)), params)
    np.testing.assert_array_equal(params["layers.qkv.kernel"], QKV)
    np.testing.assert_array_equal(state.exp_avg_sq["layers.qkv.kernel"], QKV)
    assert state.steps.tolist() == [3]
    assert_same(MAP.optimizer_to_torch(tx.state_dict(state), saved)["state"], saved["state"])


def test_scalars_stack_with_their_state():
    weights = {f"{i}.gate": np.array(i + 0.5, "f4") for i in range(3)}
    params = {"gate": np.arange(3, dtype="f4") + 0.5}
    mapping = ParamMap(weights, params, stack={"{i}.*": "*"})
    tx, state = fnopt.from_state_dict(mapping.optimizer_from_torch(optimizer(weights)), params)
    np.testing.assert_array_equal(state.exp_avg["gate"], params["gate"])
    back = mapping.optimizer_to_torch(tx.state_dict(state), optimizer(weights))
    assert_same(back["state"], optimizer(weights)["state"])


def test_experts_stack_whichever_rule_comes_first():
    weights = tensors({f"h.{i}.e.{j}.w": (2,) for i in range(2) for j in range(3)})
    weights |= tensors({f"h.{i}.router": (2,) for i in range(2)})
    params = {"h.e.w": np.zeros((2, 3, 2), "f4"), "h.router": np.zeros((2, 2), "f4")}
    mapping = ParamMap(weights, params, stack={"h.{i}.*": "h.*", "h.{i}.e.{j}.*": "h.e.*"})
    found = mapping.params_from_torch(weights, params)["h.e.w"]
    np.testing.assert_array_equal(found[1, 2], weights["h.1.e.2.w"])


def test_stacks_whose_layers_do_not_line_up():
    weights = tensors({f"{i}.{n}": (2,) for n, own in (("b", "013"), ("c", "123")) for i in own})
    like = tensors({"b": (3, 2), "c": (3, 2)})
    with pytest.raises(ValueError, match=r"'b' has the indices \[0, 1, 3\].*rule of its own"):
        ParamMap(weights, like, stack={"{i}.*": "*"})
    mapping = ParamMap(weights, like, stack={"{i}.b": "b", "{i}.c": "c"})
    np.testing.assert_array_equal(mapping.params_from_torch(weights, like)["c"][0], weights["1.c"])


def test_printing_shows_each_link():
    assert len(lines := repr(MAP).splitlines()) == len(WEIGHTS) + 2
    assert "  'model.layers.10.k.weight' -> 'layers.qkv.kernel'[10, :, 4:6], axes (1, 0)" in lines
    params = {"a": np.ones((2, 2, 1)), "b": np.ones((2, 4))}
    mapping = ParamMap(
        {"w": np.ones((6, 2))}, params, layouts={"w": "linear"}, split={"w": ["a", "b"]}
    )
    assert repr(mapping).splitlines()[1:3] == [
        "  'w'[0:2, :] -> 'a', axes (1, 0), reshaped to (2, 2, 1)",
        "  'w'[2:6, :] -> 'b', axes (1, 0)",
    ]


def test_rename_and_layouts_take_functions():
    functions = {
        "rename": lambda name: name.removeprefix("model."),
        "layouts": lambda name, tensor: "linear" if tensor.ndim == 2 else None,
    }
    assert pickle.dumps(ParamMap(WEIGHTS, PARAMS, **OPTIONS | functions)) == pickle.dumps(MAP)
    by_predicate = {"layouts": {lambda name, tensor: tensor.ndim == 2: "linear"}}
    assert repr(ParamMap(WEIGHTS, PARAMS, **OPTIONS | by_predicate)) == repr(MAP)


def without(name):
    return {key: x for key, x in WEIGHTS.items() if not re.search(name, key)}


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (without(r"\.3\.k"), {}, "'layers.3.qkv.weight' has no tensor for '\\*.k.weight'"),
        (without(r"\.3\."), {}, r"an array \(11, 3, 8\), which does not fit"),
        (WEIGHTS | tensors({"model.layers.3.k.weight": (1, 3)}), {}, "cannot be joined"),
        (WEIGHTS, {"layouts": {"*": "same"}}, "cannot be joined.*Check layouts="),
        (WEIGHTS, {"stack": {"layers.*": "layers.*"}}, "needs an index"),
        (WEIGHTS, {"stack": {"model.layers.{i}.*": "*"}}, "after rename=.*'layers.0.qkv.weight'.$"),
        (WEIGHTS, {"layouts": {"layers.*": "linear"}}, "matches none of PyTorch's own names"),
        (WEIGHTS, {"rename": {"model.layers.{i}.*": "h.{i}.*"}}, "Only stack= takes an index"),
        (WEIGHTS, {"layouts": {"lm_head.weight": "linear"}}, "head that is tied.* needs no rule"),
        (WEIGHTS, {"rename": {"model.": ""}}, "covers a whole name"),
        (WEIGHTS, {"stack": {"layers.{i}.*": ("layers.*", 3)}}, r"axes \[3\].*not among its 3"),
        (WEIGHTS, {"split": {"*.q.weight": ["*.a"]}}, "another fuse or split"),
        (WEIGHTS, {"fuse": {"*.qkv.weight": "*.q.weight"}}, "needs a list of its parts"),
        (WEIGHTS, {"fuse": len}, "fuse= takes a dict"),
        (WEIGHTS, {"rename": lambda name: None}, "must return a name"),
        (WEIGHTS, {"rename": {"model.*": len}}, "rename= takes patterns"),
    ],
)
def test_what_does_not_fit_is_named(weights, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ParamMap(weights, PARAMS, **OPTIONS | options)


def test_unmatched_layers_are_shown_once_with_what_the_rules_made_of_them():
    with pytest.raises(ValueError, match="unmatched") as error:
        ParamMap(WEIGHTS, {"params": PARAMS}, **OPTIONS)
    more = "-> 'layers.qkv.weight', and 11 more like it"
    assert str(error.value).splitlines() == [
        "Some names are unmatched. The rules lead to '*', where JAX has 'params.*'.",
        "Unmatched in PyTorch:",
        *(f"  'model.layers.0.{p}.weight' ({SIZES[p]}, 3) {more}" for p in "kqv"),
        "Unmatched in JAX:",
        "  'params.layers.qkv.kernel' (12, 3, 8)",
    ]
    with pytest.raises(ValueError, match="ties its head to 'wte.weight'.* drop 'head.kernel'"):
        ParamMap(
            tensors({"wte.weight": (4, 2)}),
            tensors({"wte.embedding": (4, 2), "head.kernel": (2, 4)}),
        )


def test_a_gap_among_experts_and_a_part_without_a_parameter():
    weights = tensors(dict.fromkeys(["0.0.w", "0.1.w", "1.1.w"], (2,)))
    with pytest.raises(ValueError, match=r"no tensor for the indices \(1, 0\)"):
        ParamMap(weights, {"w": np.ones((2, 2, 2))}, stack={"{i}.{j}.*": "*"})
    with pytest.raises(ValueError, match="size 6 on axis 0, but .*'a', take 2"):
        ParamMap({"w": np.ones(6)}, {"a": np.ones(2)}, split={"w": ["a", "b"]})


@pytest.mark.parametrize(
    ("weights", "params"),
    [
        (WEIGHTS, PARAMS),
        (
            tensors({f"h.{i}.attn.qkv.weight": (6, 2) for i in range(2)}),
            tensors({f"params.h_{i}.attn.{p}.kernel": (2, 2) for i in range(2) for p in "kqv"}),
        ),
        (
            tensors({f"h.{i}.experts.{j}.up.weight": (3, 2) for i in range(2) for j in range(2)}),
            tensors({"h.experts.up.kernel": (2, 2, 2, 3)}),
        ),
        (
            tensors({"wte.weight": (4, 2), "lm_head.weight": (4, 2)}),
            tensors({"wte.embedding": (4, 2)}),
        ),
    ],
)
def test_the_suggested_options_make_a_map(weights, params):
    layouts = {"layouts": lambda name, _: None if "wte" in name else "linear"}
    with pytest.raises(ValueError, match="Try adding") as error:
        ParamMap(weights, params, **layouts)
    found = re.findall(r"(\w+)=(\{'.*?['\]]\})", str(error.value).partition("Try adding")[2])
    options = {option: ast.literal_eval(rules) for option, rules in found}
    mapping = ParamMap(weights, params, **layouts, **options)
    assert weights is not WEIGHTS or repr(mapping) == repr(MAP)


def test_tensors_of_one_parameter_must_agree():
    odd, others = "model.layers.3.k.weight", without(r"\.3\.k")
    with pytest.raises(ValueError, match=f"{odd}.* but are in different groups"):
        MAP.optimizer_from_torch(optimizer(WEIGHTS, others, [odd]))
    with pytest.raises(ValueError, match=f"lacks '{odd}'.*trained in part"):
        MAP.optimizer_from_torch(optimizer(others))
    saved = optimizer(WEIGHTS)
    saved["state"][odd]["step"] = np.array(2, "f4")
    with pytest.raises(ValueError, match=f"{odd}.* at the steps 3 and 2"):
        MAP.optimizer_from_torch(saved)
    del saved["state"][odd]
    with pytest.raises(ValueError, match=f"{odd}.* at the steps 3 and 0"):
        MAP.optimizer_from_torch(saved)


def test_parameters_of_one_tensor_must_agree():
    weights, params = tensors({"w": (4,)}), tensors({"a": (2,), "b": (2,)})
    mapping = ParamMap(weights, params, split={"w": ["a", "b"]})
    for group, cause in [
        ({"lr": 0.5}, "different settings"),
        ({"frozen": True}, "different groups"),
    ]:
        tx = fnopt.adamw(groups=[fnopt.Group("b", **group)])
        with pytest.raises(ValueError, match=cause):
            mapping.optimizer_to_torch(tx.state_dict(tx.init(params)), optimizer(weights))
    saved = fnopt.adamw().state_dict(fnopt.adamw().init(params))
    saved["state"]["b"]["step"] = 1
    with pytest.raises(ValueError, match="'a' and 'b' become one tensor, but are at the steps"):
        mapping.optimizer_to_torch(saved, optimizer(weights))


@pytest.fixture
def bytes_read(monkeypatch):
    return record_reads(monkeypatch)


@pytest.mark.parametrize("format", ["torch", "dcp"])
@pytest.mark.parametrize("axis", range(4))
def test_a_shard_reads_only_what_it_needs(tmp_path, bytes_read, format, axis):
    weights = tensors({f"{i}.{p}": (8, 4096) for i in range(2) for p in "ab"})
    interop.write(tmp_path / "w", weights, format)
    options = {"layouts": {"*": "linear"}, "fuse": {"*.w": ["*.a", "*.b"]}, "stack": {"{i}.*": "*"}}
    like = {"w": jax.ShapeDtypeStruct((2, 4096, 2, 8), "f4")}
    saved = optimizer(formats.open_tree(tmp_path / "w"))
    moment = ParamMap(weights, like, **options).optimizer_from_torch(saved)["state"]["w"]["exp_avg"]
    assert isinstance(moment, LazyArray)
    half = tuple(n // 2 if i == axis else n for i, n in enumerate(moment.shape))
    expected = np.asarray(moment)[tuple(map(slice, half))]
    bytes_read.clear()
    np.testing.assert_array_equal(moment.read(Chunk((0,) * 4, half)), expected)
    assert expected.nbytes <= sum(bytes_read) < 1.05 * expected.nbytes
