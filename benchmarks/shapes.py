"""The parameter shapes that the optimizer benchmarks use."""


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


def llama(layers):
    """Llama 2's shapes, which come to 70B parameters at 80 layers."""
    width, hidden, vocabulary = 8192, 28672, 32000
    block = dict.fromkeys(("query", "out"), (width, width))
    block |= dict.fromkeys(("key", "value"), (width, width // 8))
    block |= dict.fromkeys(("gate", "up"), (width, hidden)) | {"down": (hidden, width)}
    block |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    ends = {"embed": (vocabulary, width), "norm": (width,), "head": (width, vocabulary)}
    return {f"layers.{i}.{n}": shape for i in range(layers) for n, shape in block.items()} | ends


DISTILGPT2 = gpt2(6, 768)  # 82M parameters in 76 leaves
BILLION = gpt2(18, 2048)
SMALL_LEAVES = {f"w{i}": (32, 32) for i in range(1000)}
