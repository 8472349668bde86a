"""Carries an optimizer's state dict across the links between two models."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from fnopt._common.errors import warn
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.transfers import to_host
from fnopt.interop.mapping import _links
from fnopt.interop.mapping._links import Link, Reshape, Transpose, by_param
from fnopt.interop.mapping._rules import bare
from fnopt.optim.rules import RULES, Rule
from fnopt.optim.state_dict import rule_of

Values: TypeAlias = Mapping[str, Any]
Links: TypeAlias = Mapping[Any, tuple[Link, ...]]

_SLOTS = {slot for rule in RULES.values() for slot in rule.slots}


def links_by_key(name_of: Mapping[Any, str], links: Links, ignored: Collection[str]) -> Links:
    """Returns the links for each key of a PyTorch state dict, except for ignored tensors."""
    name_of = {key: bare(name) for key, name in name_of.items()}
    if unknown := set(name_of.values()) - links.keys() - set(map(bare, ignored)):
        raise ValueError(f"The optimizer has {listing(unknown)}, which the map's weights lack.")
    by_key = {key: links[name] for key, name in name_of.items() if name in links}
    key_of = {parts: key for key, parts in by_key.items()}
    if repeated := {parts[0].param for key, parts in by_key.items() if key_of[parts] != key}:
        raise ValueError(f"The optimizer has more than one entry for {listing(repeated)}.")
    trained = by_param(by_key)
    for tensor, parts in links.items():
        if parts not in key_of and parts[0].param in trained:
            raise ValueError(
                f"The optimizer lacks {tensor!r}, but has other tensors that become "
                f"{parts[0].param!r}. A parameter cannot be trained in part."
            )
    return by_key


def from_torch(saved: Values, links: Links, name_of: Mapping[Any, str]) -> dict[str, Any]:
    """Returns `saved` in JAX's names and layouts."""
    entries, groups = saved["state"], saved["param_groups"]
    links = _for_moments(links, {x: group for group in groups for x in _links_in(group, links)})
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
    stepped = (x for parts in links.values() for x in parts if x.param in group_of)
    links = _for_moments(links, {x: group_of[x.param] for x in stepped})
    for parts in links.values():
        # Whether their settings agree is checked for the whole group.
        members = {x.param: (x.param in group_of, entries.get(x.param, {})) for x in parts}
        _check_alike(members, "one tensor")
    groups = [
        _group_to_torch(
            group, {x: group_of[x.param] for x in _links_in(group, links) if x.param in group_of}
        )
        for group in like["param_groups"]
    ]

    state: dict[Any, dict[str, Any]] = {}
    for key, (first, *_) in links.items():
        if first.param in entries:
            step = entries[first.param]["step"]
            if _rule(group_of[first.param]).torch_counts_steps:
                state[key] = {"step": np.array(step, np.float32)}
            elif step:  # Without a count, PyTorch takes any state as a sign of a first step.
                state[key] = {}
    for slot in dict.fromkeys(field for e in entries.values() for field in e if field != "step"):
        values = {name: entry[slot] for name, entry in entries.items() if slot in entry}
        having = {key: links[key] for key in state if links[key][0].param in values}
        for key, tensor in _links.build_tensors(values, having, f"The {slot} of ").items():
            state[key][slot] = tensor
    return {"state": state, "param_groups": groups}


def _for_moments(links: Links, groups: Mapping[Link, Values]) -> Links:
    """Returns the links without their offsets, unless the run would go on differently."""
    for link, group in groups.items():
        for step in link.operations:
            if isinstance(step, _links.Scale):
                cause = f"{step}, so each step would have another size"
            elif isinstance(step, _links.Offset) and group.get("weight_decay"):
                cause = f"{step} and weight decay, which would pull it towards another value"
            else:
                continue
            raise ValueError(
                f"The optimizer's state cannot be converted: {link.param!r} has {cause}. Convert "
                "only the weights, or make this change in the JAX model's code and not in the map."
            )

    def without_offsets(link: Link) -> Link:
        steps = tuple(step for step in link.operations if not isinstance(step, _links.Offset))
        return link._replace(operations=steps)

    return {key: tuple(map(without_offsets, parts)) for key, parts in links.items()}


def _links_in(group: Values, links: Links) -> list[Link]:
    return [x for key in group["params"] for x in links.get(key, ())]


def _is_slot(field: str, value: Any) -> bool:
    """Whether the field has the parameter's shape, as a moment does and a count does not."""
    return value is not None and field != "step" and (field in _SLOTS or np.shape(value) != ())


