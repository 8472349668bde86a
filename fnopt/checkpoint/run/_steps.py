"""Finds a run's steps, and tells the sound from the damaged and the unfinished."""

import contextlib
import errno
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.names import listing
from fnopt._storage import RECORD, Location
from fnopt.checkpoint import format
from fnopt.checkpoint.run._retention import Metrics, Retention

T = TypeVar("T")

# A watcher tries this often to finish before the trainer deletes what it is reading.
_ATTEMPTS = 50


class Step(NamedTuple):
    """A step whose manifest and index are whole. Its data is checked only as it is read."""

    number: int
    identity: int  # It changes when the step is saved again.
    metrics: Metrics
    behind: dict[int, int]  # The identity of each higher step that this one left behind.


class Run:
    """A folder with a checkpoint per step. Its methods pass their warnings to `warn`."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._bad_data: set[tuple[int, int]] = set()
        self._milestones: dict[int, Step] = {}

    def folder(self, number: int) -> Location:
        return self.location / str(number)

    def numbers(self) -> list[int]:
        """The folders that are named as steps, highest first. Not all need be steps."""
        with naming(f"Cannot read {self.location}"):
            names = self.location.children()
        return sorted((int(n) for n in names if re.fullmatch("0|[1-9][0-9]*", n)), reverse=True)

    def absent(self, number: int) -> FileNotFoundError:
        """The error for a step that is not there, which names the nearest ones that are."""
        nearest = sorted(self.numbers(), key=lambda other: abs(other - number))
        saved = (n for n in nearest if format.condition(self.folder(n).current()) == "finished")
        found = ", ".join(map(str, sorted(itertools.islice(saved, 5))))
        hint = f"The nearest steps: {found}." if found else "No step is saved there."
        return FileNotFoundError(errno.ENOENT, f"{self.location} has no step {number}. {hint}")

    def inspect(self, number: int) -> Step | None:
        """`None` if no save of that step has finished. Raises `DamageError` if it is not sound."""
        folder = self.folder(number)
        with naming(f"Cannot read {folder}"):
            contents = format.identity(folder.current()) or b""
            if not format.is_manifest(contents):
                if format.condition(folder.current()) != "finished":
                    return None
                contents = format.identity(folder.current()) or b""  # It may have just finished.
            identity, record = zlib.crc32(contents), {}
            if (number, identity) in self._bad_data:
                raise DamageError("Its data failed to load.")
            try:
                with format.reading(folder) as source:
                    if isinstance(source, format.FnoptSource):
                        raise_all(source.damaged_index(), DamageError)
                        record = source.run
            except ValueError as error:
                # Orbax's step may have several items. That is for a load to report, and no damage.
                if isinstance(error, DamageError) or contents.startswith(b'{"version":'):
                    raise
        metrics = {name: float(text) for name, text in record.get("metrics", {}).items()}
        behind = {int(higher): own for higher, own in record.get("behind", {}).items()}
        return Step(number, identity, metrics, behind)

    def identity(self, number: int) -> int:
        """What `Step.identity` would be, without a check of the step."""
        with naming(f"Cannot read {self.folder(number)}"):
            return zlib.crc32(format.identity(self.folder(number).current()) or b"")

    def pass_over(self, number: int, identity: int) -> None:
        """Takes a step for damaged from now on, since its data has failed to load."""
        self._bad_data.add((number, identity))

    def sound(self, numbers: Iterable[int], warn: Callable[[str], None]) -> Iterator[Step]:
        """Yields the sound ones among `numbers`."""
        for number in numbers:
            try:
                step = self.inspect(number)
            except DamageError as error:
                warn(f"Step {number} is damaged, and is skipped. {error}")
            else:
                yield from [step] if step else []

    def latest(
        self, numbers: list[int], warn: Callable[[str], None], ceiling: float = math.inf
    ) -> Step | None:
        """The highest sound step. `None` only if the run has never finished a save.

        The steps from `ceiling` up are known to be damaged, and have been warned of.
        """
        damage: list[str] = []
        step = next(self.sound((n for n in numbers if n < ceiling), damage.append), None)
        if step is None and (damage or ceiling < math.inf):
            raise DamageError(
                f"{self.location} has steps, and none is sound. To start afresh, delete them or "
                "choose another folder." + "".join(f"\n  {text}" for text in damage)
            )
        for text in damage if step else self._named_otherwise():
            warn(text)
        return step

    def steadily(self, look: Callable[[list[int]], T | None]) -> T | None:
        """Calls `look` with `numbers()`, and again if another program changed the run under it."""
        numbers = self.numbers()
        for _ in range(_ATTEMPTS - 1):
            try:
                if (found := look(numbers)) or numbers == (numbers := self.numbers()):
                    return found
            except (OSError, DamageError) as error:
                was_replaced = getattr(error, "errno", None) == errno.ESTALE
                if numbers == (numbers := self.numbers()) and not was_replaced:
                    raise
        return look(numbers)

    def left_behind_by(self, step: Step) -> int | None:
        """A lower step that was first saved after `step`, if there is one."""
        lower = [number for number in self.numbers() if number < step.number]
        # Few manifests have the field, and reading one is much quicker than checking its step.
        marked = (n for n in lower if format.may_record(self.folder(n), "behind"))
        witnesses = self.sound(marked, lambda _: None)
        return next(
            (w.number for w in witnesses if w.behind.get(step.number) == step.identity), None
        )

    def record(
        self,
        number: int,
        metrics: Metrics | None,
        old: Step | None,
        is_first: bool,
        warn: Callable[[str], None],
    ) -> dict[str, Any]:
        """What to commit with step `number`, which replaces `old` if that was sound."""
        higher = list(self.sound([n for n in self.numbers() if n > number], lambda _: None))
        if higher:
            warn(
                f"Step {number} is saved below step {higher[0].number}, which stays the latest. If "
                f"the run has gone back, `rewind({number})` deletes the steps above it."
            )
        # To save a step again leaves none behind. But it may push out the step that did.
        behind = [step for step in higher if is_first or self.left_behind_by(step) is not None]
        metrics = old.metrics if old and metrics is None else metrics or {}
        fields = {
            "metrics": {name: repr(value) for name, value in metrics.items()},
            "behind": {step.number: step.identity for step in behind},
        }
        return {key: value for key, value in fields.items() if value}

    def prune(self, retention: Retention, saved: int, warn: Callable[[str], None]) -> None:
        """Deletes what has expired now that `saved` is committed. It only warns if it cannot."""
        if retention.keep is None:
            return
        try:
            expired = self._expired(retention, retention.keep, saved, warn)
        except (OSError, ValueError) as error:
            warn(f"Step {saved} is saved, but no older one is deleted. {error}")
            return
        for number in expired:
            try:
                self.folder(number).delete()
            except (OSError, ValueError) as error:
                warn(f"Step {saved} is saved, but step {number} cannot be deleted: {error}")

    def _expired(
        self, retention: Retention, keep: int, saved: int, warn: Callable[[str], None]
    ) -> list[int]:
        self._milestones.pop(saved, None)
        # What has just been committed needs no check, but its metrics may count.
        own = self.inspect(saved) if retention.keep_best else None
        sound, spoiled = {saved: own.metrics if own else {}}, []
        for number in (number for number in self.numbers() if number < saved):
            is_old = len(sound) >= keep
            if is_old and retention.is_milestone(number):
                # A long run has hundreds, and only their metrics matter here.
                if retention.keep_best and number not in self._milestones:
                    self._milestones |= {s.number: s for s in self.sound([number], warn)}
                if number in self._milestones:
                    sound[number] = self._milestones[number].metrics
                continue
            damage: list[str] = []
            with contextlib.suppress(FileNotFoundError):  # Another manager has pruned it.
                sound |= {step.number: step.metrics for step in self.sound([number], damage.append)}
            # A damaged step goes only when it would have gone whole. It may be worth a rescue.
            if damage and is_old and not retention.keep_best:
                spoiled.append(number)
            elif damage:
                warn(damage[0])
            elif number not in sound and format.condition(self.folder(number)) == "unfinished":
                spoiled.append(number)
        return sorted([*retention.expired(sound, saved), *spoiled])

    def _named_otherwise(self) -> list[str]:
        """Warnings for a run that looks new. Orbax can give a step's name a prefix, or zeros."""
        names = self.location.children()
        if RECORD in names and format.is_checkpoint(self.location):
            return [f"{self.location} is a checkpoint, and a Manager takes the folder above those."]
        named = (n for n in names if re.fullmatch(r".+_\d+|0\d+", n))
        if not (found := [name for name in named if format.is_checkpoint(self.location / name)]):
            return []
        return [
            f"{self.location} has checkpoints that do not count as steps: {listing(found)}. "
            "To resume from one, rename its folder to the plain step number."
        ]
