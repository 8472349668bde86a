"""A `.ckpt` file of Lightning."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnopt._storage import Kind
from fnopt.interop.formats import revise
from fnopt.interop.runs._saved import SavedRun, StateDict, optimizer_in
from fnopt.interop.runs._schedulers import Clock, Scheduler, position

MARK = "pytorch-lightning_version"

_LIVE = "current_model_state"
_BATCHES, _EPOCHS = "epoch_loop.batch_progress", "epoch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_SCHEDULERS, _LOGGED = "epoch_loop.scheduler_progress", "epoch_loop.state_dict"


class _Epochs(NamedTuple):
    """Where a run is in its epochs. An epoch's length is 0 until one has ended."""

    done: int
    steps_within: int
    batches_within: int
    steps_each: int
    batches_each: int


class LightningRun(SavedRun):
    framework = "Lightning"
    kind = Kind("file", False, lambda taken: taken.path.is_file())

    def __init__(self, file: Path, saved: StateDict) -> None:
        if not saved.get("optimizer_states"):
            raise ValueError(
                "It has only weights, as with `save_weights_only`. Use `interop.read`."
            )
        self.source, self.settings = file, {}  # Clipping is an argument of its Trainer.
        # With `WeightAveraging`, the usual key has the average.
        self._weights_key = _LIVE if _LIVE in saved else "state_dict"
        self.weights, self.optimizers = saved[self._weights_key], saved["optimizer_states"]
        # `global_step` counts the steps of all optimizers together.
        self.step, uneven = divmod(saved["global_step"], len(self.optimizers))
        if uneven or (len(self.optimizers) > 1 and not self._all_kept_up(saved)):
            raise ValueError("Its optimizers do not step together, and here they would.")
        self._epochs = self._progress(saved.get("loops", {}).get("fit_loop", {}))
        schedulers = [Scheduler(state, self._clock(state)) for state in saved["lr_schedulers"]]
        self._schedulers, self.schedulers = schedulers, [[] for _ in self.optimizers]
        self._owners = self._owners_of(len(schedulers))
        for scheduler, owner in zip(schedulers, self._owners, strict=True):
            self.schedulers[owner].append(scheduler)

    def left_behind(self, step: int) -> list[str]:
        found = super().left_behind(step)
        if self._weights_key == _LIVE:
            found.append("the average of `WeightAveraging` lacks the new steps")
        if not self._epochs or not (each := self._epochs.steps_each):
            found.append("no epoch has ended, so the new steps count towards the current one")
        elif len(factors := self._accumulations()) > 1 and (step - self.step) % each:
            found.append(
                f"accumulate_grad_batches could be any of {factors}, and the count of batches "
                f"takes it as {factors[0]}. At the end of an epoch it makes no difference"
            )
        return found

    def _all_kept_up(self, saved: StateDict) -> bool:
        """Whether each optimizer that counts its steps took them all, but for a scaler's skips."""
        for optimizer in self.optimizers:
            entries = optimizer["state"].values()
            steps = (np.asarray(entry["step"]) for entry in entries if "step" in entry)
            taken = max(steps, default=self.step)
            if taken > self.step or (taken < self.step and "MixedPrecision" not in saved):
                return False
        return True

    def _accumulations(self) -> list[int]:
        """The batches that a step may take. The last step of an epoch can take fewer."""
        assert self._epochs
        _, within, batches_within, each, batches_each = self._epochs
        if within:
            return [batches_within // within]
        return [n for n in range(1, batches_each + 1) if -(-batches_each // n) == each]

    def _progress(self, loop: StateDict) -> _Epochs | None:
        if _AUTOMATIC not in loop:  # Before Lightning 2.
            return None
        batches, epochs = loop[_BATCHES], loop[_EPOCHS]["total"]
        current, total = batches["current"]["processed"], batches["total"]["processed"]
        steps = loop[_AUTOMATIC]["optimizer"]["step"]["current"]["completed"]
        if loop[_MANUAL]["total"]["completed"]:  # Its count does not start anew with an epoch.
            steps = current * self.step // max(total, 1)
        if batches["is_last_batch"]:
            return _Epochs(epochs["started"], 0, 0, steps, current)
        # `max_steps` ends an epoch early, which Lightning then counts as processed.
        done = epochs["started"] - (current > 0 or epochs["started"] > epochs["processed"])
        if done < 1 or (self.step - steps) % done:
            return _Epochs(done, steps, current, 0, 0)
        return _Epochs(done, steps, current, (self.step - steps) // done, (total - current) // done)

    def _clock(self, state: StateDict) -> Clock | str:
        """No file has a scheduler's `interval`, but its position equals the steps or the epochs."""
        if (at := position(state)) == self.step > 0:
            return Clock(0)
        if self._epochs is None or at != self._epochs.done or not self.step:
            return f"a scheduler is at {at}, which tells neither of steps nor of epochs"
        if not (each := self._epochs.steps_each):
            return "a scheduler steps by the epoch, and the file does not tell an epoch's length"
        return Clock(at * each + self._epochs.steps_within - self.step, each)

    def _owners_of(self, number: int) -> list[int]:
        """No file says which optimizer a scheduler has, but most leave a mark in its groups."""
        everyone = range(len(self.optimizers))
        marked = [i for i in everyone if "initial_lr" in self.optimizers[i]["param_groups"][0]]
        if number in (len(marked), len(everyone)):
            return marked if number == len(marked) else list(everyone)
        if len(everyone) > 1 and number:
            raise ValueError(f"It does not tell which optimizer each of {number} schedulers has.")
        return [0] * number

    def save(self, path: Path, step: int, weights: StateDict, optimizers: list[StateDict]) -> None:
        def edit(old: StateDict) -> StateDict:
            moves = zip(self._schedulers, old["lr_schedulers"], self._owners, strict=True)
            schedulers = [
                scheduler.moved(state, step, optimizers[owner]) for scheduler, state, owner in moves
            ]
            new = old | {
                "global_step": step * len(optimizers),
                self._weights_key: old[self._weights_key] | weights,
                "optimizer_states": list(map(optimizer_in, old["optimizer_states"], optimizers)),
                "lr_schedulers": schedulers,
            }
            if step == self.step:
                return new
            loop = self._loop_at(old["loops"]["fit_loop"], step, sum(map(position, schedulers)))
            epoch = loop[_EPOCHS]["total"]["processed"]
            return new | {"epoch": epoch, "loops": old["loops"] | {"fit_loop": loop}}

        if self._epochs is None:
            raise ValueError("The run is from before Lightning 2, whose counters are not known.")
        revise(self.source, path, edit)

    def _loop_at(self, loop: StateDict, step: int, scheduled: int) -> StateDict:
        """The counters as Lightning has them between two batches."""
        assert self._epochs
        done, within, batches_within, each, batches_each = self._epochs
        accumulated = min(self._accumulations(), default=1)
        within += step - self.step
        ended, within = divmod(within, each) if each else (0, within)
        batches = loop[_BATCHES]["total"]["processed"] - batches_within + ended * batches_each
        current = within * max(accumulated, 1)
        epochs = dict.fromkeys(("processed", "completed"), done + ended)
        epochs |= dict.fromkeys(("ready", "started"), done + ended + (within > 0))
        new = loop | {
            _BATCHES: _counted(loop[_BATCHES], batches + current, current)
            | {"is_last_batch": False},
            _EPOCHS: {"total": epochs, "current": epochs},
            _SCHEDULERS: _counted(loop[_SCHEDULERS], scheduled, 0),
            _LOGGED: loop[_LOGGED] | {"_batches_that_stepped": step},
        }
        if loop[_MANUAL]["total"]["completed"]:
            taken = step * len(self.optimizers)
            return new | {_MANUAL: _counted(loop[_MANUAL], taken, taken)}
        counters = loop[_AUTOMATIC]["optimizer"].items()
        return new | {
            _AUTOMATIC: {"optimizer": {k: _counted(x, step, within) for k, x in counters}}
        }


def _counted(progress: StateDict, total: int, current: int) -> dict[str, Any]:
    """Lightning counts each thing as ready, started and so on, in all and in this epoch."""
    stages = progress["total"]
    return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}
