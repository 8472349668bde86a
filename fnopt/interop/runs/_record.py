"""The record into which every layout of checkpoint is parsed. Its arrays are still on disk."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._storage import Kind
from fnopt.interop.formats import map_leaves, open_tree
from fnopt.interop.runs._schedules import Scheduler

if TYPE_CHECKING:
    from fnopt.optim.state_dict import Rule

StateDict: TypeAlias = dict[str, Any]

DECOUPLED = "decoupled_weight_decay"


@dataclasses.dataclass(frozen=True)
class Source:
    """A path that may hold a run, with what the caller of `read_run` knows about it."""

    path: Path
    steps_per_epoch: int | None = None

    @functools.cached_property
    def tree(self) -> StateDict:
        """The dict that the path holds if it is one file, parsed once for all readers."""
        tree = open_tree(self.path) if self.path.is_file() else None
        return tree if isinstance(tree, dict) else {}


class Missing(NamedTuple):
    """A setting that the files lack. `resume` raises unless it gets one of `overrides`."""

    message: str
    overrides: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class SavedOptimizer:
    """One PyTorch optimizer. The keys of `state` are those that its groups list as "params"."""

    rule: "Rule"
    groups: list[StateDict]
    state: dict[Any, StateDict]
    schedulers: Sequence[Scheduler] = ()

    def state_dict(self) -> StateDict:
        return {"state": self.state, "param_groups": self.groups}


class Writer(NamedTuple):
    """Writes a run as its framework would have at a later step."""

    kind: Kind
    # Takes a path, the step, the weights and each optimizer's state dict. It returns a
    # description of each thing that it could not bring up to that step.
    save: Callable[[Path, int, StateDict, list[StateDict]], list[str]]
    replaced: Sequence[str] = ()  # The files of an older checkpoint that must not stay.


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A training run as a reader found it."""

    framework: str
    step: int
    weights: StateDict  # A tied weight is one array, which may have several names.
    optimizers: list[SavedOptimizer]
    writer: Writer | str  # A string says why the run cannot be written back.
    settings: StateDict = dataclasses.field(default_factory=dict)  # Such as `max_grad_norm`.
    missing: Sequence[Missing] = ()
    # Where Trainer's model is configured. Without it, `weights` is in the model's order.
    config_folder: Path | None = None
    adapter: str | None = None  # The name of the PEFT adapter that `weights` are of.


def parse_optimizer(
    saved: StateDict, schedulers: Sequence[Scheduler] = (), *, decoupled: bool | None = None
) -> SavedOptimizer:
    """Recognizes the algorithm behind a PyTorch optimizer's state dict.

    `decoupled` is the kind of weight decay for an Adam whose groups do not record it.
    """
    from fnopt.optim.state_dict import RULES, rule_of  # This is slow, and only a run needs it.

    groups, state = with_numbers(saved["param_groups"]), saved["state"]
    if decoupled is not None and "amsgrad" in groups[0]:
        groups = [{DECOUPLED: decoupled} | group for group in groups]
    fields = {field for entry in state.values() for field in entry}
    # Without weight decay, Adam's groups fit AdamW too. Only their marker tells the two apart.
    marked = (
        rule
        for rule in RULES.values()
        if rule.markers
        and all(rule.markers.items() <= g.items() and not rule.mismatch(g) for g in groups)
    )
    if (rule := next(marked, rule_of(groups[0]))) is None or not fields <= {"step", *rule.slots}:
        raise ValueError(
            f"Its optimizer is none of {', '.join(rule.title for rule in RULES.values())}: its "
            f"state has {listing(fields) or 'nothing'}, and its groups have {listing(groups[0])}."
        )
    return SavedOptimizer(rule, groups, state, schedulers)


def with_numbers(tree: Any, suffix: str = "") -> Any:
    """Reads each tensor of one element whose name ends in `suffix` as a Python number."""

    def number(name: str, leaf: Any) -> Any:
        is_number = isinstance(leaf, LazyArray | np.ndarray) and leaf.nbytes == leaf.dtype.itemsize
        return np.asarray(leaf).item() if is_number and name.endswith(suffix) else leaf

    return map_leaves(number, tree)


def updated_optimizer(old: StateDict, new: StateDict) -> StateDict:
    """An edit for `revise`: returns `old` with the state and the numeric settings of `new`."""
    groups = [
        was | {k: x for k, x in now.items() if k in was and isinstance(x, int | float | tuple)}
        for was, now in zip(old["param_groups"], new["param_groups"], strict=True)
    ]
    return old | {"state": new["state"], "param_groups": groups}
