"""Tiny Llama, Gemma 2 and Mixtral, and their ports to JAX.

The ports scan their layers, fuse their projections, interleave the rotary pairs, and pad the
vocabulary. `fault` plants a mistake in the code of layer `FAULTY_LAYER`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

from fnopt import interop, scan_layers

LAYERS, WIDTH, HIDDEN, HEAD, EXPERTS, VOCABULARY, PADDED = 3, 32, 40, 8, 4, 29, 36
FAULTY_LAYER = 1
TOKENS = np.random.default_rng(0).integers(4, size=(28, 8)).cumsum(-1)
PAIRS = np.arange(HEAD).reshape(2, -1).T.ravel()


def torch_model(kind):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD}
    sizes |= {"num_hidden_layers": LAYERS, "rms_norm_eps": 1e-6, "pad_token_id": None}
    sizes |= {
        "llama": {},
        "gemma2": {"query_pre_attn_scalar": HEAD},
        "mixtral": {"num_local_experts": EXPERTS, "rope_parameters": {"rope_theta": 1e4}},
    }[kind]
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=kind == "gemma2", **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


def abstract_params(kind, dtype="float32"):
    shapes = {"attn.qkv.kernel": (WIDTH, 8, HEAD), "attn.o_proj.kernel": (WIDTH, WIDTH)}
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (
        kind == "gemma2"
    )
    shapes |= {f"{name}_layernorm.scale": (WIDTH,) for name in norms}
    experts = (EXPERTS,) * (kind == "mixtral")
    shapes["mlp.gate_up.kernel"] = (*experts, WIDTH, 2 * HIDDEN)
    shapes["mlp.down_proj.kernel"] = (*experts, HIDDEN, WIDTH)
    shapes |= {"mlp.gate.kernel": (WIDTH, EXPERTS)} if experts else {}
    ends = {"embed_tokens.embedding": (PADDED, WIDTH), "norm.scale": (WIDTH,)}
    ends |= {} if kind == "gemma2" else {"lm_head.kernel": (WIDTH, PADDED)}
    layers = {name: jax.ShapeDtypeStruct((LAYERS, *x), dtype) for name, x in shapes.items()}
    return {"layers": layers} | {name: jax.ShapeDtypeStruct(x, dtype) for name, x in ends.items()}


def rules(kind):
    """The arguments of each model's ParamMap."""
    options = {
        "rename": {"model.*": "*", "*.self_attn.*": "*.attn.*"},
        "values": {"*.[qk]_proj.weight": interop.Reorder(PAIRS), "*embed_tokens.*": interop.Pad()},
        "layouts": lambda name, x: "linear" if len(x.shape) == 2 and "embed" not in name else None,
        "fuse": {
            "*.qkv.weight": ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"],
            "*.gate_up.weight": ["*.gate_proj.weight", "*.up_proj.weight"],
        },
        "stack": {"layers.{i}.*": "layers.*"},
    }
    if kind == "gemma2":
        options["values"]["*norm.weight"] = interop.Offset(1.0)
    else:
        options["values"]["lm_head.weight"] = interop.Pad()
    if kind == "mixtral":
        options["rename"] |= {"*.block_sparse_moe.*": "*.mlp.*", "*.w2.*": "*.down_proj.*"}
        options["fuse"]["*.gate_up.weight"] = ["*.w1.weight", "*.w3.weight"]
        options["stack"]["layers.{i}.mlp.experts.{j}.*"] = "layers.mlp.*"
    return options


def logits(kind, params, tokens, fault=None):
    is_gemma = kind == "gemma2"

    def norm(x, scale, eps=1e-6):
        mean_square = jnp.mean(x.astype("float32") ** 2, -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + eps) * scale[None, None]).astype(x.dtype)

    def layer(h, weights):
        w, number = weights

        def unless(name, right, wrong):
            return jnp.where(number == FAULTY_LAYER, wrong, right) if name == fault else right

        def rotated(x):
            rates = unless("rotary base", 1e4, 5e5) ** (-jnp.arange(0, HEAD, 2) / HEAD)
            angles = jnp.outer(jnp.arange(x.shape[1]), rates)[None, :, None]
            a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
            return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)

        x = norm(h, w["input_layernorm.scale"], unless("epsilon", 1e-6, 1e-2))
        q, k, v = jnp.split(jnp.tensordot(x, w["attn.qkv.kernel"], 1), [4, 6], 2)
        k, v = (unless("head order", x.repeat(2, 2), jnp.tile(x, (1, 1, 2, 1))) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotated(q), rotated(k))
        scores /= unless("attention scale", HEAD**0.5, HEAD)
        scores = 50 * jnp.tanh(scores / 50) if is_gemma else scores
        visible = unless("mask", jnp.tri(h.shape[1], dtype=bool), True)[None, None]
        attention = jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(h.dtype)
        x = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(h.shape) @ w["attn.o_proj.kernel"]
        h += norm(x, w["post_attention_layernorm.scale"]) if is_gemma else x

        x = norm(h, w[f"{'pre_feedforward' if is_gemma else 'post_attention'}_layernorm.scale"])
        gate, up = jnp.split(jnp.einsum("btd,...df->...btf", x, w["mlp.gate_up.kernel"]), 2, -1)
        gate = unless("activation", (jax.nn.gelu if is_gemma else jax.nn.silu)(gate), gate.clip(0))
        y = jnp.einsum("...btf,...fd->...btd", gate * up, w["mlp.down_proj.kernel"])
        if kind == "mixtral":
            shares = jax.nn.softmax(x @ w["mlp.gate.kernel"])
            shares *= shares >= jax.lax.top_k(shares, 2)[0][..., 1:]
            shares /= unless("router", shares.sum(-1, keepdims=True), 1)
            y = jnp.einsum("ebtd,bte->btd", y, shares)
        return h + (norm(y, w["post_feedforward_layernorm.scale"]) if is_gemma else y)

    embedding = params["embed_tokens.embedding"]
    h = embedding[tokens] * (WIDTH**0.5 if is_gemma and fault != "embedding scale" else 1)
    h = norm(scan_layers(layer, h, (params["layers"], jnp.arange(LAYERS))), params["norm.scale"])
    result = 30 * jnp.tanh(h @ embedding.T / 30) if is_gemma else h @ params["lm_head.kernel"]
    return jnp.where(jnp.arange(PADDED)[None, None] < VOCABULARY, result, -1e30)


def loss(kind, params, tokens):
    predicted = logits(kind, params, tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[:, 1:]).mean()
