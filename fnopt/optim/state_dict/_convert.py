"""Converts between an optimizer and its state dict, and warns where a resumed run would drift."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt._common import codes
from fnopt._common.errors import warn
from fnopt._common.names import PyTree, flatten, listing, name_difference
from fnopt._common.transfers import sharding_of, to_device, to_device_like, to_host
from fnopt.optim.rules import SCHEDULED, Moments, Rule, State, Values, number, values_of
from fnopt.optim.state_dict._read import ParamGroup, Saved, StateDict
from fnopt.optim.step import (
    Exactly,
    Group,
    Leaves,
    Settings,
    Structure,
    assign,
    mirrored,
    moments_by_name,
)


def dump(settings: Settings, state: State, params: PyTree) -> StateDict:
    """Returns the state dict. The groups come in their order, and then the other parameters."""
    saved = _entries(state)
    leaves = mirrored(state) if params is None else flatten(params)
    group_of = assign(settings.groups, leaves, whole=False)
    if difference := name_difference(expected=settings.structure().counted(group_of), found=saved):
        raise ValueError(
            f"The state was made for other parameters or groups: {difference}. "
            "If a group's predicate looks at dtypes, call state_dict(state, params)."
        )
    resolved, groups = settings.resolve(), []
    for i in settings.structure().listed(group_of):
        names = [name for name, group in group_of.items() if group == i]
        groups.append(_described(settings, {"params": names, **resolved[i]}, int(state.count)))
    return {"state": saved, "param_groups": groups}


def _entries(state: State) -> dict[str, Values]:
    """The "state" part of a state dict."""
    steps, moments = to_host(state.steps).tolist(), moments_by_name(state).items()
    return {
        name: {"step": steps[row], **dict(zip(own, values_of(tuple(own.values())), strict=True))}
        for row, (name, own) in enumerate(moments)
    }


def _described(settings: Settings, group: Values, count: int) -> ParamGroup:
    """One entry of "param_groups", with each schedule at its current value."""
    now = {key: float(group[key](jnp.int32(count))) for key in SCHEDULED if callable(group[key])}
    rule = settings.rule
    group = rule.spelled_out(group)
    return {"rule": rule.name, **group, **now, **rule.markers, **settings.shared(), "count": count}


def restore(structure: Structure, saved: Saved, params: PyTree) -> State:
    """Returns the state with the saved moments and counts. The other parameters are at step 0."""

    def moments(name: str, slots: tuple[str, ...], param: Array) -> Moments | None:
        if name not in saved.entries:
            return None
        dtype = structure.encoding.value_dtype(jnp.result_type(param))
        return structure.encoding.stored(tuple(moment(name, s, param, dtype) for s in slots))

    def moment(name: str, slot: str, param: Array, dtype: np.dtype) -> Array:
        if (value := saved.entries[name].get(slot)) is None:
            option = structure.rule.slot_option
            raise ValueError(
                f"The state of {name!r} has no {slot!r}: it was saved without {option}."
            )
        value = value if isinstance(getattr(value, "dtype", None), np.dtype) else to_host(value)
        if value.dtype in codes.DTYPES.values():
            raise ValueError(
                f"The saved {slot} of {name!r} is {value.dtype}, so it holds an eight-bit "
                "optimizer's codes. A state dict must hold values, as `tx.state_dict` gives them."
            )
        if value.shape != jnp.shape(param) or (value.dtype.kind == "c") != (dtype.kind == "c"):
            hint = " names= may be out of order." if saved.by_position else ""
            raise ValueError(
                f"The saved {slot} of {name!r} is {jnp.result_type(value)}{list(value.shape)}, "
                f"but its parameter calls for {dtype}{list(jnp.shape(param))}.{hint}"
            )
        return to_device(value, sharding_of(param), dtype)

    if not (saved.has_count or structure.rule.torch_counts_steps) and any(
        map(any, structure.schedules)
    ):
        raise ValueError(
            f"PyTorch's {structure.rule.title} saves no count, so a schedule would start over. "
            "Give from_state_dict the number of steps taken as count=, or set 'count' in each "
            "saved param group."
        )
    state = structure.init(params, moments)
    if frozen := saved.entries.keys() - mirrored(state).keys():
        warn(f"The saved state of {listing(frozen)} is dropped: not trained here.")
    # An entry that has no count of its own is at least past its first step.
    taken = {name: int(e.get("step", max(saved.count, 1))) for name, e in saved.entries.items()}
    steps = [taken.get(name, 0) for name in moments_by_name(state)]
    counts = to_device_like(saved.count, state.count), to_device_like(steps or [0], state.steps)
    return structure.rule.state_type(
        *counts, *(getattr(state, slot) for slot in structure.rule.slots)
    )


def saved_arguments(rule: Rule, saved: Saved, params: Leaves, overrides: Values) -> Values:
    """The keywords for the rule's function that give the saved optimizer, with the overrides."""
    if "weight_decay" not in overrides and (
        doubt := next(filter(None, map(rule.ambiguity, saved.groups)), None)
    ):
        raise ValueError(doubt)
    first, *_ = values = saved.hyperparameters(rule)
    groups = []
    if len(values) > 1:
        for group, own in zip(saved.groups, values, strict=True):
            differing = {k: v for k, v in own.items() if k not in overrides and v != first.get(k)}
            groups.append(Group(Exactly(group["params"]), **differing))
    if unlisted := params.keys() - {name for group in saved.groups for name in group["params"]}:
        groups.append(Group(Exactly(unlisted), frozen=True))
    for key in overrides.keys() & first.keys():
        if "groups" not in overrides and len({own.get(key) for own in values}) > 1:
            warn(
                f"The saved groups differ in {key}, and {key}= now sets it for all of them. "
                "To keep them apart, pass groups=."
            )
    return {**first, **saved.shared(), "groups": groups, **overrides}


