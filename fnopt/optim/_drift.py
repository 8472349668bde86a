"""Finds the ways in which an optimizer would not continue the run that saved a state dict."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp

from fnopt._common.names import PyTree, listing
from fnopt.optim._optimizer import Optimizer
from fnopt.optim._partition import Partition
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Leaves, assign
from fnopt.optim.hyperparameters import Values, at_count, has_schedule
from fnopt.optim.options import StepOptions
from fnopt.optim.state_dict import SavedState


def check_nothing_dropped(optimizer: Optimizer, saved: SavedState, params: PyTree) -> None:
    if frozen := saved.entries.keys() - optimizer.active_flags(params, StepOptions()).keys():
        raise ValueError(
            f"The state dict has state for {listing(frozen)}, which this optimizer does not train. "
            "To drop that state, pass strict=False."
        )


def differences_from_saved(
    optimizer: RuleOptimizer, saved: SavedState, params: Leaves, overrides: Values
) -> list[str]:
    """Describes each difference that the user has not asked for with `overrides`."""
    found = changed_settings(optimizer, saved, params, overridden=overrides)
    found += [*dict.fromkeys(_lost_schedules(optimizer, saved, params, overrides))]
    found += _lost_ties(saved, params)
    values = saved.hyperparameters(optimizer.rule)
    for key in () if "groups" in overrides else overrides:
        if len({group.get(key) for group in values}) > 1:
            found += [f"the saved groups differ in {key}, so give each its own with groups="]
    if frozen := saved.entries.keys() - assign(optimizer.groups, params).keys():
        found += [f"the saved state of {listing(frozen)} would be dropped"]
    if any("chain" in group for group in saved.groups):
        found += ["it is from a chain, so make that again and call load_state_dict"]
    return found


def changed_settings(
    optimizer: Optimizer, saved: SavedState, params: Leaves, overridden: Collection[str] = ()
) -> list[str]:
    """Names each saved value that `optimizer` contradicts, but for `overridden` constants."""
    found: dict[str, str] = {}
    for part, leaves in optimizer.parts(params):
        if isinstance(part, RuleOptimizer):
            share = saved if part is optimizer else saved.part(leaves)
            for name, ours, group in _overlapping_groups(part, share, leaves):
                for text in _changes(ours, group, share.count, overridden):
                    found.setdefault(text, name)
    changes = [f"for {name!r}, {text}" for text, name in found.items()]
    if isinstance(optimizer, Partition) and saved.joint_norm() not in (
        None,
        optimizer.max_grad_norm,
    ):
        changes += [
            f"max_grad_norm is {optimizer.max_grad_norm}, but was saved as {saved.joint_norm()}"
        ]
    return changes


def _overlapping_groups(
    optimizer: RuleOptimizer, saved: SavedState, params: Leaves
) -> Iterator[tuple[str, Values, Values]]:
    """For each saved group and group of ours that overlap: a name, our settings and the saved."""
    group_of, resolved = assign(optimizer.groups, params), optimizer.resolved()
    shared = {**optimizer.encoding._asdict(), "max_grad_norm": optimizer.max_grad_norm}
    for group, values in zip(saved.groups, saved.hyperparameters(optimizer.rule), strict=True):
        examples = {group_of[name]: name for name in reversed(group["params"]) if name in group_of}
        for index, name in examples.items():
            yield name, {**shared, **optimizer.rule.spelled_out(resolved[index])}, group | values


def _changes(ours: Values, group: Values, count: int, overridden: Collection[str]) -> Iterator[str]:
    for key, value in ours.items():
        if key not in group or has_schedule(group[key]):
            continue
        if key == "rounding":
            if key not in overridden and (value == "nearest") != (group[key] == "nearest"):
                yield f"rounding is {value}, but was saved as {group[key] or 'stochastic'}"
        elif not has_schedule(value):
            if key not in overridden and not _same(value, group[key]):
                yield f"{key} is {value}, but was saved as {group[key]}"
        # A PyTorch scheduler leaves `initial_lr` in the group, and its next rate as `lr`.
        elif key == "lr" and "initial_lr" in group:
            rate, rounding = at_count(value, count), 1e-6 * float(group["initial_lr"])
            if not math.isclose(rate, group["lr"], rel_tol=1e-4, abs_tol=rounding):
                yield f"the schedule gives {rate:g} at step {count}, but lr was {group['lr']:g}"


def _same(ours: Any, saved: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(saved, tuple) and len(ours) == len(saved) and all(map(_same, ours, saved))
    # A setting may have been through float32.
    both_floats = isinstance(ours, float) and saved is not None
    return math.isclose(ours, saved, rel_tol=1e-6) if both_floats else ours == saved


def _lost_schedules(
    optimizer: RuleOptimizer, saved: SavedState, params: Leaves, overrides: Values
) -> Iterator[str]:
    """Names each value that had followed a schedule, and would now stay constant."""
    given = {*overrides, *(key for g in overrides.get("groups", ()) for key, _ in g.overrides)}
    for _, ours, group in _overlapping_groups(optimizer, saved, params):
        scheduled = {*group.get("schedules", ()), *(["lr"] if "initial_lr" in group else [])}
        if "max_momentum" in group:  # From OneCycleLR or CyclicLR.
            scheduled.add("betas" if "betas" in ours else "momentum")
        for key in sorted(scheduled - given):
            if key in ours and not has_schedule(ours[key]):
                yield f"{key} followed a schedule and would stay at {ours[key]}, so pass {key}="


def _lost_ties(saved: SavedState, params: Leaves) -> list[str]:
    """Names each matrix that no group lists, and that equals one which has been trained."""
    listed = set(saved.names())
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
