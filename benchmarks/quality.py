"""Trains a model with its weights and moments in each precision, and compares the held-out loss.

python -m benchmarks.quality [--model distilgpt2]

The forward pass is in float32 throughout. torchao's AdamW8bit takes part if it is installed.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import fnopt
from fnopt._common.tables import Table
from fnopt.cli import _demo
from fnopt.tree import flatten, unflatten

WEIGHT_DECAY, MAX_GRAD_NORM = 0.1, 1.0
POINTS = 20


class Task(NamedTuple):
    """A seed fixes the initial weights, if they are random, and the batches."""

    init: Callable[[int], Any]
    batch: Callable[[int, int], np.ndarray]
    loss: Callable[[Any, np.ndarray], jax.Array]
    held_out: list[np.ndarray]
    lr: float
    steps: int
    seeds: int


def demo():
    train, held_out = _demo.split_text(_demo.read_text(None))
    return Task(
        lambda seed: _demo.init(jax.random.key(seed)),
        partial(_demo.windows, train, _demo.BATCH),
        _demo.loss,
        [_demo.windows(held_out, 512, 0)],
        lr=3e-3,
        steps=1000,
        seeds=3,
    )


def distilgpt2():
    from benchmarks import distilgpt2
    from tests.interop import gpt2_jax

    model, weights = gpt2_jax.GPT2(**distilgpt2.SIZES), distilgpt2.weights()
    like, tokens = gpt2_jax.abstract_params(model), distilgpt2.tokens()
    mapping = gpt2_jax.param_map(weights, like, "same")
    train, held_out = np.split(tokens, [len(tokens) - 64 * 65])
    return Task(
        lambda _: mapping.params_from_torch(weights, like),
        lambda seed, step: distilgpt2.batches(train, 1, (seed, step))[0],
        jax.jit(lambda params, x: gpt2_jax.loss(model, optax.tree.cast(params, "float32"), x)),
        list(held_out.reshape(8, 8, 65)),
        lr=distilgpt2.LR,
        steps=300,
        seeds=1,
    )


def with_fnopt(dtype, params, schedule, **options):
    """Returns the parameters, and a function from gradients to the next ones."""
    settings = {"weight_decay": WEIGHT_DECAY, "max_grad_norm": MAX_GRAD_NORM, **options}
    params = optax.tree.cast(params, dtype)
    optimizer = fnopt.NamedOptimizer(params, lr=schedule, groups=[_demo.NO_DECAY], **settings)

    def step(grads, _count):
        optimizer.step(grads)
        return optimizer.params

    return params, step


def with_torchao(params, schedule):
    """The same gradients and settings, but PyTorch's step."""
    import torch
    from torchao.optim import AdamW8bit

    tensors = {name: torch.tensor(np.asarray(x)) for name, x in flatten(params).items()}
    groups = [
        {"params": [x], "weight_decay": WEIGHT_DECAY * (not name.endswith((".bias", ".scale")))}
        for name, x in tensors.items()
    ]
    optimizer = AdamW8bit(groups)

    def step(grads, count):
        for name, grad in flatten(grads).items():
            tensors[name].grad = torch.tensor(np.asarray(grad))
        torch.nn.utils.clip_grad_norm_(tensors.values(), MAX_GRAD_NORM)
        for group in optimizer.param_groups:
            group["lr"].fill_(float(schedule(count)))
        optimizer.step()
        return unflatten({name: jnp.array(x.numpy()) for name, x in tensors.items()}, like=params)

    return params, step


# By the dtypes of the weights and of the moments.
MODES = {
    "float32": partial(with_fnopt, "float32"),
    "bfloat16-nearest": partial(with_fnopt, "bfloat16", state_dtype="bfloat16", rounding="nearest"),
    "bfloat16": partial(with_fnopt, "bfloat16", state_dtype="bfloat16"),
    "float32+int8": partial(with_fnopt, "float32", state_dtype="int8"),
    "bfloat16+int8": partial(with_fnopt, "bfloat16", state_dtype="int8"),
} | ({"torchao": with_torchao} if importlib.util.find_spec("torchao") else {})


def curve(task, mode, seed, points):
    """The held-out loss at even intervals of a run on a cosine schedule."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, task.lr, task.steps // 10, task.steps)
    params, step = MODES[mode](task.init(seed), schedule)
    gradient, losses = jax.jit(jax.grad(task.loss)), []
    for part in np.array_split(np.arange(task.steps), points):
        for count in part:
            params = step(gradient(params, task.batch(seed, count)), count)
        losses.append(np.mean([task.loss(params, batch) for batch in task.held_out]))
    print(f"{mode}, seed {seed}: {losses[-1]:.4f}", flush=True)
    return losses


def plot(curves, steps, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, excess = figure.subplots(1, 2)
    x = np.linspace(0, steps, POINTS + 1)[1:]
    for label, runs in curves.items():
        for axes, y in (loss, runs), (excess, 100 * (runs / curves["float32"] - 1)):
            axes.plot(x, y.mean(0), label=label)
            axes.fill_between(x, y.min(0), y.max(0), alpha=0.2)
    loss.set(xlabel="step", ylabel="nats", title="Held-out loss: mean and range of seeds")
    excess.set(xlabel="step", ylabel="%", title="Above float32 with the same seed")
    loss.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    tasks = {"demo": demo, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=tasks, default="demo")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--steps", type=int, help="1,000 for the demo, and 300 for DistilGPT2")
    parser.add_argument("--seeds", type=int, help="3 for the demo, and 1 for DistilGPT2")
    parser.add_argument("--lr", type=float, help="the schedule's peak")
    parser.add_argument("--plot", type=Path, help="a PNG file for the curves")
    args = parser.parse_args()
    given = {key: x for key in ("steps", "seeds", "lr") if (x := getattr(args, key)) is not None}
    task, points = tasks[args.model]()._replace(**given), POINTS if args.plot else 1
    before = np.mean([task.loss(task.init(0), batch) for batch in task.held_out])
    curves = {
        mode: np.array([curve(task, mode, seed, points) for seed in range(task.seeds)])
        for mode in dict.fromkeys(["float32", *args.modes])
    }
    final = {mode: runs[:, -1] for mode, runs in curves.items()}
    rows = [
        (mode, x.round(4), f"{x.mean():.4f}", f"{x.mean() / final['float32'].mean() - 1:+.2%}")
        for mode, x in final.items()
    ]
    caption = f"Held-out loss after {task.steps} steps, from {before:.4f}"
    print(Table(caption, ("weights+moments", "by seed", "mean", "against float32"), rows).text())
    if args.plot:
        plot(curves, task.steps, args.plot)


if __name__ == "__main__":
    main()
