"""Checkpoints of every format version must load for good. Never write the stored ones again."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, grid, sharding

VERSION_1 = Path(__file__).parent / "version_1"
FROM_BUCKET = Path(__file__).parent / "version_1_bucket"  # Copied out object by object.
VERSION_2 = Path(__file__).parent / "version_2"
# Step 1 was saved to a bucket. Step 2 was saved to a disk by four processes, which shared the
# merge of its index.
RUN_2 = Path(__file__).parent / "version_2_run"


def contents():
    w = jax.device_put(np.arange(640, dtype=np.float32).reshape(32, 20), sharding((2,), "x"))
    return {
        "params": {"embed": w, "head": w, "half": np.arange(3).astype(jnp.bfloat16)},
        "opt": {"count": np.int32(2), "steps": np.int32([2, 1]), "exp_avg": {0: w[0], 1: w[1]}},
        "key": jax.random.wrap_key_data(np.uint32([1, 2]), impl="threefry2x32"),
        "values": (2**70, float("nan"), 1j, True, "é", b"\xff", [None, {}, [], ()]),
        "empty": np.zeros((0, 3)),
    }


@pytest.mark.parametrize("stored", [VERSION_1, FROM_BUCKET], ids=lambda path: path.name)
def test_version_1_loads(stored):
    checkpoint.verify(stored)
    assert_same(checkpoint.load(stored), contents())
    assert checkpoint.metadata(stored)["opt.steps"].elements == (
        "opt.exp_avg.0",
        "opt.exp_avg.1",
    )


def test_a_manifest_from_a_bucket_needs_none_of_orbax_files(path):
    ignore = shutil.ignore_patterns("_*", "*.txt", "manifest.ocdbt")
    shutil.copytree(FROM_BUCKET, path, ignore=ignore)
    assert_same(checkpoint.load(path), contents())
    with pytest.warns(UserWarning, match="files for Orbax are stale"):
        checkpoint.verify(path)


def test_version_2_loads():
    checkpoint.verify(VERSION_2)
    assert_same(checkpoint.load(VERSION_2), contents())
    assert checkpoint.metadata(VERSION_2)["params.head"].chunks == grid((32, 20), (16, 20))


def test_a_run_of_version_2_loads():
    manager = checkpoint.Manager(RUN_2)
    assert (manager.steps(), manager.best_step(), manager.metrics(2)) == (
        [1, 2],
        1,
        {"score": 0.25},
    )
    for step in "12":
        checkpoint.verify(RUN_2 / step)
    assert_same(manager.load(step=1), contents())
    w = np.arange(2048, dtype=np.float32).reshape(4, 512)
    data = {rank: {"position": rank, "order": np.arange(3) + rank} for rank in range(4)}
    assert_same(manager.load(), {"w": w, "data": data})
    assert checkpoint.metadata(RUN_2 / "2")["data.3.order"].from_torch


def test_version_2_is_what_is_written(path):
    checkpoint.save(path, contents())
    old, new = (json.loads((folder / "fnopt.json").read_text()) for folder in (VERSION_2, path))
    assert (new["version"], new["content"]["entries"]) == (2, old["content"]["entries"])


def test_a_run_may_hold_both_versions(path, cloud):
    url = f"{cloud.new_bucket('gs')}/run"
    shutil.copytree(VERSION_1, path / "1")
    cloud.upload(FROM_BUCKET, f"{url}/1")
    for manager in map(checkpoint.Manager, (path, url)):
        step, tree = manager.resume(None)
        manager.save(step + 1, tree)
        assert manager.steps() == [1, 2]
        assert_same([manager.load(step=1), manager.load()], [contents()] * 2)
