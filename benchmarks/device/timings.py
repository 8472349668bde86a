"""Times on the devices, with a row for each contender. One that cannot run drops out."""

import math
import statistics
from functools import partial

import jax
from rich.filesize import decimal

import fnopt
from benchmarks import contenders, shapes
from benchmarks.contenders import random_tree, through_step, through_update, transform
from benchmarks.measuring import speedup, take_turns
from tests.device.parts import OK, Row, Unavailable, start
from tests.sharding import transformer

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


def whole_step(small):
    """A transformer's training step, sharded over all the devices."""
    on_cpu, count = jax.default_backend() == "cpu", jax.device_count()
    sizes = transformer.TINY if small or on_cpu else transformer.Sizes(16, 1024, 2816, 16, 16, 4096)
    rows, tokens = 4 * count, 16 if small or on_cpu else 1024
    init, tx = partial(transformer.init, sizes), fnopt.adamw()
    plan = fnopt.sharding.plan(jax.eval_shape(init), jax.sharding.Mesh(jax.devices(), "data"))
    batch = transformer.make_batch(sizes, rows, tokens)
    batch = jax.device_put(batch, jax.NamedSharding(plan.mesh, jax.P("data")))
    reports = {}

    def make(name, gather, **options):
        params = fnopt.sharding.materialize(init, plan=plan)
        carry = [params, fnopt.sharding.init_optimizer(tx, params)]
        step = transformer.train_step(sizes, gather, tx, dtype="bfloat16", **options)
        compiled = step.lower(*carry, batch).compile()
        reports[name] = fnopt.sharding.report(compiled)

        def run(steps):
            for _ in range(steps):
                carry[:] = jax.block_until_ready(compiled(*carry, batch))[:2]

        return run

    variants = {
        "gather": {},
        "without gather": {"gather": transformer.only_cast},
        "accumulate": {"microbatches": 2},
        "optax.microbatch": {"microbatches": 2, "with_optax": True},
        "step in backward": {"in_backward": True},
    }
    makers = {n: partial(make, n, **{"gather": plan.gather} | x) for n, x in variants.items()}
    runs, found = start("whole step", makers, lambda run: run(1))
    for name, times in take_turns(runs, rounds=3, steps=3).items():
        sent, scratch = decimal(reports[name].sent_bytes), decimal(reports[name].scratch_bytes)
        details = f"{1e3 * statistics.median(times):.1f} ms, {sent} sent, {scratch} of scratch"
        found[name] = Row(f"whole step: {name}", OK, details)
    what = f"{sizes.parameters():,} parameters, {rows} x {tokens} tokens, {count} devices"
    return [Row("whole step", "", what), *(found[name] for name in variants)]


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
