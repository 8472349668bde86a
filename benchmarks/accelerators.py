"""Compiles training steps for an H100 and a TPU v5e that need not be there, and reads the programs.

Run it with `make accelerators`, which sets up the compilers and cuts off the network.
"""

import argparse
import importlib.util
import math
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import optax
from jax.experimental import topologies

import fnopt
from benchmarks import large_model
from benchmarks.options import parse_sections
from benchmarks.shapes import transformer_layers
from fnopt._common.tables import Table
from tests.sharding import counted
from tests.sharding.transformer import Sizes

STOCHASTIC = {"state_dtype": "bfloat16", "rounding": "stochastic"}
INT8 = {"state_dtype": "int8", "rounding": "stochastic"}
# The optimizer, its parameters' dtype, and the bytes per parameter of a single pass.
CASES = {
    "optax": (optax.adamw(1e-3), "float32", None),
    "adamw": (fnopt.adamw(), "float32", 28),
    "adam": (fnopt.adam(weight_decay=0.01), "float32", 28),
    "sgd": (fnopt.sgd(momentum=0.9), "float32", 20),
    "adamax": (fnopt.adamax(), "float32", 28),
    "amsgrad": (fnopt.adamw(amsgrad=True), "float32", 36),
    "bf16-moments": (fnopt.adamw(state_dtype="bfloat16", rounding="nearest"), "float32", 20),
    "stochastic": (fnopt.adamw(**STOCHASTIC), "bfloat16", 14),
    "int8": (fnopt.adamw(**INT8), "bfloat16", 10),
    "loss-scale": (fnopt.adamw(), "float32", 28),
    "clip": (fnopt.adamw(max_grad_norm=1.0), "float32", 32),
    "offload": (fnopt.adamw(), "float32", None),
    "offload-int8": (fnopt.adamw(**INT8), "bfloat16", None),
}
OFFLOADED = {"offload": 8, "offload-int8": 2}  # The bytes of a parameter's moments.
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
)
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)", re.MULTILINE
)


class Report(NamedTuple):
    kernels: int
    bytes_per_parameter: float
    scratch_bytes: int
    collectives: int
    compile_seconds: float
    host_bytes: tuple[int, int, int]  # Of the arguments, of the results, and those that they share.


def why_no_tpu():
    """Why the TPU's compiler is missing, in pip's words if the Makefile kept them. Else None."""
    if importlib.util.find_spec("libtpu"):
        return None
    log = Path(sys.prefix, "libtpu.log")
    errors = re.findall(r"^ERROR: (.*)", log.read_text(), re.MULTILINE) if log.exists() else []
    return "libtpu is not installed." + (f" pip said: {errors[-1]}" if errors else "")


def devices_of(target, count=4):
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    config = Path(__file__).with_name("h100.txtpb").read_text()
    hosts = f"1x{-(-count // 8)}x{min(count, 8)}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=hosts
    ).devices


def measure(case, shapes, devices):
    """Compiles a donated step, fully sharded over `devices`."""
    tx, dtype, _ = CASES[case]
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    plan = fnopt.sharding.plan(params, jax.sharding.Mesh(devices, "x"), min_size=0)
    params = plan.abstract
    state = fnopt.sharding.init_optimizer(tx, params, offload=case in OFFLOADED)
    scalar = jax.ShapeDtypeStruct((), "float32", sharding=jax.NamedSharding(plan.mesh, jax.P()))
    options = {"grad_scale": scalar, "found_inf": scalar} if case == "loss-scale" else {}

    def step(grads, params, state, options):
        if case != "optax":
            return tx.step(grads, params, state, **options)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(1, 2)).lower(params, params, state, options).compile()
    seconds = time.perf_counter() - start
    kernels, moved, collectives = read_program(compiled.as_text())
    per_device = sum(map(math.prod, shapes.values())) / len(devices)
    memory = compiled.memory_analysis()
    host = tuple(
        getattr(memory, f"host_{x}_size_in_bytes") for x in ("argument", "output", "alias")
    )
    return Report(
        kernels, moved / per_device, memory.temp_size_in_bytes, collectives, seconds, host
    )


def read_program(text):
    """Counts the kernels, the bytes that they move in main memory, and the collectives."""
    types, kernels, moved, collectives = {}, 0, 0, 0
    for name, result, opcode, arguments in _INSTRUCTION.findall(text[text.index("\nENTRY ") :]):
        types[name] = result
        operands = "".join(types[operand] for operand in set(re.findall(r"%[\w.-]+", arguments)))
        if opcode in _FREE:
            continue
        if opcode == "slice-start":  # A TPU prefetches a part of the operand.
            moved += size_of(result.rsplit("), ", 1)[-1], on_chip=True)
        elif opcode.endswith("-start"):
            moved += size_of(operands)
        elif opcode.endswith("-done"):
            moved += size_of(result)
        elif opcode != "custom-call" or size_of(operands + result):
            kernels += 1
            moved += size_of(operands + result)
        collectives += bool(_COLLECTIVE.fullmatch(opcode))
    return kernels, moved, collectives


def size_of(types, on_chip=False):
    """The bytes of the arrays in some HLO types. A layout with S(n) marks a TPU's own memory."""
    arrays = re.findall(r"\b[a-z]+(\d+)\[([\d,]*)\](\{[^}]*\})?", types)
    return sum(
        int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape, layout in arrays
        if ("S(" in layout) == on_chip
    )


