"""Fine-tunes DistilGPT2 in PyTorch, then continues the run both there and in fnopt.

python -m benchmarks.resume
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import optax
import torch
from matplotlib.figure import Figure

import fnopt
from benchmarks import distilgpt2
from benchmarks.distilgpt2 import LR, SIZES
from fnopt import interop
from tests.interop import gpt2_jax, gpt2_torch


def run_pytorch(batches, saved_at, path):
    """Trains on every batch, and saves a checkpoint on the way."""
    model = gpt2_torch.GPT2(**SIZES)
    published = distilgpt2.weights()
    model.load_state_dict({name: torch.from_numpy(published[name]) for name in model.state_dict()})
    optimizer = torch.optim.AdamW(gpt2_torch.groups(model), lr=LR)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses = gpt2_torch.train(model, optimizer, scheduler, batches[:saved_at])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return losses + gpt2_torch.train(model, optimizer, scheduler, batches[saved_at:])


def run_fnopt(batches, saved_at, path, *, keep_moments):
    """Continues from the checkpoint, or from all of it but the moments and their counts."""
    model, saved = gpt2_jax.GPT2(**SIZES), interop.read(path)
    abstract = gpt2_jax.abstract_params(model)
    mapping = gpt2_jax.param_map(saved["model"], abstract, "same")
    params = mapping.params_from_torch(saved["model"], abstract)
    schedule = optax.cosine_decay_schedule(LR, len(batches))
    optimizer = mapping.optimizer_from_torch(saved["optimizer"])
    tx, state = fnopt.from_state_dict(optimizer, params, lr=schedule)
    if not keep_moments:
        state = tx.init(params)._replace(count=state.count)
    return gpt2_jax.train(model, tx, params, state, batches[saved_at:])[2]


def plot(reference, curves, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    loss.plot(reference, color="0.3", label="PyTorch")
    for (label, losses), style in zip(curves.items(), ("o", "x"), strict=True):
        steps = np.arange(len(reference) - len(losses), len(reference))
        loss.plot(steps, losses, style, markersize=4, label=label)
        gap.plot(steps, np.abs(np.subtract(losses, reference[steps[0] :])), style, markersize=4)
    loss.axvline(steps[0] - 0.5, color="0.7", linestyle=":", label="checkpoint")
    loss.set(xlabel="step", ylabel="loss", title="Fine-tuning DistilGPT2")
    loss.legend(frameon=False, fontsize="small", loc="upper right", ncols=2)
    gap.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    gap.set(xlabel="step", title="Distance from PyTorch's loss", ylim=(-3e-8, 1))
    gap.locator_params(axis="x", integer=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--before", type=int, default=20, help="steps before the checkpoint")
    parser.add_argument("--after", type=int, default=20, help="steps after it")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/resume.png"))
    args = parser.parse_args()

    batches = distilgpt2.batches(distilgpt2.tokens(), args.before + args.after)
    with tempfile.TemporaryDirectory() as folder:
        run = batches, args.before, Path(folder, "run.pt")
        reference = run_pytorch(*run)
        curves = {
            "fnopt, resumed": run_fnopt(*run, keep_moments=True),
            "fnopt, with fresh moments": run_fnopt(*run, keep_moments=False),
        }
    print(f"PyTorch: loss {reference[0]:.4f} at the first step, {reference[-1]:.4f} at the last")
    for label, losses in curves.items():
        largest = np.abs(np.subtract(losses, reference[args.before :])).max()
        print(f"{label}: at most {largest:.1e} from PyTorch's loss over {args.after} steps")
    plot(reference, curves, args.plot)


if __name__ == "__main__":
    main()
