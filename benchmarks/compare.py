"""Times `interop.compare` on DistilGPT2 with 32 tokens, and measures the memory that it adds.

python -m benchmarks.compare
"""

import time

import jax
import transformers

from benchmarks import distilgpt2
from benchmarks.measuring import peak_mib
from fnopt import interop
from tests.interop import gpt2_jax


def main():
    original = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2.MODEL)
    model, weights = gpt2_jax.GPT2(**distilgpt2.SIZES), original.state_dict()
    like = gpt2_jax.abstract_params(model)
    params = gpt2_jax.param_map(weights, like, "same").params_from_torch(weights, like)
    both = 2 * sum(x.nbytes for x in jax.tree.leaves(params)) / 2**20
    tokens = distilgpt2.tokens()[None, :32]

    def measure(title):
        port = jax.jit(model.apply)
        start = time.perf_counter()
        added, result = peak_mib(
            interop.compare, original, lambda x: port({"params": params}, x), tokens
        )
        seconds = time.perf_counter() - start
        print(
            f"{title}: {seconds:.1f} s, {added:.0f} MiB beside the models' {both:.0f}\n{result}\n"
        )

    measure("A right port")
    projection = params["h_3"]["attn"]["c_proj"]
    projection["kernel"] = projection["kernel"].T
    measure("With layer 3's output projection transposed")


if __name__ == "__main__":
    main()
