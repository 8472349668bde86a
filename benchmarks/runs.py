"""Resumes a large run into a stacked, fused and sharded model, and writes it back.

python -m benchmarks.runs [--only time|bytes|ranks] [--zero 2|3] [--scale 0.1] [--dir FOLDER]

At scale 1, the state has about 2 GB. It is Trainer's, or with --zero that of 8 DeepSpeed ranks.
`--only ranks` times a ZeRO run of up to 512 ranks, with at most 256 open files.
"""

import importlib
import json
import math
import re
import resource
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import fnopt
from benchmarks.measuring import in_new_process, peak_mib
from benchmarks.options import parser_for
from fnopt import interop
from tests import processes
from tests.interop.large_runs import write_zero

DEVICES, LAYERS = 8, 12
FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up"), "o": ("o",), "down": ("down",)}
SLOTS = "exp_avg", "exp_avg_sq"


def tensor_shapes(width):
    """A Llama's matrices, as (outputs, inputs)."""
    layer = dict.fromkeys("qkvo", (width, width)) | {"down": (width, 3 * width)}
    layer |= dict.fromkeys(("gate", "up"), (3 * width, width))
    return {f"layers.{i}.{name}.weight": s for i in range(LAYERS) for name, s in layer.items()}


def save_run(folder, width, zero):
    if zero:
        write_zero(folder, tensor_shapes(width), 8, zero)
        return
    rng = np.random.default_rng(0)
    weights = {name: rng.random(shape, np.float32) for name, shape in tensor_shapes(width).items()}
    state = {
        i: {"step": np.array(10, "f4"), "exp_avg": x, "exp_avg_sq": x[::-1]}
        for i, x in enumerate(weights.values())
    }
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
    group |= {"params": list(state), "param_names": list(weights)}
    interop.write(folder / "optimizer.pt", {"state": state, "param_groups": [group]})
    interop.write(folder / "model.safetensors", weights)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 10, "max_steps": 20}))


def abstract_params(width):
    """Each is split along its largest axis: the outputs, or for `o` and `down` the inputs."""
    mesh, shapes, like = jax.make_mesh((DEVICES,), ("x",)), tensor_shapes(width), {}
    for name, parts in FUSED.items():
        outputs, inputs = zip(*(shapes[f"layers.0.{part}.weight"] for part in parts), strict=True)
        spec = jax.P(None, None, "x") if len(parts) > 1 else jax.P(None, "x")
        like[f"layers.{name}.kernel"] = jax.ShapeDtypeStruct(
            (LAYERS, inputs[0], sum(outputs)), "f4", sharding=jax.NamedSharding(mesh, spec)
        )
    return like


def param_map(run, like):
    fuse = {f"*.{n}.weight": [f"*.{p}.weight" for p in ps] for n, ps in FUSED.items() if ps[1:]}
    options = {"layouts": {"*": "linear"}, "fuse": fuse, "stack": {"layers.{i}.*": "layers.*"}}
    return interop.ParamMap(run.weights, like, **options)


def resume(folder, like):
    run = interop.read_run(folder)
    return run.resume(like, mapping=param_map(run, like), max_grad_norm=None, lr=1e-3)


def by_hand(folder, like):
    """What it takes with PyTorch's loaders, given the order of the ids."""
    import safetensors.torch
    import torch

    def joined(tensors):
        def stack(parts):
            layers = ([tensors[f"layers.{i}.{p}.weight"] for p in parts] for i in range(LAYERS))
            return torch.stack([torch.cat(layer).T for layer in layers]).numpy()

        pairs = zip(like.items(), FUSED.values(), strict=True)
        return {name: jax.device_put(stack(parts), x.sharding) for (name, x), parts in pairs}

    saved = torch.load(folder / "optimizer.pt")
    entries = dict(
        zip(saved["param_groups"][0]["param_names"], saved["state"].values(), strict=True)
    )
    moments = [joined({name: entry[slot] for name, entry in entries.items()}) for slot in SLOTS]
    return joined(safetensors.torch.load_file(folder / "model.safetensors")), moments


