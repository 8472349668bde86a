"""Holds the planner to PyTorch's, on generated layouts."""

import math
import random

import pytest

from fnopt._common.tiling import Grid, from_slices
from fnopt.checkpoint import ArrayMetadata, validate
from fnopt.checkpoint.format._read import copies_by_cell
from tests.checkpoint import simulation
from tests.checkpoint.helpers import random_layout, random_tiling

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

PROPERTIES = dcp.metadata.TensorProperties(torch.float32)


def their_chunk(chunk):
    return dcp.ChunkStorageMetadata(*map(torch.Size, chunk))


def their_array(shape, chunks):
    return dcp.TensorStorageMetadata(PROPERTIES, torch.Size(shape), list(map(their_chunk, chunks)))


def their_writes(shapes, holdings, lowest_rank):
    def item(name, chunk):
        data = dcp.planner.TensorWriteData(their_chunk(chunk), PROPERTIES, torch.Size(shapes[name]))
        index = dcp.metadata.MetadataIndex(name, chunk.offsets)
        return dcp.WriteItem(index, dcp.planner.WriteItemType.SHARD, tensor_data=data)

    plans = [dcp.SavePlan([item(n, c) for n in held for c in held[n]]) for held in holdings]
    planner = dcp.DefaultSavePlanner(
        flatten_state_dict=False, dedup_save_to_lowest_rank=lowest_rank
    )
    return [
        {(i.index.fqn, i.tensor_data.chunk.offsets, i.tensor_data.chunk.sizes) for i in plan.items}
        for plan in planner.create_global_plan(plans)[0]
    ]


def test_same_verdicts():
    rng, verdicts = random.Random(1), set()
    for _ in range(300):
        shape, chunks = random_layout(rng)
        # PyTorch checks coverage only where there are several ranks.
        theirs = dcp.default_planner._validate_global_plan(
            [dcp.SavePlan([])] * 2, dcp.Metadata({"w": their_array(shape, chunks)})
        )
        ours = {"w": ArrayMetadata(shape, "float32", chunks)}
        if theirs:
            with pytest.raises(ValueError, match="'w' has"):
                validate(ours)
        else:
            validate(ours)
        verdicts.add(bool(theirs))
    assert verdicts == {True, False}


def test_same_reads():
    rng = random.Random(2)
    for _ in range(200):
        shape = tuple(rng.randint(1, 20) for _ in range(rng.randint(1, 3)))
        cell, wanted = tuple(rng.randint(3, 9) for _ in shape), random_tiling(rng, shape, 6)[::2]
        saved = Grid(shape, cell)
        theirs = dcp.planner_helpers.create_read_items_for_chunk_list(
            "w", their_array(shape, saved), list(map(their_chunk, wanted))
        )
        ours = [
            (box.offsets, copy.wanted.offsets, *from_slices(copy.source[:-1], box.sizes))
            for box, copies in copies_by_cell(shape, cell, wanted).items()
            for copy in copies
        ]
        assert sorted(ours) == sorted(
            (i.storage_index.offset, i.dest_index.offset, i.storage_offsets, i.lengths)
            for i in theirs
        )


def test_same_writes_to_the_lowest_rank_and_a_better_balance():
    def our_writes(lowest_rank):
        _, writes, _ = simulation.plan([tree] * 4, lowest_rank)
        return [{(name, *chunk) for name in w for chunk in w[name]} for w in writes]

    def heaviest(writes):
        return max(sum(math.prod(sizes) for _, _, sizes in rank) for rank in writes)

    rng, ours, theirs = random.Random(3), 0, 0
    for _ in range(20):
        mesh = simulation.mesh_of(
            [[0, 1], [2, 3]] if rng.random() < 0.5 else [[0, 1, 2], [0, 3, 3]]
        )
        shapes = {name: (2 * rng.randint(1, 15), rng.randint(1, 30)) for name in "abcde"}
        tree = {n: simulation.abstract(s, mesh, rng.choice([None, "x"])) for n, s in shapes.items()}
        holdings = [{name: set() for name in shapes} for _ in range(4)]
        for name, leaf in tree.items():
            for device, index in leaf.sharding.devices_indices_map(leaf.shape).items():
                holdings[device.process_index][name].add(from_slices(index, leaf.shape))
        assert our_writes(True) == their_writes(shapes, holdings, True)
        ours += heaviest(our_writes(False))
        theirs += heaviest(their_writes(shapes, holdings, False))
    assert ours < theirs
