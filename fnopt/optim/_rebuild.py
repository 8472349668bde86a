"""Rebuilds a whole optimizer from a state dict."""

import warnings
from collections.abc import Mapping
from typing import Any

from fnopt._common.names import PyTree, flatten
from fnopt.optim import _drift, _saved, _state_dict
from fnopt.optim._adamax import ADAMAX, adamax
from fnopt.optim._adamw import ADAMW, adamw
from fnopt.optim._groups import Exactly, Group
from fnopt.optim._rule import Rule
from fnopt.optim._saved import Names, Saved
from fnopt.optim._transform import Transform


def from_state_dict(
    saved: Mapping[str, Any], params: PyTree, *, names: Names = None, **overrides: Any
) -> tuple[Transform, Any]:
    """Returns the optimizer that wrote a state dict, and its state.

    The algorithm, groups, hyperparameters, moments and counts are the saved ones. A
    parameter that no saved group lists is frozen, as it was in PyTorch. It warns of a
    schedule that is missing or does not go on from PyTorch's rate, of a saved setting
    that `groups=` changes, and of what looks like a tied weight under two names.

    Args:
        saved: A state dict of fnopt or of PyTorch.
        params: The parameters that it belongs to.
        names: The parameter's name for each saved key: a mapping, or a list in the
            order of the saved groups. Integer keys need this or `param_names`.
        **overrides: Arguments of `adamw` or `adamax`, which replace the saved value
            in every group. A state dict has only a schedule's current value, so
            pass `lr=schedule` to continue one. `groups=` replaces the saved groups,
            and the first of those then supplies the defaults.

    Example:
        >>> import jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> tx = adamax(0.5)
        >>> from_state_dict(tx.state_dict(tx.init(params)), params, eps=1e-6)[0]
        adamax(lr=0.5, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, maximize=False)
    """
    flat = flatten(params)
    parsed = _saved.read(saved, flat, names)
    rule = _identify(parsed, overrides)
    values = parsed.hyperparameters(rule)
    if "groups" not in overrides:
        for key in overrides.keys() & values[0].keys():
            if len({group.get(key) for group in values}) > 1:
                warnings.warn(
                    f"The saved groups differ in {key}, and {key}= now sets it for all of them. "
                    "To keep them apart, pass groups=.",
                    stacklevel=2,
                )
        overrides["groups"] = _groups(parsed, values, flat, overrides)
    tx = (adamw if rule is ADAMW else adamax)(**(values[0] | parsed.shared() | overrides))
    state = _state_dict.restore(tx._settings.layout(), parsed, params)
    if doubts := [
        *_drift.changed_settings(tx._settings, parsed, flat, meant=overrides),
        *([] if "lr" in overrides else _drift.stopped_schedules(parsed, tx._settings, flat)),
        *_drift.lost_ties(parsed, flat),
        *([] if "betas" in overrides else _drift.cycled_betas(parsed)),
    ]:
        warnings.warn(f"This will not continue the saved run: {'; '.join(doubts)}.", stacklevel=2)
    return tx, state


def _identify(saved: Saved, overrides: Mapping[str, Any]) -> Rule:
    if not saved.groups:
        raise ValueError("The state dict has no param groups, so it does not show its algorithm.")
    not_adamw, not_adamax = _saved.mismatch(saved, ADAMW), _saved.mismatch(saved, ADAMAX)
    if not_adamw and not_adamax:
        raise ValueError(
            f"The state dict is neither from AdamW, since {not_adamw}, "
            f"nor from Adamax, since {not_adamax}."
        )
    if not_adamw:
        return ADAMAX
    unmarked = any(g["weight_decay"] and "decoupled_weight_decay" not in g for g in saved.groups)
    if unmarked and "weight_decay" not in overrides:
        raise ValueError(
            "The state dict has weight decay, and does not say whether it is AdamW's or Adam's "
            "coupled one (older PyTorch did not record that). If it is AdamW's, set "
            "'decoupled_weight_decay' to True in each of its param groups."
        )
    return ADAMW


def _groups(
    saved: Saved,
    values: list[dict[str, Any]],
    params: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> list[Group]:
    """One group for each saved one. It overrides only what differs from the first."""
    groups = []
    if len(saved.groups) > 1:
        for group, own in zip(saved.groups, values, strict=True):
            differing = {
                k: v for k, v in own.items() if k not in overrides and v != values[0].get(k)
            }
            groups.append(Group(Exactly(group["params"]), **differing))
    if unlisted := params.keys() - {name for group in saved.groups for name in group["params"]}:
        groups.append(Group(Exactly(unlisted), frozen=True))
    return groups
