"""Keeps the checkpoints of a training run."""

import contextlib
import dataclasses
import errno
import inspect
import math
import operator
import reprlib
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from fnopt._common.errors import DamageError, naming, warn
from fnopt._common.names import PyTree, listing
from fnopt._storage import Draft, Location, PathLike, locate
from fnopt.checkpoint import format
from fnopt.checkpoint._load import load, verify
from fnopt.checkpoint._save import SAVER
from fnopt.checkpoint._write import Destination
from fnopt.checkpoint.distributed import Call
from fnopt.checkpoint.plan import SavePlanner
from fnopt.checkpoint.run import Metrics, Retention, Run, Step


class Manager:
    """A folder with a checkpoint per step, named as Orbax's `CheckpointManager` names them.

    In a job of several processes, all of them call `save`, `save_async`, `resume` and `rewind`.
    The other methods change nothing and wait for nobody, so another program may watch a run
    through a `Manager` of its own. Leaving `with manager:` calls `wait`.

    Args:
        directory: The folder, which the first save creates, or a gs:// or s3:// URL.
        keep: How many of the highest steps to keep, or `None` for all.
        keep_every: Also keep each step that is a multiple of this.
        keep_best: Also keep this many of the best steps by `metric`.
        metric: The name, among a step's `metrics`, of the one that ranks it.
        mode: Whether the lowest or the highest value of `metric` is the best.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 0,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        self._retention = Retention(keep, keep_every, keep_best, metric, mode)
        with naming(f"Cannot open {directory}"):
            self._run = Run(locate(directory))
        self._background: Call | None = None

    def save(
        self,
        step: SupportsIndex,
        tree: PyTree,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        overwrite: bool = False,
        planner: SavePlanner | None = None,
    ) -> None:
        """Commits a step, and only then deletes those that have expired.

        If the last background save failed, that error is raised after this step is committed.

        Args:
            step: A number from 0 up.
            tree: What `checkpoint.save` takes.
            metrics: Numbers by name, which commit with the step. Those of process 0 count.
            overwrite: Whether to replace a sound step. Without `metrics`, its old ones stay.
            planner: As in `checkpoint.save`.
        """
        SAVER.exchange.call(
            step, lambda call: self._save(call, step, tree, metrics, overwrite, planner)
        )

    def save_async(
        self,
        step: SupportsIndex,
        tree: PyTree,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        overwrite: bool = False,
        planner: SavePlanner | None = None,
    ) -> futures.Future[None]:
        """Like `save`, but returns a future as soon as the tree may be changed or donated.

        It first calls `wait`, so at most one save is under way, and no failure goes unnoticed.
        """
        return SAVER.exchange.call(
            step, lambda call: self._save_async(call, step, tree, metrics, overwrite, planner)
        )

    def wait(self) -> None:
        """Waits for the background save, and raises its error unless that has been raised."""
        self._join()
        call, self._background = self._background, None
        if call and call.outcome and call.outcome.done():
            call.outcome.result()

    def steps(self) -> list[int]:
        """The sound steps, lowest first. It warns of each damaged one."""
        return sorted(self._metrics_by_step())

    def latest_step(self) -> int | None:
        """The highest sound step, or `None` if no save has ever finished.

        Raises:
            ValueError: If there are steps and all are damaged.
        """
        step = self._run.steadily(lambda numbers: self._run.latest(numbers, warn))
        return step.number if step else None

    def best_step(self) -> int | None:
        """The step with the best `metric`, or `None` if none has a number for it."""
        if self._retention.metric is None:
            raise ValueError("Nothing ranks the steps. Pass `metric=` to the Manager.")
        return next(iter(self._retention.ranked(self._metrics_by_step())), None)

    def metrics(self, step: SupportsIndex) -> dict[str, float]:
        """The metrics that were saved with a step."""
        return dict(self._existing(_number(step)).metrics)

    def load(
        self, like: PyTree = None, *, step: SupportsIndex | None = None, **options: Any
    ) -> Any:
        """Loads a step, by default the latest, with the options of `checkpoint.load`."""

        def look(numbers: list[int]) -> list[PyTree]:
            latest = self._run.latest(numbers, warn)
            return [self._load(latest.number, like, options)] if latest else []

        if step is not None:
            number = _number(step)
            try:
                return self._load(number, like, options)
            except FileNotFoundError:
                if self._run.inspect(number):
                    raise
                raise self._run.absent(number) from None
        if not (found := self._run.steadily(look)):
            raise FileNotFoundError(errno.ENOENT, f"No step is saved in {self._run.location}.")
        return found[0]

    def resume(self, like: PyTree, **options: Any) -> tuple[int | None, Any]:
        """Returns the newest step that loads whole and its tree, or `(None, like)` in a new run.

        Every process gets the same step. A damaged one is passed over with a warning, and this
        manager then takes it for damaged. The options are those of `checkpoint.load`.

        Raises:
            ValueError: If `like` does not fit, if every step is damaged, if the run went back
                to a lower step without `rewind`, or if the folder is itself a checkpoint.
            OSError: If the steps cannot be read.
        """
        return SAVER.exchange.call("resume", lambda call: self._resume(call, like, options))

    def rewind(self, step: SupportsIndex) -> None:
        """Deletes the steps above `step`, highest first, once `step` itself has been verified."""
        SAVER.exchange.call("rewind", lambda call: self._rewind(call, step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def __getstate__(self) -> dict[str, Any]:
        """Plain values in place of fnopt's private classes, and a subclass's own attributes."""
        own = {
            k: v for k, v in vars(self).items() if k not in ("_run", "_retention", "_background")
        }
        settings = {f"_{name}": value for name, value in vars(self._retention).items()}
        return own | settings | {"_directory": str(self._run.location)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = [f.name for f in dataclasses.fields(Retention) if f"_{f.name}" in state]
        settings = {name: state.pop(f"_{name}") for name in names}
        Manager.__init__(self, state.pop("_directory"), **settings)
        vars(self).update(state)

    def _save(
        self, call: Call, step: Any, tree: PyTree, metrics: Any, overwrite: bool, planner: Any
    ) -> None:
        SAVER.save(call, self._destination(step, metrics, overwrite), tree, planner)
        self.wait()

    def _save_async(
        self, call: Call, step: Any, tree: PyTree, metrics: Any, overwrite: bool, planner: Any
    ) -> futures.Future[None]:
        self.wait()
        self._background = call
        destination = self._destination(step, metrics, overwrite)
        # Another process may be raising an earlier failure. Kept here as this save's, it would
        # fail the next save there, and so on for good.
        return SAVER.save_async(call, destination, tree, planner, raises_early=True)

    def _destination(self, step: SupportsIndex, metrics: Any, overwrite: bool) -> Destination:
        number, wanted = _number(step), self._retention.metric
        if metrics is not None:
            metrics = _checked(metrics)
            if wanted is not None and wanted not in metrics:
                warn(
                    f"Step {number} cannot be among the best: its metrics lack {wanted!r}, "
                    f"and have {listing(metrics) or 'nothing'}."
                )
        return _NewStep(self._run, self._retention, number, metrics, overwrite)

    def _load(self, number: int, like: PyTree, options: dict[str, Any]) -> PyTree:
        identity = self._run.identity(number)
        try:
            return load(self._path(number), like, **options)
        except DamageError:
            self._run.pass_over(number, identity)
            raise

    def _resume(self, call: Call, like: PyTree, options: dict[str, Any]) -> tuple[int | None, Any]:
        _check_resume_options(options)
        self._join()
        ceiling = math.inf
        while chosen := self._choose(call, ceiling):
            (number, identity, witness), tree, damage = chosen, None, None
            if self._run.identity(number) != identity:
                raise ValueError(
                    f"Step {number} in {self._run.location} is not the one that process 0 found. "
                    "All processes must resume from one shared folder, which no other job writes."
                )
            try:
                tree = load(self._path(number), like, **options)
            except DamageError as error:
                damage = str(error)
            # Each process reads only its own shards, so only one may have met the damage.
            if damage := call.first_of(damage):
                warn(f"Step {number} is damaged, and is skipped. {damage}")
                self._run.pass_over(number, identity)
                ceiling = number
            elif witness is not None:
                raise ValueError(
                    f"Step {number} in {self._run.location} was left behind: the run went back, "
                    f"and then saved step {witness}. To go on from there, call "
                    f"`rewind({witness})`. To go on from step {number}, delete the folders of "
                    "the steps that were saved after it."
                )
            else:
                return number, tree
        return None, like

    def _choose(self, call: Call, ceiling: float) -> Any:
        """The latest step's number and identity, and the step that left it behind. Or `None`."""

        def choose() -> tuple[Any, list[str]]:
            warnings: list[str] = []
            step = self._run.steadily(
                lambda numbers: self._run.latest(numbers, warnings.append, ceiling)
            )
            if not step and warnings and format.is_checkpoint(self._run.location):
                raise ValueError(
                    f"Cannot resume {self._run.location}: It is one checkpoint, and not a run. "
                    "Give the Manager the folder above the steps. To go back to a step, `rewind`."
                )
            return step and (step.number, step.identity, self._run.left_behind_by(step)), warnings

        chosen, warnings = call.on_first(choose)
        for text in warnings:
            warn(text)
        return chosen

    def _rewind(self, call: Call, step: SupportsIndex) -> None:
        number = _number(step)

        def delete_higher(asked: list[int]) -> list[int]:
            if len(set(asked)) > 1:
                raise ValueError(f"The processes rewind to different steps: {listing(set(asked))}.")
            with naming(f"Cannot rewind to step {number}"):
                verify(self._path(self._existing(number).number))
                for folder in (self._run.folder(n) for n in self._run.numbers() if n > number):
                    if format.condition(folder.current()) != "other":
                        folder.delete()
            return asked

        self._join()
        call.together(lambda: number, delete_higher)

    def _join(self) -> None:
        if self._background:
            self._background.done.wait()

    def _metrics_by_step(self) -> dict[int, Metrics]:
        steps = self._run.steadily(lambda numbers: list(self._run.sound(numbers, warn)))
        return {step.number: step.metrics for step in steps or ()}

    def _existing(self, number: int) -> Step:
        if (step := self._run.inspect(number)) is None:
            raise self._run.absent(number)
        return step

    def _path(self, number: int) -> str:
        return str(self._run.folder(number))


