"""Rebuilds a schedule from a scheduler's saved state, and advances that state to a later step.

The first half has the schedules in closed form, under the names that their frameworks give them.
Each formula takes the scheduler's position `t`, an integer array, and then its settings. A pickled
`Schedule` refers to a formula by its name and its argument names, so those must never change.
"""

import bisect
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fnopt._common.names import listing

Formula: TypeAlias = Callable[..., Any]
State: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A formula with its arguments. Unlike a closure, it can be compared, printed and pickled."""

    __module__ = "fnopt.interop.runs"  # Where a pickle looks for it.

    name: str
    arguments: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, /, **arguments: Any) -> Self:
        return cls(name, tuple(arguments.items()))

    def __call__(self, count: ArrayLike) -> Array:
        return jnp.asarray(_FORMULAS[self.name](jnp.asarray(count), **dict(self.arguments)), float)

    def __repr__(self) -> str:
        if self.name == "clocked":
            schedule, shift, period = (value for _, value in self.arguments)
            count = f"(count{shift:+})" if shift else "count"
            return f"{schedule} at {count}" + (f" // {period}" if period > 1 else "")
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"


def _power(base: float, exponent: Array) -> Array:
    """`base ** exponent`, with a float64 logarithm: in float32, 0.99999 ** 100,000 is 0.3% off."""
    return jnp.exp(exponent * math.log(base)) if base > 0 else jnp.where(exponent == 0, 1.0, 0.0)


def _half_cosine(progress: ArrayLike) -> Array:
    """`(1 + cos(pi * progress)) / 2`, written as a square so that it stays precise near 0."""
    return jnp.sin(math.pi / 2 * (1 - jnp.asarray(progress))) ** 2


def _between(start: ArrayLike, end: ArrayLike, share: Array) -> Array:
    return start * (1 - share) + end * share


def _restart_positions(first: int, growth: int) -> list[int]:
    """Returns where each period begins, if each is `growth` times as long as the one before."""
    starts = [0]
    while (start := starts[-1] * growth + first) < 2**31:
        starts.append(start)
    return starts


def _warm_restarts(t: Array, base: float, T_0: int, T_mult: int, eta_min: float) -> Array:
    if T_mult == 1:
        return _between(eta_min, base, _half_cosine(t % T_0 / T_0))
    starts = jnp.array(_restart_positions(T_0, T_mult))
    start = starts[jnp.sum(t >= starts) - 1]
    return _between(eta_min, base, _half_cosine((t - start) / (start * (T_mult - 1.0) + T_0)))


def _one_cycle(t: Array, corners: Sequence[tuple[float, float]], anneal: str) -> Array:
    """`corners` are the positions and rates at which the phases begin and end."""
    positions, rates = (jnp.array(column, float) for column in zip(*corners, strict=True))
    i = jnp.sum(t > positions[1:-1])
    progress = (t - positions[i]) / (positions[i + 1] - positions[i])
    return _between(
        rates[i + 1], rates[i], _half_cosine(progress) if anneal == "cos" else 1 - progress
    )


def _cyclic(
    t: Array,
    base: float,
    peak: float,
    total_size: float,
    step_ratio: float,
    mode: str,
    gamma: float,
) -> Array:
    x = t % total_size / total_size
    height = jnp.where(x <= step_ratio, x / step_ratio, (1 - x) / (1 - step_ratio))
    if mode != "triangular":
        height *= _power(0.5, t // total_size) if mode == "triangular2" else _power(gamma, t)
    return _between(base, peak, height)


def _sequential(t: Array, parts: Sequence[Schedule], milestones: Sequence[int]) -> Array:
    rate = parts[0](t)
    for part, start in zip(parts[1:], milestones, strict=True):
        rate = jnp.where(t >= start, part(jnp.maximum(t - start, 0)), rate)
    return rate


def _chained(t: Array, base: float, parts: Sequence[Schedule]) -> Array:
    return base * jnp.stack([part(t) / (base or 1) for part in parts]).prod(0)


# After `base`, the arguments of these are exactly the fields that their scheduler saves.
_PYTORCH: dict[str, Formula] = {
    "StepLR": lambda t, base, step_size, gamma: base * _power(gamma, t // step_size),
    "MultiStepLR": lambda t, base, milestones, gamma: (
        base * _power(gamma, jnp.sum(t >= np.array(milestones, np.int32)))
    ),
    "ConstantLR": lambda t, base, factor, total_iters: base * jnp.where(t < total_iters, factor, 1),
    "LinearLR": lambda t, base, start_factor, end_factor, total_iters: (
        base * _between(start_factor, end_factor, jnp.minimum(t / max(total_iters, 1), 1))
    ),
    "ExponentialLR": lambda t, base, gamma: base * _power(gamma, t),
    "PolynomialLR": lambda t, base, total_iters, power: (
        base * (jnp.maximum(total_iters - t, 0) / total_iters) ** power
    ),
    "CosineAnnealingLR": lambda t, base, T_max, eta_min: _between(
        eta_min, base, _half_cosine(t / T_max)
    ),
    "CosineAnnealingWarmRestarts": _warm_restarts,
}


def _with_warmup(t: Array, base: float, warmup: int, factor: ArrayLike) -> Array:
    return base * jnp.where(t < warmup, t / max(warmup, 1), factor)


def _progress(t: Array, warmup: int, total: int) -> Array:
    return (t - warmup) / max(total - warmup, 1)


def _cosine(
    t: Array, base: float, warmup: int, total: int, num_cycles: float = 0.5, min_lr_rate: float = 0
) -> Array:
    factor = _between(min_lr_rate, 1, _half_cosine(2 * num_cycles * _progress(t, warmup, total)))
    return _with_warmup(t, base, warmup, factor)


def _cosine_with_restarts(
    t: Array, base: float, warmup: int, total: int, num_cycles: int = 1
) -> Array:
    # The remainder is taken of whole numbers, or rounding could move a restart by a step.
    span = max(total - warmup, 1)
    factor = _half_cosine(num_cycles * (t - warmup) % span / span)
    return _with_warmup(t, base, warmup, jnp.where(t - warmup < span, factor, 0))


def _cosine_warmup_with_min_lr(
    t: Array,
    base: float,
    warmup: int,
    total: int,
    num_cycles: float = 0.5,
    min_lr_rate: float = 0,
    warmup_lr_rate: float | None = None,
) -> Array:
    """Trainer evaluates this schedule one step ahead of its plain cosine."""
    ahead = _cosine(t + 1, base, warmup, total, num_cycles, min_lr_rate)
    if warmup_lr_rate is None:
        return ahead
    return jnp.where(t < warmup, base * _between(warmup_lr_rate, 1, t / max(warmup - 1, 1)), ahead)


def _polynomial(
    t: Array, base: float, warmup: int, total: int, min_lr_rate: float, power: float = 1.0
) -> Array:
    left = jnp.maximum(total - t, 0) / max(total - warmup, 1)
    return _with_warmup(t, base, warmup, _between(min_lr_rate, 1, left**power))


def _inverse_sqrt(t: Array, base: float, warmup: int, timescale: int | None = None) -> Array:
    scale = timescale or warmup or 10_000
    return _with_warmup(t, base, warmup, (1 + jnp.maximum(t - warmup, 0) / scale) ** -0.5)


def _warmup_stable_decay(
    t: Array,
    base: float,
    warmup: int,
    total: int,
    num_decay_steps: int,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0,
    num_cycles: float = 0.5,
) -> Array:
    end = total if num_stable_steps is None else warmup + num_stable_steps + num_decay_steps
    up = jnp.minimum(t / max(warmup, 1), 1)
    down = jnp.clip((t - end + num_decay_steps) / max(num_decay_steps, 1), 0, 1)
    rising = {"linear": up, "cosine": _half_cosine(1 - up), "1-sqrt": 1 - jnp.sqrt(1 - up)}
    falling = {
        "linear": 1 - down,
        "cosine": _half_cosine(2 * num_cycles * down),
        "1-sqrt": 1 - down**0.5,
    }
    factor = jnp.where(t < warmup, rising[warmup_type], jnp.where(t < end, falling[decay_type], 0))
    return base * _between(min_lr_ratio, 1, factor)


# By `lr_scheduler_type`. After `base`, `warmup` and `total` come `lr_scheduler_kwargs`.
TRAINER: dict[str, Formula] = {
    "constant": lambda _, base: base,
    "constant_with_warmup": lambda t, base, warmup: _with_warmup(t, base, warmup, 1),
    "linear": lambda t, base, warmup, total: _polynomial(t, base, warmup, total, 0),
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
}


def _deepspeed_warmup(t: Array, steps: int, kind: str) -> Array:
    steps = max(steps, 2)
    return jnp.minimum(t / steps if kind == "linear" else jnp.log1p(t) / math.log(steps), 1)


def _warmup_decay(
    t: Array,
    total_num_steps: int | None = None,
    warmup_min_lr: float = 0,
    warmup_max_lr: float = 1e-3,
    warmup_num_steps: int = 1000,
    warmup_type: str = "log",
) -> Array:
    share, warmup = _deepspeed_warmup(t, warmup_num_steps, warmup_type), max(warmup_num_steps, 2)
    if total_num_steps is not None:
        share *= jnp.clip((total_num_steps - t) / max(total_num_steps - warmup, 1), 0, 1)
    return _between(warmup_min_lr, warmup_max_lr, share)


def _warmup_cosine(
    t: Array,
    base: float,
    total_num_steps: int,
    warmup_min_ratio: float = 0,
    warmup_num_steps: int = 1000,
    cos_min_ratio: float = 1e-4,
    warmup_type: str = "log",
) -> Array:
    warmup = max(warmup_num_steps, 2)
    rising = _between(warmup_min_ratio, 1, _deepspeed_warmup(t, warmup, warmup_type))
    falling = _half_cosine(jnp.minimum(_progress(t + 1, warmup, total_num_steps), 1))
    return base * jnp.where(t < warmup, rising, _between(cos_min_ratio, 1, falling))


# The arguments of these are the "params" of the scheduler in DeepSpeed's config.
DEEPSPEED: dict[str, Formula] = {
    "WarmupLR": _warmup_decay,
    "WarmupDecayLR": _warmup_decay,
    "WarmupCosineLR": _warmup_cosine,
}

_FORMULAS: dict[str, Formula] = {
    **DEEPSPEED,
    **_PYTORCH,
    **TRAINER,
    "OneCycleLR": _one_cycle,
    "CyclicLR": _cyclic,
    "LambdaLR": lambda t, base, lr_lambda: base * lr_lambda(t),
    "SequentialLR": _sequential,
    "ChainedScheduler": _chained,
    "clocked": lambda t, schedule, shift, period: schedule(jnp.maximum(t + shift, 0) // period),
}


class UnknownScheduleError(Exception):
    """The files do not determine a schedule. The message says why."""


class Clock(NamedTuple):
    """After `count` optimizer steps, a scheduler is at `(count + shift) // period`."""

    shift: int
    period: int = 1


class Scheduler(NamedTuple):
    """A saved scheduler, with what its framework knows about it."""

    state: State
    clock: Clock | str  # A string says why it is not known.
    # Builds a group's schedule from the group's index, where `state` lacks the settings.
    formula: Callable[[int], Schedule] | None = None

    def on_clock(self, schedule: Schedule) -> Schedule:
        """Turns a function of this scheduler's position into one of the optimizer's count."""
        if isinstance(self.clock, str):
            raise UnknownScheduleError(self.clock)
        if self.clock == Clock(0):
            return schedule
        return Schedule.of("clocked", schedule=schedule, **self.clock._asdict())

    def steps_until(self, count: int) -> int:
        """Returns how often it steps before the optimizer's `count`, or 0 if that is not known."""
        if isinstance(self.clock, str):
            return 0
        return (count + self.clock.shift) // self.clock.period - position(self.state)


