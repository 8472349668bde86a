"""A small GPT-2 run. As a script, it is one rank of a job that saves or loads with DCP."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from tests.interop import gpt2_torch

# An odd vocabulary makes two shards uneven.
SIZES = {"vocabulary": 61, "context": 16, "width": 32, "heads": 4, "layers": 2}
LR, TOTAL = 3e-3, 60
BATCHES = np.random.default_rng(0).integers(20, size=(TOTAL, 4, 17)).cumsum(-1) % 61
ALGORITHMS = {"adamw": torch.optim.AdamW, "adamax": torch.optim.Adamax}


def start(algorithm, dense=torch.nn.Linear, *, seed=0, mesh=None, **settings):
    torch.manual_seed(seed)
    model = gpt2_torch.GPT2(**SIZES, dense=dense)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = ALGORITHMS[algorithm](gpt2_torch.groups(model), lr=LR, **settings)
    return model, optimizer, schedule(optimizer, 0)


def schedule(optimizer, position):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / TOTAL, position - 1)


def dcp_state(model, optimizer, **options):
    states = dsd.get_state_dict(model, optimizer, options=dsd.StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def awkward():
    """Tensors and how to split them: by columns, unevenly, and with an empty shard."""
    grid = torch.arange(35.0).reshape(5, 7)
    return {
        "columns": (grid, Shard(1)),
        "rows": (grid.bfloat16(), Shard(0)),
        "one_row": (grid[:1].long(), Shard(0)),
        "replicated": (grid.T, Replicate()),
    }


def save(folder, mesh):
    tensors = {k: distribute_tensor(x, mesh, [how]) for k, (x, how) in awkward().items()}
    dcp.save(tensors, checkpoint_id=folder / "awkward")
    model, optimizer, scheduler = start("adamw", mesh=mesh)
    gpt2_torch.train(model, optimizer, scheduler, BATCHES[:10])
    for name in ("nested", "flat"):
        state = dcp_state(model, optimizer, flatten_optimizer_state_dict=name == "flat")
        dcp.save(state | {"scheduler": scheduler.state_dict()}, checkpoint_id=folder / name)
    return gpt2_torch.train(model, optimizer, scheduler, BATCHES[10:50])


def load(folder, mesh):
    model, optimizer, _ = start("adamw", seed=1, mesh=mesh)
    state = dcp_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "nested")
    dsd.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return gpt2_torch.train(model, optimizer, schedule(optimizer, 30), BATCHES[30:50])


if __name__ == "__main__":
    task, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    result = {"save": save, "load": load}[task](folder, init_device_mesh("cpu", (2,)))
    (folder / f"losses-{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()
