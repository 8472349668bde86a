"""Llama and Mixtral as JAX functions of PyTorch's state dict, and a loop that trains them."""

import jax
import jax.numpy as jnp
import numpy as np


def loss(weights, tokens, *, heads, scale=2.0):
    """The mean cross entropy. The embedding is tied, and LoRA's matrices are scaled by `scale`."""

    def linear(name, x):
        y = x @ weights[f"{name}.weight"].T
        if f"{name}.lora_A.weight" in weights:
            y += scale * x @ weights[f"{name}.lora_A.weight"].T @ weights[f"{name}.lora_B.weight"].T
        return y

    def norm(name, x):
        scaled = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        return scaled * weights[f"{name}.weight"][None, None]

    def rotary(x):
        half = x.shape[-1] // 2
        angles = np.outer(np.arange(x.shape[1]), 1e4 ** (-np.arange(half) / half))[None, :, None]
        a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def attention(name, x):
        size = x.shape[-1] // heads
        q, k, v = (linear(f"{name}.{p}_proj", x).reshape(*x.shape[:2], -1, size) for p in "qkv")
        mixed = jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
        return linear(f"{name}.o_proj", mixed.reshape(x.shape))

    def gated(gate, up, down, x):
        return linear(down, jax.nn.silu(linear(gate, x)) * linear(up, x))

    def experts(name, x):
        shares = jax.nn.softmax(linear(f"{name}.gate", x))
        shares *= shares >= jax.lax.top_k(shares, 2)[0][..., 1:]
        shares /= shares.sum(-1, keepdims=True)
        return sum(
            shares[..., i : i + 1] * gated(*(f"{name}.experts.{i}.w{n}" for n in "132"), x)
            for i in range(shares.shape[-1])
        )

    h = (table := weights["model.embed_tokens.weight"])[tokens]
    for i in range(sum(name.endswith("input_layernorm.weight") for name in weights)):
        layer = f"model.layers.{i}"
        h += attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", h))
        x = norm(f"{layer}.post_attention_layernorm", h)
        if f"{layer}.mlp.up_proj.weight" in weights:
            h += gated(*(f"{layer}.mlp.{p}_proj" for p in ("gate", "up", "down")), x)
        else:
            h += experts(f"{layer}.block_sparse_moe", x)
    logits = jax.nn.log_softmax(norm("model.norm", h) @ table.T)[:, :-1]
    return -jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()


def train(value_and_grad, params, tx, state, batches):
    """Returns the parameters, the state and the losses."""
    losses = []
    for batch in batches:
        value, grads = value_and_grad(params, batch)
        params, state = tx.step(grads, params, state)
        losses.append(float(value))
    return params, state, losses
