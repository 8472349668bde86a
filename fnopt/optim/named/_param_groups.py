"""PyTorch's editable `param_groups` dicts, as far as no optimizer has a say in them."""

import copy
from collections import Counter
from collections.abc import ItemsView, Iterator, Sequence

from fnopt._common.names import PyTree, listing
from fnopt._common.patterns import select
from fnopt.optim.state_dict import JOINT_NORM, ParamGroup, check_group
from fnopt.optim.step import SHARED, Leaves

# What a state dict's groups hold besides hyperparameters and the user's keys.
_BOOKKEEPING = {
    *("params", "param_names", "rule", "count", "decoupled_weight_decay", *SHARED),
    *("member", JOINT_NORM, "state", "chain", "factory"),
    *("foreach", "fused", "capturable", "differentiable"),
}


def expanded(group: ParamGroup, params: Leaves) -> ParamGroup:
    """Returns a copy of a user's group, with the names that its patterns match."""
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
    return group | {"params": names}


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


def adopt(groups: Sequence[ParamGroup], saved: Sequence[ParamGroup]) -> list[list[ParamGroup]]:
    """Returns what becomes of each group: a part for each saved group that it overlaps."""
    source = {name: i for i, group in enumerate(saved) for name in group["params"]}
    adopted: list[list[ParamGroup]] = []
    for group in groups:
        parts: dict[int | None, list[str]] = {}
        for name in group["params"]:
            parts.setdefault(source.get(name), []).append(name)
        # A state dict has only the current value of a schedule, so the schedule stays.
        kept = _BOOKKEEPING | {key for key, value in group.items() if callable(value)}
        adopted.append([])
        for i, names in (parts or {None: []}).items():
            offered = {} if i is None else saved[i]
            values = {key: value for key, value in offered.items() if key not in kept}
            adopted[-1].append(group | copy.deepcopy(values) | {"params": names})
    return adopted