def rate_schedules(
    schedulers: Sequence[Scheduler], groups: Sequence[State], count: int
) -> list[Schedule]:
    """Returns the learning rate's schedule for each group, or none if the rate is constant."""
    if not schedulers and "initial_lr" in groups[0]:
        raise UnknownScheduleError("its scheduler was not saved")
    found = []
    for i, group in enumerate(groups if schedulers else ()):
        try:
            parts = [
                s.on_clock(s.formula(i) if s.formula else _from_state(s.state, group, i))
                for s in schedulers
            ]
        except LookupError as error:
            raise UnknownScheduleError(f"its scheduler does not fit group {i}") from error
        base = group.get("initial_lr", group["lr"])
        schedule = parts[0] if len(parts) == 1 else _combined(base, parts)
        found.append(_checked(schedule, count, group["lr"], base))
    return found


def momentum_schedule(schedulers: Sequence[Scheduler], group: State, count: int) -> Schedule:
    """Returns how `OneCycleLR` or `CyclicLR` cycles a group's momentum, or its first beta."""
    cycling = [scheduler for scheduler in schedulers if scheduler.state.get("cycle_momentum")]
    if len(cycling) != 1:
        raise UnknownScheduleError("the scheduler that cycles it is nested, or was not saved")
    state, high, low = cycling[0].state, group["max_momentum"], group["base_momentum"]
    is_one_cycle = "_schedule_phases" in state
    schedule = _one_cycle_of(state, group, "momentum") if is_one_cycle else _cycle(state, high, low)
    saved = group["betas"][0] if "betas" in group else group["momentum"]
    return _checked(cycling[0].on_clock(schedule), count, saved, high)


