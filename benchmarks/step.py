"""The optimizer step beside optax's and PyTorch's, on the device that JAX finds.

python -m benchmarks.step [SECTION ...] [--rounds 15] [--model billion]
"""

import math
import statistics
import time

import jax
import optax

import fnopt
from benchmarks import shapes
from benchmarks.contenders import (
    bare,
    named,
    pytorch,
    random_tree,
    through_step,
    through_update,
    train_state,
    transform,
)
from benchmarks.measuring import in_new_process, peak_mib, speedup, take_turns
from benchmarks.options import parse_sections, parser_for
from fnopt._common.tables import Table

MODELS = {
    "distilgpt2": shapes.DISTILGPT2,
    "billion": shapes.BILLION,
    "tiny": shapes.transformer_layers(1, 8),
}


def race(caption, ours, peers, rounds):
    """Prints each contender's median time, and its speed over each peer's."""
    peers = {name: run for name, run in peers.items() if run is not None}
    times = take_turns(ours | peers, rounds)
    rows = [
        (
            name,
            f"{1e3 * statistics.median(own):.1f}",
            *(f"{speedup(own, times[peer]):.2f}" for peer in peers),
        )
        for name, own in times.items()
    ]
    print(Table(caption, ("", "ms", *(f"x {peer}" for peer in peers)), rows).text(), end="\n\n")


def adamw(model, rounds):
    grads, tx = random_tree(model), fnopt.adamw()
    ours = {
        "tx.step": transform(through_step, tx, grads),
        "TrainState": train_state(tx, grads),
        "tx.update": transform(through_update, tx, grads),
    }
    peers = {
        "optax": transform(through_update, optax.adamw(1e-3), grads),
        "PyTorch fused": pytorch("AdamW", grads, fused=True),
        "bare loop": bare(model),
    }
    race("AdamW", ours, peers, rounds)


def adam(model, rounds):
    grads, tx = random_tree(model), fnopt.adam(weight_decay=0.01)
    coupled = optax.chain(optax.add_decayed_weights(0.01), optax.adam(1e-3))
    peers = {
        "optax": transform(through_update, coupled, grads),
        "PyTorch fused": pytorch("Adam", grads, weight_decay=0.01, fused=True),
    }
    race("Adam with weight decay", {"tx.step": transform(through_step, tx, grads)}, peers, rounds)


def sgd(model, rounds):
    grads, tx = random_tree(model), fnopt.sgd(momentum=0.9)
    peers = {
        "optax": transform(through_update, optax.sgd(1e-3, momentum=0.9), grads),
        "PyTorch fused": pytorch("SGD", grads, momentum=0.9, fused=True),
    }
    race("SGD with momentum", {"tx.step": transform(through_step, tx, grads)}, peers, rounds)


def adamax(model, rounds):
    grads = random_tree(model)
    peers = {
        "optax": transform(through_update, optax.adamax(1e-3), grads),
        "PyTorch": pytorch("Adamax", grads),
    }
    race("Adamax", {"tx.step": transform(through_step, fnopt.adamax(), grads)}, peers, rounds)


def bfloat16(model, rounds):
    wide, narrow = random_tree(model), random_tree(model, "bfloat16")
    size, ours = sum(x.size for x in narrow.values()), {}
    for dtype in ("bfloat16", "int8"):
        tx = fnopt.adamw(state_dtype=dtype)
        held = sum(x.nbytes for x in jax.tree.leaves((narrow, narrow, tx.init(narrow))))
        ours[f"{dtype} moments ({held / size:.1f})"] = transform(through_step, tx, narrow)
    peers = {
        "PyTorch fused float32": pytorch("AdamW", wide, fused=True),
        "PyTorch fused bfloat16": pytorch("AdamW", narrow, fused=True),
    }
    race("bfloat16 weights, rounded stochastically (bytes held per parameter)", ours, peers, rounds)


def clipping(model, rounds):
    grads = random_tree(model)
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    peers = {
        "optax": transform(through_update, chain, grads),
        "PyTorch fused": pytorch("AdamW", grads, clip=True, fused=True),
    }
    ours = {"tx.step": transform(through_step, fnopt.adamw(max_grad_norm=1.0), grads)}
    race("AdamW with clipping", ours, peers, rounds)


def small(_, rounds):
    grads = random_tree(shapes.SMALL_LEAVES)
    ours = {"tx.step": transform(through_step, fnopt.adamw(), grads), "Named": named(grads)}
    peers = {
        "optax": transform(through_update, optax.adamw(1e-3), grads),
        "PyTorch fused": pytorch("AdamW", grads, fused=True),
    }
    race("AdamW on 1,000 leaves of 32x32", ours, peers, 4 * rounds)


def compiling(model, _):
    routes = {
        "tx.step": (through_step, fnopt.adamw()),
        "optax": (through_update, optax.adamw(1e-3)),
    }
    rows = []
    for leaves in (model, shapes.SMALL_LEAVES):
        params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in leaves.items()}
        times, scratch = {name: [] for name in routes}, {}
        for name, (route, tx) in 3 * list(routes.items()):
            carry = params, jax.eval_shape(tx.init, params)
            jax.clear_caches()
            start = time.perf_counter()
            compiled = jax.jit(route(tx), donate_argnums=1).lower(params, carry).compile()
            times[name].append(time.perf_counter() - start)
            memory = compiled.memory_analysis()
            new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
            scratch[name] = f"{memory.temp_size_in_bytes + new_outputs:,}"
        rows += [(len(leaves), n, f"{statistics.median(times[n]):.2f}", scratch[n]) for n in routes]
    header = "leaves", "", "seconds", "bytes allocated per step"
    print(Table("Tracing and compiling a donated step", header, rows).text(), end="\n\n")


def peak_of_compile(leaves, is_step):
    params = {f"w{i}": jax.ShapeDtypeStruct((32, 32), "float32") for i in range(leaves)}
    tx = fnopt.adamw()
    function = tx.step if is_step else lambda _, params, state: (params, state)
    jitted = jax.jit(function, donate_argnums=(1, 2), keep_unused=True)
    return peak_mib(jitted.lower(params, params, jax.eval_shape(tx.init, params)).compile)[0]


def compile_memory(*_):
    """The floor is a function that only returns the step's arguments."""
    rows = [
        (leaves, *(f"{in_new_process(peak_of_compile, leaves, x):.0f}" for x in (True, False)))
        for leaves in (1000, 2000, 4000)
    ]
    print(Table("MiB to compile", ("leaves", "tx.step", "floor"), rows).text(), end="\n\n")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns behind each median")
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    sections, args = parse_sections(
        parser, adamw, adam, sgd, adamax, bfloat16, clipping, small, compiling, compile_memory
    )
    model = MODELS[args.model]
    size = sum(map(math.prod, model.values()))
    device = jax.devices()[0].device_kind
    print(
        f"{size / 1e6:,.0f}M parameters in {len(model)} leaves, {device}, JAX {jax.__version__}\n"
    )
    for section in sections:
        section(model, args.rounds)


if __name__ == "__main__":
    main()
