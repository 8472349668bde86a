"""Resumes a framework's run here, and writes it back."""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnopt._common.errors import decoding, naming, warn
from fnopt._common.lazy import LazyArray
from fnopt._common.names import PyTree, flatten, listing
from fnopt._common.tables import printable
from fnopt._storage import PathLike, on_disk
from fnopt.interop.formats import is_array, located, map_leaves, on_first_process
from fnopt.interop.mapping import ParamMap
from fnopt.interop.runs._open import open_run, rule_of_all, summary
from fnopt.interop.runs._order import Names, names_of
from fnopt.interop.runs._saved import SavedRun, StateDict
from fnopt.interop.runs._schedulers import Scheduler, UntoldError, schedules_of
from fnopt.optim import from_state_dict

_DECOUPLED = "decoupled_weight_decay"
_CLIPPING = "whether gradients were clipped (pass max_grad_norm=, which may be None)"
_NEEDS_MAPPING = (
    "The parameters differ from `run.weights`, so pass mapping=interop.ParamMap(run.weights, "
    "params, ...). Without any rules, it says"
)


def read_run(path: PathLike, *, names: Names | None = None, model: Any = None) -> "Run":
    """Opens a checkpoint of Hugging Face's Trainer, with or without PEFT, or of Lightning.

    PyTorch's optimizers number their parameters, and the order is never guessed. It comes
    from the optimizer's `param_names`, else from `names`, else from `model`. Failing those,
    Trainer's model is built from its config, if `transformers` is installed, with no
    download and no remote code. Lightning's weights are in the model's order, which serves
    where only one assignment fits.

    Args:
        path: A folder such as `checkpoint-500`, or a `.ckpt` file.
        names: The parameters in the order in which the optimizer got them: one list, or
            one for each group. PEFT's `.default` may be left out.
        model: The torch module, with `requires_grad` as in the run. It may be on the meta device.

    Raises:
        ValueError: If the order cannot be told, or the run was saved in a layout that is not
            supported, such as DeepSpeed's or with an 8-bit optimizer.
    """
    with decoding(f"Cannot read {path}"):
        saved = open_run(located(path))
        for optimizer in saved.optimizers:
            rule_of_all(optimizer)
    with naming(f"Cannot read {path}"):
        return Run(saved, *names_of(saved, names, model))


