"""PyTorch's editable `param_groups` dicts, and the `Settings` that they stand for."""

import copy
import dataclasses
from collections import Counter
from collections.abc import ItemsView, Iterator, Sequence

from fnopt._common.names import PyTree, listing
from fnopt._common.patterns import select
from fnopt.optim.rules import HYPERPARAMETERS, SCHEDULED, Rule
from fnopt.optim.state_dict import ParamGroup, Saved, check_group, warn
from fnopt.optim.step import SHARED, Exactly, Group, Leaves, Settings, assign

# A group may carry keys of the user's own, such as a label. These would only seem to work,
# unless they are hyperparameters of its rule.
_MISTAKEN = {"learning_rate", "b1", "b2", "betas", "eps", "amsgrad", "maximize", "frozen", *SHARED}
# What a state dict's groups hold besides hyperparameters and the user's keys.
_BOOKKEEPING = {
    *("params", "param_names", "rule", "count", "decoupled_weight_decay", *SHARED),
    *("foreach", "fused", "capturable", "differentiable"),
}


def from_settings(settings: Settings, params: Leaves) -> list[ParamGroup]:
    """Spells out the optimizer's `Group`s, and then the other parameters."""
    group_of = assign(settings.groups, params, whole=True)
    groups = [
        {"params": [name for name in params if group_of.get(name) == i], **values}
        for i, values in enumerate(settings.resolve())
    ]
    return [group for group in groups if group["params"]]


def completed(group: ParamGroup, base: Settings, params: Leaves) -> ParamGroup:
    """Returns a copy of a user's group, with its patterns expanded and the defaults filled in."""
    listed = check_group(group)["params"]
    names: list[object] = []
    for entry in [listed] if isinstance(listed, str) or callable(listed) else listed:
        entry = entry[0] if is_named(entry) else entry
        if not isinstance(entry, str) and not callable(entry):
            raise TypeError(
                f"A param group lists parameters by name, but this has a {type(entry).__name__}."
            )
        # A name that matches nothing stays, for `check_names` to report.
        names += [entry] if entry in params else select(entry, params) or [entry]
    if idle := group.keys() & HYPERPARAMETERS.keys() - _MISTAKEN - base.rule.hyperparameters.keys():
        warn(f"{base.rule.name} has no {listing(idle)}, so that does nothing in a param group.")
    return {"params": names, **dict(base.defaults), **group} | {"params": names}


def is_named(entry: object) -> bool:
    """Whether this is a `(name, parameter)` pair, as from PyTorch's `named_parameters`."""
    return isinstance(entry, tuple) and [isinstance(x, str) for x in entry] == [True, False]


def as_tree(params: PyTree) -> PyTree:
    """Turns `(name, parameter)` pairs into a dict, and leaves any other tree alone."""
    params = list(params) if isinstance(params, Iterator | ItemsView) else params
    if not isinstance(params, list | tuple) or not params or not all(map(is_named, params)):
        return params
    if repeated := [name for name, times in Counter(n for n, _ in params).items() if times > 1]:
        raise ValueError(f"The parameters have {listing(repeated)} more than once.")
    return dict(params)


def check_names(groups: Sequence[ParamGroup], params: Leaves) -> None:
    listed = Counter(name for group in groups for name in group["params"])
    if unknown := listed.keys() - params.keys():
        raise ValueError(
            f"A param group lists {listing(unknown)}, but the parameters are {listing(params)}."
        )
    if repeated := [name for name, times in listed.items() if times > 1]:
        raise ValueError(f"The param groups list {listing(repeated)} more than once.")


def to_settings(groups: Sequence[ParamGroup], base: Settings, params: Leaves) -> Settings:
    """Validates the groups' values. A parameter that none of them lists is frozen."""
    foreign = _MISTAKEN - base.rule.hyperparameters.keys()
    converted = []
    for group in map(check_group, groups):
        if mistaken := group.keys() & foreign:
            raise ValueError(
                f"A param group of {base.rule.name} cannot set {listing(mistaken)}. "
                f"It can set {', '.join(base.rule.hyperparameters)}."
            )
        values = {key: group[key] for key in base.rule.hyperparameters if key in group}
        converted.append(Group(Exactly(group["params"]), **values))
    unlisted = set(params).difference(*(group["params"] for group in groups))
    return dataclasses.replace(base, groups=(*converted, Group(Exactly(unlisted), frozen=True)))


def adopt(groups: Sequence[ParamGroup], saved: Saved, rule: Rule) -> list[list[ParamGroup]]:
    """Returns what becomes of each group: a part for each saved group that it overlaps."""
    source = {name: i for i, group in enumerate(saved.groups) for name in group["params"]}
    hyperparameters = saved.hyperparameters(rule)
    adopted: list[list[ParamGroup]] = []
    for group in groups:
        parts: dict[int | None, list[str]] = {}
        for name in group["params"]:
            parts.setdefault(source.get(name), []).append(name)
        # A state dict has only the current value of a schedule, so the schedule stays.
        kept = _BOOKKEEPING | {key for key in SCHEDULED if callable(group.get(key))}
        adopted.append([])
        for i, names in (parts or {None: []}).items():
            offered = {} if i is None else saved.groups[i] | hyperparameters[i]
            values = {key: value for key, value in offered.items() if key not in kept}
            adopted[-1].append(group | copy.deepcopy(values) | {"params": names})
    return adopted