def warn_of_drift(settings: Settings, saved: Saved, params: Leaves, overrides: Values) -> None:
    """Warns of all that would make the run part from the saved one without any error."""
    doubts = changed_settings(settings, saved, params, meant=overrides) + _lost_ties(saved, params)
    if "lr" not in overrides:
        doubts += dict.fromkeys(_stopped_schedules(settings, saved, params))
    # `OneCycleLR` and `CyclicLR` schedule the momentum or first beta, which takes no schedule here.
    key = "betas" if "betas" in settings.rule.hyperparameters else "momentum"
    if key not in overrides and any("max_momentum" in group for group in saved.groups):
        doubts += [f"the scheduler cycled {key}, which stays fixed unless hyperparams= sets it"]
    if any("chain" in group for group in saved.groups):
        doubts += ["it was saved from a chain, whose other members are not rebuilt"]
    if doubts:
        warn(f"This will not continue the saved run: {'; '.join(doubts)}.")


def changed_settings(
    settings: Settings, saved: Saved, params: Leaves, meant: Collection[str] = ()
) -> list[str]:
    """Names each saved value that `settings` contradicts, but for constants that are `meant`."""
    group_of, resolved = (
        assign(settings.groups, params, whole=True),
        [*map(settings.rule.spelled_out, settings.resolve())],
    )
    shared = {"rounding": "nearest", "state_dtype": None, "max_grad_norm": None} | settings.shared()
    found: dict[str, str] = {}
    for listed, values in zip(saved.groups, saved.hyperparameters(settings.rule), strict=True):
        group = listed | values
        examples = {group_of[name]: name for name in reversed(group["params"]) if name in group_of}
        for index, name in examples.items():
            for text in _changes({**shared, **resolved[index]}, group, saved.count, meant):
                found.setdefault(text, name)
    return [f"for {name!r}, {text}" for text, name in found.items()]


def _changes(ours: Values, group: Values, count: int, meant: Collection[str]) -> Iterator[str]:
    for key, value in ours.items():
        if not callable(value):
            if key in group and key not in meant and not _same(value, group[key]):
                yield f"{key} is {value}, but was saved as {group[key]}"
        # A PyTorch scheduler leaves `initial_lr` in the group, and its next rate as `lr`.
        elif key == "lr" and "initial_lr" in group and not callable(group["lr"]):
            rate, rounding = float(value(jnp.int32(count))), 1e-6 * float(group["initial_lr"])
            if not math.isclose(rate, group["lr"], rel_tol=1e-4, abs_tol=rounding):
                yield f"the schedule gives {rate:g} at step {count}, but lr was {group['lr']:g}"


def _same(ours: Any, saved: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(saved, tuple) and len(ours) == len(saved) and all(map(_same, ours, saved))
    # A setting may have been through float32.
    floats = isinstance(ours, float) and not callable(saved)
    return math.isclose(ours, saved, rel_tol=1e-6) if floats else ours == saved


def _lost_ties(saved: Saved, params: Leaves) -> list[str]:
    """Names each matrix that no group lists, and that equals one which has been trained."""
    listed = {name for group in saved.groups for name in group["params"]}
    unlisted = [name for name, x in params.items() if name not in listed and jnp.ndim(x) > 1]
    shapes = {params[name].shape for name in unlisted}
    trained = [
        n for n, e in saved.entries.items() if e.get("step", 1) and jnp.shape(params[n]) in shapes
    ]

    def fingerprint(name: str) -> tuple[Any, float]:
        return params[name].shape, float(jnp.abs(params[name]).sum(dtype=jnp.float32))

    twins = {fingerprint(name): name for name in trained}
    return [
        f"{name!r} equals {twin!r} but would be frozen, so keep only the latter if they are tied"
        for name in (unlisted if twins else ())
        if (twin := twins.get(fingerprint(name))) and jnp.array_equal(params[name], params[twin])
    ]


def _stopped_schedules(settings: Settings, saved: Saved, params: Leaves) -> Iterator[str]:
    """Names each rate that a PyTorch scheduler had moved, and that nothing moves from now on."""
    group_of, resolved = assign(settings.groups, params, whole=True), settings.resolve()
    for group in saved.groups:
        rates = [resolved[group_of[name]]["lr"] for name in group["params"] if name in group_of]
        if "initial_lr" in group and not all(map(callable, rates)) and not callable(group["lr"]):
            lr, first = (number(key, group[key]) for key in ("lr", "initial_lr"))
            if not _same(lr, first):
                yield (
                    f"lr stays at {lr:g}, where a scheduler had taken it from {first:g}, "
                    "unless lr= gives a schedule or a rate"
                )
