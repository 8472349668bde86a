"""Plain Orbax reads our checkpoints, and we read its."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from fnopt.checkpoint import orbax
from tests import processes
from tests.checkpoint.helpers import assert_same, data_files, flip, sharding, spread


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
def test_orbax_managers_restore_our_steps_and_see_their_metrics(path, target):
    checkpoint.Manager(path).save(1, tree := {"w": np.ones(2)}, metrics={"loss": 0.5})
    with ocp.CheckpointManager(path) as manager:
        args = target and ocp.args.Composite(state=ocp.args.StandardRestore(target))
        assert_same(manager.restore(1, args=args)["state"], tree)
        assert (manager.all_steps(), manager.metrics(1)) == ([1], {"loss": 0.5})
    with ocp.v1.training.Checkpointer(path) as checkpointer:
        assert (checkpointer.latest.step, checkpointer.latest.metrics) == (1, {"loss": 0.5})
        assert_same(checkpointer.load(1, target), tree)
    assert_same(
        ocp.v1.load_checkpointables(path / "1", target and {"state": target})["state"], tree
    )
    assert_same(ocp.v1.load(path / "1", target), tree)
    for read in (restore_standard, restore_pytree):
        assert_same(read(path / "1/state", target), tree)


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


@pytest.mark.parametrize("item", ["params", "config"])
def test_a_step_that_has_lost_a_whole_item_is_damaged(path, item):
    items = {"params": ocp.args.StandardSave({"w": np.ones(2)}), "config": ocp.args.JsonSave({})}
    with ocp.CheckpointManager(path) as theirs:
        theirs.save(1, args=ocp.args.Composite(**items, kept=ocp.args.JsonSave({"a": 1})))
    shutil.rmtree(path / "1" / item)
    for _ in ("without its folder", "with an empty one"):
        with pytest.raises(ValueError, match=f"Its item '{item}' is missing"):
            checkpoint.verify(path / "1")
        with pytest.raises(ValueError, match="all are damaged"):
            checkpoint.Manager(path).resume(None)
        (path / "1" / item).mkdir(exist_ok=True)


def test_an_item_that_was_named_and_never_saved_is_no_damage(path):
    handlers = {"a": ocp.JsonCheckpointHandler(), "b": ocp.JsonCheckpointHandler()}
    with ocp.CheckpointManager(path, item_handlers=handlers) as theirs:
        theirs.save(1, args=ocp.args.Composite(a=ocp.args.JsonSave({"x": 1})))
    assert checkpoint.load(path / "1") == {"a": {"x": 1}}


def test_several_items_are_a_dict_by_item(path, tree):
    items = {"model": tree, "optimizer": {"w": np.ones(2)}}
    ocp.v1.save_checkpointables(path, items)
    assert_same(checkpoint.load(path), items)
    assert_same(checkpoint.load(path / "model"), tree)


def test_we_carry_on_a_run_of_orbax_with_several_items(path, tree):
    config = {"rate": 0.5, "sizes": [1, 2], "name": None}
    items = {"params": ocp.args.StandardSave(tree), "config": ocp.args.JsonSave(config)}
    with ocp.CheckpointManager(path) as theirs:
        theirs.save(
            1, args=ocp.args.Composite(**items, key=ocp.args.JaxRandomKeySave(jax.random.key(0)))
        )
        theirs.save(2, args=ocp.args.Composite(**items))
    ours = checkpoint.Manager(path, keep=1)
    step, state = ours.resume({"params": tree, "config": {}})
    assert_same((step, state), (2, {"params": tree, "config": config}))
    ours.save(3, state)
    assert ours.steps() == [1, 3]  # fnopt cannot read the key, and so never deletes that step.
    ours.rewind(1)
    with pytest.raises(ValueError, match="It has 'key', which fnopt cannot read.*strict=False"):
        ours.resume(state)


def within_orbax(path, in_background):
    """Saves under Orbax's manager, and restores onto another mesh. It runs on every process."""
    x = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
    rank = checkpoint.PerProcess(jax.process_index())
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=in_background)
    with ocp.CheckpointManager(path, options=options) as manager:
        for step in (1, 2):
            w = spread(x + step, "x")
            items = {
                "state": orbax.Save({"w": w, "rank": rank}),
                "half": orbax.Save({"w": w}, planner=Halve()),
                "config": ocp.args.JsonSave({"a": step}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
            w.delete()
    like = {"w": spread(0 * x, None, "x"), "rank": checkpoint.PerProcess(-1)}
    with ocp.CheckpointManager(path) as manager:
        items = {"state": orbax.Restore(like), "half": orbax.Restore({"w": x}, cast=True)}
        found = manager.restore(2, args=ocp.args.Composite(**items, config=ocp.args.JsonRestore()))
        assert (manager.all_steps(), found["config"]) == ([2], {"a": 2})
    assert (found["state"]["w"].sharding, found["state"]["rank"].value) == (
        like["w"].sharding,
        rank.value,
    )
    for shard in found["state"]["w"].addressable_shards:
        assert_same(np.asarray(shard.data), (x + 2)[shard.index])
    assert_same(found["half"], {"w": (x + 2).astype(np.float16).astype(np.float32)})
    return x + 2


class Halve(checkpoint.SavePlanner):
    def transform(self, name, value):
        return value.astype(np.float16)


def within_orbax_both_ways(path):
    within_orbax(path / "False", in_background=False)
    return within_orbax(path / "True", in_background=True)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_our_items_under_the_manager_of_orbax(path, count):
    path.mkdir()
    [x, *_] = (
        processes.run(within_orbax_both_ways, 2, path)
        if count > 1
        else [within_orbax_both_ways(path)]
    )
    checkpoint.verify(path / "True/2/state")
    checkpoint.verify(path / "True/2")
    assert_same(checkpoint.Manager(path / "True").load()["state"]["w"], x)
    with ocp.CheckpointManager(path / "True") as manager:
        found = manager.restore(2, args=ocp.args.Composite(state=ocp.args.StandardRestore()))
    assert_same(found["state"]["w"], x)


def test_restore_drops_a_saved_leaf_only_on_request(path):
    with ocp.CheckpointManager(path) as manager:
        manager.save(1, args=orbax.Save(tree := {"a": 1, "b": 2}))
        manager.wait_until_finished()
        with pytest.raises(ValueError, match="Unexpected key in checkpoint: b.*strict=False"):
            manager.restore(1, args=orbax.Restore({"a": 0}))
        for options in ({"strict": False}, {"keys": "a"}):
            assert manager.restore(1, args=orbax.Restore({"a": 0}, **options)) == {"a": 1}
        assert manager.restore(1, args=orbax.Restore()) == tree


def test_steps_of_orbax_stay_until_one_of_ours_has_no_nan(path):
    good, bad = {"w": np.ones(2)}, {"w": np.full(2, np.nan)}
    with ocp.CheckpointManager(path) as theirs:
        theirs.save(1, args=ocp.args.StandardSave(good))
        theirs.save(2, args=ocp.args.StandardSave(bad))
    ours = checkpoint.Manager(path, keep=1)
    ours.save(3, bad)
    assert ours.steps() == [1, 2, 3]
    ours.save(4, good)
    assert ours.steps() == [4]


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
