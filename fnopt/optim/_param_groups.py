"""Translates between PyTorch's editable `param_groups` dicts and an `Optimizer`."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optax

from fnopt._common.names import listing, select
from fnopt.optim._combined import Chained, Partition, keys_for
from fnopt.optim._optax import Optax, has_learning_rate, is_transformation
from fnopt.optim._optimizer import Optimizer
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Group, Leaves, NameSet, assign
from fnopt.optim.hyperparameters import Values, has_schedule
from fnopt.optim.rules import HYPERPARAMETERS
from fnopt.optim.state_dict import (
    JOINT_NORM,
    SHARED,
    ParamGroup,
    SavedState,
    check_group,
    plain_hyperparameters,
    rule_of,
)
from fnopt.optim.transforms import optimizer_of

# A group may carry keys of the user's own, such as a label. These keys would only seem to work,
# unless its optimizer has them.
_SETTINGS = {*HYPERPARAMETERS, *SHARED, "learning_rate", "b1", "b2", "frozen"}
# What a state dict's groups hold besides hyperparameters and the user's keys.
_BOOKKEEPING = {
    *("params", "param_names", "rule", "count", "schedules", "decoupled_weight_decay", *SHARED),
    *("member", JOINT_NORM, "state", "chain", "factory"),
    *("foreach", "fused", "capturable", "differentiable"),
}


def base_optimizer(source: Callable | optax.GradientTransformation, keywords: Values) -> Optimizer:
    """The optimizer for a finished transformation, or for a factory and its keywords."""
    if is_transformation(source) or not callable(source):
        if keywords:
            raise TypeError(
                f"A finished transformation takes no {', '.join(keywords)}. Give it those when "
                "you make it, or pass its factory, such as fnopt.adamw."
            )
        return optimizer_of(source)
    arguments = dict(keywords)
    if has_learning_rate(source):
        arguments = {"learning_rate" if key == "lr" else key: x for key, x in keywords.items()}
        rate = inspect.signature(source).parameters["learning_rate"]
        if "learning_rate" not in arguments and rate.default is rate.empty:
            return Optax.of_factory(source, keywords)  # Each group must bring its own rate.
    made = optimizer_of(source(**arguments))
    return Optax.of_factory(source, keywords) if isinstance(_core(made), Optax) else made


def _core(optimizer: Optimizer) -> Optimizer:
    return optimizer.core if isinstance(optimizer, Chained) else optimizer


def initial_groups(base: Optimizer, params: Leaves) -> list[ParamGroup]:
    """The groups that `base` itself has, spelled out."""
    groups = []
    for part, leaves in base.parts(params):
        if isinstance(part, RuleOptimizer):
            group_of = assign(part.groups, leaves)
            for i, values in enumerate(part.resolved()):
                groups.append({"params": [n for n in leaves if group_of.get(n) == i], **values})
        else:
            groups.append({"params": list(leaves)})
    return [complete(base, group, params) for group in groups if group["params"]]


def complete(base: Optimizer, group: ParamGroup, params: Leaves) -> ParamGroup:
    """A copy of a user's group, with names for its patterns and with the defaults filled in."""
    listed = check_group(group)["params"]
    names: list[object] = []
    for entry in [listed] if isinstance(listed, str) or callable(listed) else listed:
        entry = entry[0] if is_named(entry) else entry
        if not isinstance(entry, str) and not callable(entry):
            raise TypeError(
                f"A param group lists parameters by name, but this has a {type(entry).__name__}."
            )
        # A name that matches nothing stays, for `with_groups` to report.
        names += [entry] if entry in params else select(entry, params) or [entry]
    parts, group = base.parts(params), group | {"params": names}
    part, _ = parts[member := _member_of(group, parts)]
    defaults = part.keywords if isinstance(part, Optax) else dict(part.defaults)  # type: ignore[attr-defined]
    membership = {"member": member} if isinstance(_core(base), Partition) else {}
    return {"params": names, **defaults, **group, **membership}


def is_named(entry: object) -> bool:
    """Whether this is a `(name, parameter)` pair, as from PyTorch's `named_parameters`."""
    return isinstance(entry, tuple) and [isinstance(x, str) for x in entry] == [True, False]


def _member_of(group: ParamGroup, parts: Sequence[tuple[Optimizer, Leaves]]) -> int:
    """The index of the part that steps a group's parameters. An empty group says so itself."""
    examples = {i: n for i, (_, leaves) in enumerate(parts) for n in group["params"] if n in leaves}
    if len(examples) > 1:
        raise ValueError(
            f"A param group has {listing(examples.values())}, which belong to different "
            "members of the partition. Give each member groups of its own."
        )
    claimed = min(group.get("member", 0), len(parts) - 1) if len(parts) > 1 else 0
    return next(iter(examples), claimed)


