"""Tells which framework wrote a checkpoint, and says what it holds."""

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fnopt._common.errors import decoding
from fnopt._common.names import listing
from fnopt._storage import PathLike
from fnopt.interop.formats import Placeholder, is_array, located, open_tree
from fnopt.interop.runs import _lightning, _trainer
from fnopt.interop.runs._saved import SavedRun, StateDict
from fnopt.interop.runs._schedulers import UntoldError, schedules_of

if TYPE_CHECKING:
    from fnopt.optim.state_dict import Rule


class NoRunError(ValueError):
    """The path holds something else than a checkpoint of these frameworks."""


def open_run(path: Path) -> SavedRun:
    """Opens a run without reading its tensors."""
    if not path.exists():
        beside = [repr(other.name) for other in _trainer.checkpoints_in(path.parent)]
        others = f" Its folder has {', '.join(beside[-5:])}." if beside else ""
        raise FileNotFoundError(errno.ENOENT, f"It does not exist.{others}")
    if (path / _trainer.STATE).is_file() and not _trainer.checkpoints_in(path):
        return _trainer.TrainerRun(path)
    if not path.is_dir():
        saved = open_tree(path)
        if isinstance(saved, dict) and _lightning.MARK in saved:
            return _lightning.LightningRun(path, saved)
        raise NoRunError(
            "It is no checkpoint of Lightning. For Trainer, name the folder. For a loop of your "
            "own, use `interop.read` and `fnopt.from_state_dict`."
        )
    if found := _trainer.checkpoints_in(path):
        raise NoRunError(f"It holds checkpoints. Name one, such as {found[-1].name!r}.")
    if (path / "latest").is_file():
        raise ValueError(
            "It was saved with DeepSpeed, which divides the optimizer among its ranks."
        )
    if (path / ".metadata").is_file():
        raise NoRunError("It is a DCP folder, as of FSDP. Use `interop.read` and a `ParamMap`.")
    raise NoRunError(f"It has no {_trainer.STATE}. `interop.read` gives a folder's weights.")


def describe(path: PathLike) -> list[str]:
    """Lines about the step, the optimizer and the schedule of a run. Empty for all else."""
    # A file is told by its suffix, so that no other large pickle is parsed a second time.
    local = Path(path).expanduser()
    if not (local.is_file() and local.suffix == ".ckpt") and not (local / _trainer.STATE).is_file():
        return []
    try:
        with decoding("This run cannot be resumed"):
            try:
                return list(summary(open_run(located(path))))
            except NoRunError:
                return []
    except ValueError as error:
        return [str(error)]


def rule_of_all(saved: StateDict) -> "Rule":
    """The rule of a PyTorch optimizer, whose groups alone may look like another's."""
    from fnopt.optim.state_dict import RULES, rule_of  # Slow, and only a run needs it.

    entries, groups = saved["state"].values(), saved["param_groups"]
    first = groups[0]
    fields = {field for entry in entries for field in entry}
    is_wrapped = any(isinstance(x, Placeholder) for entry in entries for x in entry.values())
    if is_wrapped or any(field.startswith(("qmap", "absmax")) for field in fields):
        raise ValueError("Its optimizer's state is quantized, as that of an 8-bit optimizer is.")
    # Without decay Adam steps as AdamW does, but an override or the way back would tell.
    marked = (
        rule
        for rule in RULES.values()
        if rule.markers
        and all(rule.markers.items() <= g.items() and not rule.mismatch(g) for g in groups)
    )
    if (rule := next(marked, rule_of(first))) is None or not fields <= {"step", *rule.slots}:
        raise ValueError(
            f"Its optimizer is none of {', '.join(rule.title for rule in RULES.values())}: its "
            f"state has {listing(fields) or 'nothing'}, and its groups have {listing(first)}."
        )
    return rule


def summary(run: SavedRun) -> Iterator[str]:
    yield f"{run.framework} run at step {run.step:,}"
    for saved, schedulers in zip(run.optimizers, run.schedulers, strict=True):
        groups, rule = saved["param_groups"], rule_of_all(saved)
        yield f"Optimizer: {rule.title}"
        for i, group in enumerate(groups):
            values = [f"{k}={_shown(group[k])}" for k in rule.hyperparameters if group.get(k)]
            yield f"  Group {i}, of {len(group['params'])}: {', '.join(values)}"
        try:
            schedules = schedules_of(schedulers, groups, run.step) if schedulers else []
            yield from dict.fromkeys(f"Schedule: {x}" for x in schedules) or ["Schedule: none"]
        except UntoldError as reason:
            yield f"Schedule: not known, since {reason}"
    yield f"Clipping: {run.settings.get('max_grad_norm', 'not recorded') or 'none'}"


def _shown(value: object) -> str:
    value = np.asarray(value).tolist() if is_array(value) else value
    return f"{value:g}" if isinstance(value, float) else str(value)
