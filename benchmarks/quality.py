"""Trains the demo's model in float32 and in bfloat16, and plots the held-out loss.

python -m benchmarks.quality [--steps 1000] [--seeds 3]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import fnopt
from fnopt._common.tables import Table
from fnopt.cli._demo import _model, _text

# The weights' dtype, and the optimizer's options.
MODES = {
    "float32": ("float32", {}),
    "bfloat16, to nearest": ("bfloat16", {"state_dtype": "bfloat16"}),
    "bfloat16, stochastic": ("bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic"}),
}
POINTS = 20


def curve(dtype, options, seed, steps, lr):
    """The held-out loss after each twentieth of the run. A seed fixes the init and the batches."""
    train, held_out = _text.split(_text.read(None))
    test_batch = _text.windows(held_out, 512, 0)
    schedule = optax.warmup_cosine_decay_schedule(0.0, lr, steps // 10, steps)
    tx = fnopt.adamw(
        schedule, weight_decay=0.1, groups=[_model.NO_DECAY], max_grad_norm=1.0, **options
    )
    params = optax.tree.cast(_model.init(jax.random.key(seed)), dtype)
    state = fnopt.flax.TrainState.create(apply_fn=None, params=params, tx=tx)
    losses = []
    for part in np.array_split(np.arange(steps), POINTS):
        for step in part:
            state, _ = _model.train_step(state, _text.windows(train, _model.BATCH, seed, step))
        losses.append(float(_model.loss(state.params, test_batch)))
    return losses


def plot(curves, steps, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, excess = figure.subplots(1, 2)
    x = np.linspace(0, steps, POINTS + 1)[1:]
    for label, runs in curves.items():
        for axes, y in (loss, runs), (excess, 100 * (runs / curves["float32"] - 1)):
            axes.plot(x, y.mean(0), label=label)
            axes.fill_between(x, y.min(0), y.max(0), alpha=0.2)
    loss.set(xlabel="step", ylabel="nats per byte", title="Held-out loss: mean and range of seeds")
    excess.set(xlabel="step", ylabel="%", title="Above float32 with the same seed")
    loss.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-3, help="the schedule's peak")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/quality.png"))
    args = parser.parse_args()
    curves = {
        label: np.array([curve(*mode, seed, args.steps, args.lr) for seed in range(args.seeds)])
        for label, mode in MODES.items()
    }
    final = {label: runs[:, -1] for label, runs in curves.items()}
    rows = [
        (label, x.round(4), f"{x.mean():.4f}", f"{x.mean() / final['float32'].mean() - 1:+.2%}")
        for label, x in final.items()
    ]
    header = "weights and moments", "by seed", "mean", "against float32"
    print(Table(f"Held-out loss after {args.steps} steps", header, rows).text())
    plot(curves, args.steps, args.plot)


if __name__ == "__main__":
    main()
