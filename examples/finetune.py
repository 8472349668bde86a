"""Fine-tunes a GPT-2 of Hugging Face in JAX, and exports it for transformers or PEFT.

    python examples/finetune.py [TEXT] [--lora 8] [--steps 200] [--dir finetune]

If it is stopped, the same command goes on from the last checkpoint.
It needs: pip install grain torch transformers peft
"""

import argparse
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx
from huggingface_hub import snapshot_download
from rich.progress import track

import fnopt
from fnopt import checkpoint, interop, sharding


class Block(nnx.Module):
    def __init__(self, config, rank, rngs):
        width, self.heads = config.n_embd, config.n_head
        hidden, eps = config.n_inner or 4 * width, config.layer_norm_epsilon
        self.ln_1 = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        if rank:
            self.qkv = nnx.LoRALinear(width, 3 * width, lora_rank=rank, rngs=rngs)
        else:
            self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, h):
        q, k, v = jnp.unstack(
            self.qkv(self.ln_1(h)).reshape(*h.shape[:2], 3, self.heads, -1), axis=2
        )
        h += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape))
        return h + self.down(jax.nn.gelu(self.up(self.ln_2(h))))


class GPT2(nnx.Module):
    def __init__(self, config, rank):
        rngs = nnx.Rngs(0)
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.ln_f = nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.n_layer)
        self.layers = jax.vmap(lambda key: Block(config, rank, nnx.Rngs(key)))(keys)

    def __call__(self, tokens, plan):
        wte, wpe, ln_f = (plan.gather(getattr(self, name), name) for name in ("wte", "wpe", "ln_f"))
        h = wte(tokens) + wpe(jnp.arange(tokens.shape[1])[None])
        h = fnopt.scan_layers(lambda h, layer: plan.gather(layer, "layers")(h), h, self.layers)
        return wte.attend(ln_f(h))


def param_map(weights, model):
    """GPT-2's Conv1D already has Flax's layout. Its files may also hold attention masks."""
    modules = {"attn.c_attn": "qkv", "attn.c_proj": "out", "mlp.c_fc": "up", "mlp.c_proj": "down"}
    return interop.ParamMap(
        weights,
        nnx.state(model, nnx.Not(nnx.LoRAParam)),
        rename={"transformer.*": "*"}
        | {f"*.{old}.*": f"*.{new}.*" for old, new in modules.items()},
        layouts={"*.c_*.weight": "same"},
        stack={"h.{i}.*": "layers.*"},
        ignore=["*.attn.bias", "*.attn.masked_bias"],
    )


def load_pretrained(folder, weights, mapping, plan):
    """Reads the weights into their shards, starts any adapter at zero, and checks the port."""

    def init_adapter(name, leaf):
        noise = jax.random.normal(jax.random.key(0), leaf.shape, leaf.dtype)
        return noise / leaf.shape[-2] ** 0.5 if name.endswith("lora_a") else jnp.zeros_like(leaf)

    graph, adapter, base = nnx.split(plan.abstract, nnx.LoRAParam, ...)
    model = nnx.merge(graph, adapter, mapping.params_from_torch(weights, base))
    model = sharding.fill(model, init_adapter, plan=plan)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    result = interop.compare(original, lambda tokens: model(tokens, plan), np.arange(32)[None])
    print(result)
    if result.first is not None:
        sys.exit("The JAX model does not compute what the original does.")
    return model


def make_loader(text, tokenizer, rows, length):
    """Each paragraph is one example, cut or padded to `length` tokens, and one more to predict."""

    def encode(paragraph):
        ids = [tokenizer.eos_token_id, *tokenizer.encode(paragraph, verbose=False)][: length + 1]
        tokens = np.pad(np.array(ids, np.int32), (0, length + 1 - len(ids)))
        return {"tokens": tokens, "mask": np.arange(1, length + 1) < len(ids)}

    paragraphs = [part.strip() for part in text.split("\n\n") if part.strip()]
    if not paragraphs:
        sys.exit("The text is empty.")
    return iter(grain.MapDataset.source(paragraphs).shuffle(0).repeat().map(encode).batch(rows))


