"""Reading beside PyTorch's own loaders, and the memory that `fnopt convert` needs.

python -m benchmarks.interop [--only read|convert] [--scale 0.1] [--repeats 5] [--dir FOLDER]
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from fnopt import checkpoint, interop
from fnopt.cli import main as fnopt_main

FORMATS = ("torch", "dcp", "safetensors")


def transformer(scale):
    """About 1 GB at scale 1, in 230 arrays."""
    width = 1024
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer += [(3 * width,), (4 * width,), *[(width,)] * 6]
    embeddings = [(max(1, round(9000 * scale)), width), (1024, width)]
    return embeddings + layer * round(19 * scale)


def small_arrays(scale):
    return [(1024,)] * max(1, round(5000 * scale))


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
    return {format: {"interop.read": interop.read, **peers[format]} for format in FORMATS}


def timed(load, path):
    """Seconds to load and then visit every element, since a map reads nothing until touched."""
    start = time.perf_counter()
    arrays = load(path)
    digest = sum(
        int(np.bitwise_xor.reduce(np.asarray(x).view("u4"), None)) for x in arrays.values()
    )
    return time.perf_counter() - start, digest


def read_speed(shapes, folder, repeats):
    print(f"  Seconds to read and touch, from the page cache: median of {repeats}, and its ratio")
    for format, peers in loaders(shapes).items():
        times, digests = {name: [] for name in peers}, set()
        for _ in range(1 + repeats):  # The first round warms the cache.
            for name, load in peers.items():
                seconds, digest = timed(load, folder / format)
                times[name].append(seconds)
                digests.add(digest)
        assert len(digests) == 1, "The readers disagree."
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        for name, median in medians.items():
            print(f"    {format:13}{name:30}{median:8.3f}{median / medians['interop.read']:8.2f}x")


def status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def conversion_mib(source, destination, format):
    """Linux's high-water mark, which counts mapped pages too, above that of the imports."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    with contextlib.redirect_stdout(io.StringIO()):
        code = fnopt_main(["convert", str(source), str(destination), "--format", format])
    assert code == 0
    return before, status_mib("VmHWM") - before


def conversion_memory(shapes, folder):
    largest = max(map(np.prod, shapes)) * 4 / 2**20
    print(f"  MiB after imports, and the peak above that. The largest array is {largest:.0f} MiB")
    routes = [(f, "fnopt") for f in FORMATS] + [("fnopt", f) for f in FORMATS] + [("dcp", "torch")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for source, target in routes:
            base, peak = pool.apply(conversion_mib, (folder / source, folder / "out/new", target))
            shutil.rmtree(folder / "out")
            print(f"    {source + ' to ' + target:43}{base:8.0f}{peak:8.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=("read", "convert"))
    parser.add_argument("--scale", type=float, default=1.0, help="1 is about 1 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dir", help="a folder on the disk to use")
    args = parser.parse_args()
    for shapes in (transformer(args.scale), small_arrays(args.scale)):
        print(f"{len(shapes):,} arrays, {sum(map(np.prod, shapes)) * 4 / 1e6:,.0f} MB")
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            save_with_pytorch(shapes, Path(folder))
            if args.only != "convert":
                read_speed(shapes, Path(folder), args.repeats)
            if args.only != "read":
                conversion_memory(shapes, Path(folder))


if __name__ == "__main__":
    main()