def position(state: State) -> int:
    """Returns how often a scheduler has stepped, or -1 if its state does not say."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return position(state["_schedulers"][0])
    return int(state.get("last_epoch", -1))


def argument_names(formula: Formula) -> list[str]:
    """Returns the names of a formula's arguments after the position."""
    return list(inspect.signature(formula).parameters)[1:]


def _checked(schedule: Schedule, count: int, saved: float, scale: float) -> Schedule:
    """No file names a scheduler's class, so a rebuilt schedule must reproduce the saved value."""
    if not math.isclose(value := float(schedule(count)), saved, rel_tol=1e-4, abs_tol=1e-7 * scale):
        raise UnknownScheduleError(
            f"{schedule} gives {value:g} at step {count}, but the saved value is {saved:g}"
        )
    return schedule


def _from_state(state: State, group: State, index: int) -> Schedule:
    """Recognizes one of PyTorch's schedulers by the fields of its state."""
    if "_schedulers" in state:
        parts = tuple(_from_state(part, group, index) for part in state["_schedulers"])
        if "_milestones" in state:
            return Schedule.of("SequentialLR", parts=parts, milestones=tuple(state["_milestones"]))
        return _combined(group["initial_lr"], parts)
    if "lr_lambdas" in state:
        raise UnknownScheduleError("a LambdaLR or MultiplicativeLR does not save its function")
    if "patience" in state:
        raise UnknownScheduleError("the scheduler follows a metric, as ReduceLROnPlateau does")
    if "_schedule_phases" in state and "_anneal_func_type" in state:
        return _one_cycle_of(state, group, "lr")
    if "max_lrs" in state and state.get("mode") in ("triangular", "triangular2", "exp_range"):
        return _cycle(state, state["base_lrs"][index], state["max_lrs"][index])
    progress = "base_lrs", "last_epoch", "verbose", "T_cur", "T_i"
    fields = {k: x for k, x in state.items() if k not in progress and not k.startswith("_")}
    if isinstance(counts := fields.get("milestones"), dict):
        fields["milestones"] = tuple(sorted(t for t, n in counts.items() for _ in range(n)))
    for name, formula in _PYTORCH.items():
        if "base_lrs" in state and {"base", *fields} == set(argument_names(formula)):
            return Schedule.of(name, base=state["base_lrs"][index], **fields)
    raise UnknownScheduleError(f"its scheduler, with {listing(fields)}, is none of PyTorch's")


