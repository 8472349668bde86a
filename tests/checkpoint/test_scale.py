"""What keeps large jobs cheap, on four real processes and on simulated ones."""

import math
import random
import warnings

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from fnopt._common.paths import Level
from fnopt._common.tiling import Grid, slices, tiles, whole
from fnopt._storage import locate
from fnopt.checkpoint import _load, format
from fnopt.checkpoint.format import _index, _store
from fnopt.checkpoint.load_plan import Target
from tests import processes
from tests.checkpoint.helpers import data_files, flip, sharding
from tests.helpers import assert_same_bits

SAVED = {
    "rows as columns": ((64, 256), "float32", ("x",), (None, "x")),
    "rows as replicas": ((64, 200), "bfloat16", (("x", "y"),), ()),
    "replicas as both": ((66, 130), "float32", (), ("y", "x")),
    "half replicated": ((64, 256), "int8", (None, "y"), ("x",)),
    "odd": ((1001,), "bool", (), ()),
    "one cell": ((500,), "float32", (), ()),
    "unchanged": ((64, 64), "float32", (("x", "y"),), (("x", "y"),)),
}


def values(name):
    """Random bits, among which are NaNs with payloads and subnormal numbers."""
    shape, dtype, *_ = SAVED[name]
    raw = np.random.default_rng(0).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    return (
        np.frombuffer(raw, dtype).reshape(shape)
        if dtype != "bool"
        else np.frombuffer(raw, "u1") > 99
    )


def template(mesh, **options):
    return {
        name: jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec), **options)
        )
        for name, (shape, dtype, _, spec) in SAVED.items()
    }


def resumed(manager, like):
    """Returns the step, and the bytes of the cells that this process asked for."""
    sizes, request = [], format.FnoptSource.request

    def spy(source, name, box):
        sizes.append(math.prod(box.sizes) * source.entries[name].dtype.itemsize)
        return request(source, name, box)

    format.FnoptSource.request = spy
    step, tree = manager.resume(like)
    format.FnoptSource.request = request
    for name, array in tree.items():
        assert array.sharding == like[name].sharding
        for shard in array.addressable_shards:
            assert np.asarray(shard.data).tobytes() == values(name)[shard.index].tobytes(), name
    return step, sum(sizes)


def save_and_resume(folder, url):
    _store.CELL_BYTES, _index.SPREAD_KEYS, _index._SPREAD_NODE_BYTES = 2048, 0, 600
    tree = {
        name: jax.make_array_from_callback(shape, sharding((2, 2), *spec), values(name).__getitem__)
        for name, (shape, _, spec, _) in SAVED.items()
    }
    manager, mesh = checkpoint.Manager(folder), sharding((2, 2)).mesh
    for step in (1, 2):
        manager.save(step, tree)
    checkpoint.Manager(url).save(1, tree)
    _, size = resumed(manager, template(mesh))
    with jax.set_mesh(explicit := jax.make_mesh((2, 2), ("x", "y"))):
        resumed(manager, template(explicit, memory_kind="pinned_host"))
    if jax.process_index() == 0:
        flip(data_files(folder / "2", 3)[0], 0)
    with warnings.catch_warnings(action="ignore"):
        return size, resumed(manager, template(mesh))[0]


@pytest.fixture(scope="module")
def job(tmp_path_factory, running_cloud):
    folder, url = tmp_path_factory.mktemp("run"), f"{running_cloud.new_bucket('gs')}/run"
    return folder, processes.run(save_and_resume, 4, folder, url, devices=1, timeout=400), url


def test_a_job_reads_each_byte_about_once(job):
    assert sum(size for size, _ in job[1]) <= 1.1 * sum(values(name).nbytes for name in SAVED)


def test_damage_during_a_shared_read_sends_all_back(job):
    assert [step for _, step in job[1]] == [1] * 4


@pytest.mark.parametrize("storage", ["disk", "bucket"])
def test_an_index_that_several_processes_merged_is_whole(job, storage, cloud, tmp_path):
    step = job[0] / "1" if storage == "disk" else cloud.download(f"{job[2]}/1", tmp_path)
    checkpoint.verify(step)
    assert len(list(step.glob("**/d/*"))) - len(data_files(step)) == 3  # Two ranges, and the root.
    assert not list(step.glob("**/nodes/*"))
    assert_same_bits(ocp.v1.load(step), {name: values(name) for name in SAVED})


def test_a_shared_read_gives_any_sharding_from_any_cells():
    rng = random.Random(0)
    specs = [(), ("x",), (None, "y"), ("y", "x"), (("y", "x"),), (None, None, ("x", "y"))]
    for turn in range(12):
        shape = tuple(8 * rng.randint(1, 9) for _ in range(3))
        cell = tuple(rng.choice([1 + size // 9, 4, 8, size]) for size in shape)
        x = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        target = Target("jax", shape, x.dtype, sharding((2, 4), *rng.choice(specs)))
        layout = _load._SharedRead(target, cell, turn)
        cells = [box for block in layout.places for box in tiles(block, cell, shape)]
        assert sum(math.prod(box.sizes) for box in cells) <= 1.07 * x.size
        array = layout.exchange({box: x[slices(box, whole(shape))] for box in layout.places}, False)
        assert all(np.array_equal(s.data, x[s.index]) for s in array.addressable_shards)


@pytest.mark.parametrize("spec", [(None, None, ("y", "x")), (None, "y"), ("x", None, "y")])
def test_a_shared_read_never_holds_the_whole_array_on_a_device(spec):
    shape, wanted = (34, 4096, 4096), sharding((2, 4), *spec)
    layout = _load._SharedRead(Target("jax", shape, np.dtype("f4"), wanted), (1, 64, 4096), 0)
    stacks = jax.ShapeDtypeStruct(layout._shape, "u4", sharding=layout._sharding)
    shard = wanted.shard_shape(shape)
    memory = (
        _load._to_shards.lower(stacks, layout._sharding, shard, np.dtype("f4"))
        .compile()
        .memory_analysis()
    )
    assert max(memory.argument_size_in_bytes, memory.temp_size_in_bytes / 2) <= 1.1 * 4 * math.prod(
        shard
    )


def test_ranges_of_unequal_heights_join(tmp_path, monkeypatch):
    monkeypatch.setattr(_index, "_SPREAD_NODE_BYTES", 300)
    folder, starts = locate(tmp_path), ["", "b", "c"]
    keys = ["a", *(f"b/{i}" for i in range(200)), *(f"c/{i}" for i in range(20))]
    merges = [format.SpreadMerge(folder, process, 10, starts) for process in range(10)]
    for process, merge in enumerate(merges):
        pairs = [(key, key.encode() * 9) for key in keys[process::9]] if process < 9 else []
        merge.offer(_store.write(folder, process, pairs, []))
    for merge in merges:
        merge.merge_group()
    roots = {p: root for p, merge in enumerate(merges) if (root := merge.merge_range())}
    assert len({_index._top(root)[0] for root in roots.values()}) == 3
    store = _store.Database(folder, merges[0].join(roots)).keys
    assert sorted(store.list().result()) == sorted(key.encode() for key in keys)
    assert all(store[key] == key.encode() * 9 for key in keys)


def test_the_manifest_does_not_grow_with_the_shards():
    def size(shards):
        grid = Grid((2**16, 8), (2**16 // shards, 8))
        array = checkpoint.ArrayMetadata(
            grid.shape, np.dtype("f4"), grid, path=(Level("dict", "w"),)
        )
        return len(format.Description({"w": array}).finish(locate("."), b"", {})["fnopt.json"])

    assert size(2**16) <= size(1) + 4
