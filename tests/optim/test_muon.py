"""What only Muon has: matrices, their axes, and their owners on a mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fnopt
from fnopt import Group, sharding
from fnopt.optim.backends import _matrices
from tests.helpers import assert_close, make_mesh
from tests.optim.helpers import by_update, gradients, normal, train
from tests.sharding.helpers import assert_same_shardings


def error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) / np.linalg.norm(theirs)


def update(tx, grads):
    zeros = jax.tree.map(np.zeros_like, grads)
    return train(tx, zeros, [grads])[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "nesterov": False,
            "momentum": 0.5,
            "adjust_lr_fn": "match_rms_adamw",
            "weight_decay": 2.0,
        },
        {
            "ns_steps": 3,
            "ns_coefficients": (2.0, -1.5, 0.5),
            "eps": 1e3,
            "adjust_lr_fn": "original",
        },
    ],
    ids=str,
)
def test_an_update_is_within_two_percent_of_torchs(options):
    torch = pytest.importorskip("torch")
    shapes = {"tall": (96, 32), "wide": (32, 96), "square": (64, 64)}
    params = {name: torch.tensor(x) for name, x in normal(0, scale=0.1, shapes=shapes).items()}
    optimizer = torch.optim.Muon(params.items(), lr=0.02, **options)
    for grads in gradients(3, shapes=shapes):
        before = {name: param.numpy().copy() for name, param in params.items()}
        tx, state = fnopt.from_state_dict(optimizer.state_dict(), before)
        ours, state = tx.step(grads, before, state)
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        optimizer.step()
        for name, param in params.items():
            assert error(ours[name] - before[name], param.numpy() - before[name]) < 0.02
            assert (
                error(state.momentum_buffer[name], optimizer.state[param]["momentum_buffer"]) < 1e-6
            )
    assert tx == fnopt.muon(0.02, axes=(1, 0), **options)


def test_axes_name_the_matrix_and_the_others_make_a_stack():
    w, v = normal(0, shapes={"w": (6, 8), "v": (6, 8)}).values()
    grads = {
        "w": w,
        "v": v,
        "torch": w.T,
        "heads": w.reshape(6, 2, 4),
        "stack": np.stack([w, v], 1),
    }
    axes = {"torch": (1, 0), "heads": (0, (1, 2)), "stack": [0, -1]}
    tx = fnopt.muon(1.0, groups=[Group(name, axes=own) for name, own in axes.items()])
    got = update(tx, grads)
    w, v = got["w"], got["v"]
    expected = {
        "w": w,
        "v": v,
        "torch": w.T,
        "heads": w.reshape(6, 2, 4),
        "stack": jnp.stack([w, v], 1),
    }
    assert_close(got, expected)
    # There are more outputs than inputs, so the rate is scaled up.
    singular_values = np.linalg.svd(w / np.sqrt(8 / 6), compute_uv=False)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25
    saved = tx.state_dict(tx.init(grads))
    assert [group["axes"] for group in saved["param_groups"]] == [
        (1, 0),
        (0, (1, 2)),
        (0, -1),
        (0, 1),
    ]
    tx.load_state_dict(saved, grads)
    del saved["param_groups"][-1]["axes"]
    with pytest.warns(UserWarning, match=r"axes is \(0, 1\), but was saved as \(1, 0\)"):
        tx.load_state_dict(saved, grads)


@pytest.mark.parametrize(
    ("param", "options", "message"),
    [
        (np.ones(3), {}, "'w' is float32.3.*fnopt.partition"),
        (np.ones((2, 2), "complex64"), {}, "real matrices"),
        (np.ones((2, 2, 2)), {}, "'w' has shape.*cannot tell"),
        (np.ones((2, 2)), {"axes": (0, 2)}, "distinct axes of 'w'"),
        (np.ones((2, 2)), {"axes": (1, -1)}, "distinct axes of 'w'"),
        (np.ones((2, 2)), {"axes": ((), (0, 1))}, "on each side"),
        (np.ones((2, 2)), {"axes": 0}, r"\(inputs, outputs\)"),
        (np.ones((2, 2)), {"ns_steps": 100}, "ns_steps"),
        (np.ones((2, 2)), {"ns_steps": 1.5}, "whole number"),
        (np.ones((2, 2)), {"ns_coefficients": (1, 2)}, "three numbers"),
        (np.ones((2, 2)), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        (np.ones((2, 2), "float32"), {"fused": True}, "no loop for muon"),
    ],
)
def test_bad_input_is_named(param, options, message):
    with pytest.raises(ValueError, match=message):
        update(fnopt.muon(**options), {"w": param})


def sharded(tree, mesh, **options):
    return sharding.fully_shard(tree, sharding.plan(tree, mesh, min_size=0, **options))


SHAPES = {f"w{i}": (8, 16) for i in range(3)} | {"stack": (2, 16, 8)}
TX = fnopt.muon(1.0, ns_steps=1, groups=[Group("stack", axes=(1, 2)), Group("w1", eps=100.0)])


@pytest.mark.parametrize(
    ("axis_type", "sizes", "strategy"),
    [(AxisType.Auto, {"a": 2, "b": 4}, "hybrid"), (AxisType.Explicit, {"a": 2, "b": 4}, "full")],
)
def test_a_sharded_step_follows_one_device(axis_type, sizes, strategy, capfd):
    tree = normal(0, shapes=SHAPES)
    params = sharded(tree, make_mesh(axis_type, **sizes), strategy=strategy)
    before = params, sharding.init_optimizer(TX, params)
    after = TX.step(params, *before)
    assert_close(after, train(TX, tree, [tree]))
    assert_same_shardings(after, before)
    assert "rematerialization" not in capfd.readouterr().err


def test_like_matrices_share_two_exchanges_and_stacks_are_bounded(monkeypatch):
    tx = fnopt.muon(ns_steps=1)
    params = sharded(normal(0, shapes={f"w{i}": (8, 16) for i in range(9)}), make_mesh(x=8))

    def compiled():
        step = jax.jit(lambda p, s: by_update(tx, p, p, s)).lower(params, tx.init(params)).compile()
        collectives = re.findall(
            r" (all-\w+(?:-all)?|collective-\w+|reduce-scatter)\(", step.as_text()
        )
        return collectives, step(params, tx.init(params))

    collectives, expected = compiled()
    assert collectives == ["all-to-all"] * 2
    monkeypatch.setattr(_matrices, "OWNED_ELEMENTS", 8 * 16)
    collectives, result = compiled()
    assert collectives.count("all-to-all") > 2
    assert_close(result, expected)


def test_tiny_gradients_with_a_tiny_eps_take_pytorchs_step():
    torch = pytest.importorskip("torch")
    grad = 1e-19 * np.random.default_rng(0).standard_normal((16, 32), np.float32)
    weight = torch.zeros(16, 32)
    weight.grad = torch.tensor(grad)
    torch.optim.Muon([weight], lr=1.0, eps=1e-30).step()
    tx, zeros = fnopt.muon(1.0, eps=1e-30, axes=(1, 0)), jnp.zeros((16, 32))
    ours, _ = tx.step(grad, zeros, tx.init(zeros))
    assert np.linalg.norm(ours - weight.numpy()) < 0.02 * np.linalg.norm(weight.numpy())
