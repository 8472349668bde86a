"""Checkpoints beside Orbax's defaults, PyTorch DCP and a raw file, all synced to disk.

python -m benchmarks.checkpoint [SECTION ...] [--scale 0.1] [--repeats 5] [--dir FOLDER]
"""

import functools
import itertools
import os
import shutil
import statistics
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

from benchmarks.measuring import in_new_process, peak_mib, print_round_trips, round_trips, timed
from benchmarks.options import parse_sections, parser_for
from benchmarks.shapes import describe, float32_bytes, large_shapes, single_shape, small_shapes
from fnopt import checkpoint


def random_tree(shapes):
    """Random values, as zeros would flatter a peer that compresses."""
    rng = np.random.default_rng(0)
    arrays = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return jax.block_until_ready({f"array{i}": jax.device_put(x) for i, x in enumerate(arrays)})


def abstract(tree):
    return {n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in tree.items()}


def fnopt_peer(tree):
    like = abstract(tree)
    return lambda path: checkpoint.save(path, tree), lambda path: checkpoint.load(path, like)


def orbax_peer(tree):
    import orbax.checkpoint as ocp

    like = abstract(tree)
    return lambda path: ocp.v1.save(path, tree), lambda path: ocp.v1.load(path, like)


def dcp_peer(tree):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    tensors = {name: torch.from_numpy(np.array(x)) for name, x in tree.items()}

    def save(path):
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path, sync_files=True), no_dist=True)

    def load(path):
        # Into new memory, like the others.
        loaded = {name: torch.empty_like(x) for name, x in tensors.items()}
        dcp.load(loaded, storage_reader=dcp.FileSystemReader(path), no_dist=True)
        return loaded

    return save, load


def raw_peer(tree):
    def save(path):
        path.mkdir()
        with (path / "raw").open("wb") as file:
            file.writelines(np.asarray(x).data for x in tree.values())
            file.flush()
            os.fsync(file.fileno())

    def load(path):
        loaded = {name: np.empty(x.shape, x.dtype) for name, x in tree.items()}
        with (path / "raw").open("rb") as file:
            for x in loaded.values():
                file.readinto(x.data)
        return loaded

    return save, load


PEERS = {"fnopt": fnopt_peer, "Orbax": orbax_peer, "DCP": dcp_peer, "raw file": raw_peer}


def race(tree, names, folder, repeats):
    """The loads find a warm cache."""

    def delete(path):
        shutil.rmtree(path)
        os.sync()

    peers = {name: PEERS[name](tree) for name in names}
    touch = min(2 * sum(x.nbytes for x in tree.values()), 10**10)
    return round_trips(peers, tree, repeats, folder.joinpath, delete, touch)


def compare(shapes, folder, args):
    medians = race(random_tree(shapes), PEERS, folder, args.repeats)
    print(f"{describe(shapes)}: seconds to save and to load, and as multiples of fnopt's")
    print_round_trips(medians, "fnopt")


def large(folder, args):
    compare(large_shapes(args.scale), folder, args)


def small(folder, args):
    compare(small_shapes(args.scale), folder, args)


def scaling(folder, args):
    """Needs memory for twice the largest tree, which is 10 GB at scale 1."""
    print("Seconds to save and to load as the tree grows: fnopt, and then a raw file")
    for shapes_at in (large_shapes, small_shapes):
        for factor in (1, 3, 10):
            shapes = shapes_at(factor * args.scale)
            medians = race(random_tree(shapes), ["fnopt", "raw file"], folder, args.repeats)
            print(f"  {describe(shapes):28}", *(f"{x:7.2f}" for p in medians.values() for x in p))


def memory(folder, args):
    print("Peak MiB beyond the tree itself, to save and to load")
    for shapes_at in (large_shapes, small_shapes, single_shape):
        shapes, path = shapes_at(args.scale), folder / "memory"
        save, load = (in_new_process(extra_mib, shapes, path, saving) for saving in (True, False))
        shutil.rmtree(path)
        print(f"  {describe(shapes):28}{save:8.0f}{load:8.0f}")


def extra_mib(shapes, path, saving):
    make = jax.numpy.ones if saving else jax.ShapeDtypeStruct
    tree = jax.block_until_ready([make(shape, "float32") for shape in shapes])
    jax.devices()
    peak, loaded = peak_mib(checkpoint.save if saving else checkpoint.load, path, tree)
    return peak - sum(x.nbytes for x in loaded or []) / 2**20


def fnopt_saver(folder):
    manager = checkpoint.Manager(folder / "fnopt", keep=1)
    return manager.save_async, manager.wait


def orbax_saver(folder):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    manager = ocp.CheckpointManager(folder / "orbax", options=options)
    return (
        lambda step, tree: manager.save(step, args=ocp.args.StandardSave(tree)),
        manager.wait_until_finished,
    )


