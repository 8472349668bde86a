"""Holds the planner to PyTorch's, on generated layouts."""

import math
import random

import pytest

from fnopt._common.tiling import Chunks
from fnopt.checkpoint import ArrayMetadata, validate
from fnopt.checkpoint.format._read import read_items
from fnopt.checkpoint.plan._save import global_plan, writes_by_process
from tests.checkpoint.helpers import random_layout, random_tiling, simulated_plans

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


def our_writes(shapes, holdings, lowest_rank):
    plan = global_plan(simulated_plans(shapes, holdings), lowest_rank=lowest_rank)
    writes = writes_by_process(plan, len(holdings))
    return [{(name, *chunk) for name in w for chunk in w[name]} for w in writes]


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
        saved, wanted = random_tiling(rng, shape, 12), random_tiling(rng, shape, 6)[::2]
        theirs = dcp.planner_helpers.create_read_items_for_chunk_list(
            "w", their_array(shape, saved), list(map(their_chunk, wanted))
        )
        ours = list(read_items(Chunks.of(saved, len(shape)), wanted))
        assert sorted((i.saved.offsets, i.wanted.offsets, *i.region) for i in ours) == sorted(
            (
                i.storage_index.offset,
                i.dest_index.offset,
                tuple(map(sum, zip(i.storage_index.offset, i.storage_offsets, strict=True))),
                i.lengths,
            )
            for i in theirs
        )


def test_same_writes_to_the_lowest_rank_and_a_better_balance():
    rng, heaviest = random.Random(3), {our_writes: 0, their_writes: 0}
    for _ in range(40):
        shapes = {name: (rng.randint(1, 30), rng.randint(1, 30)) for name in "abcde"}
        holdings = [{name: [] for name in shapes} for _ in range(4)]
        for name, shape in shapes.items():
            for chunk in random_tiling(rng, shape, 3):
                for held in rng.sample(holdings, rng.randint(1, 4)):
                    held[name].append(chunk)
        lowest = their_writes(shapes, holdings, True)
        assert our_writes(shapes, holdings, True) == lowest
        for planner in heaviest:
            writes = planner(shapes, holdings, False)
            assert sorted(w for rank in writes for w in rank) == sorted(set().union(*lowest))
            heaviest[planner] += max(sum(math.prod(w[2]) for w in rank) for rank in writes)
    assert heaviest[our_writes] < heaviest[their_writes]
