"""DistilGPT2 and a text to fine-tune it on.

The weights are Hugging Face's distilbert/distilgpt2, which huggingface_hub downloads. The text is
the Python Software Foundation's language reference, as it ships in `pydoc_data`.
"""

from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from fnopt import interop

MODEL = "distilbert/distilgpt2"
SIZES = {"vocabulary": 50257, "context": 1024, "width": 768, "heads": 12, "layers": 6}
LR = 1e-4


def weights():
    """The published weights by PyTorch's names, with both names of the tied embedding."""
    published = interop.read(hf_hub_download(MODEL, "model.safetensors"))
    published = {name: x for name, x in published.items() if not name.endswith(".attn.bias")}
    return published | {"lm_head.weight": published["transformer.wte.weight"]}


def tokens():
    # Some topics repeat others whole, and would leak into the part that is held out.
    lines = dict.fromkeys(line.strip() for text in topics.values() for line in text.splitlines())
    text = " ".join(" ".join(lines).split())
    return np.array(AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False), np.int32)


def batches(tokens, steps, seed=0):
    """Two passages of 64 tokens, and one more to predict, for each step."""
    starts = np.random.default_rng(seed).integers(len(tokens) - 65, size=(steps, 2, 1))
    return tokens[starts + np.arange(65)]
