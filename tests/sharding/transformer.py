"""A Llama-like transformer with scanned layers, trained as the manual shows."""

import contextlib
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import fnopt
from fnopt import accumulate, scan_layers


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    vocabulary: int

    def shapes(self):
        n, d, f = self.layers, self.width, self.hidden
        shared = d // self.heads * self.shared_heads
        layers = {"q": (n, d, d), "k": (n, d, shared), "v": (n, d, shared), "o": (n, d, d)}
        layers |= {"gate": (n, d, f), "up": (n, d, f), "down": (n, f, d)}
        layers |= {"attention_norm": (n, d), "mlp_norm": (n, d)}
        head = {"norm": (d,), "out": (d, self.vocabulary)}
        return {"embed": (self.vocabulary, d), "layers": layers, "head": head}

    def parameters(self):
        return sum(map(math.prod, jax.tree.leaves(self.shapes(), is_shape)))


TINY = Sizes(3, 32, 48, 4, 2, 40)
# XLA makes the same program, but spends no time on its machine code.
QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def is_shape(node):
    return isinstance(node, tuple)


def init(sizes, dtype="float32"):
    shapes, structure = jax.tree.flatten(sizes.shapes(), is_shape)
    keys = jax.random.split(jax.random.key(0), len(shapes))
    normal = (jax.random.normal(key, shape, dtype) for key, shape in zip(keys, shapes, strict=True))
    return structure.unflatten(x / sizes.width**0.5 for x in normal)


def norm(x, scale):
    wide = x.astype("float32")
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * (1 + scale[None, None])


def block(sizes, w, h):
    x = norm(h, w["attention_norm"])
    q, k, v = ((x @ w[n]).reshape(*h.shape[:2], -1, sizes.width // sizes.heads) for n in "qkv")
    k, v = (jnp.concatenate([x] * (sizes.heads // sizes.shared_heads), 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype("float32") / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tri(h.shape[1], dtype=bool)[None, None], scores, -1e30)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(h.dtype), v)
    h += mixed.reshape(h.shape) @ w["o"]
    x = norm(h, w["mlp_norm"])
    return h + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def only_cast(tree, name, dtype):
    """Stands in for `plan.gather`, and leaves the communication to XLA."""
    return optax.tree.cast(tree, dtype)


def loss(sizes, gather, params, batch, dtype="float32"):
    def layer(h, weights):
        return block(sizes, gather(weights, "layers", dtype=dtype), h)

    rows = jax.typeof(batch["x"]).sharding
    embed = gather(params["embed"], "embed", dtype=dtype)
    h = embed.at[batch["x"]].get(out_sharding=rows if rows.mesh.explicit_axes else None)
    h = scan_layers(layer, h, params["layers"])
    head = gather(params["head"], "head", dtype=dtype)
    log_p = jax.nn.log_softmax((norm(h, head["norm"]) @ head["out"]).astype("float32"))
    losses = -(log_p * jax.nn.one_hot(batch["y"], sizes.vocabulary)).sum(-1)
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def make_batch(sizes, rows, tokens, seed=0):
    x, y, mask = jax.random.randint(jax.random.key(seed), (3, rows, tokens), 0, sizes.vocabulary)
    return {"x": x, "y": y, "mask": mask % 4 > 0}


def count_tokens(batch):
    return batch["mask"].sum()


def train_step(
    sizes, gather, tx, microbatches=1, dtype="float32", with_optax=False, in_backward=False
):
    loss_of = partial(loss, sizes, gather, dtype=dtype)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        if in_backward:
            return fnopt.step_in_backward(tx, loss_of, params, state, batch)
        differentiate = jax.value_and_grad(loss_of)
        if with_optax:
            rows, mean = len(batch["x"]) // microbatches, optax.microbatching.AccumulationType.MEAN
            differentiate = optax.microbatch(differentiate, 1, rows, mean)
        elif microbatches > 1:
            differentiate = accumulate(loss_of, microbatches, weight=count_tokens)
        value, grads = differentiate(params, batch)
        return *tx.step(grads, params, state), value

    return step


def compile_step(
    sizes, devices, rows, tokens, *, gathered=True, axis_type=None, flags=None, **options
):
    """Compiles a fully sharded step with AdamW, without allocating anything."""
    mesh = jax.sharding.Mesh(devices, "data", axis_types=axis_type and (axis_type,))
    plan, tx = fnopt.sharding.plan(jax.eval_shape(partial(init, sizes)), mesh), fnopt.adamw()
    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    batch = jax.eval_shape(partial(make_batch, sizes, rows, tokens))
    batch = jax.tree.map(lambda x: x.update(sharding=by_rows), batch)
    step = train_step(sizes, plan.gather if gathered else only_cast, tx, **options)
    state = fnopt.sharding.init_optimizer(tx, plan.abstract)
    with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        return step.lower(plan.abstract, state, batch).compile(flags)
