"""Llama as large JAX models have it: layers stacked for `scan`, and projections fused."""

import jax
import jax.numpy as jnp
import optax

from fnopt import interop


def abstract_params(config, mesh):
    n, d, f = config.num_hidden_layers, config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads + 2 * config.num_key_value_heads

    def sharded(name, axis, *shape):
        spec = jax.P(*[None] * axis, *mesh.axis_names)
        return {name: jax.ShapeDtypeStruct(shape, "f4", sharding=jax.NamedSharding(mesh, spec))}

    return {
        "embed_tokens": sharded("embedding", 0, config.vocab_size, d),
        "norm": sharded("scale", 0, d),
        "layers": {
            "input_layernorm": sharded("scale", 1, n, d),
            "post_attention_layernorm": sharded("scale", 1, n, d),
            "self_attn": {
                "qkv": sharded("kernel", 1, n, d, heads, config.head_dim),
                "o_proj": sharded("kernel", 1, n, d, d),
            },
            "mlp": {
                "gate_up": sharded("kernel", 2, n, d, 2 * f),
                "down_proj": sharded("kernel", 1, n, f, d),
            },
        },
    }


def param_map(weights, like):
    return interop.ParamMap(
        weights,
        like,
        rename={"model.*": "*"},
        layouts={"*_proj.weight": "linear"},
        fuse={
            "*.qkv.weight": ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"],
            "*.gate_up.weight": ["*.gate_proj.weight", "*.up_proj.weight"],
        },
        stack={"layers.{i}.*": "layers.*"},
    )


def loss(config, params, tokens):
    def norm(p, x):
        mean_square = jnp.mean(x * x, -1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * p["scale"][None, None]

    def rotated(x):
        half = config.head_dim // 2
        angles = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** (-jnp.arange(half) / half))[None, :, None]
        a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x, p):
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        qkv = jnp.tensordot(norm(p["input_layernorm"], x), p["self_attn"]["qkv"]["kernel"], 1)
        q, k, v = jnp.split(qkv, [heads, heads + shared], 2)
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(x.shape) @ p["self_attn"]["o_proj"]["kernel"]
        hidden = norm(p["post_attention_layernorm"], x) @ p["mlp"]["gate_up"]["kernel"]
        gate, up = jnp.split(hidden, 2, -1)
        return x + (jax.nn.silu(gate) * up) @ p["mlp"]["down_proj"]["kernel"], None

    embedding = params["embed_tokens"]["embedding"]
    x, _ = jax.lax.scan(layer, embedding[tokens[:, :-1]], params["layers"])
    logits = norm(params["norm"], x) @ embedding.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
