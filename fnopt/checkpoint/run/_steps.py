"""Finds a run's steps, and tells the undamaged from the damaged and the unfinished."""

import contextlib
import dataclasses
import errno
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.names import listing
from fnopt._storage import Location
from fnopt.checkpoint import format
from fnopt.checkpoint.run._retention import Retention, Step

T = TypeVar("T")
Warn: TypeAlias = Callable[[str], None]

# How often a reader starts again when the trainer deletes the step that it is reading.
ATTEMPTS = 50

_STEP_NAME = re.compile("0|[1-9][0-9]*")
# How other libraries name their checkpoints, in whatever format.
_FOREIGN_NAME = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch)[-_=]?\d+\b.*")


class Run:
    """A folder with a checkpoint per step. Its methods pass their warnings to `warn`."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._bad_data: set[tuple[int, int]] = set()
        # What each finished step was when it was last opened. `None` stands for a damaged one.
        self._known: dict[int, Step | None] = {}

    def folder(self, number: int) -> Location:
        return self.location / str(number)

    def numbers(self) -> list[int]:
        """The folders that are named as steps, highest first. Not all need be steps."""
        with naming(f"Cannot read {self.location}"):
            names = self.location.children()
        return sorted(map(int, filter(_STEP_NAME.fullmatch, names)), reverse=True)

    def condition(self, number: int) -> str:
        """Whether a save of the step is `"finished"` or `"unfinished"`, or else `"other"`."""
        return format.condition(self.folder(number).current())

    def absent(self, number: int) -> FileNotFoundError:
        """The error for a step that is not there, which names the nearest ones that are."""
        nearest = sorted(self.numbers(), key=lambda other: abs(other - number))
        saved = (n for n in nearest if self.condition(n) == "finished")
        found = ", ".join(map(str, sorted(itertools.islice(saved, 5))))
        hint = f"The nearest steps: {found}." if found else "No step is saved there."
        return FileNotFoundError(errno.ENOENT, f"{self.location} has no step {number}. {hint}")

    def inspect(self, number: int) -> Step | None:
        """Opens a step. Returns `None` if no save of it has finished, and raises on damage."""
        self._known.pop(number, None)
        try:
            with naming(f"Cannot read {self.folder(number)}"):
                step = self._open(number)
        except DamageError:
            self._known[number] = None
            raise
        if step:
            self.remember(step)
        return step

    def remember(self, step: Step) -> None:
        """Spares later saves from opening a step."""
        self._known[step.number] = step

    def identity(self, number: int) -> int:
        """What `Step.identity` would be, without a check of the step."""
        with naming(f"Cannot read {self.folder(number)}"):
            return zlib.crc32(format.identity(self.folder(number).current()) or b"")

    def mark_damaged(self, number: int, identity: int) -> None:
        """Treats a step as damaged from now on, since its data has failed to load."""
        self._bad_data.add((number, identity))
        self._known[number] = None

    def undamaged(self, numbers: Iterable[int], warn: Warn = lambda _: None) -> Iterator[Step]:
        """Opens the steps `numbers`, and yields those that are finished and undamaged."""
        for number in numbers:
            try:
                step = self.inspect(number)
            except DamageError as error:
                warn(f"Step {number} is damaged, and is skipped. {error}")
            else:
                yield from [step] if step else []

    def recall(self, numbers: Iterable[int], warn: Warn = lambda _: None) -> Iterator[Step]:
        """Like `undamaged`, but opens only the steps that it has not opened before."""
        for number in numbers:
            if number not in self._known:
                with contextlib.suppress(FileNotFoundError):  # It was deleted meanwhile.
                    yield from self.undamaged([number], warn)
            elif step := self._known[number]:
                yield step

    def latest(self, numbers: list[int], warn: Warn, ceiling: float = math.inf) -> Step | None:
        """The highest undamaged step. It is `None` only if the run is new.

        The steps from `ceiling` up are known to be damaged, and have been warned of.
        """
        damage: list[str] = []
        step = next(self.undamaged((n for n in numbers if n < ceiling), damage.append), None)
        if step is None and (damage or ceiling < math.inf):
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

    def abandoned_by(self, step: Step) -> int | None:
        """A lower step that was first saved after `step`, if there is one."""
        lower = [number for number in self.numbers() if number < step.number]
        # Few manifests have the field, and reading one is much quicker than opening its step.
        marked = self.undamaged(n for n in lower if format.may_record(self.folder(n), "behind"))
        return next((s.number for s in marked if s.behind.get(step.number) == step.identity), None)

    def retention(self, numbers: list[int], given: dict[str, Any]) -> Retention:
        """The policy that the highest step recorded, changed by the `given` arguments."""
        policies = (step.retention for step in self.recall(numbers) if step.retention)
        recorded = next(policies, Retention())
        if given.get("metric", recorded.metric) != recorded.metric:
            given = {"mode": "min"} | given  # The recorded mode was that of another metric.
        return dataclasses.replace(recorded, **given)

    def prune(
        self, numbers: list[int], retention: Retention, warn: Warn, *, is_explicit: bool
    ) -> None:
        """Deletes the steps that have expired. The first of `numbers` has just been committed.

        It also deletes what unfinished saves left. Failures are only warnings.
        """
        if retention.keep is None:
            return
        steps, unfinished, has_good_step = list[Step](), [], False
        try:
            for number in numbers:
                is_old = len(steps) >= retention.keep and has_good_step
                if is_old and retention.is_milestone(number) and not retention.keep_best:
                    continue  # A long run has thousands, and they need not be opened.
                if step := next(self.recall([number], warn), None):
                    steps.append(step)
                    has_good_step = has_good_step or not step.has_nan
                elif number not in self._known and self.condition(number) == "unfinished":
                    unfinished.append(number)
        except (OSError, ValueError) as error:
            warn(f"Step {numbers[0]} is saved, but no older one is deleted. {error}")
            return
        for number in sorted(retention.expired(steps, is_explicit=is_explicit) + unfinished):
            try:
                self.delete(number)
            except (OSError, ValueError) as error:
                warn(f"Step {numbers[0]} is saved, but step {number} cannot be deleted: {error}")

    def delete(self, number: int) -> None:
        self._known.pop(number, None)
        self.folder(number).delete()

    def _open(self, number: int) -> Step | None:
        folder = self.folder(number)
        contents = format.identity(folder.current()) or b""
        if not format.is_manifest(contents):
            if self.condition(number) != "finished":
                return None
            contents = format.identity(folder.current()) or b""  # It may have just finished.
        identity = zlib.crc32(contents)
        if (number, identity) in self._bad_data:
            raise DamageError("Its data failed to load.")
        try:
            with format.reading(folder) as source:
                if not isinstance(source, format.FnoptSource):
                    return Step(number, identity, format.orbax_metrics(folder))
                raise_all(source.damaged_index(), DamageError)
        except ValueError as error:
            if isinstance(error, DamageError) or contents.startswith(b'{"version":'):
                raise
            # Orbax wrote something that fnopt cannot read. A load will report that.
            return Step(number, identity, format.orbax_metrics(folder), is_loadable=False)
        return decode_step(number, identity, source.run)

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
                inner = format.contents(folder).items()
                found += [f"{name}/{x}" for x, files in inner if format.has_metadata(files)]
        if found:
            raise ValueError(
                f"{self.location} holds checkpoints, and none is a step: {listing(found)}. To "
                "resume from one of fnopt's or Orbax's, move it to a folder named by its plain "
                f"step number, such as {self.folder(100)}. To start afresh, choose another folder."
            )


def encode_step(step: Step) -> dict[str, Any]:
    """What the manifest records of a step. Empty fields are left out."""
    policy = vars(step.retention) if step.retention else {}
    fields = {
        "metrics": {name: repr(value) for name, value in step.metrics.items()},
        "behind": step.behind,
        "retention": {k: x if isinstance(x, str | None) else int(x) for k, x in policy.items()},
        "nan": step.has_nan,
    }
    return {name: value for name, value in fields.items() if value}


def decode_step(number: int, identity: int, record: dict[str, Any]) -> Step:
    """The inverse of `encode_step`."""
    policy = {k: x for k, x in record.get("retention", {}).items() if k in vars(Retention())}
    return Step(
        number,
        identity,
        {name: float(text) for name, text in record.get("metrics", {}).items()},
        {int(higher): other for higher, other in record.get("behind", {}).items()},
        Retention(**policy) if policy else None,
        record.get("nan", False),
    )
