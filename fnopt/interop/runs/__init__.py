"""Resumes the training runs of PyTorch's frameworks.

Each layout of checkpoint has a reader, which parses it into a `SavedRun`. `_order` then finds the
weight that each entry of the optimizer belongs to, and `Run` in `_run` resumes the result. Those
two import the optimizers, so they are left out here: `fnopt inspect` must start quickly.
"""

import errno
from collections.abc import Iterator

from fnopt._common.errors import decoding
from fnopt._storage import PathLike
from fnopt.interop.formats import located
from fnopt.interop.runs import _deepspeed, _lightning, _loop, _trainer
from fnopt.interop.runs._record import SavedRun, Source
from fnopt.interop.runs._schedules import Schedule, UnknownScheduleError, rate_schedules

__all__ = ["Schedule", "describe"]

# A reader returns nothing for a path that is not in its layout. It returns several runs if the
# files do not say which was trained, as with several PEFT adapters. They are tried in order.
_READERS = [_trainer.read, _lightning.read, _deepspeed.read, _loop.read_fsdp, _loop.read]


def open_runs(source: Source) -> list[SavedRun]:
    """Parses a checkpoint without reading its weights or moments."""
    if not source.path.exists():
        beside = [repr(other.name) for other in _trainer.checkpoints_in(source.path.parent)]
        others = f" Its folder has {', '.join(beside[-5:])}." if beside else ""
        raise FileNotFoundError(errno.ENOENT, f"It does not exist.{others}")
    if runs := _parse(source):
        return runs
    kinds = "checkpoint-*", "global_step*", "*.ckpt"
    if found := [path for kind in kinds for path in _trainer.checkpoints_in(source.path, kind)]:
        raise ValueError(f"It holds checkpoints. Name one, such as {found[-1].name!r}.")
    raise ValueError(
        "It does not hold a model and its optimizer. If it is one part of a checkpoint, name "
        "the folder that has them all. For weights alone, use `interop.read`."
    )


def describe(path: PathLike) -> list[str]:
    """Returns lines about a run's step, optimizer and schedule, or none for any other path."""
    try:
        source = Source(located(path))
        _ = source.tree
    except (ValueError, OSError):  # What cannot be opened at all is not known to be a run.
        return []
    try:
        with decoding("This run cannot be resumed"):
            return [line for run in _parse(source)[:1] for line in summary(run)]
    except (ValueError, OSError) as error:
        return [str(error)]


def summary(run: SavedRun) -> Iterator[str]:
    """Yields the lines that describe a run."""
    yield f"{run.framework} run at step {run.step:,}"
    for optimizer in run.optimizers:
        yield f"Optimizer: {optimizer.rule.title}"
        for i, group in enumerate(optimizer.groups):
            values = {key: group[key] for key in optimizer.rule.hyperparameters if group.get(key)}
            shown = (
                f"{k}={x:g}" if isinstance(x, float) else f"{k}={x}" for k, x in values.items()
            )
            yield f"  Group {i}, with {len(group['params'])} tensors: {', '.join(shown)}"
        try:
            schedules = rate_schedules(optimizer.schedulers, optimizer.groups, run.step)
            yield from dict.fromkeys(f"Schedule: {x}" for x in schedules) or ["Schedule: none"]
        except UnknownScheduleError as reason:
            yield f"Schedule: not known, since {reason}"
    yield f"Clipping: {run.settings.get('max_grad_norm', 'not recorded') or 'none'}"


def _parse(source: Source) -> list[SavedRun]:
    return next(filter(None, (read(source) for read in _READERS)), [])
