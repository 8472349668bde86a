"""Plain Orbax reads our checkpoints, and we read its."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same, data_files, flip, sharding


@pytest.fixture
def tree():
    w = np.arange(64 * 47, dtype=np.float32).reshape(64, 47)
    return {
        "layers": [{"w": jax.device_put(w, sharding((4, 2), "x"))}, {"w": w.T.copy()}],
        "half": jnp.arange(3, dtype=jnp.bfloat16),
        "scalar": jnp.array(5, jnp.int32),
        "step": 3,
        "rate": 0.5,
        "nothing": None,
    }


def restore_standard(path, *target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, *target)


def restore_pytree(path, target=None):
    args = target and ocp.checkpoint_utils.construct_restore_args(target)
    return ocp.PyTreeCheckpointer().restore(path, target, restore_args=args)


READERS = [ocp.v1.load, restore_standard, restore_pytree]


def kinds_of_array(tree):
    return {type(leaf) for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")}


def test_orbax_restores_ours(path, tree, small_cells):
    tree |= {"tied": tree["layers"][0]["w"], "empty": np.zeros((0, 2)), "note": "hello", "no": {}}
    for name in ("bool", "int4", "float8_e4m3fn", "float8_e8m0fnu", "float16", "complex64"):
        tree[name] = np.array([1, 2, 4]).astype(name)
    checkpoint.save(path, tree)
    assert ocp.v1.is_orbax_checkpoint(path)
    for read in READERS:
        assert_same(loaded := read(path), tree)
        assert kinds_of_array(loaded) == {np.ndarray}


@pytest.mark.parametrize("read", READERS)
def test_orbax_reshards_ours(path, tree, read):
    checkpoint.save(path, tree)
    wanted = sharding((8,), "x")
    like = {
        **tree,
        "layers": [
            {"w": jax.ShapeDtypeStruct((64, 47), "float32", sharding=wanted)},
            tree["layers"][1],
        ],
    }
    loaded = read(path, like)
    assert loaded["layers"][0]["w"].sharding == wanted
    assert_same(loaded, tree)


def test_a_target_alone_gives_the_pytree_checkpointer_only_its_structure(path, tree):
    checkpoint.save(path, tree)
    tree["layers"] = tuple(tree["layers"])
    assert_same(loaded := ocp.PyTreeCheckpointer().restore(path, tree), tree)
    assert kinds_of_array(loaded) == {np.ndarray}


def test_only_the_standard_checkpointer_refuses_a_string_in_its_target(path):
    checkpoint.save(path, {"note": "hello"})
    for read in (ocp.v1.load, restore_pytree):
        assert read(path, {"note": ""}) == {"note": "hello"}
    with pytest.raises(ValueError, match="Unsupported type"):
        restore_standard(path, {"note": ""})


@pytest.mark.parametrize("read", READERS)
def test_orbax_gives_keys_as_their_data(path, read):
    checkpoint.save(path, tree := {"key": jax.random.key(1)})
    for loaded in (read(path), read(path, tree)):
        assert_same(loaded, {"key": jax.random.key_data(tree["key"])})


@pytest.mark.parametrize("target", [None, {"w": np.zeros(2)}])
def test_orbax_managers_list_our_steps_but_cannot_restore_them(path, target):
    checkpoint.Manager(path).save(1, tree := {"w": np.ones(2)})
    with ocp.CheckpointManager(path) as manager:
        assert manager.all_steps() == [1]
        with pytest.raises(ValueError, match="(?i)composite"):
            manager.restore(1, args=target and ocp.args.StandardRestore(target))
    with ocp.v1.training.Checkpointer(path) as checkpointer:
        assert checkpointer.latest.step == 1
        with pytest.raises(ValueError, match="no named checkpointables"):
            checkpointer.load(1, target)
    with pytest.raises(ValueError, match="no named checkpointables"):
        ocp.v1.load_checkpointables(path / "1", target and {"state": target})
    for read in READERS:
        assert_same(read(path / "1", target), tree)


def test_an_nnx_state_is_a_pure_dict_to_orbax(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    saved, like = (nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    checkpoint.save(path, saved)
    assert_same(ocp.v1.load(path, nnx.to_pure_dict(like)), nnx.to_pure_dict(saved))


def test_orbax_checks_our_checksums(path, tree):
    checkpoint.save(path, tree)
    flip(data_files(path)[0], 100)
    with pytest.raises(Exception, match="(?i)crc|digest|checksum"):
        ocp.v1.load(path)


def with_standard_checkpointer(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def with_a_file_per_chunk(path, tree):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(path, tree)


@pytest.mark.parametrize("save", [ocp.v1.save, with_standard_checkpointer, with_a_file_per_chunk])
def test_we_load_orbax(path, tree, save):
    tree["key"] = jax.random.key(1)
    save(path, tree)
    checkpoint.verify(path)
    assert_same(checkpoint.load(path), tree)
    tree["layers"][0]["w"] = jax.device_put(tree["layers"][0]["w"], sharding((8,), "x"))
    assert_same(checkpoint.load(path, tree, strict=True), tree)
    (path / "config.json").write_text("{}")
    checkpoint.save(path, 1, overwrite=True)
    assert {item.name for item in path.iterdir() if item.is_dir()} == {"d"} | {"ocdbt.process_0"}
    assert (path / "config.json").exists()
    assert checkpoint.load(path) == 1


def test_lost_data_of_orbax_is_never_filled_in(path, tree):
    with_a_file_per_chunk(path, tree)
    (path / "layers.1.w" / "0.0").unlink()
    with pytest.raises(ValueError, match="'layers.1.w' cannot be read"):
        checkpoint.load(path)


def test_an_array_in_the_old_msgpack_file_is_not_taken_for_empty(path):
    with_standard_checkpointer(path, {"w": np.ones(2)})
    text = (path / "_METADATA").read_text()
    (path / "_METADATA").write_text(text.replace('deserialize": false', 'deserialize": true'))
    with pytest.raises(ValueError, match="'w' is in Orbax's old msgpack format"):
        checkpoint.load(path)


def test_managers_take_over_from_each_other(path, tree):
    with ocp.CheckpointManager(path) as theirs:
        theirs.save(5, args=ocp.args.StandardSave(tree))
    ours = checkpoint.Manager(path)
    assert ours.latest_step() == 5
    assert_same(ours.load(tree), tree)
    ours.save(6, tree)
    with ocp.CheckpointManager(path) as theirs:
        assert theirs.latest_step() == 6


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_an_item_that_has_lost_its_tree_is_damaged(path, harm):
    checkpoint.Manager(path).save(1, {"w": np.zeros(2)})
    ocp.v1.save_checkpointables(path / "2", {name: {"w": np.ones(2)} for name in "ab"})
    for name in "ba":  # The item that is left must not pass for the whole step either.
        harm(path / "2" / name / "_METADATA")
        with pytest.warns(UserWarning, match=f"Step 2 is damaged.* {name}/_METADATA is missing"):
            assert checkpoint.Manager(path).resume({"w": np.ones(2)})[0] == 1


def test_several_items_must_be_named(path, tree):
    ocp.v1.save_checkpointables(path, {"model": tree, "optimizer": tree})
    with pytest.raises(ValueError, match="Name one of its folders: 'model', 'optimizer'"):
        checkpoint.load(path)
    assert_same(checkpoint.load(path / "model"), tree)


def test_the_best_step_of_orbax_is_never_deleted(path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], best_mode="min")
    with ocp.CheckpointManager(path, options=options) as theirs:
        for step, metrics in {1: {"loss": 0.5}, 2: {"loss": 0.1}, 3: None}.items():
            theirs.save(step, args=ocp.args.StandardSave({"w": np.ones(2)}), metrics=metrics)
    checkpoint.Manager(path, keep=2).save(4, 0)  # It cannot rank the steps that have metrics.
    ours = checkpoint.Manager(path, keep=1, keep_best=1, metric="loss")
    assert ours.steps() == [1, 2, 3, 4]
    ours.save(5, 0, metrics={"loss": 0.3})
    assert (ours.steps(), ours.best_step(), ours.metrics(2)) == ([2, 3, 5], 2, {"loss": 0.1})
