"""The record into which every layout of checkpoint is parsed. Its arrays are still on disk."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._storage import Kind
from fnopt.interop.formats import map_leaves, parse_tree
from fnopt.interop.formats._dcp import is_dcp
from fnopt.interop.runs import _quantized
from fnopt.interop.runs._schedules import Scheduler

if TYPE_CHECKING:
    from fnopt.optim.rules import Rule

StateDict: TypeAlias = dict[str, Any]

DECOUPLED = "decoupled_weight_decay"
# From PyTorch 1.12 until it saved that key, only the order of a group's keys tells AdamW from Adam.
# The second order is Adam's, but also that of an AdamW which a still older version had saved.
_DECOUPLED_BY_KEYS = {
    "amsgrad foreach maximize capturable": True,
    "amsgrad maximize foreach capturable": None,
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A path that may hold a run, with what the caller of `read_run` knows about it."""

    path: Path
    steps_per_epoch: int | None = None

    @functools.cached_property
    def tree(self) -> StateDict:
        """The dict in a file or a DCP folder. It is parsed once for all the readers."""
        tree = parse_tree(self.path) if self.path.is_file() or is_dcp(self.path) else None
        return tree if isinstance(tree, dict) else {}


class Missing(NamedTuple):
    """A setting that the files lack. `resume` raises unless it gets one of `overrides`."""

    message: str
    overrides: tuple[str, ...]


class SavedOptimizer(NamedTuple):
    """One PyTorch optimizer. The keys of `state` are those that its groups list as "params"."""

    rule: "Rule"
    groups: list[StateDict]
    state: dict[Any, StateDict]
    schedulers: Sequence[Scheduler] = ()

    def steps(self) -> set[int]:
        """Reads the distinct step counts of the parameters. SGD and Muon save none."""
        return {int(np.asarray(x["step"]).item()) for x in self.state.values() if "step" in x}


class Writer(NamedTuple):
    """Writes a run as its framework would have at a later step."""

    kind: Kind
    # Takes a path, the step, the weights and each optimizer's state dict. It returns a
    # description of each thing that it could not bring up to that step.
    save: Callable[[Path, int, StateDict, list[StateDict]], list[str]]


class SavedRun(NamedTuple):
    """A training run as a reader found it."""

    framework: str
    step: int
    weights: StateDict  # A tied weight is one array, which may have several names.
    optimizers: list[SavedOptimizer]
    writer: Writer | str  # A string says why the run cannot be written back.
    settings: Mapping[str, Any] = {}  # Such as `max_grad_norm`.
    missing: Sequence[Missing] = ()
    # The folder that `save_pretrained` wrote the weights to, with the model's config. Without
    # one, `weights` has the model's own tensors in the model's order.
    config_folder: Path | None = None
    adapter: str | None = None  # The name of the PEFT adapter that `weights` are of.
    marks_ties: bool = True  # DCP and FSDP save a tied weight as two copies instead.


def parse_optimizer(
    saved: StateDict, schedulers: Sequence[Scheduler] = (), *, decoupled: bool | None = None
) -> SavedOptimizer:
    """Recognizes the algorithm behind a PyTorch optimizer's state dict.

    `decoupled` is the kind of weight decay for an Adam whose groups do not show it.
    """
    # These are slow to import, and `fnopt inspect` needs them only if a path is a run.
    from fnopt.optim.rules import RULES
    from fnopt.optim.state_dict import rule_of

    saved = _quantized.decoded(saved)
    groups, state = with_numbers(saved["param_groups"]), saved["state"]
    keys = " ".join(map(str, groups[0]))
    decoupled = next((x for order, x in _DECOUPLED_BY_KEYS.items() if order in keys), decoupled)
    if decoupled is not None and "amsgrad" in groups[0]:
        groups = [group | {DECOUPLED: group.get(DECOUPLED, decoupled)} for group in groups]
    fields = {field for entry in state.values() for field in entry}
    # Without weight decay, Adam's groups fit AdamW too. Only their marker tells the two apart.
    marked = (
        rule
        for rule in RULES.values()
        if rule.markers
        and all(rule.markers.items() <= g.items() and not rule.mismatch(g) for g in groups)
    )
    if (rule := next(marked, rule_of(groups[0]))) is None or not fields <= {"step", *rule.slots}:
        is_lion = "betas" in groups[0] and fields - {"step"} == {"exp_avg"}
        is_lamb = not {"max_coeff", "grad_averaging", "trust_clip"}.isdisjoint(groups[0])
        raise ValueError(
            f"Its optimizer is {'like Lion, and ' * is_lion}{'like LAMB, and ' * is_lamb}none of "
            f"{', '.join(rule.title for rule in RULES.values())}: its state has "
            f"{listing(fields) or 'nothing'}, and its groups have {listing(groups[0])}."
        )
    return SavedOptimizer(rule, groups, state, schedulers)


def with_numbers(tree: Any, suffix: str = "") -> Any:
    """Reads each tensor of one element whose name ends in `suffix` as a Python number."""

    def number(name: str, leaf: Any) -> Any:
        is_number = isinstance(leaf, LazyArray | np.ndarray) and leaf.nbytes == leaf.dtype.itemsize
        return np.asarray(leaf).item() if is_number and name.endswith(suffix) else leaf

    return map_leaves(number, tree)


def numbered(saved: StateDict) -> StateDict:
    """Returns a state dict that numbers its parameters, as an unsharded optimizer's does."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    number = {key: i for i, key in enumerate(keys)}
    groups = [g | {"params": [number[key] for key in g["params"]]} for g in saved["param_groups"]]
    return {"state": {number[key]: x for key, x in saved["state"].items()}, "param_groups": groups}


def shared_arrays(weights: StateDict) -> dict[str, str]:
    """Maps each further name of an array that is stored once to its first name."""
    first: dict[LazyArray, str] = {}
    arrays = {name: x for name, x in weights.items() if isinstance(x, LazyArray) and x.nbytes}
    return {name: first[x] for name, x in arrays.items() if first.setdefault(x, name) != name}


def without_adapter(name: str, adapter: str) -> str:
    """Returns the name that a parameter of a PEFT model has in the adapter's file."""
    tag = re.escape(adapter)
    return re.sub(rf"(?<=_vector)\.{tag}\.weight$|(\.modules_to_save)?\.{tag}\b", "", name)
