"""`step_in_backward` beside the ordinary step: its memory, arithmetic, traffic and time.

python -m benchmarks.backward cpu
make accelerators BENCHMARK=backward ARGS="scratch llama work"
"""

import math
import statistics
from functools import partial

import jax
import optax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

import fnopt
from benchmarks import large_model
from benchmarks.accelerators import devices_of
from benchmarks.measuring import in_new_process, peak_mib, take_turns
from benchmarks.options import parse_sections, parser_for
from fnopt._common.tables import Table
from tests.sharding import transformer
from tests.sharding.transformer import Sizes


def ordinary(tx, loss, params, state, batch):
    value, grads = jax.value_and_grad(loss)(params, batch)
    if hasattr(tx, "step"):
        return *tx.step(grads, params, state), value
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def ways(**settings):
    """Each way to step, with its optimizer."""
    tx, clipped = fnopt.adamw(**settings), fnopt.adamw(max_grad_norm=1.0, **settings)
    return {
        "tx.step": (ordinary, tx),
        "step_in_backward": (fnopt.step_in_backward, tx),
        "step_in_backward, clipped": (fnopt.step_in_backward, clipped),
    }


def trace(way, sizes, devices, rows, tokens, dtype="float32"):
    """A donated step, fully sharded, that computes in bfloat16."""
    (route, tx), mesh = way, jax.sharding.Mesh(devices, "data")
    plan = fnopt.sharding.plan(jax.eval_shape(partial(transformer.init, sizes, dtype)), mesh)
    batch = jax.eval_shape(partial(transformer.make_batch, sizes, rows, tokens))
    batch = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))), batch)
    loss = partial(transformer.loss, sizes, plan.gather, dtype="bfloat16")
    step = jax.jit(partial(route, tx, loss), donate_argnums=(0, 1))
    return step.trace(plan.abstract, fnopt.sharding.init_optimizer(tx, plan.abstract), batch)


def show(caption, header, rows):
    print(Table(caption, header, rows).text(), end="\n\n", flush=True)


def scratch(_):
    """With so small a batch, the gradient is most of an ordinary step's scratch."""
    sizes, per_parameter = Sizes(48, 1024, 2816, 16, 16, 4096), {}
    for name, way in ways().items():
        memory = trace(way, sizes, devices_of("h100"), 4, 16).lower().compile().memory_analysis()
        per_parameter[name] = 4 * memory.temp_size_in_bytes / sizes.parameters()
    rows = [(name, f"{x:.2f}") for name, x in per_parameter.items()]
    show(f"{sizes.parameters() / 1e6:.0f}M float32 parameters on 4 H100s", ("", "scratch"), rows)
    return [f"scratch of {n}" for n, x in per_parameter.items() if n != "tx.step" and x > 0.75]


def llama(_):
    """Llama 3 8B's shapes in bfloat16 on one H100, with 2,048 tokens."""
    (sizes, _), *_ = large_model.MODELS.values()
    contenders, totals = (
        {"optax.adamw": (ordinary, optax.adamw(1e-3))} | ways(state_dtype="int8"),
        {},
    )
    for name, way in contenders.items():
        compiled = trace(way, sizes, devices_of("h100")[:1], 1, 2048, "bfloat16").lower().compile()
        memory = compiled.memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        totals[name] = memory.argument_size_in_bytes, memory.temp_size_in_bytes + new
    rows = [(n, *(f"{x / 1e9:.1f}" for x in (*pair, sum(pair)))) for n, pair in totals.items()]
    caption = f"{sizes.parameters() / 1e9:.2f}B parameters on one H100, in GB"
    show(caption, ("", "held", "scratch", "in all"), rows)
    return ["the 8B model in 40 GB"] if sum(totals["step_in_backward"]) > 40e9 else []


def matmul_flops(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * eqn.outvars[0].aval.size
        total += eqn.params.get("length", 1) * sum(map(matmul_flops, jaxprs_in_params(eqn.params)))
    return total


def work(_):
    """The arithmetic and the bytes sent at a real batch size, over those of `tx.step`."""
    sizes, costs = Sizes(16, 1024, 2816, 16, 16, 4096), {}
    for name, way in ways().items():
        traced = trace(way, sizes, devices_of("h100"), 32, 2048)
        needed, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, True)
        sent = fnopt.sharding.report(traced.lower().compile()).sent_bytes
        costs[name] = matmul_flops(needed), sent
    ratios = {
        n: [x / y for x, y in zip(c, costs["tx.step"], strict=True)] for n, c in costs.items()
    }
    rows = [(name, *(f"{x:.3f}" for x in pair)) for name, pair in ratios.items()]
    show("32 x 2,048 tokens on 4 H100s", ("", "matrix arithmetic", "bytes sent"), rows)
    return ["the work of a step"] if max(ratios["step_in_backward"]) > 1.05 else []


CPU_MODEL = Sizes(48, 384, 1024, 6, 6, 1024)


def on_cpu(name):
    route, tx = ways()[name]
    loss = partial(transformer.loss, CPU_MODEL, transformer.only_cast)
    batch, params = transformer.make_batch(CPU_MODEL, 2, 64), transformer.init(CPU_MODEL)
    carry = jax.block_until_ready([params, tx.init(params)])
    step = jax.jit(partial(route, tx, loss), donate_argnums=(0, 1)).lower(*carry, batch).compile()

    def run(steps):
        for _ in range(steps):
            carry[:] = step(*carry, batch)[:2]
        jax.block_until_ready(carry)

    return run


def peak_on_cpu(name):
    return peak_mib(on_cpu(name), 2)[0]


def cpu(args):
    """The peak memory beyond the weights and moments, and the time, on this machine."""
    peaks = {name: in_new_process(peak_on_cpu, name) for name in ways()}
    times = take_turns({name: on_cpu(name) for name in ways()}, args.rounds, steps=1)
    size = CPU_MODEL.parameters()
    rows = [
        (n, f"{peak * 2**20 / size:.2f}", f"{statistics.median(times[n]):.2f}")
        for n, peak in peaks.items()
    ]
    caption = f"{size / 1e6:.0f}M float32 parameters in 48 layers, 128 tokens"
    show(caption, ("", "peak bytes a parameter", "seconds"), rows)
    return []


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns behind each median")
    sections, args = parse_sections(parser, scratch, llama, work, cpu)
    if broken := [miss for section in sections for miss in section(args)]:
        raise SystemExit("Missed: " + "; ".join(broken))


if __name__ == "__main__":
    main()