def _check_alike(members: Mapping[str, tuple[object, Values]], whole: str) -> None:
    """Checks that states which become one have the same group, fields and counts."""
    (first, (group, entry)), *others = members.items()

    def counts(entry: Values) -> dict[str, Any]:
        return {k: ... if _is_slot(k, x) else to_host(x).item() for k, x in entry.items()}

    for other, (other_group, other_entry) in others:
        both = f"{first!r} and {other!r} become {whole}"
        if other_group != group:
            raise ValueError(f"{both}, but are in different groups.")
        if (a := counts(entry)) != (b := counts(other_entry)):
            if a.get("step") == b.get("step"):
                raise ValueError(f"{both}, but their states differ: {list(a)} and {list(b)}.")
            steps = " and ".join(f"{x.get('step', 0):g}" for x in (a, b))
            raise ValueError(f"{both}, but are at the steps {steps}.")


def _slot_from_torch(field: str, values: Mapping[Link, Any]) -> Any:
    """Returns one moment of a parameter. It is lazy if it is fused, split, stacked or changed."""
    (link, value), *_ = values.items()
    if link.operations == (Transpose(tuple(range(len(link.torch_shape)))),) and field not in _SLOTS:
        return value  # It belongs to an algorithm that fnopt lacks, so any shape may be right.
    what = f"The {field} of {link.param!r}"
    tensors = {x: _links.as_lazy(what, value, x.torch_shape) for x, value in values.items()}
    match link.operations:
        case [Transpose(axes)] | [Transpose(axes), Reshape()] if not isinstance(value, LazyArray):
            return to_host(value).transpose(axes).reshape(link.jax_shape)
    return _links.build_param(tensors)


def _groups_from_torch(group: Values, links: list[Link]) -> list[dict[str, Any]]:
    """Returns the group in JAX's names, divided if its matrices need different `axes`."""
    settings = {key: value for key, value in group.items() if key != "param_names"}
    rule = rule_of(group)
    if not links or rule is None or rule.elementwise:
        return [settings | {"params": list(dict.fromkeys(x.param for x in links))}]
    by_axes: dict[object, dict[str, None]] = {}
    for link in links:
        inputs, outputs = (side if len(side) > 1 else side[0] for side in _matrix_axes(rule, link))
        by_axes.setdefault((inputs, outputs), {})[link.param] = None
    return [settings | {"params": list(names), "axes": axes} for axes, names in by_axes.items()]


def _group_to_torch(like: Values, groups: Mapping[Link, Values]) -> dict[str, Any]:
    """Returns PyTorch's group with the settings of its parameters, which must all agree."""
    if not groups:
        return dict(like)
    rule = _rule(next(iter(groups.values())))
    members = {x.param: {k: g[k] for k in rule.torch_keys if k in g} for x, g in groups.items()}
    first, settings = next(iter(members.items()))
    if others := [name for name, found in members.items() if found != settings]:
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
                f"{link.param!r} has axes={group['axes']} here, but PyTorch's {rule.title} would "
                f"step it as with axes={expected}."
            )
    return {**like, **settings}


def _matrix_axes(rule: Rule, link: Link) -> tuple[tuple[int, ...], ...]:
    """Returns the parameter's axes that hold the inputs and the outputs of PyTorch's matrix."""
    if len(link.torch_shape) != len(torch_axes := rule.implied_by_torch["axes"]):
        raise ValueError(f"{link.param!r} is no matrix in PyTorch, as {rule.title} needs there.")
    sides = [(axis % 2,) for axis in torch_axes]
    for step in link.operations:
        if isinstance(step, Transpose):
            sides = [(step.axes.index(axis),) for (axis,) in sides]
        elif isinstance(step, Reshape):
            sides = [tuple(step.groups[axis]) for (axis,) in sides]
        elif isinstance(step, _links.Stack):
            sides = [(axis + (axis >= step.axis),) for (axis,) in sides]
        elif isinstance(step, _links.Split | _links.Fuse | _links.Padding):
            raise ValueError(
                f"{link.param!r} is fused, split or padded, and {rule.title} steps each matrix as "
                "a whole. Keep PyTorch's matrices."
            )
    return tuple(sides)


def _rule(group: Values) -> Rule:
    if (rule := rule_of(group)) is None:
        raise ValueError(
            f"PyTorch has no counterpart to the optimizer of {listing(group['params'])}."
        )
    return rule
