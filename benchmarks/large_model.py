"""Compiles whole training steps at Llama 3's shapes, without allocating anything.

python -m benchmarks.large_model [8B] [70B] [--tokens 2048]

The devices are simulated on the CPU, which sends float32 and all-reduces where a GPU would
reduce-scatter. `make accelerators` prints the same table for H100s.
"""

import argparse
from functools import partial

import jax
from rich.filesize import decimal

from fnopt import sharding
from fnopt._common.tables import Table
from tests.sharding import transformer
from tests.sharding.transformer import Sizes

# Each model with the number of devices that it is compiled for.
MODELS = {
    "8B": (Sizes(32, 4096, 14336, 32, 8, 128256), 8),
    "70B": (Sizes(80, 8192, 28672, 64, 8, 128256), 64),
}


def least_bytes(sizes, devices):
    """Two all-gathers and one reduce-scatter of the weights, in bfloat16."""
    return 3 * 2 * sizes.parameters() * (devices - 1) / devices


def whole_step(title, sizes, devices, rows, tokens, variants):
    """Prints a row for each variant of the step, and returns their reports."""
    reports, table = {}, []
    for name, options in variants.items():
        step = transformer.compile_step(sizes, devices, rows, tokens, dtype="bfloat16", **options)
        reports[name] = report = sharding.report(step)
        least = least_bytes(sizes, len(devices)) * options.get("microbatches", 1)
        activations = sum(c.sent_bytes for c in report.collectives if not c.has_weight_shape)
        held = step.memory_analysis().argument_size_in_bytes
        in_bytes = map(decimal, (report.sent_bytes, activations, held, report.scratch_bytes))
        scratch = report.scratch_bytes * len(devices) / sizes.parameters()
        table.append((name, *in_bytes, f"{report.sent_bytes / least:.3f}", f"{scratch:.2f}"))
    caption = (
        f"{title}: {sizes.parameters():,} float32 parameters with AdamW, computed in bfloat16, "
        f"{rows} x {tokens} tokens, each of {len(devices)} devices, JAX {jax.__version__}"
    )
    header = "step", "sent", "activations", "held", "scratch", "sent/FSDP's", "scratch/parameter"
    print(Table(caption, header, table).text(), end="\n\n", flush=True)
    return reports


def large_step(name, devices, tokens=2048):
    sizes, count = MODELS[name]
    variants = {"gather": {}, "without gather": {"gathered": False}}
    return whole_step(f"Llama 3 {name}", sizes, devices[:count], count, tokens, variants)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; default: all")
    parser.add_argument("--tokens", type=int, default=2048, help="on each device")
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    for name in args.models or MODELS:
        sizes, count = MODELS[name]
        init = partial(transformer.init, sizes)
        plan = sharding.plan(jax.eval_shape(init), jax.sharding.Mesh(jax.devices()[:count], "data"))
        memory = jax.jit(init, out_shardings=plan.shardings).lower().compile().memory_analysis()
        print(f"{plan}\nThe init needs {decimal(memory.temp_size_in_bytes)} of scratch.\n")
        large_step(name, jax.devices(), args.tokens)


if __name__ == "__main__":
    main()
