"""A `ParamMap` that changes values."""

import pickle
import random

import jax
import numpy as np
import pytest

import fnopt
from fnopt.interop import Offset, Pad, ParamMap, Reorder, Scale
from fnopt.interop.mapping._links import as_lazy
from tests.helpers import make_mesh
from tests.interop.helpers import assert_same
from tests.interop.test_joining import abstract, assert_boxes_agree, optimizer, random_case

W = {"w": np.arange(12, dtype="f4").reshape(4, 3)}


def with_random_values(rng):
    """Undoes random operations on a random map's tensors, so that `values` has to redo them."""
    weights, params, options = random_case(rng)
    # The tensors of a case differ only in the size of the axis that is fused.
    shapes, originals, steps = {x.shape for x in weights.values()}, dict(weights), []
    axis = rng.choice(
        [i for i, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) == 1] or [None]
    )
    for kind in rng.sample(
        [Offset, Scale, Reorder, Pad] if axis is not None else [Offset, Scale], 2
    ):
        size = next(iter(originals.values())).shape[axis or 0]
        if kind is Offset:
            step, undo = Offset(3), lambda x: x - 3
        elif kind is Scale:
            step, undo = Scale(-4), lambda x: x / -4
        elif kind is Reorder:
            block = rng.choice([n for n in range(1, size + 1) if size % n == 0])
            indices = rng.sample(range(block), block)
            back = np.argsort(np.add.outer(np.arange(0, size, block), indices).ravel())
            step, undo = Reorder(indices, axis), lambda x, back=back: x.take(back, axis)
        else:
            kept = range(rng.randint(1, size))
            step, undo = (
                Pad(axis - len(next(iter(shapes)))),
                lambda x, kept=kept: x.take(kept, axis),
            )
        originals, steps = {name: undo(x) for name, x in originals.items()}, [step, *steps]
    return originals, steps, weights, params, options


def by_numpy(x, steps, shape, for_moments=False):
    for step in steps:
        if isinstance(step, Pad):
            x = np.pad(x, [(0, full - size) for size, full in zip(x.shape, shape, strict=True)])
        elif isinstance(step, Reorder):
            starts = np.arange(0, x.shape[step.axis], len(step.indices))
            x = x.take(np.add.outer(starts, step.indices).ravel(), step.axis)
        elif not for_moments:
            x = x + step.value if isinstance(step, Offset) else x * step.factor
    return x


def lazy(arrays):
    return {name: as_lazy(name, x, x.shape) for name, x in arrays.items()}


def test_random_operations_mixed_with_fusing_and_stacking():
    for seed in range(100):
        weights, steps, full, params, options = with_random_values(rng := random.Random(seed))
        like, plain = abstract(params), ParamMap(full, params, **options)
        mapping = pickle.loads(
            pickle.dumps(ParamMap(weights, like, values={"*": steps}, **options))
        )

        changed = {name: by_numpy(x, steps, full[name].shape) for name, x in weights.items()}
        found = jax.device_get(mapping.params_from_torch(weights, like))
        assert_same(found, jax.device_get(plain.params_from_torch(changed, like)))
        for name, tensor in mapping.params_to_torch(lazy(found)).items():
            assert_boxes_agree(tensor, weights[name], rng)

        if not any(isinstance(step, Scale) for step in steps):
            moments = {n: by_numpy(x, steps, full[n].shape, True) for n, x in weights.items()}
            expected = plain.params_from_torch(moments, like)
            moved = mapping.optimizer_from_torch(saved := optimizer(lazy(weights)))
            for name, entry in moved["state"].items():
                assert_boxes_agree(entry["exp_avg"], np.asarray(expected[name]), rng)
            for name, entry in mapping.optimizer_to_torch(moved, saved)["state"].items():
                np.testing.assert_array_equal(entry["exp_avg_sq"], weights[name])


def test_each_shard_of_a_padded_and_reordered_parameter():
    by_rows = jax.NamedSharding(make_mesh(x=8), jax.P("x"))
    like = {"w": jax.ShapeDtypeStruct((8, 3), "f4", sharding=by_rows)}
    mapping = ParamMap(W, like, values={"w": Reorder([1, 0]), "*": [Scale(2), Pad()]})
    expected = np.vstack([2 * W["w"][[1, 0, 3, 2]], np.zeros((4, 3))])
    np.testing.assert_array_equal(mapping.params_from_torch(W, like)["w"], expected)
    assert "blocks of 2 on axis 0, Scale(factor=2), padded to 8 on axis 0" in repr(mapping)


