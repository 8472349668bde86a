"""Reads and writes a checkpoint of Lightning."""

import functools
from pathlib import Path
from typing import NamedTuple

from fnopt.interop.formats import FILE, open_part
from fnopt.interop.formats._torch import revise
from fnopt.interop.runs import _record
from fnopt.interop.runs._record import Missing, SavedOptimizer, SavedRun, Source, StateDict, Writer
from fnopt.interop.runs._schedules import Clock, Scheduler, advanced, position

# With `WeightAveraging`, "state_dict" has the average, and this key has the trained weights.
_LIVE_WEIGHTS = "current_model_state"
_BATCHES, _EPOCHS = "epoch_loop.batch_progress", "epoch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_SCHEDULERS, _LOGGED = "epoch_loop.scheduler_progress", "epoch_loop.state_dict"
# The fields by which the states of the finetuning callbacks and of SWA are known.
_CALLBACKS_THAT_SET_RATES = {"internal_optimizer_metadata", "average_model_state"}
_PASS_EPOCH_LENGTH = "pass steps_per_epoch= to read_run"


class _Progress(NamedTuple):
    """Where a run is in its epochs. An epoch's length is 0 if it is not known."""

    epochs: int
    steps_in_epoch: int
    batches_in_epoch: int
    steps_per_epoch: int
    batches_per_epoch: int

    def accumulations(self) -> list[int]:
        """The possible values of `accumulate_grad_batches`. An epoch's last step may take fewer."""
        if self.steps_in_epoch:
            return [self.batches_in_epoch // self.steps_in_epoch]
        batches = self.batches_per_epoch
        return [n for n in range(1, batches + 1) if -(-batches // n) == self.steps_per_epoch]


def read(source: Source) -> list[SavedRun]:
    """Parses a `.ckpt` file, or the DCP folder of that name which a sharded strategy writes."""
    file, saved = source.path, source.tree
    if saved and (file / "meta.pt").is_file():
        shards = {
            "state_dict": saved.get("state_dict", saved.get("model")),
            "optimizer_states": [x for key, x in saved.items() if key.startswith("optimizer_")],
        }
        saved = open_part(file := file / "meta.pt") | shards
    if "pytorch-lightning_version" not in saved:
        return []
    if not (states := saved.get("optimizer_states")):
        raise ValueError("It has only weights, as with `save_weights_only`. Use `interop.read`.")
    # `global_step` counts the steps of all optimizers together.
    step, uneven = divmod(saved["global_step"], len(states))
    progress = _progress(saved.get("loops", {}).get("fit_loop", {}), step, source.steps_per_epoch)
    schedulers = [
        Scheduler(state, _clock(position(state), step, progress, source.steps_per_epoch))
        for state in _record.with_numbers(saved["lr_schedulers"])
    ]
    owned = list(zip(_owners(len(schedulers), states), schedulers, strict=True))
    optimizers = [
        _record.parse_optimizer(state, [scheduler for owner, scheduler in owned if owner == i])
        for i, state in enumerate(states)
    ]
    if uneven or (states[1:] and not all(_took_every_step(x, step, saved) for x in optimizers)):
        raise ValueError("Its optimizers do not step together, and here they would.")

    writer: Writer | str = "it is from before Lightning 2, whose counters are not known"
    if progress:
        writer = Writer(FILE, functools.partial(_save, file, step, progress, owned))
    missing = []
    for name, state in (saved.get("callbacks") or {}).items():
        if isinstance(state, dict) and state.keys() & _CALLBACKS_THAT_SET_RATES:
            writer = f"the callback {name} changes the learning rates or the param groups"
            text = f"The schedule is not known, since {writer}. Pass lr= or groups=."
            missing.append(Missing(text, ("lr", "groups")))
    weights = saved[_LIVE_WEIGHTS if _LIVE_WEIGHTS in saved else "state_dict"]
    run = SavedRun("Lightning", step, weights, optimizers, writer, missing=missing)
    return [run._replace(marks_ties=source.path.is_file())]


def _took_every_step(optimizer: SavedOptimizer, step: int, saved: StateDict) -> bool:
    """Whether an optimizer's own count is `step`, less any steps that a loss scaler skipped."""
    taken = max(optimizer.steps(), default=step)
    return taken == step or (taken < step and "MixedPrecision" in saved)


def _progress(loop: StateDict, step: int, given_length: int | None) -> _Progress | None:
    """Reads the counters of the fit loop. `given_length` is the caller's `steps_per_epoch`."""
    if _AUTOMATIC not in loop:  # Before Lightning 2.
        return None
    batches, epochs = loop[_BATCHES], loop[_EPOCHS]["total"]
    current, total = batches["current"]["processed"], batches["total"]["processed"]
    steps = loop[_AUTOMATIC]["optimizer"]["step"]["current"]["completed"]
    if loop[_MANUAL]["total"]["completed"]:  # This counter is not reset with each epoch.
        steps = current * step // max(total, 1)
    if batches["is_last_batch"]:
        return _Progress(epochs["started"], 0, 0, given_length or steps, current)
    # `max_steps` ends an epoch early, which Lightning then counts as processed.
    done = epochs["started"] - (current > 0 or epochs["started"] > epochs["processed"])
    if done < 1 or (total - current) % done:
        length = given_length or 0
        return _Progress(done, steps, current, length, length * (current // max(steps, 1) or 1))
    per_epoch = (total - current) // done
    # The accumulation may have changed since earlier epochs, so this epoch's counts if it has one.
    length = -(-per_epoch // (current // steps)) if 0 < steps <= current else step // done
    return _Progress(done, steps, current, given_length or length, per_epoch)


def _clock(at: int, step: int, progress: _Progress | None, given_length: int | None) -> Clock | str:
    """Finds a scheduler's unsaved `interval`: its position `at` counts either steps or epochs."""
    if at == step > 0:
        return Clock(0)
    if progress is None or at != progress.epochs or not step:
        return f"a scheduler is at {at}, which is neither the number of steps nor that of epochs"
    # A `GradientAccumulationScheduler` changes the length of epochs, and is not saved.
    has_accumulated = step != at * progress.batches_per_epoch + progress.batches_in_epoch
    if not (length := progress.steps_per_epoch) or (has_accumulated and not given_length):
        return f"a scheduler steps by the epoch, whose length is not saved ({_PASS_EPOCH_LENGTH})"
    return Clock(at * length + progress.steps_in_epoch - step, length)


def _owners(number: int, optimizers: list[StateDict]) -> list[int]:
    """Finds each scheduler's optimizer, by the `initial_lr` that most leave in its groups."""
    everyone = range(len(optimizers))
    marked = [i for i in everyone if "initial_lr" in optimizers[i]["param_groups"][0]]
    if number in (len(marked), len(everyone)):
        return marked if number == len(marked) else list(everyone)
    if len(everyone) > 1 and number:
        raise ValueError(f"It does not say which optimizer each of {number} schedulers is for.")
    return [0] * number


def _save(
    source: Path,
    saved_step: int,
    progress: _Progress,
    schedulers: list[tuple[int, Scheduler]],
    path: Path,
    step: int,
    weights: StateDict,
    optimizers: list[StateDict],
) -> list[str]:
    stale = []

    def edit(old: StateDict) -> StateDict:
        states = [
            advanced(state, scheduler.steps_until(step), optimizers[owner]["param_groups"])
            for (owner, scheduler), state in zip(schedulers, old["lr_schedulers"], strict=True)
        ]
        key = _LIVE_WEIGHTS if _LIVE_WEIGHTS in old else "state_dict"
        new = old | {
            "global_step": step * len(optimizers),
            key: weights,
            "optimizer_states": list(map(_record.numbered, optimizers)),
            "lr_schedulers": states,
        }
        if step == saved_step:
            return new
        if key == _LIVE_WEIGHTS:
            stale.append("the average of `WeightAveraging` lacks the new steps")
        loop = _advanced_loop(old["loops"]["fit_loop"], progress, step - saved_step, new)
        epoch = loop[_EPOCHS]["total"]["processed"]
        return new | {"epoch": epoch, "loops": old["loops"] | {"fit_loop": loop}}

    revise(source, path, edit)
    if not progress.steps_per_epoch:
        stale.append(f"no epoch has ended, so the new steps add to this one ({_PASS_EPOCH_LENGTH})")
    elif (step - saved_step) % progress.steps_per_epoch and progress.accumulations()[1:]:
        stale.append(
            f"accumulate_grad_batches could be any of {progress.accumulations()}, and the count "
            "of batches assumes the first. At the end of an epoch it makes no difference"
        )
    return stale


def _advanced_loop(loop: StateDict, progress: _Progress, steps: int, new: StateDict) -> StateDict:
    """Returns the counters for the checkpoint `new`, which is `steps` further on."""
    within, length = progress.steps_in_epoch + steps, progress.steps_per_epoch
    ended, within = divmod(within, length) if length else (0, within)
    batches = loop[_BATCHES]["total"]["processed"] - progress.batches_in_epoch
    batches += ended * progress.batches_per_epoch
    current = within * max(min(progress.accumulations(), default=1), 1)
    epochs = dict.fromkeys(("processed", "completed"), progress.epochs + ended)
    epochs |= dict.fromkeys(("ready", "started"), progress.epochs + ended + (within > 0))
    taken = new["global_step"]
    step = taken // len(new["optimizer_states"])
    loop = loop | {
        _BATCHES: _counter(loop[_BATCHES], batches + current, current) | {"is_last_batch": False},
        _EPOCHS: {"total": epochs, "current": epochs},
        _SCHEDULERS: _counter(loop[_SCHEDULERS], sum(map(position, new["lr_schedulers"])), 0),
        _LOGGED: loop[_LOGGED] | {"_batches_that_stepped": step},
    }
    if loop[_MANUAL]["total"]["completed"]:
        return loop | {_MANUAL: _counter(loop[_MANUAL], taken, taken)}
    counters = {k: _counter(x, step, within) for k, x in loop[_AUTOMATIC]["optimizer"].items()}
    return loop | {_AUTOMATIC: {"optimizer": counters}}


def _counter(old: StateDict, total: int, current: int) -> StateDict:
    """Lightning counts each thing as ready, started and so on, in total and in this epoch."""
    stages = old["total"]
    return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}
