"""What earlier versions pickled or serialized still loads, and goes on as a new object would."""

import importlib
import pickle
import pickletools
import shutil
import subprocess
import sys

import numpy as np
import optax
import pytest
from flax import serialization

import fnopt
from fnopt import _legacy, checkpoint
from tests.compatibility import examples
from tests.compatibility.examples import STORED, trained, tree
from tests.helpers import assert_close, assert_same_bits


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", examples.TRANSFORMS)
def test_a_transform(name):
    old, new = stored(name), examples.TRANSFORMS[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))
    assert_close(trained(old), trained(new))


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_a_pickled_optimizer_keeps_its_rounding(name):
    params = optax.tree.cast(tree(0), "bfloat16")
    old, new = stored(name), pickle.loads(pickle.dumps(fnopt.adamw()))
    assert "rounding" not in old.state_dict(old.init(params))["param_groups"][0]
    assert "rounding='nearest'" in repr(old)
    assert new == fnopt.adamw()


@pytest.mark.parametrize("name", examples.STATES)
def test_a_state(name):
    tx = examples.STATES[name]()
    params, state = trained(tx)
    packed = (STORED / f"{name}_state.msgpack").read_bytes()
    for old in (stored(f"{name}_state"), serialization.from_bytes(tx.init(params), packed)):
        assert_close(old, state)
        assert_close(tx.step(tree(30), params, old), tx.step(tree(30), params, state))


def test_a_run(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    manager = checkpoint.Manager(run, keep_best=1, metric="loss")
    assert (manager.steps(), manager.best_step()) == ([1, 2, 3], 1)
    np.testing.assert_equal(manager.metrics(1), {"loss": 0.25, "accuracy": np.nan})
    like = {name: make().init(tree(0)) for name, make in examples.STATES.items()}
    with pytest.raises(ValueError, match="rewind"):
        manager.resume({})
    manager.rewind(2)
    step, states = manager.resume(like)
    assert step == 2
    for name, make in examples.STATES.items():
        assert_close(states[name], trained(make())[1])
    assert checkpoint.metadata(run / "2")["eight_bit.exp_avg.a"].encoding == "adam8"


def test_a_resumed_run():
    (params, old, state), (_, new, _) = stored("resumed"), examples.resumed()
    assert old == new
    assert_close(old.step(params, params, state), new.step(params, params, state))


def test_a_train_state():
    old, new = stored("train_state"), examples.train_state()
    assert_close(old.apply_gradients(grads=tree(30)), new.apply_gradients(grads=tree(30)))


@pytest.mark.parametrize("name", ["named", "named_public"])
def test_a_named_optimizer(name):
    old, new = stored(name), examples.named()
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


@pytest.mark.parametrize("name", [*examples.TRANSFORMS, "train_state", "named"])
def test_new_pickles_name_nothing_private(name):
    made = (examples.TRANSFORMS | examples.OBJECTS)[name]()
    pickled = pickle.dumps(made)
    texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    modules = {text for text in texts if text.startswith("fnopt")}
    assert modules <= {"fnopt", "fnopt.optim", "fnopt.flax"}
    copy = pickle.loads(pickled)
    if name in examples.TRANSFORMS:
        assert copy == made
        assert pickle.loads(pickle.dumps(made.update)) == made.update
    elif name == "named":
        assert copy.param_groups == made.param_groups
        assert_same_bits((copy.params, copy.state), (made.params, made.state))
    else:
        assert_same_bits(copy, made)


@pytest.mark.parametrize("module", _legacy.MOVED)
def test_every_old_module_has_its_names(module):
    assert vars(importlib.import_module(module)).keys() >= _legacy.MOVED[module].keys()


def test_the_package_imports_its_parts_on_first_use():
    code = (
        "import sys, fnopt; assert 'adamw' in dir(fnopt); "
        "print(*{'jax', 'optax', 'fnopt.optim'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
