"""Which steps to keep, as a pure function of the steps."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

Metrics: TypeAlias = Mapping[str, float]


class Step(NamedTuple):
    """A step whose manifest and index are undamaged. Its data is checked only as it is read."""

    number: int
    identity: int  # It changes when the step is saved again.
    metrics: Metrics
    behind: Mapping[int, int] = {}  # The identity of each higher step that this one abandoned.
    retention: "Retention | None" = None  # Orbax and the first releases of fnopt recorded none.
    has_nan: bool = False
    is_loadable: bool = True  # False if Orbax saved an item that fnopt cannot read.


@dataclasses.dataclass(frozen=True)
class Retention:
    """A policy for keeping steps. The fields are the arguments of `Manager` by these names."""

    keep: int | None = 3
    keep_every: int | None = None
    keep_best: int = 0
    metric: str | None = None
    mode: str = "min"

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

    def is_milestone(self, number: int) -> bool:
        """Whether `keep_every` keeps a step."""
        return self.keep_every is not None and number % self.keep_every == 0

    def ranked(self, steps: Iterable[Step]) -> list[int]:
        """The steps that have a number for the metric, best first. Of equals, the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * s.metrics.get(self.metric or "", math.nan), s.number) for s in steps)
        return [number for _, number in sorted(x for x in scores if not math.isnan(x[0]))]

    def expired(self, steps: list[Step], *, is_explicit: bool) -> list[int]:
        """The steps to delete among `steps`, which are given highest first.

        A policy applies to the steps that recorded none only if the user gave it explicitly.
        """
        kept = set(self.ranked(steps)[: self.keep_best] if self.keep_best else ())
        kept.add(next((step.number for step in steps if not step.has_nan), -1))
        return [
            step.number
            for step in ([] if self.keep is None else reversed(steps[self.keep :]))
            if step.number not in kept
            and not self.is_milestone(step.number)
            and (is_explicit or step.retention)
            and step.is_loadable
            and not self._may_be_a_best_step(step)
        ]

    def _may_be_a_best_step(self, step: Step) -> bool:
        """Whether another policy may have kept `step` for a rank that this one cannot judge."""
        if self.keep_best and self.metric in step.metrics:
            return False
        if step.retention is None:
            return bool(self.keep_best or step.metrics)
        return bool(self.keep_best) and step.retention.metric in step.metrics
