"""Runs that DeepSpeed, FSDP, bitsandbytes and torchao really saved. make.py describes them."""

import tarfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from fnopt import interop

HERE = Path(__file__).parent
# What Trainer does not save beside a sharded state.
FSDP = {"max_grad_norm": 1.0, "lr_lambda": lambda t: jnp.minimum(t / 4, (20 - t) / 16)}


def unpack(name, folder):
    """Returns the checkpoint's path, and what the run's own tool saw."""
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run", interop.read(folder / "expected.safetensors")


def write_zero(folder, shapes, ranks, stage):
    """Writes a ZeRO run of any size. Returns its masters, which its moments equal too."""
    rng, tag = np.random.default_rng(0), folder / "global_step10"
    masters = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}

    def divided(vector):
        return np.pad(vector, (0, -vector.size % ranks)).reshape(ranks, -1)

    vectors = [x.ravel() for x in masters.values()]
    parts = np.hstack([*map(divided, vectors)]) if stage == 3 else divided(np.hstack(vectors))
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
    keys = ("optimizer_state_dict", "fp32_flat_groups")
    keys = keys if stage == 3 else ("base_optimizer_state", "single_partition_of_fp32_groups")
    for rank, part in enumerate(parts):
        entry = {"step": 10, "exp_avg": part, "exp_avg_sq": part}
        optimizer = {"state": {0: entry}, "param_groups": [group | {"params": [0]}]}
        state = {keys[0]: optimizer, keys[1]: [part], "partition_count": ranks}
        file = tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        interop.write(file, {"optimizer_state_dict": state})
    model = {
        "module": {name: np.zeros(0, "bfloat16") for name in shapes} if stage == 3 else masters,
        "param_shapes": [shapes],
        "ds_config": {"gradient_clipping": 1.0},
        "buffer_names": [],
        "optimizer": None,
        "global_steps": 10,
        "skipped_steps": 0,
        "mp_world_size": 1,
    }
    interop.write(tag / f"{'zero_pp_rank_0_' * (stage == 3)}mp_rank_00_model_states.pt", model)
    (folder / "latest").write_text(tag.name)
    return masters