def with_groups(
    base: Optimizer, groups: Sequence[ParamGroup], params: Leaves
) -> tuple[Optimizer, np.ndarray]:
    """`base` with these groups in place of its own, and all other parameters frozen.

    Its state dict lists the groups member by member. The second result has the index there of each.
    """
    listed = Counter(name for group in groups for name in check_group(group)["params"])
    if unknown := listed.keys() - params.keys():
        raise ValueError(
            f"A param group lists {listing(unknown)}, but the parameters are {listing(params)}."
        )
    if repeated := [name for name, times in listed.items() if times > 1]:
        raise ValueError(f"The param groups list {listing(repeated)} more than once.")
    parts = base.parts(params)
    members, indices = [_member_of(group, parts) for group in groups], iter(range(len(parts)))

    def regroup(part: Optimizer, leaves: Leaves) -> Optimizer:
        index = next(indices)
        its_groups = [group for group, i in zip(groups, members, strict=True) if i == index]
        *keys, others = keys_for([group["params"] for group in its_groups], leaves)
        if isinstance(part, Optax):
            # Each group gets an instance of its own.
            instances = tuple(_optax_for(part, group) for group in its_groups)
            is_whole = len(instances) == 1 and others.patterns == (NameSet(),)
            return instances[0] if is_whole else Partition((*keys, others), instances)
        assert isinstance(part, RuleOptimizer)
        known = part.rule.hyperparameters
        keys = [
            Group(NameSet(g["params"]), **_settings(part.rule.name, known, g)) for g in its_groups
        ]
        return part.with_arguments(groups=[*keys, others])

    ranks = np.argsort(np.argsort(members, kind="stable"))  # Where a stable sort puts each group.
    return base.map_parts(regroup, params), ranks


def _optax_for(part: Optax, group: ParamGroup) -> Optax:
    if part.numbers is None:
        _settings(part.title, (), group)
        return part
    arguments = inspect.signature(part.source).parameters
    known = {*part.keywords, *("lr" if key == "learning_rate" else key for key in arguments)}
    values = _settings(part.title, sorted(known - {"params"}), group)
    return Optax.of_factory(part.source, part.keywords | values)


def _settings(title: str, known: Collection[str], group: ParamGroup) -> dict[str, Any]:
    """A group's values for the `known` keys, having checked that it sets nothing else."""
    if mistaken := group.keys() & _SETTINGS - set(known):
        remedy = f"It can set {', '.join(known)}." if known else "Pass its factory instead."
        raise ValueError(f"A param group of {title} cannot set {listing(mistaken)}. {remedy}")
    return {key: group[key] for key in known if key in group}


def adopt_settings(base: Optimizer, saved: SavedState, params: Leaves) -> Optimizer:
    """`base` with the saved settings that hold for all groups, such as `max_grad_norm`."""
    if isinstance(base, RuleOptimizer):
        saved.check(base.rule)
        state_dtype, rounding = base.encoding
        rounding = rounding or saved.implied_rounding(params, state_dtype)
        return base.with_arguments(**{"rounding": rounding, **saved.shared()})
    if isinstance(base, Chained):
        return replace(base, core=adopt_settings(base.core, saved, params))
    if isinstance(base, Partition):
        pairs = zip(base.members, base.params_by_member(params), strict=True)
        members = tuple(adopt_settings(m, saved.part(x), x) for m, x in pairs)
        return Partition(base.keys, members, saved.joint_norm() or base.max_grad_norm)
    return base


def adopt_groups(groups: Sequence[ParamGroup], saved: SavedState) -> list[list[ParamGroup]]:
    """Returns what becomes of each group: a part for each saved group that it overlaps."""
    source = {name: i for i, group in enumerate(saved.groups) for name in group["params"]}
    adopted: list[list[ParamGroup]] = []
    for group in groups:
        parts: dict[int | None, list[str]] = {}
        for name in check_group(group)["params"]:
            parts.setdefault(source.get(name), []).append(name)
        # A state dict has only the current value of a schedule, so the schedule stays.
        kept = _BOOKKEEPING | {key for key, value in group.items() if has_schedule(value)}
        adopted.append([])
        for i, names in (parts or {None: []}).items():
            offered = {} if i is None else saved.groups[i]
            if (rule := rule_of(offered)) and offered.get("rule") != "optax":
                offered = offered | plain_hyperparameters(rule, offered)
            values = {key: value for key, value in offered.items() if key not in kept}
            adopted[-1].append(group | copy.deepcopy(values) | {"params": names})
    return adopted
