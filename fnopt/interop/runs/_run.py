"""`read_run`, and the `Run` that it returns: resumes a saved run here, and writes it back."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import fnopt
from fnopt._common.errors import decoding, naming, raise_all, warn
from fnopt._common.names import PyTree, flatten, listing
from fnopt._common.tables import printable
from fnopt._common.transfers import verify_loaded
from fnopt._storage import PathLike, on_disk
from fnopt.interop.formats import is_array, located, on_first_process
from fnopt.interop.mapping import ParamMap, bare
from fnopt.interop.runs import open_runs, summary
from fnopt.interop.runs._order import NamedRun, Names, match
from fnopt.interop.runs._record import DECOUPLED, SavedOptimizer, Source, StateDict, with_numbers
from fnopt.interop.runs._schedules import (
    Schedule,
    UnknownScheduleError,
    momentum_schedule,
    rate_schedules,
)

_RUN_OVERRIDES = DECOUPLED, "freeze_unused", "lr_lambda"  # `from_state_dict` takes the others.
_NEEDS_MAPPING = (
    "The parameters differ from `run.weights`, so pass mapping=interop.ParamMap(run.weights, "
    "params, ...). Without any rules, it says"
)


def read_run(
    path: PathLike,
    *,
    names: Names | None = None,
    model: Any = None,
    adapter: str | None = None,
    steps_per_epoch: int | None = None,
) -> "Run":
    """Opens a checkpoint of Trainer, PEFT, Lightning, DeepSpeed, FSDP or a loop of one's own.

    PyTorch's optimizers number their parameters. The order comes from the names in the files,
    else from `names`, else from `model`. Failing those, it comes from the order of the saved
    weights, or for Trainer from a model that `transformers` builds from the config, with no
    download and no remote code. An order that comes from a model is tested against the moments.

    Args:
        path: A folder such as `checkpoint-500`, or a file such as `last.ckpt`.
        names: The parameters in the order in which the optimizer got them: one list, one for
            each group, or a dict by number. PEFT's `.default` may be left out.
        model: The torch module, with `requires_grad` as in the run. It may be on the meta device.
        adapter: The PEFT adapter that was trained, if there are several and the moments do not
            show which.
        steps_per_epoch: The optimizer steps in each epoch from now on, for a scheduler that
            steps by the epoch.

    Raises:
        ValueError: If the order is not certain, the files do not belong together, or fnopt has
            no counterpart to the optimizer.
    """
    if steps_per_epoch is not None and not (type(steps_per_epoch) is int and steps_per_epoch > 0):
        raise ValueError(f"steps_per_epoch must be a positive int, not {steps_per_epoch!r}.")
    with naming(f"Cannot read {path}"):
        path = located(path)

    def open_named() -> NamedRun:
        with decoding(f"Cannot read {path}"):
            runs = open_runs(Source(path, steps_per_epoch))
        with naming(f"Cannot read {path}"):
            if not (chosen := [run for run in runs if adapter in (None, run.adapter)]):
                found = listing(run.adapter for run in runs if run.adapter) or "none"
                raise ValueError(f"It has no adapter {adapter!r}. It has {found}.")
            return match(chosen, names, model)

    return Run(path, open_named)


class Run:
    """A saved run, which `read_run` returns. Printing it shows its optimizer and schedule."""

    def __init__(self, path: Path, open_named: Callable[[], NamedRun]) -> None:
        self._path, self._open_named = path, open_named
        self._mapping: ParamMap | None = None
        self._open()

    def _open(self) -> None:
        self._run, self._version = self._open_named(), _modified_at(self._path)

    @property
    def step(self) -> int:
        """The optimizer steps taken. After `resume`, `state.count` goes on from here."""
        return self._run.saved.step

    @property
    def weights(self) -> dict[str, Any]:
        """The model's or the adapter's state dict, with one name for a tied weight.

        Each array has a `shape` and a `dtype`, and stays on disk until `np.asarray` reads it.
        """
        return {n: x for n, x in self._run.saved.weights.items() if n not in self._run.ties}

    def resume(
        self, like: PyTree = None, *, mapping: ParamMap | None = None, **overrides: Any
    ) -> tuple[PyTree, Any, Any]:
        """Returns the `params`, `tx` and `state` with which the run goes on.

        `tx` has the run's groups, schedule and clipping.

        Args:
            like: The JAX model's parameters, real or abstract. Each process reads only what
                its shards of them need. By default, a flat dict in PyTorch's names and layouts.
            mapping: A `ParamMap` from `weights` to `like`, where their names or layouts differ.
            **overrides: As for `fnopt.from_state_dict`, such as `lr=` or `max_grad_norm=`, and
                three more. `lr_lambda=` is a function of the count that scales each group's
                initial rate, as in `LambdaLR`. `freeze_unused=` says whether to freeze the
                parameters that never had a gradient. `decoupled_weight_decay=` is `True` for
                AdamW and `False` for Adam.

        Raises:
            ValueError: If the files lack a setting. One error names all the overrides to pass.
        """
        if isinstance(like, ParamMap):
            raise TypeError("The parameters come first: call `resume(like, mapping=mapping)`.")
        if like is None:
            if mapping is not None:
                raise TypeError("`mapping` needs `like`, the parameters that it was made for.")
            arrays = {name: x for name, x in self.weights.items() if is_array(x)}
            like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        saved, optimizers = self._run.saved, self._run.optimizers
        param_map, settings = self._mapping_for(like, mapping), {**saved.settings, **overrides}
        missing = [x.message for x in saved.missing if overrides.keys().isdisjoint(x.overrides)]
        if "max_grad_norm" not in settings:
            missing.append("The clipping is not saved. Pass max_grad_norm=, which may be None.")
        state_dicts = [
            _scheduled_state_dict(
                optimizer, self.step, _overrides_for(overrides, i, len(optimizers)), missing
            )
            for i, optimizer in enumerate(optimizers)
        ]
        with naming(f"Cannot resume {self._path}"):
            raise_all(list(dict.fromkeys(missing)))
        converted: Any = list(map(param_map.optimizer_from_torch, state_dicts))
        params = param_map.params_from_torch(self.weights, like)
        moments = jax.tree.leaves([state_dict["state"] for state_dict in converted])
        settings = {key: value for key, value in settings.items() if key not in _RUN_OVERRIDES}
        converted = converted if len(converted) > 1 else converted[0]
        tx, state = fnopt.from_state_dict(converted, params, **settings)
        verify_loaded(moments, (x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)))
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
        copied from the run's own files, which must still be there. A run that was sharded or
        quantized comes back unsharded, with float moments. It appears whole or not at all.
        In a job of several processes all must call this, and the first writes.

        Args:
            path: The folder to write for Trainer, or the file for Lightning.
            params: The parameters.
            tx: The optimizer.
            state: Its state.
            mapping: By default, the one that the last `resume` got.
            overwrite: Whether to replace a checkpoint at `path`. If that is the run's own,
                this object then refers to the new one.
        """
        run = self._run
        if isinstance(writer := run.saved.writer, str):
            raise ValueError(f"This {run.saved.framework} run cannot go back, since {writer}.")

        def convert_and_publish(tree: tuple[dict[str, Any], StateDict]) -> None:
            if _modified_at(self._path) != self._version:
                raise ValueError(f"{self._path} has changed since `read_run` opened it.")
            leaves, state_dict = tree
            param_map = self._mapping_for(leaves, mapping or self._mapping)
            new = self.weights | param_map.params_to_torch(leaves)
            weights = {name: new[run.ties.get(name, name)] for name in run.saved.weights}
            optimizers = _to_torch(run, state_dict, param_map, step)
            with location.stage(writer.kind, overwrite=overwrite) as draft:
                stale.extend(writer.save(draft.path, step, weights, optimizers))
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
            if (step := max(group["count"] for group in groups)) < self.step:
                raise ValueError(f"The state is at step {step}, before the run's {self.step}.")
            if on_disk(self._path).path in location.path.parents:
                raise ValueError("It lies within the run's own checkpoint.")
            clocks = (scheduler.clock for x in run.optimizers for scheduler in x.schedulers)
            stale = [f"{clock}, so it stays there" for clock in clocks if isinstance(clock, str)]
            on_first_process(convert_and_publish, (flatten(params), state_dict))
        if location == on_disk(self._path):
            self._open()
        if stale and step > run.saved.step:
            warn(f"{path} is written, but {'; and '.join(stale)}.")

    def __repr__(self) -> str:
        lines = *summary(self._run.saved), f"Order: from {self._run.order}"
        return "\n".join(map(printable, lines))

    def _mapping_for(self, like: PyTree, mapping: ParamMap | None) -> ParamMap:
        """Returns `mapping`, or else the map between equal names."""
        if isinstance(mapping, ParamMap):
            return mapping
        if mapping is not None:
            raise TypeError(f"`mapping` must be a ParamMap, but is a {type(mapping).__name__}.")
        others = [name for name, x in self.weights.items() if not is_array(x)]
        # `weights` has a tied weight only once, so any two that are equal are not tied.
        with naming(_NEEDS_MAPPING):
            return ParamMap(self.weights, like, ignore=list(map(bare, others)), untied="*")