class Run:
    """A saved run, which `read_run` returns. Printing it shows its optimizer and schedule."""

    def __init__(self, saved: SavedRun, names: list[list[str]], order: str) -> None:
        self._names, self._order = names, order
        self._mapping: ParamMap | None = None
        self._open(saved)

    def _open(self, saved: SavedRun) -> None:
        self._saved, self._version, ties = saved, _version(saved.source), saved.ties()
        self._weights = {name: x for name, x in saved.weights.items() if name not in ties}
        vars(self).pop("weights", None)

    @property
    def step(self) -> int:
        """The optimizer steps taken. After `resume`, `state.count` goes on from here."""
        return self._saved.step

    @functools.cached_property
    def weights(self) -> dict[str, Any]:
        """The model's or the adapter's state dict, mapped, with one name for a tied weight."""
        self._check_unchanged()
        return dict(self._weights)

    def resume(
        self, like: PyTree = None, *, mapping: ParamMap | None = None, **overrides: Any
    ) -> tuple[PyTree, Any, Any]:
        """Returns the `params`, `tx` and `state` with which the run goes on.

        `tx` has the run's groups, schedule and clipping. One warning names whatever the
        files do not tell, unless an override supplies it.

        Args:
            like: The JAX model's parameters, real or abstract. Each process reads only what
                its shards of them need. By default, a flat dict in PyTorch's names and layouts.
            mapping: A `ParamMap` from `weights` to `like`, where their names or layouts differ.
            **overrides: As for `fnopt.from_state_dict`, such as `lr=` or `max_grad_norm=`.
                Also `decoupled_weight_decay=`, where an older PyTorch did not record it.
        """
        self._check_unchanged()
        if isinstance(like, ParamMap):
            raise TypeError("The parameters come first: call `resume(like, mapping=mapping)`.")
        if like is None:
            if mapping is not None:
                raise TypeError("`mapping` needs `like`, the parameters that it was made for.")
            arrays = {name: x for name, x in self._weights.items() if is_array(x)}
            like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        paired = self._paired(like, mapping)
        settings = {**self._saved.settings, **overrides}
        decoupled, optimizers = settings.pop(_DECOUPLED, None), self._optimizers()
        untold = [] if "max_grad_norm" in settings else [_CLIPPING]
        for i, saved in enumerate(optimizers):
            given = _given(settings, i, len(optimizers)) | (overrides.keys() & {_DECOUPLED})
            untold += _continue_rates(saved, self._saved.schedulers[i], self.step, given)
            untold += () if "lr" in given else self._saved.doubts_of_rates
            untold += [] if "groups" in given else _freeze_unstepped(saved)
            _mark_decay(saved, decoupled, given)
            rule = rule_of_all(saved)
            for group in saved["param_groups"]:
                group |= {"rule": rule.name, "count": self.step}
        state_dicts = list(map(paired.optimizer_from_torch, optimizers))
        if untold:
            warn(f"The files do not tell {'; nor '.join(dict.fromkeys(untold))}.")
        params = paired.params_from_torch(self._weights, like)
        one_or_all: Any = state_dicts if len(state_dicts) > 1 else state_dicts[0]
        tx, state = from_state_dict(one_or_all, params, **settings)
        self._mapping = mapping
        return params, tx, state

    def write(
        self,
        path: PathLike,
        params: PyTree,
        tx: Any,
        state: Any,
        *,
        mapping: ParamMap | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a checkpoint that the run's framework resumes at `state.count`.

        It has the new weights, optimizer state, scheduler position and counters. All else is
        copied from the run's own files, which must still be there. It appears whole or not
        at all. In a job of several processes all must call this, and the first writes.

        Args:
            path: The folder to write for Trainer, or the file for Lightning.
            params: The parameters.
            tx: The optimizer.
            state: Its state.
            mapping: By default, the one that the last `resume` got.
            overwrite: Whether to replace a checkpoint at `path`. If that is the run's own,
                this object goes on to stand for the new one.
        """

        def publish(tree: tuple[dict[str, Any], StateDict]) -> None:
            self._check_unchanged()
            leaves, state_dict = tree
            paired = self._paired(leaves, mapping or self._mapping)
            new = {**self._weights, **paired.params_to_torch(leaves)}
            ties = self._saved.ties()
            weights = {name: new[ties.get(name, name)] for name in self._saved.weights}
            optimizers = _to_torch(state_dict, self._optimizers(), paired)
            for i, optimizer in enumerate(optimizers):
                self._restore_rates(i, optimizer, step)
            with location.stage(self._saved.kind, overwrite=overwrite) as draft:
                self._saved.save(draft.path, step, weights, optimizers)
                draft.publish()

        if not hasattr(tx, "state_dict"):
            raise TypeError(
                f"`tx` must be an fnopt optimizer, but is of type {type(tx).__name__}. If optax "
                "wraps the one that `resume` gave, pass that one, and its part of the state."
            )
        with naming(f"Cannot write {path}"):
            location, state_dict = on_disk(path), tx.state_dict(state, params)
            groups = state_dict["param_groups"]
            if foreign := [name for g in groups if "count" not in g for name in g["params"]]:
                raise ValueError(f"Optax steps {listing(foreign)}. PyTorch cannot use its state.")
            step = max(group["count"] for group in groups)
            if step < self.step:
                raise ValueError(f"The state is at step {step}, before the run's {self.step}.")
            if on_disk(self._saved.source).path in location.path.parents:
                raise ValueError("It lies within the run's own checkpoint.")
            on_first_process(publish, (flatten(params), state_dict))
            doubts = self._saved.left_behind(step) if step > self.step else []
            if location == on_disk(self._saved.source):
                self._open(open_run(self._saved.source))
            if doubts:
                warn(f"{path} is written, but {'; and '.join(doubts)}.")

    def __repr__(self) -> str:
        return "\n".join(map(printable, [*summary(self._saved), f"Order: from {self._order}"]))

    def _restore_rates(self, number: int, optimizer: StateDict, step: int) -> None:
        """Most schedulers scale the rate that they find, so an override would stay for good."""
        if schedulers := self._saved.schedulers[number]:
            with contextlib.suppress(UntoldError):
                saved = self._saved.optimizers[number]["param_groups"]
                rates = schedules_of(schedulers, saved, self.step)
                for group, rate in zip(optimizer["param_groups"], rates, strict=True):
                    group["lr"] = float(rate(step))

    def _paired(self, like: PyTree, mapping: ParamMap | None) -> ParamMap:
        """`mapping`, or else the one between equal names."""
        if isinstance(mapping, ParamMap):
            return mapping
        if mapping is not None:
            raise TypeError(f"`mapping` must be a ParamMap, but is a {type(mapping).__name__}.")
        others = [name for name, x in self._weights.items() if not is_array(x)]
        with naming(_NEEDS_MAPPING):
            return ParamMap(self._weights, like, ignore=others)

    def _optimizers(self) -> list[StateDict]:
        """The state dicts with their names, and with each count and rate read."""

        def small(name: str, leaf: Any) -> Any:
            is_small = isinstance(leaf, LazyArray) and not (leaf.shape and name.startswith("state"))
            return np.asarray(leaf) if is_small else leaf

        names = iter(self._names)
        optimizers = [map_leaves(small, saved) for saved in self._saved.optimizers]
        for saved in optimizers:
            for group in saved["param_groups"]:
                group["param_names"] = next(names)
        return optimizers

    def _check_unchanged(self) -> None:
        """Tensors are found by their offsets, which hold only for the files that were opened."""
        if _version(self._saved.source) != self._version:
            raise ValueError(f"{self._saved.source} has been replaced since `read_run` opened it.")


def _given(overrides: Mapping[str, Any], member: int, members: int) -> set[str]:
    """The overrides for one optimizer. With several, each override lists a value for each."""
    unset = {k for k, x in overrides.items() if isinstance(x, list) and x[member:][:1] == [None]}
    return overrides.keys() - (unset if members > 1 else set())


def _continue_rates(
    saved: StateDict, schedulers: list[Scheduler], step: int, given: set[str]
) -> list[str]:
    """Puts a schedule in each group, and returns what the files do not tell."""
    groups, untold = saved["param_groups"], []
    if "lr" in given:
        return []
    try:
        if not schedulers and "initial_lr" in groups[0]:
            raise UntoldError("its scheduler was not saved")
        rates = schedules_of(schedulers, groups, step) if schedulers else []
    except UntoldError as reason:
        rates = []
        untold.append(f"how the rate goes on, since {reason} (it stays, unless you pass lr=)")
    if "groups" in given and len(set(rates)) != 1:
        return []  # `from_state_dict` compares those groups' rates with the saved ones.
    if "max_momentum" in groups[0] and given.isdisjoint(("betas", "momentum")):
        untold.append("the cycled momentum (it stays, unless each step gets hyperparams=)")
    for group, rate in itertools.zip_longest(groups, rates):
        group["lr"] = rate or group["lr"]
        for mark in ("initial_lr", "max_momentum"):  # Or `from_state_dict` would warn as well.
            group.pop(mark, None)
    return untold


def _freeze_unstepped(saved: StateDict) -> list[str]:
    """Drops the parameters that never had a gradient. No file records `requires_grad`."""
    frozen = []
    for group in saved["param_groups"]:
        if saved["state"] and group.get("momentum") != 0:  # Without it, SGD has no state at all.
            name_of = dict(zip(group["params"], group["param_names"], strict=True))
            frozen += [name for key, name in name_of.items() if not saved["state"].get(key)]
            group["params"] = [key for key in name_of if saved["state"].get(key)]
            group["param_names"] = [name_of[key] for key in group["params"]]
    doubt = f"why {listing(frozen, 3)} never had a gradient (frozen here, unless you pass groups=)"
    return [doubt] if frozen else []


def _mark_decay(saved: StateDict, decoupled: bool | None, given: set[str]) -> None:
    """An override of the kind of decay beats a group's record, which beats the framework's."""
    rule = rule_of_all(saved)
    for group in saved["param_groups"] if _DECOUPLED in rule.markers else ():
        if decoupled is not None and (_DECOUPLED in given or _DECOUPLED not in group):
            group[_DECOUPLED] = decoupled
        elif rule.ambiguity(group) and "weight_decay" not in given:
            raise ValueError(
                "This version of PyTorch did not record the kind of weight decay. Pass "
                f"{_DECOUPLED}=True if the run used AdamW, and False if it used Adam."
            )


def _to_torch(state_dict: StateDict, olds: list[StateDict], mapping: ParamMap) -> list[StateDict]:
    """Deals our state out to PyTorch's optimizers. What was not trained here keeps its own."""
    left, optimizers = dict(state_dict["state"]), []
    for old in olds:
        groups = mapping.optimizer_from_torch(old | {"state": {}})["param_groups"]
        own = {name: left.pop(name) for group in groups for name in group["params"] if name in left}
        new = mapping.optimizer_to_torch(state_dict | {"state": own}, old)
        optimizers.append(new | {"state": old["state"] | new["state"]})
    if left:
        raise ValueError(f"The run's optimizer has no place for the state of {listing(left)}.")
    return optimizers


def _version(path: Path) -> tuple[int, int]:
    status = (path / "optimizer.pt" if path.is_dir() else path).stat()
    return status.st_size, status.st_mtime_ns
