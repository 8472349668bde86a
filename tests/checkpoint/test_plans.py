import math
import random

import jax
import numpy as np
import pytest

from fnopt import checkpoint
from fnopt._common.tiling import Grid, from_slices, intersect, tiles, whole
from fnopt.checkpoint.format._store import CELL_BYTES, cell_shape
from tests.checkpoint import simulation
from tests.checkpoint.helpers import grid, sharding
from tests.checkpoint.simulation import abstract, mesh_of


def elements_written(writes):
    return [sum(math.prod(c.sizes) for chunks in w.values() for c in chunks) for w in writes]


def test_replicas_even_out_what_the_shards_leave_uneven():
    tree = {name: np.ones(size) for name, size in {"a": 30, "b": 30, "c": 90}.items()}
    tree["w"] = abstract((120,), mesh_of([0, 0, 0, 1]), "x")
    assert elements_written(simulation.plan([tree] * 2)[1]) == [150, 120]
    assert elements_written(simulation.plan([tree] * 2, lowest_rank=True)[1]) == [240, 30]


@pytest.mark.parametrize("lowest_rank", [False, True])
def test_each_chunk_is_written_once_by_a_rank_that_holds_it(lowest_rank):
    rng = random.Random(0)
    specs = [(), ("x",), (None, "y"), ("z", "x"), (("y", "x"),), (("z", "y"), "x")]
    for _ in range(20):
        mesh = mesh_of(np.reshape([rng.randrange(5) for _ in range(12)], (2, 3, 2)))
        tree = {name: abstract((12, 6), mesh, *rng.choice(specs)) for name in "abc"}
        entries, writes, _ = simulation.plan([tree] * 5, lowest_rank)
        for name, leaf in tree.items():
            holders = {}
            for device, index in leaf.sharding.devices_indices_map(leaf.shape).items():
                holders.setdefault(from_slices(index, leaf.shape), []).append(device.process_index)
            written = [(chunk, rank) for rank in range(5) for chunk in writes[rank][name]]
            assert sorted(chunk for chunk, _ in written) == sorted(holders) == entries[name].chunks
            for chunk, rank in written:
                assert rank == min(holders[chunk]) if lowest_rank else rank in holders[chunk]


def test_a_shard_that_no_tree_has_fails_the_plan():
    w = abstract((8,), mesh_of([0, 1]), "x")
    with pytest.raises(ValueError, match="'w' has a gap: .* only on the processes 1, whose"):
        simulation.plan([{"w": w}, {}])
    _, writes, _ = simulation.plan([{}, {"w": abstract((8,), mesh_of([0, 1]))}])
    assert writes == [{}, {"w": [whole((8,))]}]


def test_the_plan_is_the_union_of_the_trees():
    trees = {"nan": math.nan, "a": {}}, {"nan": float("nan"), "a": {"w": np.ones(2)}}
    entries, writes, _ = simulation.plan(trees)
    assert (set(entries), writes) == ({"nan", "a.w"}, [{}, {"a.w": [whole((2,))]}])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 2),
        (1, True),
        (1, np.ones(1)),
        (np.ones(2), np.ones(3)),
        (np.ones(2), np.zeros(2)),
        (jax.numpy.ones(2), jax.numpy.zeros(2)),
        (abstract((2,), mesh_of([0, 1]), "x"), abstract((2,), mesh_of([1, 0]), "x")),
        ([1], {"k": 1}),
        (1, [1]),
    ],
)
def test_processes_must_agree_on_a_name(first, second):
    with pytest.raises(ValueError, match=r"'x' differs .*between processes"):
        simulation.plan([{"x": first}, {"x": second}])


def test_bytes_are_shared_only_if_every_process_shares_them():
    x = np.ones(2)
    assert simulation.plan([{"a": x, "b": x}] * 2)[0]["b"].same_as == "a"
    entries, writes, _ = simulation.plan([{"a": x, "b": x}, {"a": x, "b": x.copy()}])
    assert (entries["b"].same_as, sum(elements_written(writes))) == (None, 4)


def test_equal_trees_exchange_one_digest_and_others_only_what_differs():
    mesh = mesh_of([0, 1, 2])
    tree = {f"w{i}": abstract((3, 4), mesh, "x") for i in range(100)}
    assert simulation.plan([tree] * 3)[2] == [18]
    sizes = simulation.plan([tree | {f"rng{rank}": rank} for rank in range(3)])[2]
    assert len(sizes) == 2
    assert sizes[1] < 200


def test_a_grid_is_a_sequence_of_its_chunks():
    for shape, tile in [((5, 4), (2, 4)), ((), ()), ((6, 6, 2), (3, 2, 1))]:
        chunks = list(tiles(whole(shape), tile, shape))
        assert (Grid(shape, tile), Grid(shape, tile)[::-2]) == (chunks, chunks[::-2])
    assert list(Grid((0, 2), (0, 2))) == [whole((0, 2))]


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
    chunks = Grid(shape, size)
    cell = cell_shape(checkpoint.ArrayMetadata(shape, np.dtype("float32"), chunks))
    assert CELL_BYTES / 4 <= 4 * math.prod(cell) <= CELL_BYTES
    assert all(intersect(box, c) == box for c in chunks for box in tiles(c, cell, shape))


def test_only_the_per_process_leaves_are_sent():
    def plan(count):
        tree = {f"w{i}": np.ones(1) for i in range(count)}
        return simulation.plan(
            [tree | {"own": checkpoint.PerProcess(np.full(2, r))} for r in range(3)]
        )

    entries, writes, sizes = plan(100)
    assert sizes == plan(1)[2]
    assert [f"own.{rank}" in entries and writes[rank][f"own.{rank}"] for rank in range(3)] == [
        [whole((2,))]
    ] * 3
