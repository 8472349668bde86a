"""Checkpoints of format version 1 must load for good. Never write the stored ones again."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, sharding

VERSION_1 = Path(__file__).parent / "version_1"
FROM_BUCKET = Path(__file__).parent / "version_1_bucket"  # Copied out object by object.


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
