"""GPT-2 in Flax, and how its parameters pair with those of `gpt2_torch`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fnopt import interop


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        qkv = nn.Dense(3 * width, name="c_attn")(x).reshape(*x.shape[:-1], 3 * self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=-2), is_causal=True)
        return nn.Dense(width, name="c_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="c_fc")(x))
        return nn.Dense(x.shape[-1], name="c_proj")(hidden)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        x += Attention(self.heads, name="attn")(layer_norm("ln_1")(x))
        return x + MLP(name="mlp")(layer_norm("ln_2")(x))


class GPT2(nn.Module):
    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        wte = nn.Embed(self.vocabulary, self.width, name="wte")
        positions = jnp.arange(tokens.shape[1])[None]
        x = wte(tokens) + nn.Embed(self.context, self.width, name="wpe")(positions)
        for i in range(self.layers):
            x = Block(self.heads, name=f"h_{i}")(x)
        return wte.attend(layer_norm("ln_f")(x))


def layer_norm(name):
    # PyTorch's epsilon, and its two-pass variance.
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)


def abstract_params(model):
    return jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]


def param_map(weights, params, layout):
    """`layout` is "same" for GPT-2's own Conv1D layers, and "linear" for nn.Linear."""
    return interop.ParamMap(
        weights,
        params,
        rename={"transformer.*": "*", "h.*": "h_*"},
        layouts={"*.c_*.weight": layout},
        tied={"lm_head.weight": "transformer.wte.weight"},
    )


def loss(model, params, tokens):
    logits = model.apply({"params": params}, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(model, tx, params, state, batches):
    """Returns the params, the state and the loss before each step."""

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss, 1)(model, params, tokens)
        return *tx.step(grads, params, state), value

    losses = []
    for tokens in batches:
        params, state, value = step(params, state, tokens)
        losses.append(float(value))
    return params, state, losses
