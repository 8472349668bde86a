"""Ways to take an optimizer step. Each returns a function that takes some steps and waits."""

import ctypes
import importlib.util
import math
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fnopt


def random_tree(shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return {
        name: jnp.array(0.02 * rng.standard_normal(shape, np.float32), dtype)
        for name, shape in shapes.items()
    }


def through_step(tx, **options):
    return lambda grads, carry: tx.step(grads, *carry, **options)


def through_update(tx, **options):
    import optax

    def step(grads, carry):
        params, state = carry
        updates, state = tx.update(grads, state, params, **options)
        return optax.apply_updates(params, updates), state

    return step


def donated(step, grads, carry):
    step = jax.jit(step, donate_argnums=1)

    def run(steps):
        nonlocal carry
        for _ in range(steps):
            carry = step(grads, carry)
        jax.block_until_ready(carry)

    return run


def transform(route, tx, grads):
    params = jax.tree.map(jnp.copy, grads)
    return donated(route(tx), grads, (params, tx.init(params)))


def train_state(tx, grads):
    state = fnopt.flax.TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, grads), tx=tx)
    return donated(lambda grads, state: state.apply_gradients(grads=grads), grads, state)


def named(grads):
    optimizer = fnopt.NamedOptimizer(grads)

    def run(steps):
        for _ in range(steps):
            optimizer.step(grads)
        jax.block_until_ready(optimizer.params)

    return run


def why_no_pytorch():
    """Why PyTorch cannot run on JAX's device, or None if it can."""
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    platform = jax.default_backend()
    if platform == "cpu" or (platform == "gpu" and torch.cuda.is_available()):
        return None
    return f"torch {torch.__version__} cannot use the {platform.upper()}"


def pytorch(name, grads, *, clip=False, **options):
    """Returns None where PyTorch cannot run on JAX's device."""
    if why_no_pytorch():
        return None
    import torch

    params = [torch.from_dlpack(grad).clone() for grad in grads.values()]
    for param in params:
        param.grad = param.clone()
    optimizer = getattr(torch.optim, name)(params, lr=1e-3, **options)

    def run(steps):
        for _ in range(steps):
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
        if params[0].is_cuda:
            torch.cuda.synchronize()

    return run


def copy(shapes):
    """Reads and writes as many bytes as a float32 step does, which is 28 per parameter."""
    size = sum(map(math.prod, shapes.values()))
    # XLA would drop a copy that changes nothing.
    return donated(lambda _, x: x + 1, None, jnp.ones((7, size // 2)))


def bare(shapes):
    """Moves a float32 step's 28 bytes per parameter: in C on a CPU, and as a copy elsewhere."""
    if jax.default_backend() != "cpu":
        return copy(shapes)
    size = sum(map(math.prod, shapes.values()))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("bare.c"), Path(folder, "bare.so")
        flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).bare
    streams = [np.ones(size + 80 * k, np.float32)[-size:] for k in range(4)]

    def run(steps):
        for _ in range(steps):
            loop(ctypes.c_size_t(size), *(stream.ctypes for stream in streams))

    return run