def make_train_step(plan, trained, microbatches):
    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        graph, params, frozen = nnx.split(model, trained, ...)

        def loss(params, batch):
            logits = nnx.merge(graph, params, frozen)(batch["tokens"][:, :-1], plan)
            terms = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
            return terms.mean(where=batch["mask"])

        # Micro-batches have different numbers of real tokens, and count accordingly.
        gradient = fnopt.accumulate(loss, microbatches, weight=lambda batch: batch["mask"].sum())
        value, grads = gradient(params, batch)
        optimizer.update(model, grads)
        return value

    return train_step


def export(folder, model, mapping, config, tokenizer, args):
    if args.lora:
        import peft

        # NNX adds the adapter's product as it is, which is PEFT's `lora_alpha == r`.
        layers = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
        config = peft.LoraConfig(
            r=args.lora, lora_alpha=args.lora, base_model_name_or_path=args.model, **layers
        )
        weights = mapping.lora_to_torch(nnx.state(model, nnx.LoRAParam))
    else:
        weights = mapping.params_to_torch(nnx.state(model))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    interop.write(folder, weights, "safetensors", overwrite=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="default: tune all")
    parser.add_argument("--dir", type=Path, default=Path("finetune"), help="for all the results")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--lr", type=float, help="default: 1e-3 for LoRA, and 5e-5 otherwise")
    parser.add_argument("--rows", type=int, default=2, help="of a micro-batch, on each device")
    parser.add_argument("--microbatches", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="the tokens in a row")
    return parser.parse_args()


def main():
    args = parse_arguments()
    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    config = transformers.AutoConfig.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if args.length > config.n_positions:
        sys.exit(f"--length must be at most the model's {config.n_positions}.")
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    plan = sharding.plan(nnx.eval_shape(lambda: GPT2(config, args.lora)), mesh)
    weights = interop.read(source, mmap=True)
    # Some files leave out this prefix, which PEFT needs.
    weights = {f"transformer.{n.removeprefix('transformer.')}": x for n, x in weights.items()}
    mapping = param_map(weights, plan.abstract)

    # A run that has a checkpoint loads it into an abstract model, and takes no memory until then.
    manager = checkpoint.Manager(args.dir / "checkpoints", keep=2)
    is_new = manager.latest_step() is None
    model = load_pretrained(source, weights, mapping, plan) if is_new else plan.abstract
    trained = nnx.LoRAParam if args.lora else nnx.Param
    rate = optax.linear_schedule(0.0, args.lr or (1e-3 if args.lora else 5e-5), 10)
    no_decay = fnopt.Group("*.bias", "*.scale", weight_decay=0.0, optional=True)
    tx = fnopt.adamw(rate, groups=[no_decay], max_grad_norm=1.0)
    optimizer = fnopt.flax.Optimizer(model, tx, wrt=trained)
    loader = make_loader(text, tokenizer, args.rows * args.microbatches * mesh.size, args.length)

    def run_state():
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "data": loader}

    last, saved = manager.resume(run_state())  # This also moves the loader to its saved place.
    nnx.update(model, saved["model"])
    nnx.update(optimizer, saved["optimizer"])
    if last is not None:
        print(f"Resuming from step {last}.")

    train_step = make_train_step(plan, trained, args.microbatches)
    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    with checkpoint.Preemption(signal.SIGTERM, signal.SIGINT) as notice, manager:
        for step in track(range((last or 0) + 1, args.steps + 1), "Training", transient=True):
            loss = train_step(model, optimizer, jax.device_put(next(loader), by_rows))
            print(f"step {step:4}  loss {loss:.4f}", flush=True)
            if notice.reached(step):
                manager.save(step, run_state())
                sys.exit(f"Stopped. Step {step} is saved, and the same command resumes.")
            if step % args.save_every == 0 or step == args.steps:
                manager.save_async(step, run_state())

    export(args.dir / "model", model, mapping, config, tokenizer, args)
    print(f"The {'adapter' if args.lora else 'model'} is in {args.dir / 'model'}.")


if __name__ == "__main__":
    main()
