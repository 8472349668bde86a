"""Keeps the checkpoints of a training run."""

import contextlib
import errno
import functools
import inspect
import itertools
import operator
import reprlib
from collections.abc import Iterator, Mapping
from concurrent import futures
from types import EllipsisType
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from fnopt._common.errors import DamageError, naming, warn
from fnopt._common.names import PyTree, listing
from fnopt._storage import Draft, PathLike, locate
from fnopt.checkpoint import exchange, format
from fnopt.checkpoint._load import LoadFailedError, load, load_together, verify
from fnopt.checkpoint._preemption import Timer
from fnopt.checkpoint._save import Save
from fnopt.checkpoint.exchange import JointCall
from fnopt.checkpoint.run import ATTEMPTS, Retention, RunFolder, SavedStep, encode_step
from fnopt.checkpoint.save_plan import SavePlanner


class Manager:
    """A folder with a checkpoint per step, named as Orbax's `CheckpointManager` names them.

    In a job of several processes, all of them call `should_save`, `save`, `save_async`, `resume`
    and `rewind`. The other methods wait for nobody, so another program may watch a run through
    a `Manager` of its own. Leaving `with manager:` calls `wait`.

    Each step records the arguments from `keep` to `mode`. One that is left out has the value
    that the run recorded, or in a new run its default. A step is also kept while every later one
    has a NaN or an infinity where it has none, so a run that diverges keeps its last good step.

    Args:
        directory: The folder, which the first save creates, or a gs:// or s3:// URL.
        keep: How many of the highest steps to keep, or `None` for all. The default is 3.
        keep_every: Also keep each step that is a multiple of this.
        keep_best: Also keep this many of the best steps by `metric`.
        metric: The name, among a step's `metrics`, of the one that ranks it.
        mode: Whether the lowest or the highest value of `metric` is the best. The default is
            `"min"`.
        every: `should_save` is true at each multiple of this many steps.
        every_seconds: `should_save` is also true once this long has passed since the last save.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | EllipsisType | None = ...,
        keep_every: int | EllipsisType | None = ...,
        keep_best: int | EllipsisType = ...,
        metric: str | EllipsisType | None = ...,
        mode: Literal["min", "max"] | EllipsisType = ...,
        every: int | None = None,
        every_seconds: float | None = None,
    ) -> None:
        if every is not None and operator.index(every) < 1:
            raise ValueError(f"`every` must be at least 1, or None; got {every}.")
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"`every_seconds` must be positive, or None; got {every_seconds}.")
        self._every, self._timer = every, Timer(every_seconds)
        arguments = zip(vars(Retention()), (keep, keep_every, keep_best, metric, mode), strict=True)
        policy: dict[str, Any] = {name: value for name, value in arguments if value is not ...}
        with naming(f"Cannot open {directory}"):
            self._run = RunFolder(locate(directory), **policy)
        # This checks the arguments. Only `keep_best` without `metric` needs a look at the run.
        needs_metric = policy.get("keep_best") and "metric" not in policy
        self._run.retention(self._run.numbers() if needs_metric else [])
        self._background: JointCall | None = None

    def should_save(self, step: SupportsIndex) -> bool:
        """Whether `every` or `every_seconds` calls for a save. All processes get the same answer.

        Each process calls this at every step. Only process 0's clock counts, and no message is
        sent until its time is up.
        """
        if not self._every and not self._timer.seconds:
            raise ValueError(
                "Nothing says when to save. Give the Manager `every` or `every_seconds`."
            )
        is_time = self._timer.is_due(_number(step))
        return is_time or bool(self._every and _number(step) % self._every == 0)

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
            overwrite: Whether to replace an undamaged step. Without `metrics`, its old ones stay.
            planner: As in `checkpoint.save`.

        Raises:
            OSError: If another manager has saved to the folder since this one last did.
        """

        def body(call: JointCall) -> None:
            self._timer.restart()
            _StepSave(call, self._run, step, tree, metrics, overwrite, planner).run()
            self.wait()

        exchange.call(step, body)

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

        def body(call: JointCall) -> futures.Future[None]:
            self.wait()
            self._background = call
            self._timer.restart()
            return _StepSave(call, self._run, step, tree, metrics, overwrite, planner).start()

        return exchange.call(step, body)

    def wait(self) -> None:
        """Waits for the background save, and raises its error unless that has been raised."""
        self._wait_quietly()
        call, self._background = self._background, None
        if call and call.outcome and call.outcome.done():
            call.outcome.result()

    def steps(self) -> list[int]:
        """The undamaged steps, lowest first. It warns of each damaged one."""
        return sorted(step.number for step in self._steps())

    def latest_step(self) -> int | None:
        """The highest undamaged step, or `None` if no save has ever finished.

        Raises:
            ValueError: If all steps are damaged, or the folder has checkpoints but no step.
        """
        step = self._run.retrying(lambda numbers: self._run.latest(numbers, warn))
        return step.number if step else None

    def best_step(self) -> int | None:
        """The step with the best `metric`, or `None` if none has a number for it."""
        steps = self._steps()
        retention = self._run.retention([step.number for step in steps])
        if retention.metric is None and steps:
            raise ValueError("Nothing ranks the steps. Pass `metric=` to the Manager.")
        return next(iter(retention.ranked(steps)), None)

    def metrics(self, step: SupportsIndex) -> dict[str, float]:
        """The metrics that were saved with a step."""
        return dict(self._run.existing(_number(step)).metrics)

    def load(
        self, like: PyTree = None, *, step: SupportsIndex | EllipsisType = ..., **options: Any
    ) -> Any:
        """Loads a step, by default the latest, with the options of `checkpoint.load`."""

        def look(numbers: list[int]) -> list[PyTree]:
            latest = self._run.latest(numbers, warn)
            return [self._load(latest.number, like, options)] if latest else []

        if step is None:
            raise ValueError(
                "`step` is None, as `best_step()` is when no step has the metric. To load the "
                "latest step, leave `step` out."
            )
        if step is not ...:
            try:
                return self._load(_number(step), like, options)
            except FileNotFoundError:
                self._run.existing(_number(step))  # Its error names the steps that do exist.
                raise
        if not (found := self._run.retrying(look)):
            raise FileNotFoundError(errno.ENOENT, f"No step is saved in {self._run.location}.")
        return found[0]

    def resume(self, like: PyTree, **options: Any) -> tuple[int | None, Any]:
        """Returns the newest step that loads whole and its tree, or `(None, like)` in a new run.

        Every process gets the same step. A damaged one is skipped with a warning. The options are
        those of `checkpoint.load`, but `strict` is true unless `keys` is given: a saved leaf that
        no process asks for would be missing from every later step. The processes share the
        reading, so the job reads each byte about once, whatever the shardings.

        Raises:
            ValueError: If `like` does not fit, if every step is damaged, if the run went back
                to a lower step without `rewind`, or if the folder has checkpoints but no step.
            OSError: If the steps cannot be read.
        """
        return exchange.call("resume", lambda call: self._resume(call, like, options))

    def rewind(self, step: SupportsIndex) -> None:
        """Deletes the steps above `step`, highest first, once `step` itself has been verified."""

        def delete_higher(asked: list[int]) -> None:
            if len(set(asked)) > 1:
                raise ValueError(f"The processes rewind to different steps: {listing(set(asked))}.")
            with naming(f"Cannot rewind to step {asked[0]}"):
                verify(self._path(number := self._run.existing(asked[0]).number))
                for higher in self._run.numbers():
                    if higher > number and self._run.condition(higher) != "other":
                        self._run.delete(higher)

        def body(call: JointCall) -> None:
            self._wait_quietly()
            call.together(lambda: _number(step), delete_higher)

        exchange.call("rewind", body)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.close()
        self.wait()

    def _load(self, number: int, like: PyTree, options: dict[str, Any]) -> PyTree:
        identity = self._run.identity(number)
        try:
            return load(self._path(number), like, **options)
        except DamageError as error:
            self._run.mark_damaged(number, identity, error.__cause__)
            raise

    def _resume(
        self, call: JointCall, like: PyTree, options: dict[str, Any]
    ) -> tuple[int | None, Any]:
        _check_resume_options(options)
        self._wait_quietly()
        self._run.forget_last_save()
        warned, attempts = set[str](), itertools.count(1)
        while chosen := call.on_first(lambda: self._run.retrying(self._choose)):
            number, identity, warnings = chosen
            for text in (text for text in warnings if text not in warned):
                warned.add(text)
                warn(text)
            with naming(f"Cannot load {self._path(number)}"):
                try:
                    open_step = functools.partial(self._open_step, number, identity)
                    return number, load_together(call, open_step, like, options)
                except LoadFailedError as failure:
                    error: Any = failure.__cause__
                is_gone = call.on_first(functools.partial(self._run.identity, number)) != identity
                if is_gone and next(attempts) < ATTEMPTS:
                    continue  # A trainer has pruned it meanwhile, so there is a newer step.
                if not isinstance(error, DamageError):
                    raise error
            self._run.mark_damaged(number, identity, error)
        return None, like

    def _open_step(self, number: int, identity: int) -> format.Source:
        source = format.open_source(self._run.folder(number).current())
        if self._run.identity(number) != identity:
            raise ValueError(
                "It is not the one that process 0 found. All processes must resume from one "
                "shared folder, which no other job writes."
            )
        return source

    def _choose(self, numbers: list[int]) -> tuple[int, int, list[str]] | None:
        """The number and identity of the step to resume from, and a warning for each one above."""
        warnings: list[str] = []
        if not (step := self._run.latest(numbers, warnings.append)):
            return None
        if (lower := self._run.abandoned_by(step)) is not None:
            raise ValueError(
                f"Step {step.number} in {self._run.location} was left behind: the run went back, "
                f"and then saved step {lower}. To go on from there, call `rewind({lower})`. To go "
                f"on from step {step.number}, delete the folders of the steps saved after it."
            )
        return step.number, step.identity, warnings

    def _wait_quietly(self) -> None:
        if self._background:
            self._background.done.wait()

    def _steps(self) -> list[SavedStep]:
        return self._run.retrying(lambda numbers: list(self._run.undamaged(numbers, warn))) or []

    def _path(self, number: int) -> str:
        return str(self._run.folder(number))


