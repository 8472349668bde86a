"""Keeps the latest steps of a training run."""

import errno
import operator
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from fnopt._common.names import PyTree, listing
from fnopt._storage import PathLike, on_disk
from fnopt.checkpoint._load import load
from fnopt.checkpoint._save import save
from fnopt.checkpoint.format import is_checkpoint
from fnopt.checkpoint.plan import SavePlanner


class Manager:
    """A folder with a checkpoint per step, named as Orbax's `CheckpointManager` names them.

    Only `save` changes the folder, so another program may watch a run through a
    `Manager` of its own.

    Args:
        directory: The folder, which the first save creates.
        keep: How many of the highest steps to keep, or `None` for all.
    """

    def __init__(self, directory: PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"`keep` must be at least 1, or None to keep every step; got {keep}.")
        self._directory, self._keep = on_disk(directory).path, keep

    def save(self, step: int, tree: PyTree, *, planner: SavePlanner | None = None) -> None:
        """Saves a new step, and only then deletes old ones. Clears what killed saves left."""
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"A step cannot be negative; got {step}.")
        in_charge = jax.process_index() == 0
        if in_charge and self._directory.is_dir():
            on_disk(self._directory).clear_leftovers(r"\d+")
        save(self._path(step), tree, planner=planner)
        if in_charge and self._keep is not None:
            for old in self._steps()[: -self._keep]:
                if old != step:
                    try:
                        on_disk(self._path(old)).delete()
                    except OSError as error:
                        warnings.warn(f"Cannot delete step {old}: {error}", stacklevel=2)

    def latest_step(self) -> int | None:
        """The highest step that is saved whole, or `None` if there is none."""
        step = max(self._steps(), default=None)
        if step is None and (others := self._steps_named_otherwise()):
            # The caller is about to start the run afresh.
            warnings.warn(
                f"{self._directory} has checkpoints that do not count as steps: {listing(others)}. "
                "To resume from one, rename its folder to the plain step number.",
                stacklevel=2,
            )
        return step

    def load(self, like: PyTree = None, **options: Any) -> PyTree:
        """Loads the latest step, with the options of `checkpoint.load`."""
        step = self.latest_step()
        if step is None:
            raise FileNotFoundError(errno.ENOENT, f"No step is saved in {self._directory}.")
        return load(self._path(step), like, **options)

    def _path(self, step: int) -> Path:
        return self._directory / str(step)

    def _steps(self) -> list[int]:
        run = on_disk(self._directory)
        numbers = (name for name in run.children() if re.fullmatch(r"0|[1-9][0-9]*", name))
        return sorted(int(name) for name in numbers if is_checkpoint(run / name))

    def _steps_named_otherwise(self) -> list[str]:
        """Orbax can give the names of steps a prefix, or pad them with zeros."""
        named = (p for p in self._directory.glob("*") if re.fullmatch(r".+_\d+|0\d+", p.name))
        return sorted(path.name for path in named if is_checkpoint(on_disk(path)))
