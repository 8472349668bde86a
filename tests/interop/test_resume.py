"""A GPT-2 with tied embeddings, two groups and a scheduler goes to fnopt and back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

import fnopt  # noqa: E402
from fnopt import interop  # noqa: E402
from tests.interop import (  # noqa: E402
    gpt2_jax,
    gpt2_torch,
    runs,
)
from tests.interop.helpers import as_numpy, assert_same  # noqa: E402

pytestmark = pytest.mark.slow
MODEL = gpt2_jax.GPT2(**runs.SIZES)


def assert_close(losses, reference):
    assert len(losses) == 20
    np.testing.assert_allclose(losses, reference, rtol=0, atol=1e-5)


def on_two_ranks(task, folder):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", runs.__name__, task, folder, rank],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return json.loads((folder / "losses-0.json").read_text())


def resume(path, layout="linear", names=None):
    """Takes steps 10 to 29 in fnopt. Returns the losses, and the state in PyTorch's terms."""
    saved, abstract = interop.read(path), gpt2_jax.abstract_params(MODEL)
    mapping = gpt2_jax.param_map(saved["model"], abstract, layout)
    params = mapping.params_from_torch(saved["model"], abstract)
    tx, state = fnopt.from_state_dict(
        mapping.optimizer_from_torch(saved["optimizer"], names=names),
        params,
        lr=optax.linear_schedule(runs.LR, 0, runs.TOTAL),
    )
    params, state, losses = gpt2_jax.train(MODEL, tx, params, state, runs.BATCHES[10:30])
    optimizer = mapping.optimizer_to_torch(tx.state_dict(state), saved["optimizer"], names=names)
    return losses, {"model": mapping.params_to_torch(params), "optimizer": optimizer}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    return folder, on_two_ranks("save", folder)


@pytest.mark.parametrize(
    ("algorithm", "layout", "settings"),
    [("adamw", "linear", {"amsgrad": True}), ("adamax", "same", {})],
)
def test_torch_save_there_and_back(tmp_path, algorithm, layout, settings):
    dense = torch.nn.Linear if layout == "linear" else gpt2_torch.Conv1D
    model, optimizer, scheduler = runs.start(algorithm, dense, **settings)
    gpt2_torch.train(model, optimizer, scheduler, runs.BATCHES[:10])
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    names = None
    if algorithm == "adamax":  # As from an optimizer that was given no names.
        names = [
            n for group in saved["optimizer"]["param_groups"] for n in group.pop("param_names")
        ]
    torch.save(saved | {"scheduler": scheduler.state_dict()}, tmp_path / "there.pt")
    reference = gpt2_torch.train(model, optimizer, scheduler, runs.BATCHES[10:50])

    losses, back = resume(tmp_path / "there.pt", layout, names)
    assert_close(losses, reference[:20])

    interop.write(tmp_path / "back.pt", back)
    loaded = torch.load(tmp_path / "back.pt")
    model, optimizer, _ = runs.start(algorithm, dense, seed=1)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    assert optimizer.param_groups[0]["lr"] == pytest.approx(runs.LR / 2)
    losses = gpt2_torch.train(model, optimizer, runs.schedule(optimizer, 30), runs.BATCHES[30:50])
    assert_close(losses, reference[20:])


def test_fsdp_there_and_back(job, tmp_path):
    folder, reference = job
    losses, back = resume(folder / "nested")
    assert_close(losses, reference[:20])
    interop.write(tmp_path / "nested", back, format="dcp")
    assert_close(on_two_ranks("load", tmp_path), reference[20:])


def test_a_flattened_optimizer_reads_as_a_nested_one(job):
    flat, nested = (interop.read(job[0] / name) for name in ("flat", "nested"))
    assert_same(flat["optimizer"]["state"], nested["optimizer"]["state"])
    assert flat["optimizer"]["param_groups"] == nested["optimizer"]["param_groups"]


def test_uneven_and_empty_shards(job):
    found = interop.read(job[0] / "awkward")
    assert_same(found, as_numpy({name: tensor for name, (tensor, _) in runs.awkward().items()}))
