"""Continues a run from its state dict, and finds the ways in which it would go on differently."""

import glob
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp

from fnopt._common.errors import warn
from fnopt._common.names import PyTree, flatten, listing
from fnopt.optim._combined import Partition, keep_leaves, member_values
from fnopt.optim._optimizer import Optimizer
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Group, Leaves, NameSet, assign
from fnopt.optim.hyperparameters import Values, at_count, has_schedule, optional_number
from fnopt.optim.state_dict import SavedState, read


def load(optimizer: Optimizer, saved: SavedState, params: PyTree, strict: bool) -> PyTree:
    """Does what `Transform.load_state_dict` describes."""
    state, leaves = optimizer.restore(saved, params), flatten(params)
    if strict:
        check_nothing_dropped(optimizer, saved, leaves)
    changes = [
        change
        for part, its_leaves in optimizer.parts(leaves)
        if isinstance(part, RuleOptimizer)
        for change in _changed_settings(part, saved.part(its_leaves), its_leaves)
    ]
    if isinstance(optimizer, Partition):
        ours, theirs = optimizer.max_grad_norm, saved.joint_norm()
        if theirs not in (None, ours):
            changes.append(f"max_grad_norm is {ours}, but was saved as {theirs}")
    if changes:
        warn(
            f"The optimizer keeps its own settings: {'; '.join(changes)}. "
            "fnopt.from_state_dict adopts the saved ones."
        )
    return state


def check_nothing_dropped(optimizer: Optimizer, saved: SavedState, params: Leaves) -> None:
    if frozen := saved.entries.keys() - optimizer.trained(params):
        raise ValueError(
            f"The state dict has state for {listing(frozen)}, which this optimizer does not train. "
            "To drop that state, pass strict=False."
        )


def rebuild(
    saved: Any, params: PyTree, names: Any, count: Any, overrides: dict[str, Any], strict: bool
) -> tuple[Optimizer, PyTree]:
    """Does what `from_state_dict` describes."""
    leaves = flatten(params)
    if not isinstance(saved, list | tuple):
        saved, names = [saved], [names]
    if not saved:
        raise ValueError("The list of state dicts is empty.")
    given = {} if names is None else {"names": names}
    dicts = [read(x, leaves, **member_values(given, i, len(saved))) for i, x in enumerate(saved)]
    parts = [part for one in dicts for part in one.members()]
    counts = {"count": count if isinstance(count, list) else [count] * len(parts)}
    parts = [x.with_count(**member_values(counts, i, len(parts))) for i, x in enumerate(parts)]
    if len(parts) == 1 and not parts[0].is_of_partition():
        return _rebuild_rule(parts[0], params, overrides, strict)

    subsets = [{name: leaves[name] for name in part.names()} for part in parts]
    for first, second in itertools.combinations(subsets, 2):
        if twice := first.keys() & second.keys():
            raise ValueError(f"Two of the optimizers have {listing(twice)}.")
    # The last member is the rest, and freezes the parameters that no group lists.
    subsets[-1] = {n: x for n, x in leaves.items() if not any(n in other for other in subsets[:-1])}
    keys = tuple(Group(*map(glob.escape, subset)) for subset in subsets[:-1])
    norm = optional_number("max_grad_norm", overrides.pop("max_grad_norm", dicts[0].joint_norm()))
    rebuilt = []
    for i, part in enumerate(parts):
        its_overrides = member_values(overrides, i, len(parts)) if parts[1:] else overrides
        rebuilt.append(_rebuild_rule(part, keep_leaves(params, subsets[i]), its_overrides, strict))
    members, states = zip(*rebuilt, strict=True)
    return Partition(keys, members, norm), states


def _rebuild_rule(
    saved: SavedState, params: PyTree, overrides: Values, strict: bool
) -> tuple[Optimizer, PyTree]:
    """One rule's optimizer and state."""
    rule, leaves = saved.rule(), flatten(params)
    doubts = filter(None, map(rule.ambiguity, saved.groups))
    if "weight_decay" not in overrides and (doubt := next(doubts, None)):
        raise ValueError(doubt)
    first, *_ = values = saved.hyperparameters(rule)
    groups = []
    if len(values) > 1:
        for group, settings in zip(saved.groups, values, strict=True):
            differing = {
                k: v for k, v in settings.items() if k not in overrides and v != first.get(k)
            }
            groups.append(Group(NameSet(group["params"]), **differing))
    if unlisted := leaves.keys() - set(saved.names()):
        groups.append(Group(NameSet(unlisted), frozen=True))
    rounding = saved.implied_rounding(leaves, overrides.get("state_dtype"))
    arguments = {**first, "rounding": rounding, **saved.shared(), "groups": groups, **overrides}
    optimizer = RuleOptimizer.create(rule, **arguments)
    state = optimizer.restore(saved, params)
    if strict and (differences := _unasked_differences(optimizer, saved, leaves, overrides)):
        raise ValueError(
            f"This would not continue the saved run: {'; '.join(differences)}. "
            "To go on all the same, pass strict=False."
        )
    return optimizer, state


def _unasked_differences(
    optimizer: RuleOptimizer, saved: SavedState, params: Leaves, overrides: Values
) -> list[str]:
    """Describes each difference that the user has not asked for with `overrides`."""
    found = _changed_settings(optimizer, saved, params, overridden=overrides)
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


def _changed_settings(
    optimizer: RuleOptimizer, saved: SavedState, params: Leaves, overridden: Collection[str] = ()
) -> list[str]:
    """Names each saved value that `optimizer` contradicts, but for `overridden` constants."""
    examples: dict[str, str] = {}
    for name, ours, group in _overlapping_groups(optimizer, saved, params):
        for change in _changes_in_group(ours, group, saved.count, overridden):
            examples.setdefault(change, name)
    return [f"for {name!r}, {change}" for change, name in examples.items()]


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


def _changes_in_group(
    ours: Values, group: Values, count: int, overridden: Collection[str]
) -> Iterator[str]:
    """Compares our settings with those of a saved group, after `count` steps."""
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
            rate, slack = at_count(value, count), 1e-6 * float(group["initial_lr"])
            if not math.isclose(rate, group["lr"], rel_tol=1e-4, abs_tol=slack):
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