def _one_cycle_of(state: State, group: State, key: str) -> Schedule:
    """Each phase of a `OneCycleLR` names the group's keys for its first and last value."""
    phases = state["_schedule_phases"]
    ends = ((phase["end_step"], group[phase[f"end_{key}"]]) for phase in phases)
    corners = (0, group[phases[0][f"start_{key}"]]), *ends
    return Schedule.of("OneCycleLR", corners=corners, anneal=state["_anneal_func_type"])


def _cycle(state: State, base: float, peak: float) -> Schedule:
    shape = {key: state[key] for key in ("total_size", "step_ratio", "mode", "gamma")}
    return Schedule.of("CyclicLR", base=base, peak=peak, **shape)


def _combined(base: float, parts: Sequence[Schedule]) -> Schedule:
    """Several schedulers on one optimizer multiply, provided that each only scales the rate."""
    for part in parts:
        inner = dict(part.arguments).get("schedule", part)
        scales = inner.name in _PYTORCH and inner.name != "CosineAnnealingWarmRestarts"
        if not scales or dict(inner.arguments).get("eta_min"):
            raise UnknownScheduleError(
                f"{inner} has no closed form together with another scheduler"
            )
    return Schedule.of("ChainedScheduler", base=base, parts=tuple(parts))


def advanced(state: State, steps: int, groups: Sequence[State]) -> State:
    """Returns a scheduler's state after further `steps`, which left the optimizer with `groups`."""
    if not steps:
        return state
    counters = state.keys() & {"last_epoch", "_step_count"}
    new = dict(state) | {key: state[key] + steps for key in counters}
    if "_last_lr" in state:
        new["_last_lr"] = [group["lr"] for group in groups]
    if "_milestones" in state:
        # Each part counts from its own milestone, and stops before the next.
        now, starts = new["last_epoch"], [0, *state["_milestones"]]
        spans = zip(state["_schedulers"], starts, [*starts[1:], now + 1], strict=True)
        new["_schedulers"] = [
            advanced(part, min(now, end - 1) - start - position(part), groups)
            if now >= start
            else part
            for part, start, end in spans
        ]
    elif "_schedulers" in state:
        new["_schedulers"] = [advanced(part, steps, groups) for part in state["_schedulers"]]
    elif {"T_0", "T_mult", "T_cur"} <= state.keys():
        now, first, growth = new["last_epoch"], state["T_0"], state["T_mult"]
        starts = _restart_positions(first, growth) if growth > 1 else [now - now % first]
        start = starts[bisect.bisect_right(starts, now) - 1]
        new |= {"T_cur": now - start, "T_i": start * (growth - 1) + first}
    return new
