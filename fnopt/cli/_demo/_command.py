"""The demo's arguments and its training loop."""

import argparse
import hashlib
import math
import signal
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

import fnopt
from fnopt import checkpoint, sharding
from fnopt._common.tables import printable
from fnopt.cli._demo import _model, _text
from fnopt.flax import TrainState

_REPORT_EVERY = 100


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ValueError(f"--steps must be at least 1, but it is {args.steps}.")
    data = _text.read(args.text)
    digest = hashlib.sha256(data.data).hexdigest()
    directory = args.dir or f"fnopt-demo/{digest[:8]}"
    if Path(directory).is_file():
        raise ValueError(f"--dir must be a folder, but {directory} is a file.")
    manager = checkpoint.Manager(directory)
    found, saved = manager.resume({"text": None}, allow_partial=True)
    if found is not None and saved["text"] != digest:
        kind = "a run on another text" if saved["text"] else "a run that is not the demo's"
        raise ValueError(f"{directory} holds {kind}. Choose another --dir.")

    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    found, saved = manager.resume({"state": _fresh_state(mesh)})
    state = saved.pop("state")
    if found is not None and found < args.steps:
        print(f"Resuming from step {found}.")
    elif found is not None:
        print(f"The run is at step {found} already. Raise --steps to train on.")

    train, held_out = _text.split(data)
    rows = math.ceil(_model.BATCH / mesh.size) * mesh.size
    split_rows = jax.NamedSharding(mesh, jax.P("devices"))

    def batch(data: np.ndarray, count: int, seed: int) -> jax.Array:
        return jax.device_put(_text.windows(data, count, seed), split_rows)

    size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    program = _model.train_step.lower(state, batch(train, rows, 0)).as_text()
    print(
        f"{size:,} parameters, {len(data):,} bytes of text, {mesh.size} x {jax.default_backend()}. "
        f"The optimizer steps in {'the C++ kernel' if 'fnopt_step' in program else 'XLA'}."
    )

    test_batch, losses = batch(held_out, 4 * rows, 0), []
    steps = range(int(state.step) + 1, args.steps + 1)
    console = Console(soft_wrap=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with checkpoint.Preemption(signal.SIGTERM, signal.SIGINT) as notice, manager, progress:
        for step in progress.track(steps, description="Training"):
            state, measured = _model.train_step(state, batch(train, rows, step))
            loss, norm, rate = measured.tolist()
            losses.append(loss)
            if notice.reached(step):
                manager.save(step, {"state": state, "text": digest})
                print(f"Stopped. Step {step} is saved in {printable(directory)}. A rerun resumes.")
                return 130
            if step in (1, args.steps) or step % _REPORT_EVERY == 0:
                manager.save_async(step, {"state": state, "text": digest})
                test_loss = _model.loss(state.params, test_batch)
                print(
                    f"step {step:5}  loss {np.mean(losses):.3f}  held out {test_loss:.3f}  "
                    f"gradient norm {norm:.3f}  lr {rate:.2e}",
                    flush=True,
                )
                losses.clear()

    print(f"Step {int(state.step)} is saved in {printable(directory)}. A sample:\n")
    text = _model.sample(jax.device_get(state.params), held_out, length=300)
    print("\n".join(printable(line.expandtabs()) for line in text.split("\n")))
    return 0


def _fresh_state(mesh: jax.sharding.Mesh) -> TrainState:
    key = jax.random.key(0)
    plan = sharding.plan(jax.eval_shape(_model.init, key), mesh)
    params = sharding.materialize(_model.init, key, plan=plan)
    tx = fnopt.adamw(_model.schedule, weight_decay=0.1, groups=[_model.NO_DECAY], max_grad_norm=1.0)
    return TrainState.create(apply_fn=_model.Transformer().apply, params=params, tx=tx)
