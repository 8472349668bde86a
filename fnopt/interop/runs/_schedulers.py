"""Rebuilds a schedule from the state dict of a PyTorch scheduler, and moves that state on."""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.names import listing
from fnopt.interop.runs._formulas import PYTORCH, Formula, Schedule, restarts

State: TypeAlias = Mapping[str, Any]

# What tells a scheduler's position, and not its formula.
_POSITION = {"base_lrs", "last_epoch", "verbose", "T_cur", "T_i"}


class UntoldError(Exception):
    """The files do not tell how the rate goes on. The message says why."""


class Clock(NamedTuple):
    """A scheduler is at the position `(count + shift) // period`."""

    shift: int
    period: int = 1


class Scheduler(NamedTuple):
    """A saved scheduler, and what its framework tells of it."""

    state: State
    clock: Clock | str
    """Or why it is not known."""
    of_lambda: Callable[[float], Schedule] | None = None
    """The schedule for a base rate, if the state is that of a `LambdaLR`."""

    def schedule(self, group: State, index: int) -> Schedule:
        """The rate of a param group as a function of the optimizer's count."""
        if self.of_lambda and "lr_lambdas" in self.state:
            schedule = self.of_lambda(_number(self.state["base_lrs"][index]))
        else:
            schedule = _rebuilt(self.state, group, index)
        if isinstance(self.clock, str):
            raise UntoldError(self.clock)
        if self.clock == Clock(0):
            return schedule
        return Schedule.of("clocked", schedule=schedule, **self.clock._asdict())

    def moved(self, state: State, count: int, saved: State) -> State:
        """This scheduler's `state` after `count` steps, which left the optimizer as `saved`."""
        if isinstance(self.clock, str):
            return state
        steps = (count + self.clock.shift) // self.clock.period - position(state)
        return _advanced(state, steps, [group["lr"] for group in saved["param_groups"]])


def schedules_of(
    schedulers: Sequence[Scheduler], groups: Sequence[State], count: int
) -> list[Schedule]:
    """The schedule of each group of one optimizer. Each gives the saved rate at `count`."""
    found = []
    for i, group in enumerate(groups):
        try:
            parts = [scheduler.schedule(group, i) for scheduler in schedulers]
        except LookupError as error:
            raise UntoldError(f"its scheduler does not fit group {i} ({error!r})") from error
        base = _number(group.get("initial_lr", group["lr"]))
        schedule = parts[0] if len(parts) == 1 else _chained(base, parts)
        rate, saved = float(schedule(count)), _number(group["lr"])
        if not math.isclose(rate, saved, rel_tol=1e-4, abs_tol=1e-7 * base):
            raise UntoldError(
                f"{schedule} gives {rate:g} at step {count}, but the rate was {saved:g}"
            )
        found.append(schedule)
    return found


def position(state: State) -> int:
    """How often a scheduler has stepped. -1 if it does not say."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return position(state["_schedulers"][0])
    return int(state.get("last_epoch", -1))


def parameters(formula: Formula) -> list[str]:
    """The names of a formula's arguments after the position."""
    return list(inspect.signature(formula).parameters)[1:]


def _rebuilt(state: State, group: State, index: int) -> Schedule:
    """No state dict names its class, so a scheduler is known by its fields."""
    if "_schedulers" in state:
        parts = tuple(_rebuilt(part, group, index) for part in state["_schedulers"])
        if "_milestones" in state:
            return Schedule.of("SequentialLR", parts=parts, milestones=tuple(state["_milestones"]))
        return _chained(_number(group["initial_lr"]), parts)
    if "lr_lambdas" in state:
        raise UntoldError("a LambdaLR or MultiplicativeLR does not save its function")
    if "patience" in state:
        raise UntoldError("the scheduler follows a metric, as ReduceLROnPlateau does")
    if "_schedule_phases" in state and "_anneal_func_type" in state:
        ends = [(phase["end_step"], group[phase["end_lr"]]) for phase in state["_schedule_phases"]]
        corners = tuple((t, _number(rate)) for t, rate in [(0, group["initial_lr"]), *ends])
        return Schedule.of("OneCycleLR", corners=corners, anneal=state["_anneal_func_type"])
    fields = {k: x for k, x in state.items() if k not in _POSITION and not k.startswith("_")}
    if "base_lrs" in state:
        base = _number(state["base_lrs"][index])
        if "max_lrs" in fields and fields.get("mode") in ("triangular", "triangular2", "exp_range"):
            shape = {key: fields[key] for key in ("total_size", "step_ratio", "mode", "gamma")}
            return Schedule.of(
                "CyclicLR", base=base, peak=_number(fields["max_lrs"][index]), **shape
            )
        if isinstance(counts := fields.get("milestones"), dict):
            fields["milestones"] = tuple(sorted(t for t, n in counts.items() for _ in range(n)))
        for name, formula in PYTORCH.items():
            if {"base", *fields} == set(parameters(formula)):
                return Schedule.of(name, base=base, **fields)
    raise UntoldError(f"the scheduler, with the fields {listing(fields)}, is none of PyTorch's")


def _chained(base: float, parts: Sequence[Schedule]) -> Schedule:
    """Schedulers on one optimizer multiply, as long as each only scales the rate that it finds."""
    for part in parts:
        arguments = dict(part.arguments)
        inner = arguments.get("schedule", part)
        scales = inner.name in PYTORCH and inner.name != "CosineAnnealingWarmRestarts"
        if not scales or dict(inner.arguments).get("eta_min"):
            raise UntoldError(f"{inner} has no closed form together with another scheduler")
    return Schedule.of("ChainedScheduler", base=base, parts=tuple(parts))


def _advanced(state: State, steps: int, rates: list[float]) -> State:
    if not steps:
        return state
    new = {
        **state,
        **{key: state[key] + steps for key in ("last_epoch", "_step_count") if key in state},
    }
    if "_last_lr" in state:
        new["_last_lr"] = rates
    if "_milestones" in state:
        # Each part counts from its own milestone, and stops before the next.
        now, starts = new["last_epoch"], [0, *state["_milestones"]]
        spans = zip(state["_schedulers"], starts, [*starts[1:], now + 1], strict=True)
        new["_schedulers"] = [
            _advanced(part, min(now, end - 1) - start - position(part), rates)
            if now >= start
            else part
            for part, start, end in spans
        ]
    elif "_schedulers" in state:
        new["_schedulers"] = [_advanced(part, steps, rates) for part in state["_schedulers"]]
    elif {"T_0", "T_mult", "T_cur"} <= state.keys():
        now, first, growth = new["last_epoch"], state["T_0"], state["T_mult"]
        starts = restarts(first, growth) if growth > 1 else [now - now % first]
        start = starts[bisect.bisect_right(starts, now) - 1]
        new |= {"T_cur": now - start, "T_i": start * (growth - 1) + first}
    return new


def _number(value: Any) -> float:
    """A rate may be a tensor of one element."""
    return float(np.asarray(value).item())