def measured(function, *args):
    start = time.perf_counter()
    peak, result = peak_mib(function, *args)
    return time.perf_counter() - start, peak, result


def one_process(folder, width, name):
    """For each action, the seconds and the peak MiB beyond the state that it leaves on devices."""
    jax.config.update("jax_num_cpu_devices", DEVICES)
    like = abstract_params(width)
    fnopt.adamw(), interop.read_run  # The imports are not measured.
    if name == "by hand":
        import safetensors.torch  # noqa: F401
    seconds, peak, result = measured(by_hand if name == "by hand" else resume, folder, like)
    found = {name: (seconds, peak - 3 * sum(map(mib, like.values())))}
    if name == "resume" and not is_zero(folder):
        run, back = interop.read_run(folder), folder.with_name("back")
        arguments = {"mapping": param_map(run, like), "overwrite": True}
        found["write"] = measured(lambda: run.write(back, *result, **arguments))[:2]
    return found


def mib_read(folder, width):
    def read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1]) / 2**20

    like, _ = abstract_params(width), interop.read_run
    before = read()
    resume(folder, like)
    return read() - before


def is_zero(folder):
    return (folder / "latest").exists()


def mib(array):
    return math.prod(array.shape) * 4 / 2**20


def time_and_memory(folder, width, repeats):
    rows = {}
    for name in ("resume", "by hand")[: 2 - is_zero(folder)] * repeats:
        for action, row in in_new_process(one_process, folder, width, name).items():
            rows.setdefault(action, []).append(row)
    print(f"  Median of {repeats}: seconds, and peak MiB besides the state itself")
    for action, own in rows.items():
        seconds, peak = map(statistics.median, zip(*own, strict=True))
        print(f"    {action:12}{seconds:8.2f}{peak:8.0f}")


def time_by_ranks(scratch, zero):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print(f"Seconds to read and resume a small ZeRO {zero} run, and milliseconds for each rank")
    for ranks in (8, 64, 128, 256, 512):  # The first only warms up.
        shapes = dict(list(tensor_shapes(64).items())[:21])  # Three layers.
        write_zero(folder := Path(scratch, str(ranks)), shapes, ranks, zero)
        start = time.perf_counter()
        interop.read_run(folder).resume(lr=1e-3)
        seconds = time.perf_counter() - start
        if ranks > 8:
            print(f"  {ranks:4} ranks{seconds:8.2f}{1000 * seconds / ranks:8.1f}")


def main():
    parser = parser_for(__doc__, repeats=3, disk=True)
    parser.add_argument("--only", choices=("time", "bytes", "ranks"))
    parser.add_argument("--zero", type=int, choices=(2, 3))
    args = parser.parse_args()
    if args.only == "ranks":
        with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
            time_by_ranks(scratch, args.zero or 3)
        return
    width = DEVICES * max(1, round(1040 * math.sqrt(args.scale) / DEVICES))
    layer = 4 * width**2 / 2**20
    print(f"{3 * 13 * LAYERS * layer:,.0f} MiB of weights and moments on {DEVICES} CPU devices.")
    print(f"The largest parameter has {6 * LAYERS * layer:,.0f} MiB.")
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        in_new_process(save_run, folder := Path(scratch, "run"), width, args.zero)
        if args.only != "bytes":
            time_and_memory(folder, width, args.repeats)
        if args.only != "time":
            # By the module's own name, since the other processes have another `__main__`.
            read = importlib.import_module("benchmarks.runs").mib_read
            shares = processes.run(read, 4, folder, width, devices=DEVICES // 4, timeout=600)
            print("  MiB that each of 4 processes reads:", *(f"{share:,.0f}" for share in shares))


if __name__ == "__main__":
    main()
