"""A run's folder: which of its steps are finished and undamaged, and which to keep."""

import contextlib
import dataclasses
import errno
import itertools
import math
import operator
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.names import listing
from fnopt._storage import Location
from fnopt.checkpoint import format

T = TypeVar("T")
Metrics: TypeAlias = Mapping[str, float]
Warn: TypeAlias = Callable[[str], None]

# How often a reader starts again when the trainer deletes the step that it is reading.
ATTEMPTS = 50

_STEP_NAME = re.compile("0|[1-9][0-9]*")
# How other libraries name their checkpoints, in whatever format.
_FOREIGN_NAME = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch)[-_=]?\d+\b.*")


class SavedStep(NamedTuple):
    """A step whose manifest and index root are undamaged. The rest is checked as it is read."""

    number: int
    identity: int  # It changes when the step is saved again.
    metrics: Metrics
    behind: Mapping[int, int] = {}  # The identity of each higher step that this one abandoned.
    retention: "Retention | None" = None  # Orbax and the first releases of fnopt recorded none.
    non_finite: int = 0  # A mask of its arrays that have a NaN or an infinity: see `write_part`.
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

    def ranked(self, steps: Iterable[SavedStep]) -> list[int]:
        """The steps that have a number for the metric, best first. Of equals, the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * s.metrics.get(self.metric or "", math.nan), s.number) for s in steps)
        return [number for _, number in sorted(x for x in scores if not math.isnan(x[0]))]

    def expired(self, steps: list[SavedStep], *, is_explicit: bool) -> list[int]:
        """The steps to delete among `steps`, which are given highest first.

        A policy applies to the steps that recorded none only if the user gave it explicitly.
        """
        kept = set(self.ranked(steps)[: self.keep_best] if self.keep_best else ())
        # A step stays while every later one has a non-finite array where it has none. So the last
        # step before a divergence stays, even if the state always has a NaN as a placeholder.
        later: set[int] = set()
        for step in steps:
            if all(mask & ~step.non_finite for mask in later):
                kept.add(step.number)
            if step.retention:  # A step without a policy was not searched, so it proves nothing.
                later.add(step.non_finite)
        return [
            step.number
            for step in ([] if self.keep is None else reversed(steps[self.keep :]))
            if step.number not in kept
            and not self.is_milestone(step.number)
            and (is_explicit or step.retention)
            and step.is_loadable
            and not self._may_be_a_best_step(step)
        ]

    def _may_be_a_best_step(self, step: SavedStep) -> bool:
        """Whether another policy may have kept `step` for a rank that this one cannot judge."""
        if self.keep_best and self.metric in step.metrics:
            return False
        if step.retention is None:
            return bool(self.keep_best or step.metrics)
        return bool(self.keep_best) and step.retention.metric in step.metrics


class RunFolder:
    """A folder with a checkpoint per step. Its methods pass their warnings to `warn`.

    Attributes:
        policy: Those fields of `Retention` that the user gave.
    """

    def __init__(self, location: Location, **policy: Any) -> None:
        self.location, self.policy = location, policy
        self._bad_data: dict[tuple[int, int], str] = {}  # Why it failed, by number and identity.
        # What each finished step was when it was last opened. `None` stands for a damaged one.
        self._known: dict[int, SavedStep | None] = {}
        # The steps that were there at this manager's last save, and the one that it committed.
        self._numbers_at_last_save: set[int] | None = None
        self._last_saved: SavedStep | None = None

    def folder(self, number: int) -> Location:
        return self.location / str(number)

    def numbers(self) -> list[int]:
        """The folders that are named as steps, highest first. Not all need be steps."""
        with naming(f"Cannot read {self.location}"):
            names = self.location.children()
        return sorted(map(int, filter(_STEP_NAME.fullmatch, names)), reverse=True)

    def condition(self, number: int) -> str:
        """Whether the step's save is `"finished"` or `"unfinished"`. `"other"` is no save."""
        return format.condition(self.folder(number).current())

    def existing(self, number: int) -> SavedStep:
        """Opens a step. If it is not there, the error names the nearest ones that are."""
        if step := self.inspect(number):
            return step
        nearest = sorted(self.numbers(), key=lambda other: abs(other - number))
        saved = (n for n in nearest if self.condition(n) == "finished")
        found = ", ".join(map(str, sorted(itertools.islice(saved, 5))))
        hint = f"The nearest steps: {found}." if found else "No step is saved there."
        raise FileNotFoundError(errno.ENOENT, f"{self.location} has no step {number}. {hint}")

    def inspect(self, number: int) -> SavedStep | None:
        """Opens a step. Returns `None` if no save of it has finished, and raises on damage."""
        self._known.pop(number, None)
        try:
            with naming(f"Cannot read {self.folder(number)}"):
                step = self._open(number)
        except DamageError:
            self._known[number] = None
            raise
        if step:
            self._known[number] = step
        return step

    def begin_save(self, number: int) -> list[int]:
        """Returns `numbers()`. Raises if another program has saved since this manager last did."""
        self.location.clear_leftovers(r"\d+")
        numbers, before, last = self.numbers(), self._numbers_at_last_save, self._last_saved
        added = [] if before is None else set(numbers) - before
        rivals = [other for other in added if self.condition(other) == "finished"]
        if last and self.identity(last.number) != last.identity:
            rivals += [step.number for step in self.undamaged([last.number])]
        if rivals:
            raise OSError(
                errno.EBUSY,
                f"Another program has saved step {rivals[0]} there since this manager last saved, "
                "and the two would delete each other's steps. Stop one, or give each a folder.",
            )
        self._numbers_at_last_save, self._last_saved = {number, *numbers}, None
        return numbers

    def end_save(self, step: SavedStep) -> None:
        """Notes a step that has been committed, so that later saves need not open it."""
        with contextlib.suppress(OSError):  # The step is saved, whatever happens now.
            step = self._last_saved = step._replace(identity=self.identity(step.number))
        self._known[step.number] = step

    def forget_last_save(self) -> None:
        """Makes the next save accept whatever other programs have saved so far."""
        self._numbers_at_last_save = self._last_saved = None

    def identity(self, number: int) -> int:
        """What `SavedStep.identity` would be, without a check of the step."""
        with naming(f"Cannot read {self.folder(number)}"):
            return zlib.crc32(format.identity(self.folder(number).current()) or b"")

    def mark_damaged(self, number: int, identity: int, cause: object) -> None:
        """Treats a step as damaged from now on, since its data has failed to load."""
        self._bad_data[number, identity] = str(cause)
        self._known[number] = None

    def undamaged(self, numbers: Iterable[int], warn: Warn = lambda _: None) -> Iterator[SavedStep]:
        """Opens the steps `numbers`, and yields those that are finished and undamaged."""
        for number in numbers:
            try:
                step = self.inspect(number)
            except DamageError as error:
                warn(f"Step {number} is damaged, and is skipped. {error}")
            else:
                yield from [step] if step else []

    def recall(self, numbers: Iterable[int], warn: Warn = lambda _: None) -> Iterator[SavedStep]:
        """Like `undamaged`, but opens only the steps that it has not opened before."""
        for number in numbers:
            if number not in self._known:
                with contextlib.suppress(FileNotFoundError):  # It was deleted meanwhile.
                    yield from self.undamaged([number], warn)
            elif step := self._known[number]:
                yield step

    def latest(self, numbers: list[int], warn: Warn) -> SavedStep | None:
        """The highest undamaged step. It is `None` only if the run is new."""
        damage: list[str] = []
        step = next(self.undamaged(numbers, damage.append), None)
        if step is None and damage:
            raise DamageError(
                f"{self.location} has steps, and all are damaged. To start afresh, delete them or "
                "choose another folder." + "".join(f"\n  {text}" for text in damage)
            )
        if step is None:
            self._check_is_new()
        for text in damage:
            warn(text)
        return step

    def retrying(self, look: Callable[[list[int]], T | None]) -> T | None:
        """Calls `look` with `numbers()`, and again if another program changed the run under it."""
        numbers = self.numbers()
        for _ in range(ATTEMPTS - 1):
            try:
                if (found := look(numbers)) or numbers == (numbers := self.numbers()):
                    return found
            except (OSError, DamageError) as error:
                was_replaced = getattr(error, "errno", None) == errno.ESTALE
                if numbers == (numbers := self.numbers()) and not was_replaced:
                    raise
        return look(numbers)

    def abandoned_by(self, step: SavedStep) -> int | None:
        """A lower step that was first saved after `step`, if there is one."""
        lower = [number for number in self.numbers() if number < step.number]
        # Few manifests have the field, and reading one is much quicker than opening its step.
        marked = self.undamaged(n for n in lower if format.may_record(self.folder(n), "behind"))
        return next((s.number for s in marked if s.behind.get(step.number) == step.identity), None)

    def retention(self, numbers: list[int]) -> Retention:
        """The policy that the highest step recorded, changed by what the user gave."""
        policies = (step.retention for step in self.recall(numbers) if step.retention)
        recorded, given = next(policies, Retention()), self.policy
        if given.get("metric", recorded.metric) != recorded.metric:
            given = {"mode": "min"} | given  # The recorded mode was that of another metric.
        return dataclasses.replace(recorded, **given)

    def prune(self, numbers: list[int], retention: Retention, warn: Warn) -> None:
        """Deletes the steps that have expired. The first of `numbers` has just been committed.

        It also deletes what unfinished saves left. Failures are only warnings.
        """
        if retention.keep is None:
            return
        steps, unfinished = list[SavedStep](), []
        try:
            for number in numbers:
                is_old = len(steps) >= retention.keep
                if is_old and retention.is_milestone(number) and not retention.keep_best:
                    continue  # A long run has thousands, and they need not be opened.
                if step := next(self.recall([number], warn), None):
                    steps.append(step)
                elif number not in self._known and self.condition(number) == "unfinished":
                    unfinished.append(number)
        except (OSError, ValueError) as error:
            warn(f"Step {numbers[0]} is saved, but no older one is deleted. {error}")
            return
        is_explicit = any(name.startswith("keep") for name in self.policy)
        for number in sorted(retention.expired(steps, is_explicit=is_explicit) + unfinished):
            try:
                step = self._known.pop(number, None)
                # A step that has changed since it was opened is judged again at the next save.
                if step is None or step.identity == self.identity(number):
                    self.delete(number)
            except (OSError, ValueError) as error:
                warn(f"Step {numbers[0]} is saved, but step {number} cannot be deleted: {error}")

    def delete(self, number: int) -> None:
        self._known.pop(number, None)
        self.folder(number).delete()

    def _open(self, number: int) -> SavedStep | None:
        folder = self.folder(number)
        contents = format.identity(folder.current()) or b""
        if not format.is_manifest(contents):
            if self.condition(number) != "finished":
                return None
            contents = format.identity(folder.current()) or b""  # It may have just finished.
        identity = zlib.crc32(contents)
        if (number, identity) in self._bad_data:
            raise DamageError(self._bad_data[number, identity])
        try:
            with format.reading(folder) as source:
                raise_all(getattr(source, "damaged_root", []), DamageError)
                if isinstance(source, format.FnoptSource) and format.is_manifest(contents):
                    return decode_step(number, identity, source.run)
                is_loadable = not getattr(source, "unreadable", [])
        except ValueError as error:
            if isinstance(error, DamageError) or contents.startswith(b'{"version":'):
                raise
            is_loadable = False  # Orbax wrote what fnopt cannot read, which a load will report.
        return SavedStep(number, identity, format.orbax_metrics(folder), is_loadable=is_loadable)

    def _check_is_new(self) -> None:
        """Raises if a folder without steps holds checkpoints, so that no run restarts unnoticed."""
        if not (names := self.location.children()):
            self.location.confirm_empty()
        elif format.is_checkpoint(self.location):
            raise ValueError(
                f"{self.location} is one checkpoint, and not a run. Give the Manager the folder "
                "above the steps. To go back to a step, use `rewind`."
            )
        found = []
        for name in (name for name in names if ".orbax-checkpoint-tmp" not in name):
            folder = self.location / name
            if _STEP_NAME.fullmatch(name) and self.condition(int(name)) != "other":
                continue
            if _FOREIGN_NAME.fullmatch(name) or format.is_checkpoint(folder):
                found.append(name)
            else:
                found += [f"{name}/{inner}" for inner in format.inner_checkpoints(folder)]
        if found:
            raise ValueError(
                f"{self.location} holds checkpoints, and none is a step: {listing(found)}. To "
                "resume from one of fnopt's or Orbax's, move it to a folder named by its plain "
                f"step number, such as {self.folder(100)}. To start afresh, choose another folder."
            )


def encode_step(step: SavedStep) -> dict[str, Any]:
    """What the manifest records of a step. Empty fields are left out."""
    policy = vars(step.retention) if step.retention else {}
    fields = {
        "metrics": {name: repr(value) for name, value in step.metrics.items()},
        "behind": step.behind,
        "retention": {k: x if isinstance(x, str | None) else int(x) for k, x in policy.items()},
        "non_finite": step.non_finite and f"{step.non_finite:x}",
    }
    return {name: value for name, value in fields.items() if value}


def decode_step(number: int, identity: int, record: dict[str, Any]) -> SavedStep:
    """The inverse of `encode_step`."""
    policy = {k: x for k, x in record.get("retention", {}).items() if k in vars(Retention())}
    return SavedStep(
        number,
        identity,
        {name: float(text) for name, text in record.get("metrics", {}).items()},
        {int(higher): other for higher, other in record.get("behind", {}).items()},
        Retention(**policy) if policy else None,
        int(record.get("non_finite", "0"), 16),
    )
