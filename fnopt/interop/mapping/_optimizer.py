"""Carries an optimizer's state dict across the links between two models."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fnopt._common.names import listing
from fnopt.interop.mapping._links import Link, bare
from fnopt.optim.state_dict import HYPERPARAMETERS, Names, names_by_key

# The entries of a param group that mean the same in both frameworks.
_SETTINGS = (*HYPERPARAMETERS, "decoupled_weight_decay")


def links_by_key(
    saved: Mapping[str, Any],
    names: Names,
    links: Mapping[str, Link],
    ignored: Collection[str],
) -> dict[Any, Link]:
    """The link for each key of a PyTorch state dict, less those of ignored tensors."""
    name_of = {key: bare(name) for key, name in names_by_key(saved, names).items()}
    if unknown := set(name_of.values()) - links.keys() - set(map(bare, ignored)):
        raise ValueError(f"The optimizer has {listing(unknown)}, which the map's weights lack.")
    by_key = {key: links[name] for key, name in name_of.items() if name in links}
    key_of = {link.name: key for key, link in by_key.items()}
    if repeated := {link.name for key, link in by_key.items() if key_of[link.name] != key}:
        raise ValueError(f"The optimizer has more than one entry for {listing(repeated)}.")
    return by_key


def from_torch(saved: Mapping[str, Any], links: Mapping[Any, Link], names: Names) -> dict[str, Any]:
    """Returns `saved` in JAX's names and layouts."""
    name_of = names_by_key(saved, names)
    if dropped := [name_of[key] for key in saved["state"] if key not in links]:
        warnings.warn(f"The state of the ignored {listing(dropped)} is dropped.", stacklevel=3)
    linked = [(links[key], entry) for key, entry in saved["state"].items() if key in links]
    try:
        state = {x.name: _moved(x.name, entry, x.from_torch) for x, entry in linked}
    except ValueError as error:
        raise ValueError(f"{error} names= may be out of order." if names else error) from None
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [links[key].name for key in group["params"] if key in links]}
        for group in saved["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def to_torch(
    state_dict: Mapping[str, Any], like: Mapping[str, Any], links: Mapping[Any, Link]
) -> dict[str, Any]:
    """Returns `like` with the moments, counts and settings of fnopt's `state_dict`."""
    entries = state_dict["state"]
    if lost := entries.keys() - {link.name for link in links.values()}:
        raise ValueError(f"The PyTorch optimizer has no place for the state of {listing(lost)}.")
    state = {
        key: _moved(link.name, entries[link.name], link.to_torch)
        | {"step": np.array(entries[link.name]["step"], np.float32)}
        for key, link in links.items()
        if link.name in entries
    }
    settings_of = {
        name: {key: group[key] for key in _SETTINGS if key in group}
        for group in state_dict["param_groups"]
        for name in group["params"]
    }
    groups = []
    for group in like["param_groups"]:
        members = [links[key].name for key in group["params"] if key in state]
        groups.append(_group(group, {name: settings_of[name] for name in members}))
    return {"state": state, "param_groups": groups}


def _moved(name: str, entry: Mapping[str, Any], move: Callable[[str, Any], Any]) -> dict[str, Any]:
    # Counts and such have no layout.
    return {
        field: move(f"The {field} of {name!r}", value)
        if field != "step" and np.ndim(value)
        else value
        for field, value in entry.items()
    }


def _group(like: dict[str, Any], members: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A PyTorch group with the settings on which its members agree."""
    if not members:
        return dict(like)
    first, settings = next(iter(members.items()))
    if others := [name for name, own in members.items() if own != settings]:
        raise ValueError(
            f"{first!r} and {listing(others)} are in one group in PyTorch, "
            "but have different settings here."
        )
    marks = ("betas", "weight_decay", "amsgrad", "decoupled_weight_decay")
    # Before it marked decoupled decay, PyTorch told AdamW from Adamax by amsgrad alone.
    expected = {"decoupled_weight_decay": True} if "amsgrad" in like else {}
    if settings.keys() & marks != (like | expected).keys() & marks:
        ours = "AdamW" if "amsgrad" in settings else "Adamax"
        raise ValueError(f"The state is {ours}'s, and `like` is from another algorithm.")
    return like | settings
