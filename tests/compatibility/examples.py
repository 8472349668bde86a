"""The objects behind the files in stored/, built with public names alone.

`store_new()` writes those that have no file yet. A file is never written again: it shows what the
fnopt of its day wrote.
"""

import pickle
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import fnopt
from tests.interop import saved_runs

STORED = Path(__file__).with_name("stored")


def tree(seed):
    """`a` and `b` are alike, so the first release's NamedOptimizer stacked their moments."""
    shapes = {"a": (3, 2), "b": (3, 2), "c": (2,), "d": ()}
    return {
        name: jnp.asarray(np.sin(seed + i + np.arange(np.prod(shape))).reshape(shape), "float32")
        for i, (name, shape) in enumerate(shapes.items())
    }


GRADS = [tree(10) | {"b": None}, tree(20)]


def trained(tx):
    carry = tree(0), tx.init(tree(0))
    for grads in GRADS:
        carry = tx.step(grads, *carry)
    return carry


# Pickles name these functions, so they stay here.
def schedule(count):
    return 0.1 / (1 + count)


def is_scalar(name, leaf):
    return leaf.ndim == 0


def no_state(params):
    return ()


def halved(updates, state, params=None):
    return optax.tree.scale(0.5, updates), state


# The default when the files were written.
NEAREST = {"rounding": "nearest"}


def adamw():
    groups = [fnopt.Group("b", lr=0.2, amsgrad=True), fnopt.Group(is_scalar, frozen=True)]
    return fnopt.adamw(schedule, betas=(0.8, 0.9), groups=groups, max_grad_norm=1.0, **NEAREST)


def adamax():
    return fnopt.adamax(0.1, state_dtype="bfloat16", rounding="stochastic", fused=False)


def chain():
    return fnopt.chain(optax.GradientTransformation(no_state, halved), fnopt.chain(adamw()))


def adam():
    return fnopt.adam(0.1, weight_decay=0.1, amsgrad=True, **NEAREST)


def eight_bit():
    return fnopt.adamw(0.1, state_dtype="int8", rounding="stochastic")


def sgd():
    return fnopt.sgd(0.1, groups=[fnopt.Group("a", "b", momentum=0.9, nesterov=True)], **NEAREST)


def muon():
    # Without the iteration, whose rounding differs from one processor to the next.
    return fnopt.muon(
        0.1, ns_steps=0, axes=(1, 0), groups=[fnopt.Group("c", "d", frozen=True)], **NEAREST
    )


def partition():
    members = {
        ("a", "b"): fnopt.sgd(0.1, momentum=0.9, **NEAREST),
        is_scalar: fnopt.sgd(0.1, **NEAREST),
    }
    return fnopt.partition(members, rest=fnopt.adam(schedule, **NEAREST), max_grad_norm=1.0)


def rebuilt():
    params, state = trained(adamw())
    return fnopt.from_state_dict(adamw().state_dict(state), params, strict=False, **NEAREST)[0]


def resumed():
    """Its schedule was rebuilt from Trainer's files."""
    with tempfile.TemporaryDirectory() as folder:
        path = saved_runs.trainer_run(Path(folder))
        return fnopt.interop.read_run(path, names=saved_runs.GROUPS).resume(**NEAREST)


def train_state():
    state = fnopt.flax.TrainState.create(apply_fn=None, params=tree(0), tx=adamw())
    for grads in GRADS:
        state = state.apply_gradients(grads=grads)
    return state


def named():
    groups = [fnopt.Group("c", lr=schedule, amsgrad=True), fnopt.Group("d", frozen=True)]
    optimizer = fnopt.NamedOptimizer(tree(0), lr=0.1, groups=groups, max_grad_norm=1.0, **NEAREST)
    for grads in GRADS:
        optimizer.step(grads)
    optimizer.param_groups[1] |= {"lr": 0.05, "label": "body"}
    return optimizer


WEIGHTS = {"module.fc.weight": np.arange(6, dtype="float32").reshape(3, 2), "mask": np.ones(3)}
MODEL = {"dense": {"kernel": np.zeros((2, 3), "float32")}}


def param_map():
    options = {"rename": {"fc.*": "dense.*"}, "layouts": {"fc.weight": "linear"}}
    return fnopt.interop.ParamMap(WEIGHTS, MODEL, ignore=["mask"], **options)


STATES = {make.__name__: make for make in (adamw, adamax, adam, eight_bit, sgd, muon, partition)}
TRANSFORMS = STATES | {"chain": chain, "rebuilt": rebuilt}
# `named` is from when its pickle named private classes.
OBJECTS = {
    "resumed": resumed,
    "train_state": train_state,
    "named": named,
    "named_public": named,
    "param_map": param_map,
}


def files():
    for name, make in (TRANSFORMS | OBJECTS).items():
        yield f"{name}.pickle", pickle.dumps(make())
    for name, make in STATES.items():
        state = trained(make())[1]
        yield f"{name}_state.pickle", pickle.dumps(state)
        yield f"{name}_state.msgpack", serialization.to_bytes(state)


def save_run(directory):
    """Step 2 has every state. Step 3 was left behind when the run went back to save that."""
    manager = fnopt.checkpoint.Manager(directory)
    manager.save(1, {}, metrics={"loss": 0.25, "accuracy": float("nan")})
    manager.save(3, {})
    states = {name: trained(make())[1] for name, make in STATES.items()}
    with pytest.warns(UserWarning, match="rewind"):
        manager.save(2, states, metrics={"loss": 0.5})


def store_new():
    if not (STORED / "run").exists():
        save_run(STORED / "run")
    for name, content in files():
        if not (STORED / name).exists():
            (STORED / name).write_bytes(content)
