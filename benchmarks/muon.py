"""What a sharded step of Muon costs beside optax's, and how close its update is to PyTorch's.

python -m benchmarks.muon [--width 256]

It reads the programs that XLA compiles for 8 simulated CPU devices, and times nothing.
"""

import argparse
import importlib.util
import math
import re

import jax
import numpy as np
import optax

import fnopt
from benchmarks.accelerators import size_of
from benchmarks.contenders import through_step, through_update
from fnopt._common.tables import Table

DEVICES = 8
_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
)


def shapes_of(width):
    """16, 8 and 8 matrices of three shapes."""
    kinds = {(width, width): 16, (width, 4 * width): 8, (4 * width, width): 8}
    return {f"{shape}.{i}": shape for shape, count in kinds.items() for i in range(count)}


def measure(route, tx, shapes, devices):
    """The collectives of one step, the bytes of their results, and its arithmetic, per device."""
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    plan = fnopt.sharding.plan(params, jax.sharding.Mesh(jax.devices()[:devices], "x"), min_size=0)
    params = jax.tree.map(lambda x, s: x.update(sharding=s), params, plan.shardings)
    carry = params, fnopt.sharding.init_optimizer(tx, params)
    compiled = jax.jit(route(tx), donate_argnums=1).lower(params, carry).compile()
    text = compiled.as_text()
    trips = dict(re.findall(r'body=(%[\w.]+).*"known_trip_count":{"n":"(\d+)"', text))
    assert len(trips) == text.count(" while("), "A loop does not say how often it runs."
    results = []
    for computation in text.split("\n\n"):
        name = computation.strip().partition(" ")[0]
        results += _COLLECTIVE.findall(computation) * int(trips.get(name, 1))
    flops = None if trips else compiled.cost_analysis()["flops"]  # It counts a loop's body once.
    return (
        len(results),
        sum(map(size_of, results)),
        flops,
        compiled.memory_analysis().temp_size_in_bytes,
    )


def sharded(shapes):
    contenders = {
        "fnopt": (through_step, fnopt.muon()),
        # The same collectives here show that none is inside the iteration.
        "fnopt, no iteration": (through_step, fnopt.muon(ns_steps=0)),
        "optax": (through_update, optax.contrib.muon(1e-3, weight_decay=0.1)),
    }
    rows = []
    for name, contender in contenders.items():
        collectives, moved, flops, scratch = measure(*contender, shapes, DEVICES)
        share = ""
        if name == "fnopt":
            share = f"{DEVICES * flops / measure(*contender, shapes, 1)[2]:.2f}"
        rows.append((name, collectives, f"{moved / 1e6:.1f}", share, f"{scratch / 1e6:.1f}"))
    size = sum(map(math.prod, shapes.values()))
    caption = f"{len(shapes)} matrices, {size / 1e6:.1f}M parameters, on each of {DEVICES} devices"
    header = (
        "",
        "collectives",
        "MB that they deliver",
        "x an eighth of the arithmetic",
        "MB of scratch",
    )
    return Table(caption, header, rows)


def against_torch(shapes):
    import torch

    rng, rows = np.random.default_rng(0), []
    for shape in dict.fromkeys(shapes.values()):
        param, errors = torch.zeros(shape), []
        optimizer = torch.optim.Muon([("w", param)], lr=0.02)
        for _ in range(5):
            before, grad = param.numpy().copy(), rng.standard_normal(shape, np.float32)
            tx, state = fnopt.from_state_dict(optimizer.state_dict(), {"w": before})
            ours = np.asarray(tx.step({"w": grad}, {"w": before}, state)[0]["w"])
            param.grad = torch.from_numpy(grad)
            optimizer.step()
            errors.append(
                np.linalg.norm(ours - param.numpy()) / np.linalg.norm(param.numpy() - before)
            )
        rows.append((shape, f"{max(errors):.2%}"))
    caption = "The update's distance from PyTorch's in the Frobenius norm, from the same state"
    return Table(caption, ("shape", "worst of 5 steps"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=256, help="the shorter side of each matrix")
    shapes = shapes_of(parser.parse_args().width)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(sharded(shapes).text(), end="\n\n", flush=True)
    if importlib.util.find_spec("torch"):
        print(against_torch(shapes).text())


if __name__ == "__main__":
    main()
