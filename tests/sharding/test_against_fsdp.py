"""The same transformer under PyTorch's `fully_shard` and under a plan, on two processes."""

import os

import jax
import numpy as np
import pytest

import fnopt
from fnopt import sharding
from tests import processes
from tests.sharding import transformer
from tests.sharding.transformer import TINY

torch = pytest.importorskip("torch")
SETTINGS = {"lr": 3e-3, "weight_decay": 0.1}


class Weights(torch.nn.Module):
    def __init__(self, arrays):
        super().__init__()
        for name, array in arrays.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))


def norm(x, scale):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + scale, 1e-5)


class Block(Weights):
    def forward(self, h):
        x, size = norm(h, self.attention_norm), TINY.width // TINY.heads
        q, k, v = (
            (x @ w).unflatten(2, (-1, size)).transpose(1, 2) for w in (self.q, self.k, self.v)
        )
        k, v = (x.repeat(1, TINY.heads // TINY.shared_heads, 1, 1) for x in (k, v))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + mixed.transpose(1, 2).flatten(2) @ self.o
        x = norm(h, self.mlp_norm)
        return h + (torch.nn.functional.silu(x @ self.gate) * (x @ self.up)) @ self.down


class Model(Weights):
    def __init__(self, params):
        super().__init__({"embed": params["embed"], **params["head"]})
        rows = ({n: x[i] for n, x in params["layers"].items()} for i in range(TINY.layers))
        self.layers = torch.nn.Sequential(*map(Block, rows))

    def forward(self, x):
        return norm(self.layers(self.embed[x]), self.norm) @ self.out


def with_pytorch(params, batches, address):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, model, losses = jax.process_index(), Model(params), []
    distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
    mesh = distributed.init_device_mesh("cpu", (2,))
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    for batch in batches:
        x, y, mask = (torch.tensor(batch[key]).long().chunk(2)[rank] for key in ("x", "y", "mask"))
        terms = torch.nn.functional.cross_entropy(model(x).mT, y, reduction="none")
        part = (terms * mask).sum() / batch["mask"].sum()
        (2 * part).backward()  # PyTorch averages the processes' gradients.
        optimizer.step()
        optimizer.zero_grad()
        distributed.all_reduce(total := part.detach())
        losses.append(float(total))
    distributed.destroy_process_group()
    return losses


def on_two_processes(params, batches, address):
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes most of the time.
    plan = sharding.plan(params, jax.sharding.Mesh(jax.devices(), "data"), min_size=0)
    tx, losses = fnopt.adamw(**SETTINGS), []
    step = transformer.train_step(TINY, plan.gather, tx, microbatches=2)
    weights = sharding.fully_shard(params, plan)
    state, rows = sharding.init_optimizer(tx, weights), jax.NamedSharding(plan.mesh, jax.P("data"))
    for batch in batches:
        batch = jax.make_array_from_process_local_data(
            rows, jax.tree.map(lambda x: np.split(x, 2)[jax.process_index()], batch)
        )
        weights, state, loss = jax.block_until_ready(step(weights, state, batch))
        losses.append(float(loss))
    return losses, with_pytorch(params, batches, address)


@pytest.mark.slow
def test_twenty_steps_have_pytorchs_losses():
    batches = [transformer.make_batch(TINY, 8, 6, seed % 4) for seed in range(20)]
    arguments = *jax.device_get((transformer.init(TINY), batches)), processes.free_address()
    for ours, theirs in processes.run(on_two_processes, 2, *arguments, devices=1, timeout=400):
        assert theirs[-1] < theirs[0] - 0.5
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
        print(np.abs(np.subtract(ours, theirs)).max())
