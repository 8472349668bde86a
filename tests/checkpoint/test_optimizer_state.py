"""Each parameter keeps its own step count, whatever happens to the names around it."""

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import fnopt
from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same

TX = fnopt.adamw()


def state_with(counts, tx=TX):
    """A state whose parameter `name` is at step `counts[name]`, and has that as its moment."""
    state = tx.init({name: jnp.zeros(2) for name in counts})
    live = [name for name in sorted(counts) if state.exp_avg[name] is not None]
    moments = state.exp_avg | {name: jnp.full(2, counts[name], jnp.float32) for name in live}
    steps = jnp.array([counts[name] for name in live] or [0], jnp.int32)
    return {"opt": state._replace(steps=steps, exp_avg=moments)}


def a_to_z(name):
    return name[:-1] + "z" if name.endswith(".a") else name


@pytest.fixture
def saved(path):
    checkpoint.save(path, state_with({"a": 1, "b": 2, "c": 3}))
    return path


@pytest.mark.parametrize(
    ("like", "options", "expected"),
    [
        ({"z": 0, "b": 0, "c": 0}, {"rename": a_to_z}, {"z": 1, "b": 2, "c": 3}),
        ({"c": 0}, {}, {"c": 3}),
        ({"b": 0, "c": 0, "d": 9}, {"allow_partial": True}, {"b": 2, "c": 3, "d": 9}),
        (
            {"a": 0, "aa": 9, "b": 0, "c": 0},
            {"allow_partial": True},
            {"a": 1, "aa": 9, "b": 2, "c": 3},
        ),
        ({"a": 7, "b": 8}, {"keys": "*.b"}, {"a": 7, "b": 2}),
        ({"a": 7, "b": 8}, {"keys": ["opt.steps", "*.b"]}, {"a": 7, "b": 2}),
    ],
)
def test_counts_follow_their_parameters(saved, like, options, expected):
    assert_same(checkpoint.load(saved, state_with(like), **options), state_with(expected))


def test_counts_without_a_template(saved):
    assert checkpoint.load(saved)["opt"]["steps"].tolist() == [1, 2, 3]
    assert checkpoint.load(saved, rename=a_to_z)["opt.steps"].tolist() == [2, 3, 1]
    assert checkpoint.load(saved, keys=["opt.steps", "*.c"])["opt"]["steps"].tolist() == [3]
    assert checkpoint.load(saved, keys="opt.steps")["opt"]["steps"].tolist() == [1, 2, 3]


def test_an_abstract_template_starts_new_counts_at_zero(saved):
    like = jax.eval_shape(lambda: state_with({"c": 5, "d": 5}))
    assert checkpoint.load(saved, like, allow_partial=True)["opt"].steps.tolist() == [3, 0]


@pytest.mark.parametrize("frozen", ["a", "*"])
def test_freezing_and_thawing(saved, frozen):
    tx, trained = fnopt.adamw(groups=[fnopt.Group(frozen, frozen=True)]), {"a": 1, "b": 2, "c": 3}
    loaded = checkpoint.load(saved, state_with(dict.fromkeys("abc", 0), tx))
    assert_same(loaded, state_with(trained, tx))
    checkpoint.save(saved, loaded, overwrite=True)
    fresh = dict.fromkeys("abc", 9)
    thawed = checkpoint.load(saved, state_with(fresh), allow_partial=True)
    assert_same(thawed, state_with(fresh if frozen == "*" else trained | {"a": 9}))


def test_counts_follow_from_plain_orbax(path):
    ocp.v1.save(path, state_with({"a": 1, "b": 2}))
    loaded = checkpoint.load(path, state_with({"z": 0, "b": 0}), rename=a_to_z)
    assert_same(loaded, state_with({"z": 1, "b": 2}))


def test_a_state_dict_needs_no_template(path):
    state_dict = TX.state_dict(state_with({"a": 1, "b": 2})["opt"])
    checkpoint.save(path, state_dict)
    assert_same(checkpoint.load(path), state_dict)


def test_train_state_into_a_fresh_one_of_another_depth(path):
    def fresh(layers):
        params = {f"layer{i}": {"w": jnp.ones(2)} for i in range(layers)}
        return TrainState.create(apply_fn=None, params=params, tx=TX)

    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    trained = step(fresh(2))
    checkpoint.save(path, trained)
    assert_same(step(checkpoint.load(path, fresh(2), strict=True)), step(trained))

    with pytest.raises(ValueError, match=r"(?s)3 problems.*state_dict: params.layer2.w\."):
        checkpoint.load(path, fresh(3))
    with pytest.raises(ValueError, match=r"(?s)3 problems.*Unexpected key .*params.layer1.w"):
        checkpoint.load(path, fresh(1), strict=True)
    grown = checkpoint.load(path, fresh(3), allow_partial=True)
    assert (grown.step, grown.opt_state.steps.tolist()) == (1, [1, 1, 0])
    assert_same(grown.params, trained.params | {"layer2": {"w": jnp.ones(2)}})