class _NewStep(Destination):
    """A step's folder, where only a sound step needs consent to be replaced."""

    def __init__(
        self, run: Run, retention: Retention, number: int, metrics: Metrics | None, overwrite: bool
    ) -> None:
        super().__init__(str(run.folder(number)), overwrite=overwrite)
        self._run, self._retention, self._number, self._metrics = run, retention, number, metrics
        self._warnings: list[str] = []

    @contextlib.contextmanager
    def stage(self, location: Location) -> Iterator[Draft]:
        self._run.location.clear_leftovers(r"\d+")
        present = [number for number in self._run.numbers() if number == self._number]
        old = next(self._run.sound(present, lambda _: None), None)
        # Where nothing is, a rival's step that appears meanwhile is not this save's to replace.
        condition = format.condition(location.current()) if present and not old else None
        is_spoiled = condition in ("finished", "unfinished")
        is_first = not old and condition != "finished"
        kind = format.CHECKPOINT._replace(found_at=lambda at: format.condition(at) != "other")
        if is_spoiled and kind.views:  # Even one of Orbax's in a bucket has nothing left to lose.
            kind = kind._replace(views=kind.views._replace(stand_alone=lambda _: False))
        with location.stage(kind, overwrite=self.overwrite or is_spoiled) as draft:
            self.record = self._run.record(
                self._number, self._metrics, old, is_first, self._warnings.append
            )
            yield draft

    def committed(self) -> list[str]:
        self._run.prune(self._retention, self._number, self._warnings.append)
        return self._warnings


def _number(step: SupportsIndex) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"`step` must be an integer; got {reprlib.repr(step)}.") from None
    if number < 0:
        raise ValueError(f"A step cannot be negative; got {number}.")
    return number


def _check_resume_options(options: dict[str, Any]) -> None:
    """A new run loads nothing, so a misspelt option would fail only its first restart."""
    if "step" in options:
        raise TypeError("`resume` takes no `step`. To go back to one, call `rewind(step)` first.")
    known = inspect.signature(load).parameters.keys() - {"path", "like"}
    if unknown := options.keys() - known:
        raise TypeError(f"`resume` has no option {listing(unknown)}. It has {listing(known)}.")


def _checked(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict such as {{'loss': 0.5}}, but it is {metrics!r}.")
    for name, value in metrics.items():
        is_number = isinstance(value, SupportsFloat) and getattr(value, "shape", ()) == ()
        if not isinstance(name, str) or not is_number:
            raise TypeError(f"metrics must be single numbers by name, but {name!r} is {value!r}.")
    return {name: float(value) for name, value in metrics.items()}
