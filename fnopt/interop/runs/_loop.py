"""Reads what a training loop of one's own saved: one model and one optimizer, in a file or DCP."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fnopt._common.names import listing
from fnopt.interop.formats import is_array
from fnopt.interop.runs import _record
from fnopt.interop.runs._record import Missing, SavedOptimizer, SavedRun, Source, StateDict
from fnopt.interop.runs._schedules import Clock, Scheduler, position

_MODEL_KEYS = "model", "state_dict", "model_state_dict", "model_state", "module", "net"
_TOP = "the top level"
_NO_WRITER = "only the loop knows its counters. Use `ParamMap` and `interop.write`"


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


def run_of(
    framework: str,
    source: Source,
    weights: StateDict,
    optimizer: SavedOptimizer,
    schedulers: list[StateDict],
    step: int | None = None,
) -> SavedRun:
    """Returns the run of a loop that no framework drives, so that little of it is recorded."""
    step, missing = max(optimizer.steps(), default=None) if step is None else step, []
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
    return SavedRun(framework, step or 0, weights, [optimizer], _NO_WRITER, missing=missing)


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
