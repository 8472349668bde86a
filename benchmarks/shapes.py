"""The shapes of the arrays that the benchmarks use."""

import math


def transformer_layers(layers, width):
    """GPT-2's blocks: 12 arrays each."""
    block = {
        "ln_1.weight": (width,),
        "ln_1.bias": (width,),
        "attn.c_attn.weight": (width, 3 * width),
        "attn.c_attn.bias": (3 * width,),
        "attn.c_proj.weight": (width, width),
        "attn.c_proj.bias": (width,),
        "ln_2.weight": (width,),
        "ln_2.bias": (width,),
        "mlp.c_fc.weight": (width, 4 * width),
        "mlp.c_fc.bias": (4 * width,),
        "mlp.c_proj.weight": (4 * width, width),
        "mlp.c_proj.bias": (width,),
    }
    return {f"h.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}


def gpt2(layers, width):
    ends = {"wte": (50257, width), "wpe": (1024, width), "ln_f.w": (width,), "ln_f.b": (width,)}
    return transformer_layers(layers, width) | ends


def large_shapes(scale):
    """A transformer's 19 layers and its embeddings: 230 arrays and about 1 GB."""
    width = 1024
    layer = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer += [(3 * width,), (4 * width,), *[(width,)] * 6]
    embeddings = [(max(1, round(9000 * scale)), width), (1024, width)]
    return embeddings + layer * max(1, round(19 * scale))


def small_shapes(scale):
    return [(1024,)] * max(1, round(5000 * scale))


def single_shape(scale):
    return [(max(1, round(10**9 * scale)),)]


def float32_bytes(shapes):
    return 4 * sum(map(math.prod, shapes))


def describe(shapes):
    return f"{len(shapes):,} arrays, {float32_bytes(shapes) / 1e6:,.0f} MB"


DISTILGPT2 = gpt2(6, 768)  # 82M parameters in 76 leaves
BILLION = gpt2(18, 2048)
SMALL_LEAVES = {f"w{i}": (32, 32) for i in range(1000)}
