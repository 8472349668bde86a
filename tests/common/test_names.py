import dataclasses
import random
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.core import freeze

from fnopt._common.names import select
from fnopt.tree import flatten, unflatten


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    value: object


class Pair(NamedTuple):
    left: object
    right: object


def partitioned_dense():
    dense = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    return dense.init(jax.random.key(0), jnp.ones(2))


TREES = {
    "containers": (lambda: {"a": [1, (2,)], "b": {3: 4}, "c": None}, {"a.0", "a.1.0", "b.3"}),
    "records": (lambda: Pair(Layer(1, 2), 3), {"left.w", "left.value", "right"}),
    "bare leaf": (lambda: 1, {""}),
    "linen": (partitioned_dense, {"params.kernel", "params.bias"}),
    "frozen linen": (lambda: freeze(partitioned_dense()), {"params.kernel", "params.bias"}),
    "equinox": (lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)), {"weight", "bias"}),
}


@pytest.mark.parametrize(("make", "names"), TREES.values(), ids=TREES)
def test_names_and_round_trip(make, names):
    tree = make()
    assert set(flatten(tree)) == names
    rebuilt = unflatten({name: name for name in sorted(names, reverse=True)}, like=tree)
    assert jax.tree.structure(rebuilt) == jax.tree.structure(tree)
    assert flatten(rebuilt) == {name: name for name in names}


def random_tree(rng, depth):
    if depth == 0:
        return rng.choice([None, rng.random()])
    a, b = (random_tree(rng, rng.randrange(depth)) for _ in range(2))
    return rng.choice(
        [[a, b], (a, b), Pair(a, b), Layer(a, b), {"x.y": a, "z": b}, nn.Partitioned(a, ())]
    )


@pytest.mark.parametrize("seed", range(20))
def test_flatten_keeps_jax_leaf_order(seed):
    tree = random_tree(random.Random(seed), depth=6)
    assert list(flatten(tree).values()) == jax.tree.leaves(tree)


def test_two_paths_with_one_name_are_both_shown():
    with pytest.raises(ValueError, match=r"'a\.b': \['a'\]\['b'\] and \['a\.b'\]"):
        flatten({"a.b": 1, "a": {"b": 2}})


def test_unflatten_lists_wrong_names():
    with pytest.raises(ValueError, match="missing 'a'; unexpected 'b'"):
        unflatten({"b": 1}, like={"a": 1})


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.bias", ["a.b.bias"]),
        ("*.Bias", []),
        ("a", []),
        ("w[0]", ["w[0]"]),
        (lambda name, leaf: leaf > 1, ["w[0]"]),
    ],
)
def test_patterns(pattern, expected):
    assert select(pattern, {"a.b.bias": 1, "w[0]": 2}) == expected