def misses(target, case, report, baseline, shapes, devices):
    """The promises that this program breaks."""
    largest = max(map(math.prod, shapes.values()))
    promises = {"no needless collective": report.collectives <= (case == "clip")}
    if case in OFFLOADED:
        share = OFFLOADED[case] / len(devices)
        moments = share * sum(map(math.prod, shapes.values()))
        promises |= {
            "the moments come from the host and go back in place": set(report.host_bytes)
            == {moments},
            "scratch of twice the largest leaf's moments": report.scratch_bytes
            <= 2 * share * largest,
        }
    else:
        promises |= {
            "a single pass": report.bytes_per_parameter <= CASES[case][2] + 0.1,
            "no parameter-sized scratch": target == "tpu" or report.scratch_bytes < largest,
            "few kernels": case != "adamw"
            or report.kernels <= baseline.kernels * (1.2 if target == "tpu" else 1 / 8),
        }
    return [f"{target}, {case}: {promise}" for promise, kept in promises.items() if not kept]


def optimizer(args):
    """The optimizer's step alone, beside optax's."""
    broken = []
    for target in args.targets:
        if target == "tpu" and (reason := why_no_tpu()):
            print(f"The TPU checks were skipped: {reason}", flush=True)
            continue
        devices = devices_of(target)[: args.devices]
        measure("optax", {"warm-up": (8, 8)}, devices)
        for layers in args.layers:
            shapes = transformer_layers(layers, 1024)
            reports = {case: measure(case, shapes, devices) for case in ("optax", *args.cases)}
            rows = [
                (
                    case,
                    r.kernels,
                    f"{r.bytes_per_parameter:.2f}",
                    f"{r.scratch_bytes:,}",
                    f"{r.host_bytes[0]:,}",
                    r.collectives,
                    f"{r.compile_seconds:.1f}",
                )
                for case, r in reports.items()
            ]
            header = (
                "step",
                "kernels",
                "bytes/parameter",
                "scratch bytes",
                "host bytes",
                "collectives",
                "compile s",
            )
            caption = f"{target} x {len(devices)}, {len(shapes)} leaves, JAX {jax.__version__}"
            print(Table(caption, header, rows).text(), end="\n\n", flush=True)
            for case in args.cases:
                broken += misses(target, case, reports[case], reports["optax"], shapes, devices)
    return broken


def hand_counts(_):
    """`sharding.report` on programs whose traffic was counted by hand."""
    results = {name: counted.measure(name, devices_of("h100")) for name in counted.PROGRAMS}
    rows = [(name, found.sent_bytes, expected) for name, (found, expected) in results.items()]
    print(
        Table("Bytes sent by one of 4 H100s", ("program", "report", "by hand"), rows).text(), "\n"
    )
    return [f"report of {name}" for name, found, expected in rows if found != expected]


def traffic(_):
    """What a whole step sends at a real batch size."""
    sizes, explicit = Sizes(16, 1024, 2816, 16, 16, 4096), jax.sharding.AxisType.Explicit
    variants = {
        "gather": {},
        "gather, Explicit axes": {"axis_type": explicit},
        "without gather": {"gathered": False},
    }
    reports = large_model.whole_step("H100", sizes, devices_of("h100"), 32, 2048, variants)
    return too_much_sent(reports, sizes, 4)


def scratch(_):
    """The scratch of a whole step, with a batch so small that the gradient is most of it."""
    sizes = Sizes(64, 1024, 2816, 16, 16, 4096)
    variants = {
        "one batch": {},
        "accumulate": {"microbatches": 2},
        "optax.microbatch": {"microbatches": 2, "with_optax": True},
    }
    reports = large_model.whole_step("H100", sizes, devices_of("h100"), 8, 16, variants)
    limit = 4.5 * sizes.parameters() / 4
    return [
        f"scratch, {n}" for n in ("one batch", "accumulate") if reports[n].scratch_bytes > limit
    ]


def llama(_):
    """Llama 3 8B's shapes on 8 H100s, and 70B's on 64."""
    broken = []
    for name, (sizes, count) in large_model.MODELS.items():
        reports = large_model.large_step(name, devices_of("h100", count))
        broken += too_much_sent(reports, sizes, count)
    return broken


def too_much_sent(reports, sizes, devices):
    limit = 1.05 * large_model.least_bytes(sizes, devices)
    gathered = {name: r for name, r in reports.items() if name.startswith("gather")}
    return [f"bytes sent, {name}, {sizes}" for name, r in gathered.items() if r.sent_bytes > limit]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    options = parser.add_argument_group("for the section optimizer")
    options.add_argument("--targets", nargs="+", default=["h100", "tpu"], choices=["h100", "tpu"])
    options.add_argument("--cases", nargs="+", default=["adamw"], choices=list(CASES)[1:])
    options.add_argument("--layers", nargs="+", default=[12, 84], type=int, help="12 leaves each")
    options.add_argument("--devices", default=4, type=int, choices=[1, 4])
    sections, args = parse_sections(parser, optimizer, hand_counts, traffic, scratch, llama)
    if broken := [miss for section in sections for miss in section(args)]:
        raise SystemExit("Missed: " + "; ".join(broken))


if __name__ == "__main__":
    main()
