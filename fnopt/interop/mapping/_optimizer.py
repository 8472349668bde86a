"""Carries an optimizer's state dict across the links between two models."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from fnopt._common.errors import warn
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.transfers import to_host
from fnopt.interop.mapping import _links
from fnopt.interop.mapping._links import Link, as_lazy
from fnopt.interop.mapping._pairing import bare
from fnopt.interop.mapping._weights import by_param, tensors_of
from fnopt.optim.state_dict import RULES, Rule, rule_of

Values: TypeAlias = Mapping[str, Any]
Links: TypeAlias = Mapping[Any, tuple[Link, ...]]

_SLOTS = {slot for rule in RULES.values() for slot in rule.slots}


def links_by_key(name_of: Mapping[Any, str], links: Links, ignored: Collection[str]) -> Links:
    """The links for each key of a PyTorch state dict, less those of ignored tensors."""
    name_of = {key: bare(name) for key, name in name_of.items()}
    if unknown := set(name_of.values()) - links.keys() - set(map(bare, ignored)):
        raise ValueError(f"The optimizer has {listing(unknown)}, which the map's weights lack.")
    by_key = {key: links[name] for key, name in name_of.items() if name in links}
    key_of = {own: key for key, own in by_key.items()}
    if repeated := {own[0].name for key, own in by_key.items() if key_of[own] != key}:
        raise ValueError(f"The optimizer has more than one entry for {listing(repeated)}.")
    trained = by_param(by_key)
    for tensor, own in links.items():
        if own not in key_of and own[0].name in trained:
            raise ValueError(
                f"The optimizer lacks {tensor!r}, but has other tensors that become "
                f"{own[0].name!r}. A parameter cannot be trained in part."
            )
    return by_key


def from_torch(saved: Values, links: Links, name_of: Mapping[Any, str]) -> dict[str, Any]:
    """Returns `saved` in JAX's names and layouts."""
    entries, groups = saved["state"], saved["param_groups"]
    if dropped := [name_of[key] for key in entries if key not in links]:
        warn(f"The state of the ignored {listing(dropped)} is dropped.")
    group_of = {key: i for i, group in enumerate(groups) for key in group["params"]}
    state = {}
    for name, keys in by_param(links).items():
        members = {name_of[k]: (group_of.get(k), entries.get(k, {})) for k in keys.values()}
        _check_alike(members, repr(name))
        if (first := next(iter(keys.values()))) in entries:
            state[name] = {
                field: _slot_from_torch(field, {x: entries[k][field] for x, k in keys.items()})
                if _is_slot(field, value)
                else value
                for field, value in entries[first].items()
            }
    moved = [
        part for group in groups for part in _groups_from_torch(group, _links_in(group, links))
    ]
    return {"state": state, "param_groups": moved}


def to_torch(state_dict: Values, like: Values, links: Links) -> dict[str, Any]:
    """Returns `like` with the slots, counts and settings of fnopt's `state_dict`."""
    entries = state_dict["state"]
    if lost := entries.keys() - by_param(links).keys():
        raise ValueError(f"The PyTorch optimizer has no place for the state of {listing(lost)}.")
    group_of = {name: group for group in state_dict["param_groups"] for name in group["params"]}
    for own in links.values():
        # Whether their settings agree is checked for the whole group.
        members = {x.name: (x.name in group_of, entries.get(x.name, {})) for x in own}
        _check_alike(members, "one tensor")
    groups = [
        _group_to_torch(
            group, {x: group_of[x.name] for x in _links_in(group, links) if x.name in group_of}
        )
        for group in like["param_groups"]
    ]

    state: dict[Any, dict[str, Any]] = {}
    for key, (first, *_) in links.items():
        if first.name in entries:
            step = entries[first.name]["step"]
            if _rule(group_of[first.name]).torch_counts_steps:
                state[key] = {"step": np.array(step, np.float32)}
            elif step:  # Without a count, PyTorch takes any state as a sign of a first step.
                state[key] = {}
    for slot in dict.fromkeys(field for e in entries.values() for field in e if field != "step"):
        values = {name: entry[slot] for name, entry in entries.items() if slot in entry}
        having = {key: links[key] for key in state if links[key][0].name in values}
        for key, tensor in tensors_of(values, having, f"The {slot} of ").items():
            state[key][slot] = tensor
    return {"state": state, "param_groups": groups}


def _links_in(group: Values, links: Links) -> list[Link]:
    return [x for key in group["params"] for x in links.get(key, ())]


