"""`fnopt demo`: trains a small byte-level transformer on a text, and resumes if it is run again."""

import argparse
import hashlib
import math
import signal
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from rich.console import Console
from rich.progress import Progress

import fnopt
from fnopt import checkpoint, sharding
from fnopt._common.names import PyTree
from fnopt._common.tables import printable
from fnopt.flax import TrainState

BATCH, CONTEXT = 16, 64
NO_DECAY = fnopt.Group("*.bias", "*.scale", weight_decay=0.0)
_MIN_BYTES, _MAX_BYTES = 1_000, 1 << 30
_REPORT_EVERY = 100


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ValueError(f"--steps must be at least 1, but it is {args.steps}.")
    data = read_text(args.text)
    digest = hashlib.sha256(data.data).hexdigest()
    directory = args.dir or f"fnopt-demo/{digest[:8]}"
    if Path(directory).is_file():
        raise ValueError(f"--dir must be a folder, but {directory} is a file.")
    manager = checkpoint.Manager(directory)
    found = manager.latest_step()
    if found is not None:
        try:
            found, saved = manager.resume({"text": ""}, keys="text")
        except ValueError as error:
            raise ValueError(f"{directory} holds a run that is not the demo's: {error}") from error
        if saved["text"] != digest:
            raise ValueError(f"{directory} holds a run on another text. Choose another --dir.")

    mesh, key = jax.sharding.Mesh(jax.devices(), "devices"), jax.random.key(0)
    plan = sharding.plan(jax.eval_shape(init, key), mesh)
    tx = fnopt.adamw(schedule, weight_decay=0.1, groups=[NO_DECAY], max_grad_norm=1.0)
    params = plan.abstract if found is not None else sharding.materialize(init, key, plan=plan)
    state = TrainState.create(apply_fn=Transformer().apply, params=params, tx=tx)
    found, saved = manager.resume({"state": state, "text": digest})
    state = saved.pop("state")
    if found is not None and found < args.steps:
        print(f"Resuming from step {found}.")
    elif found is not None:
        print(f"The run is at step {found} already. Raise --steps to train on.")

    train, held_out = split_text(data)
    rows = math.ceil(BATCH / mesh.size) * mesh.size
    split_rows = jax.NamedSharding(mesh, jax.P("devices"))

    def batch(data: np.ndarray, count: int, seed: int) -> jax.Array:
        return jax.device_put(windows(data, count, seed), split_rows)

    @jax.jit
    def sharded_loss(params: PyTree, batch: Array) -> Array:
        return loss(plan.gather(params), batch)  # The model is small enough to be one unit.

    @partial(jax.jit, donate_argnums=0)
    def train_step(state: TrainState, batch: Array) -> tuple[TrainState, Array]:
        value, grads = jax.value_and_grad(sharded_loss)(state.params, batch)
        state, metrics = state.apply_gradients(grads=grads, metrics=True)
        return state, jnp.stack([value, metrics.grad_norm, metrics.lr[0]])

    size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    program = train_step.lower(state, batch(train, rows, 0)).as_text()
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
            state, measured = train_step(state, batch(train, rows, step))
            value, norm, rate = measured.tolist()
            losses.append(value)
            if notice.reached(step):
                manager.save(step, {"state": state, "text": digest})
                print(f"Stopped. Step {step} is saved in {printable(directory)}. A rerun resumes.")
                return 130
            if step in (1, args.steps) or step % _REPORT_EVERY == 0:
                manager.save_async(step, {"state": state, "text": digest})
                test_loss = sharded_loss(state.params, test_batch)
                print(
                    f"step {step:5}  loss {np.mean(losses):.3f}  held out {test_loss:.3f}  "
                    f"gradient norm {norm:.3f}  lr {rate:.2e}",
                    flush=True,
                )
                losses.clear()

    print(f"Step {int(state.step)} is saved in {printable(directory)}. A sample:\n")
    text = sample(jax.device_get(state.params), held_out, length=300)
    print("\n".join(printable(line.expandtabs()) for line in text.split("\n")))
    return 0


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        causal = jnp.tri(x.shape[1], dtype=bool)[None, None]
        x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=causal)
        hidden = nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        return x + nn.Dense(width)(hidden)


class Transformer(nn.Module):
    width: int = 96
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        positions = jnp.arange(tokens.shape[1])[None]
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(CONTEXT, self.width)(positions)
        for _ in range(self.layers):
            x = Block()(x)
        return nn.Dense(256)(nn.LayerNorm()(x))


def init(key: Array) -> PyTree:
    return Transformer().init(key, jnp.zeros((1, CONTEXT), jnp.int32))["params"]


def schedule(count: Array) -> Array:
    """Warms up, then decays. It ignores the run's length, so a finished run can be extended."""
    progress = (count + 1) / 100
    return 6e-3 * jnp.minimum(progress, progress**-0.5)


@jax.jit
def loss(params: PyTree, batch: Array) -> Array:
    """The mean cross-entropy of each next byte, in nats."""
    tokens = batch.astype(jnp.int32)
    logits = _logits(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def sample(params: PyTree, prompt: np.ndarray, length: int) -> str:
    """Continues the last `CONTEXT` bytes of `prompt`."""

    @jax.jit
    def generate(params: PyTree, window: Array) -> Array:
        def extend(window: Array, key: Array) -> tuple[Array, Array]:
            token = jax.random.categorical(key, _logits(params, window[None])[0, -1] / 0.7)
            return jnp.append(window[1:], token), token

        return jax.lax.scan(extend, window, jax.random.split(jax.random.key(0), length))[1]

    tokens = generate(params, prompt[-CONTEXT:].astype(np.int32))
    return bytes(tokens.tolist()).decode(errors="replace")


def _logits(params: PyTree, tokens: Array) -> Array:
    # The forward pass is in float32, whatever the dtype in which the weights are stored.
    return jnp.asarray(Transformer().apply({"params": optax.tree.cast(params, "float32")}, tokens))


def read_text(path: Path | None) -> np.ndarray:
    """Returns the UTF-8 bytes of a text file, or else of the language reference behind `help()`."""
    if path is None:
        return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 GiB, the most that the demo reads.")
    try:
        data = path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if b"\0" in data:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    if len(data) < _MIN_BYTES:
        raise ValueError(f"{path} has {len(data)} bytes, but the demo needs {_MIN_BYTES:,}.")
    return np.frombuffer(data, np.uint8)


def split_text(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the text to train on, and the last tenth, which is held out."""
    cut = len(data) * 9 // 10
    return data[:cut], data[cut:]


def windows(data: np.ndarray, count: int, *seed: int) -> np.ndarray:
    """Returns rows of `CONTEXT + 1` bytes. They depend on `seed` alone, so a run can resume."""
    starts = np.random.default_rng(seed).integers(len(data) - CONTEXT, size=(count, 1))
    return data[starts + np.arange(CONTEXT + 1)]
