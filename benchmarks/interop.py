"""Reading beside PyTorch's own loaders, and the memory that `fnopt convert` needs.

python -m benchmarks.interop [--only read|convert] [--scale 0.1] [--repeats 5] [--dir FOLDER]
"""

import contextlib
import io
import shutil
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.measuring import in_new_process, peak_mib, timed
from benchmarks.options import parser_for
from benchmarks.shapes import describe, float32_bytes, large_shapes, small_shapes
from fnopt import checkpoint, interop
from fnopt.cli import main as fnopt_main

FORMATS = ("torch", "dcp", "safetensors")


def save_with_pytorch(shapes, folder):
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.manual_seed(0)
    tensors = {f"array{i}": torch.randn(shape) for i, shape in enumerate(shapes)}
    torch.save(tensors, folder / "torch")
    dcp.save(tensors, checkpoint_id=folder / "dcp")
    safetensors.torch.save_file(tensors, folder / "safetensors")
    checkpoint.save(folder / "fnopt", {name: x.numpy() for name, x in tensors.items()})


def loaders(shapes):
    """For each format, fnopt and then its peers."""
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    def dcp_load(path):
        # Into new memory, like the others.
        tensors = {f"array{i}": torch.empty(shape) for i, shape in enumerate(shapes)}
        dcp.load(tensors, checkpoint_id=path)
        return tensors

    peers = {
        "torch": {"torch.load": torch.load, "torch.load, mmap": lambda p: torch.load(p, mmap=True)},
        "dcp": {"dcp.load": dcp_load},
        "safetensors": {"safetensors.torch.load_file": safetensors.torch.load_file},
    }
    ours = {
        "interop.read": interop.read,
        "interop.read, mmap": lambda p: interop.read(p, mmap=True),
    }
    return {format: ours | peers[format] for format in FORMATS}


def digest_of(load, path):
    """Loads, and then visits every element, since a map reads nothing until it is touched."""
    words = (np.asarray(x).view("u4") for x in load(path).values())
    return sum(int(np.bitwise_xor.reduce(x, None)) for x in words)


def read_speed(shapes, folder, repeats):
    print(f"  Seconds to read and touch, from the page cache: median of {repeats}, and its ratio")
    touch = 2 * float32_bytes(shapes)
    for format, peers in loaders(shapes).items():
        times, digests = {name: [] for name in peers}, set()
        for _ in range(1 + repeats):  # The first round warms the cache.
            for name, load in peers.items():
                seconds, digest = timed(digest_of, load, folder / format, touch=touch)
                times[name].append(seconds)
                digests.add(digest)
        assert len(digests) == 1, "The readers disagree."
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        for name, median in medians.items():
            print(f"    {format:13}{name:30}{median:8.3f}{median / medians['interop.read']:8.2f}x")


def conversion_mib(source, destination, format):
    with contextlib.redirect_stdout(io.StringIO()):
        peak, code = peak_mib(fnopt_main, ["convert", source, destination, "--format", format])
    assert code == 0
    return peak


def conversion_memory(shapes, folder):
    largest = max(map(np.prod, shapes)) * 4 / 2**20
    print(f"  Peak MiB above that of the imports. The largest array is {largest:.0f} MiB")
    routes = [(f, "fnopt") for f in FORMATS] + [("fnopt", f) for f in FORMATS] + [("dcp", "torch")]
    for source, target in routes:
        peak = in_new_process(conversion_mib, f"{folder}/{source}", f"{folder}/out/new", target)
        shutil.rmtree(folder / "out")
        print(f"    {source + ' to ' + target:43}{peak:8.0f}")


def main():
    parser = parser_for(__doc__, repeats=5, disk=True)
    parser.add_argument("--only", choices=("read", "convert"))
    args = parser.parse_args()
    for shapes in (large_shapes(args.scale), small_shapes(args.scale)):
        print(describe(shapes))
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            save_with_pytorch(shapes, Path(folder))
            if args.only != "convert":
                read_speed(shapes, Path(folder), args.repeats)
            if args.only != "read":
                conversion_memory(shapes, Path(folder))


if __name__ == "__main__":
    main()
