import math
import random

import jax
import numpy as np
import pytest

from fnopt import checkpoint
from fnopt._common.tiling import intersect, tiles, whole
from fnopt.checkpoint import Chunk
from fnopt.checkpoint.distributed._messages import PlanMessages
from fnopt.checkpoint.format._cells import CELL_BYTES, cell_shape
from fnopt.checkpoint.plan._save import describe, global_plan, local_plan, writes_by_process
from tests.checkpoint.helpers import grid, sharding, simulated_plans


def plan_of(tree, process=0):
    return local_plan(describe(tree, checkpoint.SavePlanner().transform), process)


def merged(*trees):
    return global_plan([plan_of(tree) for tree in trees], lowest_rank=False)


def elements_written(plan, ranks):
    writes = writes_by_process(plan, ranks)
    return [sum(math.prod(c.sizes) for chunks in w.values() for c in chunks) for w in writes]


def test_replicas_even_out_what_the_shards_leave_uneven():
    shapes = {"a": (30,), "b": (30,), "c": (60,), "own": (120,)}
    shared = {name: [whole(shapes[name])] for name in "abc"}
    plans = simulated_plans(shapes, [{**shared, "own": [whole((120,))]}, shared])
    assert elements_written(global_plan(plans, lowest_rank=False), 2) == [120, 120]
    assert elements_written(global_plan(plans, lowest_rank=True), 2) == [240, 0]


@pytest.mark.parametrize("lowest_rank", [False, True])
def test_each_chunk_is_written_once_by_a_rank_that_holds_it(lowest_rank):
    rng, chunks = random.Random(0), grid((12, 6), (3, 2))
    for _ in range(50):
        holders = {chunk: rng.sample(range(5), rng.randint(1, 5)) for chunk in chunks}
        holdings = [{"w": [c for c in chunks if rank in holders[c]]} for rank in range(5)]
        plan = global_plan(simulated_plans({"w": (12, 6)}, holdings), lowest_rank=lowest_rank)
        writes = [(c, r) for r, w in enumerate(writes_by_process(plan, 5)) for c in w.get("w", [])]
        assert sorted(chunk for chunk, _ in writes) == chunks
        assert all(r == min(holders[c]) if lowest_rank else r in holders[c] for c, r in writes)


def test_a_missing_shard_fails_the_plan():
    plans = simulated_plans({"w": (8,)}, [{"w": [Chunk((0,), (4,))]}])
    with pytest.raises(ValueError, match=r"'w' has a gap: no chunk covers \[4:8\]"):
        global_plan(plans, lowest_rank=False)


def test_a_process_outside_the_mesh_holds_nothing():
    tree = {"w": jax.device_put(np.ones(8), sharding((2,), "x"))}
    assert len(plan_of(tree, process=0).chunks["w"]) == 2
    assert len(plan_of(tree, process=1).chunks["w"]) == 0


def test_the_plan_is_the_union_of_the_trees():
    plan = merged({"nan": math.nan, "a": {}}, {"nan": float("nan"), "a": {"w": np.ones(2)}})
    assert set(plan.entries) == {"nan", "a.w"}
    assert plan.writers["a.w"].tolist() == [1]


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, 2), (1, True), (1, np.ones(1)), (np.ones(2), np.ones(3)), ([1], {"k": 1}), (1, [1])],
)
def test_processes_must_agree_on_a_name(first, second):
    with pytest.raises(ValueError, match=r"'x' differs .*between processes"):
        merged({"x": first}, {"x": second})


def test_bytes_are_shared_only_if_every_process_shares_them():
    x = np.ones(2)
    assert merged({"a": x, "b": x}, {"a": x, "b": x}).entries["b"].same_as == "a"
    assert merged({"a": x, "b": x}, {"a": x, "b": x.copy()}).entries["b"].same_as is None


def test_unchanged_parts_travel_as_digests():
    sender, receiver = PlanMessages(), PlanMessages()

    def send(step, confirm=True):
        plan = plan_of({"step": step, "w": np.ones((2, 3))})
        message = sender.pack(plan)
        assert receiver.unpack([message]) == [plan]
        if confirm:
            sender.confirm()
        return [part[0] not in "[{" for part in message]

    assert send(1) == [False, False, False]
    assert send(2, confirm=False) == [True, False, True]
    assert send(2) == [False, False, False]


def test_metadata_without_writing_is_that_of_the_checkpoint(path):
    w = jax.device_put(np.ones((8, 4)), sharding((4, 2), "x"))
    tree = {"w": w, "step": 3, "key": jax.random.key(0)}
    checkpoint.save(path, tree)
    abstract = {
        "w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding),
        "step": 3,
        "key": jax.eval_shape(jax.random.key, 0),
    }
    planned = checkpoint.SavePlanner().metadata(abstract)
    assert planned == checkpoint.metadata(path)
    assert planned["w"].chunks == grid((8, 4), (2, 4))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((10**9,), (10**9,)),
        ((50257, 768), (50257, 768)),
        ((2 * 50257, 768), (50257, 768)),
        ((2 * 10007, 4096), (10007, 1024)),
        ((2, 3, 10**7), (1, 3, 10**7)),
    ],
)
def test_cells_are_near_their_size_and_within_one_chunk(shape, size):
    chunks = grid(shape, size)
    cell = cell_shape(checkpoint.ArrayMetadata(shape, np.dtype("float32"), chunks))
    assert CELL_BYTES / 4 <= 4 * math.prod(cell) <= CELL_BYTES
    assert all(intersect(box, c) == box for c in chunks for box in tiles(c, cell, shape))