def _overrides_for(overrides: Mapping[str, Any], index: int, number: int) -> dict[str, Any]:
    """Returns the overrides for one optimizer. With several, a list has a value for each."""
    lists = {key: x for key, x in overrides.items() if isinstance(x, list) and number > 1}
    share = {key: x[index] for key, x in lists.items() if x[index:] and x[index] is not None}
    return {key: x for key, x in overrides.items() if key not in lists} | share


def _scheduled_state_dict(
    optimizer: SavedOptimizer, step: int, given: Mapping[str, Any], missing: list[str]
) -> StateDict:
    """Returns the state dict with its schedules, and adds to `missing` what has to be passed."""
    rule, name = optimizer.rule, optimizer.rule.name
    groups = _scheduled_groups(optimizer, step, given, missing)

    if DECOUPLED in given and DECOUPLED in rule.markers:
        name = "adamw" if given[DECOUPLED] else "adam"
        groups = [group | {DECOUPLED: given[DECOUPLED]} for group in groups]
    elif "weight_decay" not in given and any(map(rule.ambiguity, groups)):
        missing.append(
            f"The kind of weight decay is not saved. Pass {DECOUPLED}=True if the run used AdamW, "
            "and False if it used Adam."
        )

    # A parameter without state was frozen or unused, and no file says which. SGD without
    # momentum never has any state.
    stateful = [group for group in groups if optimizer.state and group.get("momentum") != 0]
    unused = {n for group in stateful for n in group["params"] if n not in optimizer.state}
    if unused and given.keys().isdisjoint(("freeze_unused", "groups")):
        missing.append(
            f"{listing(unused, 3)} never had a gradient. Pass freeze_unused=True to leave them as "
            "they are, or False to train them, which includes their weight decay."
        )
    for group in groups:
        kept = [n for n in group["params"] if n not in unused or not given.get("freeze_unused")]
        group |= {"params": kept, "rule": name, "count": step}
        # These keys make `from_state_dict` ask for a schedule, which has been settled here.
        group.pop("max_momentum", None)
        if callable(group["lr"]) or "lr" in given:
            group.pop("initial_lr", None)
    return {"state": with_numbers(optimizer.state, "step"), "param_groups": groups}


