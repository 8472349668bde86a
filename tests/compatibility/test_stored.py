"""What earlier versions pickled or serialized still loads, and goes on as a new object would."""

import pickle

import numpy as np
import pytest
from flax import serialization

from tests.compatibility import examples
from tests.compatibility.examples import STORED, trained, tree
from tests.optim.helpers import assert_close


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", examples.TRANSFORMS)
def test_a_transform(name):
    old, new = stored(name), examples.TRANSFORMS[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))
    assert_close(trained(old), trained(new))


@pytest.mark.parametrize("name", examples.STATES)
def test_a_state(name):
    tx = examples.STATES[name]()
    params, state = trained(tx)
    packed = (STORED / f"{name}_state.msgpack").read_bytes()
    for old in (stored(f"{name}_state"), serialization.from_bytes(tx.init(params), packed)):
        assert_close(old, state)
        assert_close(tx.step(tree(30), params, old), tx.step(tree(30), params, state))


def test_a_train_state():
    old, new = stored("train_state"), examples.train_state()
    assert_close(old.apply_gradients(grads=tree(30)), new.apply_gradients(grads=tree(30)))


def test_a_named_optimizer():
    old, new = stored("named"), examples.named()
    assert old.param_groups == new.param_groups
    for optimizer in (old, new):
        optimizer.step(tree(30))
        optimizer.add_param_group({"params": ["d"]})
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(tree(40))
    assert old.state.steps.tolist() == [4, 3, 4, 1]
    assert_close((old.params, old.state), (new.params, new.state))


def test_a_param_map():
    old, weight = stored("param_map"), examples.WEIGHTS["module.fc.weight"]
    params = old.params_from_torch(examples.WEIGHTS, examples.MODEL)
    np.testing.assert_array_equal(params["dense"]["kernel"], weight.T)
    np.testing.assert_array_equal(old.params_to_torch(params)["module.fc.weight"], weight)
    assert (old.unmatched_torch, repr(old)) == (("mask",), repr(examples.param_map()))