class _StepSave(Save):
    """The save of a step. Only an undamaged step needs `overwrite` to be replaced."""

    _item = format.ITEM

    def __init__(
        self,
        call: JointCall,
        run: RunFolder,
        step: SupportsIndex,
        tree: PyTree,
        metrics: Any,
        overwrite: bool,
        planner: SavePlanner | None,
    ) -> None:
        number, wanted = _number(step), run.policy.get("metric")
        metrics = None if metrics is None else _checked(metrics)
        if metrics is not None and wanted is not None and wanted not in metrics:
            warn(
                f"Step {number} cannot be among the best: its metrics lack {wanted!r}, and have "
                f"{listing(metrics) or 'nothing'}."
            )
        super().__init__(call, run.folder(number), tree, planner, overwrite)
        self._run, self._number, self._metrics, self._warnings = run, number, metrics, list[str]()

    @contextlib.contextmanager
    def _stage(self) -> Iterator[Draft]:
        run, number, kind = self._run, self._number, format.CHECKPOINT
        numbers = self._numbers = run.begin_save(number)
        old = next(run.undamaged([number] if number in numbers else []), None)
        # Decide now whether the step is broken, so that one that appears later is not replaced.
        condition = run.condition(number) if number in numbers and not old else "other"
        if is_broken := condition != "other":
            kind = kind._replace(found_at=lambda at: format.condition(at) != "other")
        with self._location.stage(kind, overwrite=self._overwrite or is_broken) as draft:
            metrics = old.metrics if old and self._metrics is None else self._metrics or {}
            behind = self._abandoned_steps(is_first_save=not old and condition != "finished")
            self._step = SavedStep(number, 0, metrics, behind, self._retention())
            yield draft

    def _commit(self, root: bytes, non_finite: int) -> list[str]:
        step = self._step._replace(non_finite=non_finite)
        self._draft.publish(self._description.finish(self._folder, root, encode_step(step)))
        self._run.end_save(step)
        if step.retention:
            lower = (number for number in self._numbers if number < step.number)
            self._run.prune([step.number, *lower], step.retention, self._warnings.append)
        return self._warnings

    def _retention(self) -> Retention | None:
        """The run's policy. An older step that cannot be read must not stop this save."""
        try:
            return self._run.retention(self._numbers)
        except (OSError, ValueError) as error:
            self._warnings.append(
                f"Step {self._number} is saved, but no older one is deleted. {error}"
            )
            return None

    def _abandoned_steps(self, *, is_first_save: bool) -> dict[int, int]:
        """The identity of each higher step that `resume` must refuse from now on."""
        higher = list(self._run.undamaged(n for n in self._numbers if n > self._number))
        if higher:
            self._warnings.append(
                f"Step {self._number} is saved below step {higher[0].number}, which stays the "
                f"latest. If the run has gone back, `rewind({self._number})` deletes the steps "
                "above it."
            )
        # Saving a step again abandons no further step. It carries on the earlier records, since
        # the steps that hold them may now be replaced or deleted.
        steps = (s for s in higher if is_first_save or self._run.abandoned_by(s) is not None)
        return {step.number: step.identity for step in steps}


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
