"""A byte-level transformer, and how to train and sample it."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fnopt._common.names import PyTree
from fnopt.cli._demo._text import CONTEXT
from fnopt.flax import TrainState
from fnopt.optim import Group

BATCH = 16
NO_DECAY = Group("*.bias", "*.scale", weight_decay=0.0)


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


@partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, batch: Array) -> tuple[TrainState, Array]:
    """Returns the new state, and a vector of the loss, the gradient norm and the learning rate."""
    value, grads = jax.value_and_grad(loss)(state.params, batch)
    state, metrics = state.apply_gradients(grads=grads, metrics=True)
    return state, jnp.stack([value, metrics.grad_norm, metrics.lr[0]])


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
