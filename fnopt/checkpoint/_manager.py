"""Keeps the latest steps of a training run."""

import errno
import operator
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from fnopt._common.names import PyTree, listing
from fnopt.checkpoint import _commit
from fnopt.checkpoint._load import load
from fnopt.checkpoint._planners import SavePlanner
from fnopt.checkpoint._save import save

_STEP_NAMES = ocp.step.standard_name_format()


class Manager:
    """A folder with a checkpoint per step, named as Orbax's `CheckpointManager` names them.

    Only `save` changes the folder, so another program may watch a run through a
    `Manager` of its own.

    Args:
        directory: The folder, which the first save creates.
        keep: How many of the highest steps to keep, or `None` for all.
    """

    def __init__(self, directory: _commit.PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"`keep` must be at least 1, or None to keep every step; got {keep}.")
        self._directory, self._keep = _commit.local_path(directory), keep

    def save(self, step: int, tree: PyTree, *, planner: SavePlanner | None = None) -> None:
        """Saves a new step, and only then deletes old ones. Clears what killed saves left."""
        step = operator.index(step)
        if step < 0:
            raise ValueError(f"A step cannot be negative; got {step}.")
        in_charge = jax.process_index() == 0
        if in_charge and self._directory.is_dir():
            _commit.clear_leftovers(self._directory, r"\d+")
        save(self._path(step), tree, planner=planner)
        if in_charge and self._keep is not None:
            for old in self._steps()[: -self._keep]:
                if old != step:
                    _commit.discard(self._path(old))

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
        return self._directory / _STEP_NAMES.build_name(step)

    def _steps(self) -> list[int]:
        found = _STEP_NAMES.find_all(self._directory)
        return sorted(step.step for step in found if _commit.is_checkpoint(Path(step.path)))

    def _steps_named_otherwise(self) -> list[str]:
        """Orbax can give the names of steps a prefix, or pad them with zeros."""
        named = (p for p in self._directory.glob("*") if re.fullmatch(r".+_\d+|0\d+", p.name))
        return sorted(path.name for path in named if _commit.is_checkpoint(path))
