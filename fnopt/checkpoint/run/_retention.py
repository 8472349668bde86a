"""Which steps to keep, as a pure function of the steps and their metrics."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import TypeAlias

Metrics: TypeAlias = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Retention:
    """The arguments of `Manager` by these names."""

    keep: int | None
    keep_every: int | None
    keep_best: int
    metric: str | None
    mode: str

    def __post_init__(self) -> None:
        if self.keep is not None and operator.index(self.keep) < 1:
            raise ValueError(
                f"`keep` must be at least 1, or None to keep every step; got {self.keep}."
            )
        if self.keep_every is not None and operator.index(self.keep_every) < 1:
            raise ValueError(f"`keep_every` must be at least 1, or None; got {self.keep_every}.")
        if operator.index(self.keep_best) < 0:
            raise ValueError(f"`keep_best` cannot be negative; got {self.keep_best}.")
        if not isinstance(self.metric, str) and (self.keep_best or self.metric is not None):
            raise ValueError(
                f"`metric` must name what ranks the steps, such as 'loss'; got {self.metric}."
            )
        if self.mode not in ("min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {self.mode!r}.")

    def is_milestone(self, step: int) -> bool:
        """Whether `step` is kept for good."""
        return self.keep_every is not None and step % self.keep_every == 0

    def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
        """The steps that have a number for the metric, best first. Of equals, the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        scores = {step: metrics.get(self.metric or "", math.nan) for step, metrics in steps.items()}
        scored = [step for step, score in scores.items() if not math.isnan(score)]
        return sorted(scored, key=lambda step: (sign * scores[step], step))

    def expired(self, steps: Mapping[int, Metrics], saved: int) -> list[int]:
        """The steps to delete once `saved` is committed. Those above it do not count."""
        counted = {step: steps[step] for step in sorted(steps) if step <= saved}
        older = [] if self.keep is None else list(counted)[: -self.keep]
        best = self.ranked(counted)[: self.keep_best]
        return [step for step in older if step not in best and not self.is_milestone(step)]