def _is_slot(field: str, value: Any) -> bool:
    """Whether it has an element for each of its parameter's. Counts and such have no layout."""
    return value is not None and field != "step" and (field in _SLOTS or np.shape(value) != ())


def _check_alike(members: Mapping[str, tuple[object, Values]], whole: str) -> None:
    """Refuses to join states unless all but their slots' values agree. Each has its group."""
    (first, (group, entry)), *others = members.items()

    def counts(entry: Values) -> dict[str, Any]:
        return {k: ... if _is_slot(k, x) else to_host(x).item() for k, x in entry.items()}

    for other, (own_group, own) in others:
        both = f"{first!r} and {other!r} become {whole}"
        if own_group != group:
            raise ValueError(f"{both}, but are in different groups.")
        if (a := counts(entry)) != (b := counts(own)):
            if a.get("step") == b.get("step"):
                raise ValueError(f"{both}, but their states differ: {list(a)} and {list(b)}.")
            steps = " and ".join(f"{x.get('step', 0):g}" for x in (a, b))
            raise ValueError(f"{both}, but are at the steps {steps}.")


def _slot_from_torch(field: str, values: Mapping[Link, Any]) -> Any:
    (link, value), *_ = values.items()
    unmoved = link.jax_shape == link.torch_shape and link.axes == tuple(sorted(link.axes))
    if link.is_plain and unmoved and field not in _SLOTS:
        return value  # Of an algorithm that fnopt lacks, so any shape may be right.
    what = f"The {field} of {link.name!r}"
    tensors = {x: as_lazy(what, value, x.torch_shape) for x, value in values.items()}
    if link.is_plain and not isinstance(value, LazyArray):
        return to_host(value).transpose(link.axes).reshape(link.jax_shape)  # A view.
    return _links.from_torch(tensors)


def _groups_from_torch(group: Values, links: list[Link]) -> list[dict[str, Any]]:
    """The group in JAX's names. It is divided where its matrices get different axes."""
    settings = {key: value for key, value in group.items() if key != "param_names"}
    rule = rule_of(group)
    if not links or rule is None or rule.elementwise:
        return [settings | {"params": list(dict.fromkeys(x.name for x in links))}]
    by_axes: dict[object, dict[str, None]] = {}
    for link in links:
        inputs, outputs = (side if len(side) > 1 else side[0] for side in _matrix_axes(rule, link))
        by_axes.setdefault((inputs, outputs), {})[link.name] = None
    return [settings | {"params": list(names), "axes": axes} for axes, names in by_axes.items()]


def _group_to_torch(like: Values, groups: Mapping[Link, Values]) -> dict[str, Any]:
    """A PyTorch group with the settings on which its members' groups here agree."""
    if not groups:
        return dict(like)
    rule = _rule(next(iter(groups.values())))
    members = {x.name: {k: g[k] for k in rule.torch_keys if k in g} for x, g in groups.items()}
    first, settings = next(iter(members.items()))
    if others := [name for name, own in members.items() if own != settings]:
        raise ValueError(
            f"{first!r} and {listing(others)} are in one group in PyTorch, "
            "but have different settings here."
        )
    if reason := rule.mismatch({key: settings.get(key, value) for key, value in like.items()}):
        raise ValueError(
            f"The state is {rule.title}'s, and `like` is from another algorithm: {reason}."
        )
    for link, group in () if rule.elementwise else groups.items():
        sides = [sorted(np.atleast_1d(side) % len(link.jax_shape)) for side in group["axes"]]
        if sides != list(map(list, expected := _matrix_axes(rule, link))):
            raise ValueError(
                f"{link.name!r} has axes={group['axes']} here, but PyTorch's {rule.title} would "
                f"step it as with axes={expected}."
            )
    return {**like, **settings}


def _matrix_axes(rule: Rule, link: Link) -> tuple[tuple[int, ...], ...]:
    """The parameter's axes for the inputs and the outputs of PyTorch's matrix."""
    if link.fuse or link.split:
        raise ValueError(
            f"{link.name!r} is {'fused' if link.fuse else 'split'}, and {rule.title} steps each "
            "matrix as a whole, so its state cannot be. Keep the matrices as PyTorch has them."
        )
    if len(link.axes) != len(axes := rule.implied_by_torch["axes"]):
        raise ValueError(f"{link.name!r} is no matrix in PyTorch, as {rule.title} needs there.")
    return tuple(link.jax_axes[axis] for axis in axes)


def _rule(group: Values) -> Rule:
    if (rule := rule_of(group)) is None:
        raise ValueError(
            f"PyTorch has no counterpart to the optimizer of {listing(group['params'])}."
        )
    return rule
