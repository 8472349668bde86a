"""A step, a save and a load beside those of another version of fnopt, which takes turns with them.

pip install --no-deps --target OTHER git+file://$PWD@COMMIT
python -m benchmarks.against OTHER [--scale 0.1] [--repeats 9] [--dir FOLDER]

Each version has a process of its own. So this module imports fnopt only inside its functions.
"""

import collections
import functools
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import shapes
from benchmarks.measuring import speedup, take_turns, timed
from benchmarks.options import parser_for


def step(_folder, leaves):
    """Returns a function that takes one turn, and gives the seconds by what they measure."""
    import fnopt
    from benchmarks.contenders import random_tree, through_step, transform

    run = transform(through_step, fnopt.adamw(), random_tree(leaves))
    return lambda: {"AdamW's step": take_turns({"step": run}, rounds=1, steps=10)["step"][0]}


def round_trip(folder, leaves):
    """Likewise. A manager makes every check that a plain save or load does, and more."""
    from benchmarks.checkpoint import abstract, random_tree
    from fnopt import checkpoint

    tree, touch = random_tree(leaves.values()), 2 * shapes.float32_bytes(leaves.values())

    def turn():
        manager = checkpoint.Manager(folder / "run")
        saving, _ = timed(manager.save, 1, tree, touch=touch)
        loading, _ = timed(manager.resume, abstract(tree), touch=touch)
        shutil.rmtree(folder / "run")
        os.sync()
        return {"Manager.save": saving, "Manager.resume": loading}

    return turn


def serve(pipe, source, prepare, *args):
    sys.path.insert(0, str(source))
    import fnopt

    assert Path(fnopt.__file__).is_relative_to(source), f"{source} has no fnopt."
    turn = prepare(*args)
    while pipe.recv():
        pipe.send(turn())


def race(sources, repeats, prepare, folder, leaves):
    """Prints each version's median seconds, and this one's over the other's."""
    spawn, pipes = multiprocessing.get_context("spawn"), []
    for source in sources:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(theirs, source, prepare, folder, leaves)).start()
        theirs.close()
        pipes.append(ours)
    seconds = collections.defaultdict(lambda: ([], []))
    for repeat in range(1 + repeats):  # The first turn warms up.
        for version in (repeat % 2, 1 - repeat % 2):
            pipes[version].send(True)
            for name, taken in pipes[version].recv().items():
                seconds[name][version].append(taken)
    for pipe in pipes:
        pipe.send(False)
    for name, ((_, *ours), (_, *theirs)) in seconds.items():
        medians = "".join(f"{statistics.median(times):9.4f}" for times in (ours, theirs))
        size = shapes.describe(leaves.values())
        print(f"{name:16}{size:24}{medians}{speedup(theirs, ours):7.2f}x")


def main():
    parser = parser_for(__doc__, repeats=9, disk=True)
    parser.add_argument("other", type=Path, help="a folder in which the other fnopt is installed")
    args = parser.parse_args()
    sources = Path(__file__).resolve().parents[1], args.other.resolve()
    compare = functools.partial(race, sources, args.repeats)
    print("Seconds of this version and of the other, and the first over the second")
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        for leaves in (shapes.DISTILGPT2, shapes.SMALL_LEAVES):
            compare(step, Path(folder), leaves)
        for sized in (shapes.large_shapes, shapes.small_shapes):
            compare(round_trip, Path(folder), dict(enumerate(sized(args.scale))))


if __name__ == "__main__":
    main()