def test_bfloat16_weights_are_offset_in_the_wider_dtype_both_ways():
    weights, like = {"w": np.array([2**-12, -(2**-10)], "bfloat16")}, {"w": np.zeros(2, "f4")}
    mapping = ParamMap(weights, like, values={"w": Offset(1.0)})
    params = mapping.params_from_torch(weights, like)
    assert params["w"].tolist() == [1 + 2**-12, 1 - 2**-10]
    assert_same(mapping.params_to_torch(params, dtype="bfloat16"), weights)


def test_dtype_rounds_only_floats_and_refuses_an_overflow():
    params = {"w": np.array([1 / 3], "f4"), "count": np.array(70_001)}
    mapping = ParamMap(params, params)
    expected = params | {"w": params["w"].astype("f2")}
    assert_same(mapping.params_to_torch(params, dtype="float16"), expected)
    with pytest.raises(ValueError, match="'w' has values that are too large for float16"):
        mapping.params_to_torch(params | {"w": np.array([1e5], "f4")}, dtype="float16")
    with pytest.raises(ValueError, match="floating-point"):
        mapping.params_to_torch(params, dtype="int8")


@pytest.mark.parametrize(
    ("step", "rule", "cause"),
    [
        (Scale(2.0), fnopt.sgd, "has Scale.*another size"),
        (Offset(1.0), fnopt.adamw, "has Offset.*weight decay"),
        (Pad(), fnopt.muon, "is fused, split or padded, and Muon"),
    ],
)
def test_state_with_which_the_run_would_differ_is_refused(step, rule, cause):
    mapping, tx = ParamMap(W, W, values={"w": step}), rule(weight_decay=0.1)
    saved = tx.state_dict(tx.init(W))
    with pytest.raises(ValueError, match=f"'w' {cause}"):
        mapping.optimizer_from_torch(saved)
    with pytest.raises(ValueError, match=f"'w' {cause}"):
        mapping.optimizer_to_torch(saved, saved)


@pytest.mark.parametrize(
    ("values", "shape", "cause"),
    [
        (lambda: {"v": Pad()}, (4, 3), "In values=, 'v' matches none"),
        (lambda: {"w": 1.0}, (4, 3), "takes Offset, Scale, Reorder and Pad, not 1.0"),
        (lambda: [Pad()], (4, 3), "takes a dict"),
        (lambda: {"w": Pad()}, (2, 3), r"cannot make 'w' \(4, 3\) fit"),
        (lambda: {"w": [Pad(), Pad(1)]}, (8, 6), "One Pad"),
        (lambda: {"w": Pad(2)}, (4, 3), "does not suit 'w': 2 axes"),
        (lambda: {"w": Reorder([0, 2, 1])}, (4, 3), "'w'.*3 indices do not divide"),
        (lambda: {"w": Reorder([0, 0])}, (4, 3), "exactly once"),
        (lambda: {"w": Scale(0)}, (4, 3), "divide by"),
    ],
)
def test_what_does_not_fit_is_named(values, shape, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ParamMap(W, {"w": np.zeros(shape)}, values=values())


def test_an_abstract_leaf_is_never_handed_back():
    like = abstract(W | {"head": np.ones(2)})
    mapping = ParamMap(W, like, ignore="head")
    with pytest.raises(ValueError, match="No tensor fills 'head'"):
        mapping.params_from_torch(W, like)
    assert list(mapping.params_from_torch(W, abstract(W))) == ["w"]


@pytest.mark.parametrize(
    ("adapter", "values", "cause"),
    [
        ({"a.lora_a": np.ones((4, 1))}, {}, "missing 'a.lora_b'"),
        ({"lora_a": np.ones((4, 1)), "lora_b": np.ones((1, 3))}, {}, "beside one kernel"),
        ({"a.lora_a": np.ones((4, 1)), "a.lora_b": np.ones((1, 2))}, {}, "multiply to that shape"),
        ({"a.lora_a": np.ones((4, 1)), "a.lora_b": np.ones((1, 3))}, {"*": Scale(2)}, "or scale"),
    ],
)
def test_an_adapter_that_peft_cannot_hold_is_refused(adapter, values, cause):
    weights = {"a.weight": W["w"], "b.weight": W["w"]}
    with pytest.raises(ValueError, match=cause):
        ParamMap(weights, weights, values=values).lora_to_torch(adapter)
