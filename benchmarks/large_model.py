"""Plans and compiles the init and the step of a 70B-parameter model, without allocating it.

python -m benchmarks.large_model [--devices 64] [--layers 80]
"""

import argparse
import math
import re

import jax
from rich.filesize import decimal

import fnopt
from benchmarks import shapes
from fnopt import sharding
from fnopt._common.tables import Table


def measure(name, lowered):
    compiled = lowered.compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    arrays = set(re.findall(r"\b[a-z]+\d+\[([\d,]+)\]", text))
    largest = max(math.prod(map(int, shape.split(","))) for shape in arrays)
    collectives = re.findall(r" (all-\w+|reduce-scatter|collective-permute)\(", text)
    return name, *map(decimal, sizes), f"{largest:,}", len(collectives)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=64, help="simulated on the CPU")
    parser.add_argument("--layers", type=int, default=80)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    model, key, tx = shapes.llama(args.layers), jax.random.key(0), fnopt.adamw()

    def init(key):
        keys = jax.random.split(key, len(model))
        return {
            name: 0.02 * jax.random.normal(keys[i], shape)
            for i, (name, shape) in enumerate(model.items())
        }

    abstract = jax.eval_shape(init, key)
    plan = sharding.plan(abstract, jax.sharding.Mesh(jax.devices(), "data"))
    params = jax.tree.map(lambda x, s: x.update(sharding=s), abstract, plan.shardings)
    state = sharding.init_optimizer(tx, params)
    size = sum(x.size for x in abstract.values())
    print(f"{size / 1e9:.1f}B float32 parameters in {len(model)} leaves\n{plan}\n")

    step = jax.jit(tx.step, donate_argnums=(1, 2))
    with jax.set_mesh(plan.mesh):
        rows = [
            measure("init", jax.jit(init, out_shardings=plan.shardings).lower(key)),
            measure("step", step.lower(params, params, state)),
        ]
    header = (
        "program",
        "arguments",
        "results",
        "scratch",
        "most elements in an array",
        "collectives",
    )
    print(Table("Bytes per device, as compiled", header, rows).text())


if __name__ == "__main__":
    main()
