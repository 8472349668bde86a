"""Reads what a training loop of one's own saved: one model, one optimizer and any schedulers.

They are in one file or DCP folder, or in the several that Accelerate writes under FSDP.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fnopt._common.names import listing
from fnopt.interop.formats import is_array, open_part
from fnopt.interop.runs import _record
from fnopt.interop.runs._record import Missing, SavedOptimizer, SavedRun, Source, StateDict
from fnopt.interop.runs._schedules import Clock, Scheduler, position

_MODEL_KEYS = "model", "state_dict", "model_state_dict", "model_state", "module", "net"
_TOP = "the top level"
_NO_WRITER = "only the loop knows what else it saves. Use `ParamMap` and `interop.write`"


def read(source: Source) -> list[SavedRun]:
    """Finds the parts of a checkpoint by what they hold, since each loop names them its own way."""
    dicts = dict(_dicts(source.tree, _TOP))
    optimizers = [name for name, x in dicts.items() if {"state", "param_groups"} <= x.keys()]
    schedulers = [x for x in dicts.values() if "last_epoch" in x]
    models = {name: {k: x for k, x in node.items() if is_array(x)} for name, node in dicts.items()}
    # At the top, as torchtitan has them, the weights are among other things such as counters.
    models[_TOP] = {key: x for key, x in models[_TOP].items() if "." in str(key)}
    found = [name for name, weights in models.items() if any(map(np.ndim, weights.values()))]
    found = [name for name in found if name.rpartition(".")[2] in _MODEL_KEYS] or found
    if not optimizers or not found:
        return []
    if optimizers[1:] or found[1:]:
        raise ValueError(
            f"It has the models {listing(found)} and the optimizers {listing(optimizers)}, and "
            "not one of each. Use `interop.read` and `fnopt.from_state_dict`."
        )
    optimizer = _record.parse_optimizer(dicts[optimizers[0]])
    return [run_of("PyTorch", source, models[found[0]], optimizer, schedulers)]


def read_fsdp(source: Source) -> list[SavedRun]:
    """Parses Accelerate's folder under FSDP: two DCP folders, or two files for a full state."""
    folder = source.path
    if not any(folder.glob("pytorch_model_fsdp*")):
        return []
    if any(folder.glob("pytorch_model_fsdp*rank*")):
        raise ValueError("FSDP saved it as a file for each rank. Save a sharded or a full state.")
    if (folder / "pytorch_model_fsdp_0").is_dir():
        weights = open_part(folder / "pytorch_model_fsdp_0")["model"]
        saved = open_part(folder / "optimizer_0")["optimizer"]
    else:
        weights = open_part(folder / "pytorch_model_fsdp.bin")
        saved = open_part(folder / "optimizer.bin")
    optimizer = _record.parse_optimizer(saved)
    schedulers = list(map(open_part, folder.glob("scheduler.bin")))
    run = run_of("FSDP", source, weights, optimizer, schedulers)
    # DCP spreads the counts over the ranks' files, so one from another step shows in them.
    if len(steps := optimizer.steps()) > 1:
        text = (
            f"The parameters are at the steps {sorted(steps)[-5:]}, so a rank's file may be from "
            "another step. If some parameters only went without gradients, pass strict=False."
        )
        run = run._replace(missing=[*run.missing, Missing(text, ("strict",))])
    return [run]


def run_of(
    framework: str,
    source: Source,
    weights: StateDict,
    optimizer: SavedOptimizer,
    schedulers: list[StateDict],
    step: int | None = None,
) -> SavedRun:
    """Returns a run from its parts, and lists the settings that only the loop's code has."""
    step = max(optimizer.steps(), default=None) if step is None else step
    missing = []
    if step is None:
        missing.append(Missing("The number of steps is not saved. Pass count=.", ("count",)))
    if not (schedulers or optimizer.schedulers or "initial_lr" in optimizer.groups[0]):
        text = "No scheduler is saved, but the loop may have set the rate. Pass lr= or lr_lambda=."
        missing.append(Missing(text, ("lr", "lr_lambda", "groups")))

    def clock(at: int) -> Clock | str:
        if step is not None and at == step // (period := source.steps_per_epoch or 1):
            return Clock(0, period)
        if at == step:
            return Clock(0)
        return f"a scheduler is at {at} (if it counts epochs, pass steps_per_epoch= to read_run)"

    found = [Scheduler(x, clock(position(x))) for x in _record.with_numbers(schedulers)]
    optimizer = optimizer._replace(schedulers=found or optimizer.schedulers)
    run = SavedRun(framework, step or 0, weights, [optimizer], _NO_WRITER, missing=missing)
    return run._replace(marks_ties=framework == "DeepSpeed" or source.path.is_file())


def _dicts(node: Any, name: str) -> Iterator[tuple[str, StateDict]]:
    """Yields each dict in a tree by name, but none within an optimizer or a scheduler."""
    if isinstance(node, dict):
        yield name, node
        if node.keys().isdisjoint(("param_groups", "last_epoch")):
            for key, child in node.items():
                yield from _dicts(child, f"{name}.{key}".removeprefix(f"{_TOP}."))
    elif isinstance(node, list):
        for i, child in enumerate(node):
            yield from _dicts(child, f"{name}.{i}")