# Each gives a function that starts to save a step, and one that waits for it.
SAVERS = {"fnopt": fnopt_saver, "Orbax": orbax_saver}


def stalls(savers, shapes, repeats):
    """What a loop loses: the call and the next donated step, less a step that follows no save.

    Returns the seconds that each saver loses, and those of that plain step. Steps count from 1.
    """
    tree = random_tree(shapes)
    step = jax.jit(lambda tree: jax.tree.map(lambda x: 0.99 * x, tree), donate_argnums=0)
    size = float32_bytes(shapes)
    peers = savers | {"no save": (lambda *_: None, lambda: None)}
    seconds = {name: [] for name in peers}
    for number in range(1, repeats + 2):
        for name, (save, wait) in peers.items():
            taken, tree = timed(
                lambda save, *a: (save(*a), step(a[1]))[1], save, number, tree, touch=size
            )
            wait()
            os.sync()
            seconds[name].append(taken)
    plain = statistics.median(seconds.pop("no save")[1:])
    return {name: statistics.median(own[1:]) - plain for name, own in seconds.items()}, plain


def background(folder, args):
    shapes = large_shapes(args.scale)
    savers = {name: saver(folder) for name, saver in SAVERS.items()}
    lost, plain = stalls(savers, shapes, args.repeats)
    print(f"Seconds lost to a background save of {describe(shapes)}. A step takes {plain:.2f}.")
    for name, own in lost.items():
        print(f"  {name:10}{own:8.2f}{own / lost['fnopt']:8.2f}x")


def replicas(folder, args):
    from benchmarks.replicas import held_mib
    from tests import processes

    print("MiB that a background save of a replicated state holds, and that its process writes")
    for rank, (held, written) in enumerate(
        processes.run(held_mib, 2, folder, args.scale, devices=1)
    ):
        print(f"  process {rank}{held:8.0f}{written:8.0f}{held / written:8.2f}x")


def staging(folder, args):
    peak, size = in_new_process(_peak_of_saves, folder, large_shapes(args.scale))
    print(f"Five background saves in a row held {peak:.0f} MiB, {peak / size:.2f}x one snapshot")


def _peak_of_saves(folder, shapes):
    tree = random_tree(shapes)
    checkpoint.save(folder / "warm-up", 0)

    def save_all():
        saves = [checkpoint.save_async(folder / "same", tree, overwrite=True) for _ in range(5)]
        return [save.result() for save in saves]

    return peak_mib(save_all)[0], float32_bytes(shapes) / 2**20


def kept(folder, args):
    """Every step is a milestone, and is ranked."""
    print("Milliseconds for a manager to save a small tree")
    tree, medians = random_tree([(1024,)] * 10), []
    for count in (3, max(3, round(2000 * args.scale))):
        manager = checkpoint.Manager(folder / str(count), keep_every=1, keep_best=1, metric="loss")
        save = functools.partial(manager.save, tree=tree, metrics={"loss": 0.5})
        save(0)
        for step in range(1, count):
            shutil.copytree(folder / f"{count}/0", folder / f"{count}/{step}")
        os.sync()
        manager.resume(tree)
        first, *later = (timed(save, count + step)[0] for step in range(1 + 3 * args.repeats))
        medians.append(statistics.median(later))
        text = f"{1e3 * medians[-1]:8.1f}{medians[-1] / medians[0]:8.2f}x"
        print(f"  {count:5,} kept steps{text}, and {1e3 * first:.0f} for the first after a restart")


def inside_orbax(folder, args):
    import orbax.checkpoint as ocp

    from fnopt.checkpoint import orbax

    def save(manager, step, item):
        manager.save(step, args=ocp.args.Composite(state=item))
        manager.wait_until_finished()

    print("Seconds for Orbax's manager to save: with orbax.Save, and with its StandardSave")
    options, kinds = (
        ocp.CheckpointManagerOptions(max_to_keep=1),
        (orbax.Save, ocp.args.StandardSave),
    )
    for shapes in (large_shapes(args.scale), small_shapes(args.scale)):
        tree, seconds = random_tree(shapes), {kind: [] for kind in kinds}
        for step, kind in itertools.product(range(args.repeats), kinds):
            with ocp.CheckpointManager(folder / "run", options=options) as manager:
                seconds[kind].append(timed(save, manager, step, kind(tree))[0])
            shutil.rmtree(folder / "run")
            os.sync()
        print(
            f"  {describe(shapes):28}", *(f"{statistics.median(x):7.2f}" for x in seconds.values())
        )


def main():
    parser = parser_for(__doc__, repeats=3, disk=True)
    functions = large, small, memory, scaling, background, replicas, staging, kept, inside_orbax
    sections, args = parse_sections(parser, *functions)
    for section in sections:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            section(Path(folder).resolve(), args)


if __name__ == "__main__":
    main()
