"""What every framework's checkpoint has, in the same terms."""

import abc
from pathlib import Path
from typing import Any, TypeAlias

from fnopt._common.lazy import LazyArray
from fnopt._storage import Kind
from fnopt.interop.runs._schedulers import Scheduler

StateDict: TypeAlias = dict[str, Any]


class SavedRun(abc.ABC):
    """A checkpoint with its tensors still on disk."""

    framework: str
    kind: Kind
    source: Path
    step: int
    weights: StateDict
    """As in the files, perhaps with a tied weight under several names."""
    optimizers: list[StateDict]
    schedulers: list[list[Scheduler]]
    """Those of each optimizer."""
    settings: dict[str, Any]
    """The overrides for `Run.resume` that the files tell, such as `max_grad_norm`."""

    doubts_of_rates: tuple[str, ...] = ()
    """Why a schedule that gives the saved rate may still be the wrong one."""

    def build_model(self) -> Any:
        """The model on the meta device, or why it cannot be built.

        `None` if the weights are in the model's order anyway.
        """
        return None

    def grouped(self, _model: Any, /) -> list[list[str]] | None:
        """The groups that the framework makes of a model's parameters, if it makes them."""
        return None

    def left_behind(self, _step: int, /) -> list[str]:
        """What `save` cannot bring to a later step exactly."""
        own = (scheduler for schedulers in self.schedulers for scheduler in schedulers)
        return [f"{s.clock}, so it stays there" for s in own if isinstance(s.clock, str)]

    @abc.abstractmethod
    def save(self, path: Path, step: int, weights: StateDict, optimizers: list[StateDict]) -> None:
        """Writes this checkpoint again, as the framework would have at a later step."""

    def ties(self) -> dict[str, str]:
        """The first name of each weight that the files hold under a second."""
        first: dict[LazyArray, str] = {}
        arrays = {n: x for n, x in self.weights.items() if isinstance(x, LazyArray) and x.nbytes}
        return {n: first[x] for n, x in arrays.items() if first.setdefault(x, n) != n}


def optimizer_in(old: StateDict, new: StateDict) -> StateDict:
    """An edit for `revise`: `old` with the state of `new`, and with its plain settings."""
    groups = [
        was | {k: x for k, x in now.items() if k in was and isinstance(x, int | float | tuple)}
        for was, now in zip(old["param_groups"], new["param_groups"], strict=True)
    ]
    return old | {"state": new["state"], "param_groups": groups}
