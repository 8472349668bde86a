"""Converts between an optimizer state and a state dict in PyTorch's shape."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt._common.names import PyTree, flatten, listing, name_difference
from fnopt._common.transfers import to_device_like, to_host
from fnopt.optim import _drift, _saved, _state
from fnopt.optim._groups import assign
from fnopt.optim._hyperparameters import SCHEDULED
from fnopt.optim._saved import Names, Saved
from fnopt.optim._settings import Layout, Settings


def dump(settings: Settings, state: Any, params: PyTree) -> dict[str, Any]:
    """Returns the state dict. The groups come in their order, and then the other parameters."""
    moments = _state.moments_by_name(state)
    leaves = (
        {name: m["exp_avg"] for name, m in moments.items()} if params is None else flatten(params)
    )
    group_of = assign(settings.groups, leaves, whole=False)
    if difference := name_difference(expected=group_of, found=moments):
        raise ValueError(
            f"The state was made for other parameters or groups: {difference}. "
            "If a group's predicate looks at dtypes, call state_dict(state, params)."
        )
    count = int(state.count)
    groups = []
    for i, values in enumerate(settings.resolve()):
        if names := [name for name, group in group_of.items() if group == i]:
            groups.append(describe_group(settings, {"params": names, **values}, count))
    return {"state": entries(state), "param_groups": groups}


def entries(state: Any) -> dict[str, dict[str, Any]]:
    """The "state" part of a state dict."""
    steps = to_host(state.steps).tolist()
    moments = _state.moments_by_name(state).items()
    return {name: {"step": steps[row], **fields} for row, (name, fields) in enumerate(moments)}


def describe_group(settings: Settings, group: Mapping[str, Any], count: int) -> dict[str, Any]:
    """One entry of "param_groups", with each schedule at its current value."""
    current = {
        key: float(group[key](jnp.int32(count))) for key in SCHEDULED if callable(group[key])
    }
    # This key alone tells PyTorch's AdamW from its Adam.
    marker = {"decoupled_weight_decay": True} if settings.rule.name == "adamw" else {}
    return {**group, **current, **marker, **settings.shared(), "count": count}


def load(settings: Settings, state_dict: Mapping[str, Any], params: PyTree, names: Names) -> Any:
    """Returns the saved state, and warns of each saved value that `settings` contradicts."""
    flat = flatten(params)
    saved = _saved.read(state_dict, flat, names)
    _saved.check_algorithm(saved, settings.rule)
    state = restore(settings.layout(), saved, params)
    if changes := _drift.changed_settings(settings, saved, flat):
        warnings.warn(
            f"The optimizer keeps its own settings: {'; '.join(changes)}. "
            "fnopt.from_state_dict adopts the saved ones.",
            stacklevel=3,
        )
    return state


def restore(layout: Layout, saved: Saved, params: PyTree) -> Any:
    """Returns the state with the saved moments and counts. The other parameters are at step 0."""
    state = _state.init(layout, params)
    fresh = _state.moments_by_name(state)
    steps = np.zeros(state.steps.shape, np.int32)
    moments = {}
    for row, (name, fields) in enumerate(fresh.items()):
        if entry := saved.entries.get(name):
            steps[row] = _saved.step_of(name, entry)
            moments[name,] = tuple(
                _moment(name, field, saved, zeros) for field, zeros in fields.items()
            )
    if frozen := saved.entries.keys() - fresh.keys():
        warnings.warn(
            f"The saved state of {listing(frozen)} is dropped: not trained here.", stacklevel=4
        )
    count, vector = to_device_like(saved.count, state.count), to_device_like(steps, state.steps)
    return _state.from_progress(_state.Progress(count, vector, moments), state)  # type: ignore[arg-type]


def _moment(name: str, field: str, saved: Saved, like: Array) -> Array:
    if (value := saved.entries[name].get(field)) is None:
        raise ValueError(f"The state of {name!r} has no {field!r}: it was saved without amsgrad.")
    value = value if isinstance(value, Array) else to_host(value)
    if value.shape != like.shape or np.iscomplexobj(value) != np.iscomplexobj(like):
        hint = " names= may be out of order." if saved.by_position else ""
        raise ValueError(
            f"The saved {field} of {name!r} is {jnp.result_type(value)}{list(value.shape)}, "
            f"but its parameter calls for {like.dtype}{list(like.shape)}.{hint}"
        )
    return to_device_like(value, like)