def _scheduled_groups(
    optimizer: SavedOptimizer, step: int, given: Mapping[str, Any], missing: list[str]
) -> list[StateDict]:
    """Returns copies of the groups, with a schedule for each setting that follows one."""
    groups, lr_lambda = list(map(dict, optimizer.groups)), given.get("lr_lambda", "trainer")
    if not (callable(lr_lambda) or lr_lambda == "trainer"):
        raise TypeError(f"lr_lambda must be a function or 'trainer', but is {lr_lambda!r}.")
    try:
        if callable(lr_lambda):
            bases = (group.get("initial_lr", group["lr"]) for group in groups)
            rates = [Schedule.of("LambdaLR", base=base, lr_lambda=lr_lambda) for base in bases]
        else:
            rates = [] if "lr" in given else rate_schedules(optimizer.schedulers, groups, step)
        # With `groups=`, every group defaults to the first saved one. If the saved schedules
        # differ, none is passed on, so that `from_state_dict` asks for each group's rate.
        if rates and ("groups" not in given or len(set(rates)) == 1):
            groups = [group | {"lr": rate} for group, rate in zip(groups, rates, strict=True)]
    except UnknownScheduleError as reason:
        if "groups" not in given:
            missing.append(f"The schedule is not known, since {reason}. Pass lr= or lr_lambda=.")
    key = "betas" if "betas" in groups[0] else "momentum"
    for group in groups:
        try:
            if "max_momentum" in group and key not in given:
                cycle = momentum_schedule(optimizer.schedulers, group, step)
                group[key] = (cycle, group[key][1]) if key == "betas" else cycle
        except UnknownScheduleError as reason:
            missing.append(f"The momentum's cycle is not known, since {reason}. Pass {key}=.")
    return groups


def _to_torch(
    run: NamedRun, state_dict: StateDict, mapping: ParamMap, step: int
) -> list[StateDict]:
    """Divides fnopt's state among the run's optimizers. What was not trained here is kept."""
    left, state_dicts = dict(state_dict["state"]), []
    for i, optimizer in enumerate(run.optimizers):
        old = {"state": optimizer.state, "param_groups": optimizer.groups}
        groups = mapping.optimizer_from_torch(old | {"state": {}})["param_groups"]
        taken = {name: left.pop(name) for g in groups for name in g["params"] if name in left}
        new = mapping.optimizer_to_torch(state_dict | {"state": taken}, old)
        # Most schedulers multiply the group's current rate. An overridden rate would distort all
        # later ones, so the schedule's own is written.
        with contextlib.suppress(UnknownScheduleError):
            rates = rate_schedules(optimizer.schedulers, optimizer.groups, run.saved.step)
            for group, rate in zip(new["param_groups"], rates, strict=False):
                group["lr"] = float(rate(step))
        state_dicts.append(run.with_saved_keys(i, new | {"state": old["state"] | new["state"]}))
    if left:
        raise ValueError(f"The run's optimizer has no place for the state of {listing(left)}.")
    return state_dicts


def _modified_at(path: Path) -> int:
    """Returns when a checkpoint's own files last changed."""
    files = (*path.glob("*.pt"), *path.glob("*.json")) if path.is_dir() else (path,)
    return max((file.stat().st_mtime_ns for file in files), default=0)
