"""What a checkpoint costs one process of a large job. The other processes are simulated.

python -m benchmarks.scale [SECTION ...] [--processes 16384] [--arrays 1000] [--dir FOLDER]
"""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import replicas
from benchmarks.measuring import in_new_process, peak_mib
from benchmarks.options import parse_sections, parser_for
from fnopt import checkpoint
from fnopt._common.tiling import Grid
from fnopt._storage import locate
from fnopt.checkpoint import _load, format, shards
from fnopt.checkpoint.format import _index, _store
from fnopt.checkpoint.load_plan import LoadPlan
from fnopt.checkpoint.save_plan import SavePlan
from tests import processes
from tests.checkpoint import simulation

DEVICES = 4  # Of each process.


def model(count, arrays):
    """Abstract arrays with one shard on each device. No two have the same shape."""
    mesh = simulation.mesh_of(np.arange(count).repeat(DEVICES).reshape(count, DEVICES))
    return {
        f"array{i:04}": simulation.abstract((count, DEVICES * (i + 1)), mesh, "x", "y")
        for i in range(arrays)
    }


def _plan_as(rank, count, arrays):
    tree, sizes = model(count, arrays), []

    def together(work, decide):
        report = json.dumps({"result": work()})
        decision = decide([json.loads(report)["result"] for _ in range(1 if rank else count)])
        sizes.append(len(report) + len(json.dumps({"result": decision})))
        return decision

    def plan():
        save = SavePlan(tree, checkpoint.SavePlanner())
        save.merge(together)
        assert sum(map(len, save.writes().values())) == DEVICES * arrays
        if rank == 0:
            format.SpreadMerge.range_starts(save.entries, count)
            return len(format.Description(save.entries).finish(locate("."), b"", {})["fnopt.json"])
        return 0

    with simulation.as_process(rank, count):
        start = time.process_time()
        peak, manifest = peak_mib(plan)
        return time.process_time() - start, peak, sum(sizes), manifest


def planning(_, args):
    """A first save, with every cache empty. The requests to the coordinator are left out."""
    print(f"Planning a save of {args.arrays:,} arrays on {args.processes:,} processes")
    for rank in (0, args.processes - 1):
        seconds, peak, sent, manifest = in_new_process(_plan_as, rank, args.processes, args.arrays)
        text = f"{seconds:.2f} s of CPU, {peak:.0f} MiB, {sent} bytes to and from each process"
        print(f"  process {rank}: {text}", *[f"and a manifest of {manifest:,} bytes"][: not rank])


@contextlib.contextmanager
def _stage(label, factor=1):
    start, cpu = time.perf_counter(), time.process_time()
    yield
    seconds = factor * (time.perf_counter() - start), factor * (time.process_time() - cpu)
    print(f"  {label:64}{seconds[0]:8.2f}{seconds[1]:8.2f}")


def merging(folder, args):
    """All that process 0, which has the most to do, does with the index in a save and a resume.

    Only what it reads is written: its group's indexes, and the other groups' keys in its range.
    Each cell holds 8 bytes, so the times leave out the data.
    """
    count, tree = args.processes, model(args.processes, args.arrays)
    with simulation.as_process(0, count):
        entries = SavePlan(tree, checkpoint.SavePlanner()).entries
    with mock.patch.object(_index, "SPREAD_KEYS", 0):
        starts = format.SpreadMerge.range_starts(entries, count)
    first_range = [name for name in tree if name < starts[1]]
    leaders = _index._leaders(count)

    def write(at, process, names, rows):
        cells = (f"{name}/c/{i}/{j}" for name in names for i in rows for j in range(DEVICES))
        return _store.write(at, process, ((key, bytes(8)) for key in cells), [])

    print(f"Seconds, and of CPU, on process 0 of {count:,}, with {args.arrays:,} arrays")
    inline = mock.patch.object(_store, "INLINE_BYTES", 0)
    with inline, locate(folder / "step").stage(format.CHECKPOINT, overwrite=False) as draft:
        at = locate(draft.path)
        merges = {
            p: format.SpreadMerge(at, p, count, starts) for p in {*leaders, *range(leaders.step)}
        }
        with _stage("Index its own cells"):
            merges[0].offer(write(at, 0, tree, [0]))
        for process in range(1, leaders.step):
            merges[process].offer(write(at, process, tree, [process]))
        roots = {}
        for process, start in zip(leaders[1:], [*starts[1:], *[None] * len(leaders)], strict=False):
            rows = range(process, count)[: leaders.step]
            parts = [(at / _index._part(process), write(at, process, first_range, rows))]
            merges[process].offer(_index._merged(at, parts, "d/", 2**16), 1)
            if start:
                parts = [(at / _index._part(process), write(at, process, [start], [0]))]
                roots[process] = _index._merged(at, parts, "d/", 2**16)
        for process in range(count):
            (draft.path / _index._part(process)).mkdir(exist_ok=True)
        with _stage(f"Merge the indexes of its group of {leaders.step}"):
            merges[0].merge_group()
        with _stage(f"Merge its range of keys from {len(leaders)} groups"):
            roots[0] = merges[0].merge_range()
        with _stage("Join the ranges, and delete the groups' indexes"):
            root = merges[0].join(roots)
        with _stage("Write the manifest, sync and rename"):
            draft.publish(format.Description(entries).finish(at, root, {}))

    with simulation.as_process(0, count):
        with _stage("Resume: open the step, and plan the load"):
            source = format.open_source(locate(folder / "step"))
            plan = LoadPlan(source.entries, tree)
            assert not _load._worth_sharing(source, plan)
            wanted = {n: shards.wanted_chunks(x.sharding, x.shape) for n, x in tree.items()}
        with _stage(
            f"Resume: find its cells, from {len(first_range)} arrays", len(tree) / len(first_range)
        ):
            keys = [
                _store.cell_key(n, box, source.cells[n]) for n in first_range for box in wanted[n]
            ]
            assert all(
                read.result().value for read in [source._database.keys.read(key) for key in keys]
            )
    keys = sum(len(Grid(x.shape, source.cells[name])) for name, x in tree.items())
    print(f"  The whole index would have {keys:,} keys.")


def resuming(folder, _):
    print("Bytes that four real processes read from files in `resume`, as a multiple of the data")
    results = processes.run(replicas.bytes_read, 4, folder, devices=1, timeout=900)
    for saved, wanted in results[0]:
        print(f"  {saved:9} as {wanted:9}{sum(result[saved, wanted] for result in results):6.2f}")


def month(*_):
    print("A month of `Preemption`, with a save by the clock every ten minutes, on two processes")
    results = processes.run(replicas.month, 2, devices=1, timeout=900)
    for rank, (growth, keys, _) in enumerate(results):
        print(f"  process {rank} grew by {growth:.1f} MiB, and saw {keys} keys in the coordinator")
    print(f"  A signal to both took {sum(posts for *_, posts in results)} messages.")


def main():
    parser = parser_for(__doc__, disk=True)
    parser.add_argument("--processes", type=int, default=16384)
    parser.add_argument("--arrays", type=int, default=1000)
    sections, args = parse_sections(parser, planning, merging, resuming, month)
    for section in sections:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            section(Path(folder).resolve(), args)


if __name__ == "__main__":
    main()
