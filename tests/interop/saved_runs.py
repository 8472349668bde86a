"""Checkpoints in the layouts of Trainer and Lightning. frameworks.py tests the real ones."""

import json
import pickle

import numpy as np

from fnopt import interop
from fnopt.interop.formats import FORMATS
from fnopt.interop.formats._pickle import Call

ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False}
ADAMW |= {"decoupled_weight_decay": True}


def tensors(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


WEIGHTS = tensors({f"h.{i}.{n}": s for i in "01" for n, s in (("weight", (4, 8)), ("bias", (4,)))})
GROUPS = [["h.0.weight", "h.1.weight"], ["h.0.bias", "h.1.bias"]]


def optimizer(weights=WEIGHTS, groups=GROUPS, step=10, **settings):
    """It numbers its parameters. Each first moment equals its weight."""
    number = {name: i for i, name in enumerate(name for group in groups for name in group)}
    return {
        "state": {
            i: {"step": np.array(step, "f4"), "exp_avg": weights[n], "exp_avg_sq": weights[n] ** 2}
            for n, i in number.items()
        },
        "param_groups": [
            ADAMW | {"lr": 0.5, **settings, "params": [number[n] for n in group]}
            for group in groups
        ],
    }


def trainer_run(folder, saved=None, weights=WEIGHTS, skipped=0, **arguments):
    """At step 10 of a linear decay from 1 over 20 steps, less those that were skipped."""
    at = 10 - skipped
    saved = saved or optimizer(step=at, lr=1 - at / 20, initial_lr=1.0)
    interop.write(folder / "optimizer.pt", saved)
    interop.write(folder / "model.safetensors", weights)
    lambdas = {"lr_lambdas": [{}, {}], "base_lrs": [1.0, 1.0], "_last_lr": [1 - at / 20] * 2}
    interop.write(folder / "scheduler.pt", lambdas | {"last_epoch": at})
    state = {"global_step": 10, "max_steps": 20, "epoch": 2.5}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    fields = {
        "lr_scheduler_type": "linear",
        "optim": "adamw_torch",
        "learning_rate": 1.0,
        "max_grad_norm": 1.0,
        "weight_decay": 0.1,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_epsilon": 1e-8,
    } | arguments
    for enum in ("lr_scheduler_type", "optim"):
        fields[enum] = Call("transformers.Enum", (fields[enum],))
    settings = Call("transformers.TrainingArguments", (), fields, call_opcode=pickle.NEWOBJ)
    FORMATS["torch"](settings, folder / "training_args.bin")
    return folder


def lightning_run(path, saved=None, weights=WEIGHTS, schedulers=(), each=4, **changes):
    """At step 10, with `each` steps to an epoch."""

    def counted(total, current):
        stages = "ready", "started", "processed", "completed"
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    steps, epochs = counted(10, 10 % each), counted(10 // each, 10 // each)
    epochs["total"] |= dict.fromkeys(("ready", "started"), 10 // each + 1)
    loop = {
        "epoch_loop.state_dict": {},
        "epoch_loop.batch_progress": steps | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": counted(0, 0),
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": steps}},
        "epoch_loop.manual_optimization.optim_step_progress": counted(0, 0),
        "epoch_progress": epochs,
    }
    checkpoint = {"pytorch-lightning_version": "2.6.6", "global_step": 10, "state_dict": weights}
    checkpoint |= {"optimizer_states": [saved or optimizer()], "lr_schedulers": list(schedulers)}
    interop.write(path, checkpoint | {"loops": {"fit_loop": loop}} | changes)
    return path
