"""Learning rates in closed form, under the names that PyTorch and Trainer give them.

Each formula takes its position `t`, an integer array, and then what its scheduler saves.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Formula = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A formula with its arguments. Unlike a closure, it compares, prints and pickles."""

    __module__ = "fnopt.interop.runs"  # Where a pickle looks for it.

    name: str
    arguments: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, /, **arguments: Any) -> Self:
        return cls(name, tuple(arguments.items()))

    def __call__(self, count: ArrayLike) -> Array:
        return jnp.asarray(_FORMULAS[self.name](jnp.asarray(count), **dict(self.arguments)), float)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"


def _power(base: float, exponent: Array) -> Array:
    """In float32, a base of 0.99999 would be off by a part in 300 after 100,000 steps."""
    return jnp.exp(exponent * math.log(base)) if base > 0 else jnp.where(exponent == 0, 1.0, 0.0)


def _fall(progress: ArrayLike) -> Array:
    """Half a cosine, from 1 at 0 to 0 at 1. As a square, it keeps its digits near the end."""
    return jnp.sin(math.pi / 2 * (1 - jnp.asarray(progress))) ** 2


def _between(start: ArrayLike, end: ArrayLike, share: Array) -> Array:
    return start * (1 - share) + end * share


def restarts(first: int, growth: int) -> list[int]:
    """Where periods that grow by a factor begin, as far as a count can go."""
    starts = [0]
    while (start := starts[-1] * growth + first) < 2**31:
        starts.append(start)
    return starts


def _warm_restarts(t: Array, base: float, T_0: int, T_mult: int, eta_min: float) -> Array:
    if T_mult == 1:
        return _between(eta_min, base, _fall(t % T_0 / T_0))
    starts = jnp.array(restarts(T_0, T_mult))
    start = starts[jnp.sum(t >= starts) - 1]
    return _between(eta_min, base, _fall((t - start) / (start * (T_mult - 1.0) + T_0)))


def _one_cycle(t: Array, corners: Sequence[tuple[float, float]], anneal: str) -> Array:
    """`corners` are the positions and rates at which the phases begin and end."""
    positions, rates = (jnp.array(column, float) for column in zip(*corners, strict=True))
    i = jnp.sum(t > positions[1:-1])
    progress = (t - positions[i]) / (positions[i + 1] - positions[i])
    return _between(rates[i + 1], rates[i], _fall(progress) if anneal == "cos" else 1 - progress)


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


# Those whose arguments, after `base`, are exactly the fields that their scheduler saves.
PYTORCH: dict[str, Formula] = {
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
    "CosineAnnealingLR": lambda t, base, T_max, eta_min: _between(eta_min, base, _fall(t / T_max)),
    "CosineAnnealingWarmRestarts": _warm_restarts,
}


def _warmed(t: Array, base: float, warmup: int, factor: ArrayLike) -> Array:
    return base * jnp.where(t < warmup, t / max(warmup, 1), factor)


def _progress(t: Array, warmup: int, total: int) -> Array:
    return (t - warmup) / max(total - warmup, 1)


def _cosine(
    t: Array, base: float, warmup: int, total: int, num_cycles: float = 0.5, min_lr_rate: float = 0
) -> Array:
    factor = _between(min_lr_rate, 1, _fall(2 * num_cycles * _progress(t, warmup, total)))
    return _warmed(t, base, warmup, factor)


def _cosine_with_restarts(
    t: Array, base: float, warmup: int, total: int, num_cycles: int = 1
) -> Array:
    # The remainder is taken of whole numbers, or rounding could move a restart by a step.
    span = max(total - warmup, 1)
    factor = _fall(num_cycles * (t - warmup) % span / span)
    return _warmed(t, base, warmup, jnp.where(t - warmup < span, factor, 0))


def _cosine_from_a_rate(
    t: Array,
    base: float,
    warmup: int,
    total: int,
    num_cycles: float = 0.5,
    min_lr_rate: float = 0,
    warmup_lr_rate: float | None = None,
) -> Array:
    """It runs one step ahead of `_cosine`."""
    ahead = _cosine(t + 1, base, warmup, total, num_cycles, min_lr_rate)
    if warmup_lr_rate is None:
        return ahead
    return jnp.where(t < warmup, base * _between(warmup_lr_rate, 1, t / max(warmup - 1, 1)), ahead)


def _polynomial(
    t: Array, base: float, warmup: int, total: int, min_lr_rate: float, power: float = 1.0
) -> Array:
    left = jnp.maximum(total - t, 0) / max(total - warmup, 1)
    return _warmed(t, base, warmup, _between(min_lr_rate, 1, left**power))


def _inverse_sqrt(t: Array, base: float, warmup: int, timescale: int | None = None) -> Array:
    scale = timescale or warmup or 10_000
    return _warmed(t, base, warmup, (1 + jnp.maximum(t - warmup, 0) / scale) ** -0.5)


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
    rising = {"linear": up, "cosine": _fall(1 - up), "1-sqrt": 1 - jnp.sqrt(1 - up)}
    falling = {"linear": 1 - down, "cosine": _fall(2 * num_cycles * down), "1-sqrt": 1 - down**0.5}
    factor = jnp.where(t < warmup, rising[warmup_type], jnp.where(t < end, falling[decay_type], 0))
    return base * _between(min_lr_ratio, 1, factor)


# By `lr_scheduler_type`. After `base`, `warmup` and `total` come `lr_scheduler_kwargs`.
TRAINER: dict[str, Formula] = {
    "constant": lambda _, base: base,
    "constant_with_warmup": lambda t, base, warmup: _warmed(t, base, warmup, 1),
    "linear": lambda t, base, warmup, total: _polynomial(t, base, warmup, total, 0),
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "cosine_warmup_with_min_lr": _cosine_from_a_rate,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
}

_FORMULAS: dict[str, Formula] = {
    **PYTORCH,
    **TRAINER,
    "OneCycleLR": _one_cycle,
    "CyclicLR": _cyclic,
    "SequentialLR": _sequential,
    "ChainedScheduler": _chained,
    "clocked": lambda t, schedule, shift, period: schedule(jnp.maximum(t + shift, 0) // period),
}
