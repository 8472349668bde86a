"""Times on the first device, with a row for each contender. One that cannot run drops out."""

import math
import statistics
from functools import partial

import jax

import fnopt
from benchmarks import contenders, shapes
from benchmarks.contenders import random_tree, through_step, through_update, transform
from benchmarks.device.parts import OK, Row, Unavailable, row_of_error
from benchmarks.measuring import speedup, take_turns

# DistilGPT2's step is so short on a large GPU that Python's dispatch would set the pace.
WIDE_GPT2 = shapes.gpt2(6, 2048)
# What all contenders hold together, with room for scratch.
BYTES_HELD_PER_PARAMETER = 100


def size_of(model):
    return sum(map(math.prod, model.values()))


def step(small):
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    fits = memory >= BYTES_HELD_PER_PARAMETER * size_of(WIDE_GPT2)
    model = shapes.transformer_layers(1, 64) if small else WIDE_GPT2 if fits else shapes.DISTILGPT2
    grads = random_tree(model)
    narrow = {name: x.astype("bfloat16") for name, x in grads.items()}

    def ours(grads, **settings):
        return transform(through_step, fnopt.adamw(**settings), grads)

    def with_optax():
        import optax

        return transform(through_update, optax.adamw(1e-3), grads)

    def with_pytorch():
        if reason := contenders.why_no_pytorch():
            raise Unavailable(reason)
        return contenders.pytorch("AdamW", grads, fused=True)

    stochastic = partial(ours, narrow, rounding="stochastic")
    # How to make each, and the least bytes that it must move per parameter.
    entries = {
        "fnopt": (partial(ours, grads), 28),
        "fnopt, bfloat16": (partial(stochastic, state_dtype="bfloat16"), 14),
        "fnopt, int8": (partial(stochastic, state_dtype="int8"), 10),
        "optax": (with_optax, 28),
        "PyTorch fused": (with_pytorch, 28),
        "plain copy": (partial(contenders.copy, model), 28),
    }
    runs, rows = start(
        "step", {name: make for name, (make, _) in entries.items()}, lambda run: run(1)
    )
    on_cpu = jax.default_backend() == "cpu"
    # A turn begins with an idle accelerator, which many steps make up for.
    times = take_turns(runs, rounds=5, steps=3) if on_cpu else take_turns(runs, rounds=9, steps=30)
    for name, own in times.items():
        seconds = statistics.median(own)
        rate = entries[name][1] * size_of(model) / seconds
        details = f"{1e3 * seconds:.3f} ms, {rate / 1e9:,.0f} GB/s"
        if name != "fnopt" and "fnopt" in times:
            details += f", {speedup(times['fnopt'], own):.2f} x fnopt's time"
        elif name == "fnopt" and on_cpu:
            from fnopt.optim.backends import kernel_status

            details += f", {'without' if kernel_status().obstacle else 'with'} the C++ kernel"
        rows[name] = Row(f"step: {name}", OK, details)
    what = f"AdamW on {size_of(model):,} parameters in {len(model)} leaves"
    return [Row("step", "", what), *(rows[name] for name in entries)]


def background_save(small, folder):
    from benchmarks.checkpoint import SAVERS, stalls

    def save_once(saver):
        save, wait = saver
        save(0, {"x": jax.numpy.ones(1)})
        wait()

    tree = [(256, 1024)] * 4 if small else shapes.large_shapes(1)
    makers = {name: partial(saver, folder) for name, saver in SAVERS.items()}
    savers, rows = start("background save", makers, save_once)
    for name, seconds in stalls(savers, tree, repeats=3)[0].items():
        rows[name] = Row(f"background save: {name}", OK, f"the loop loses {1e3 * seconds:,.1f} ms")
    return [Row("background save", "", shapes.describe(tree)), *(rows[name] for name in SAVERS)]


def start(part, makers, try_out):
    """Returns the contenders that could be made and tried out, and a row for each of the others."""
    started, rows = {}, {}
    for name, make in makers.items():
        try:
            try_out(contender := make())
            started[name] = contender
        except Exception as error:
            rows[name] = row_of_error(f"{part}: {name}", error)
    return started, rows
