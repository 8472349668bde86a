"""Rebuilds an optimizer and its state from a state dict."""

import glob
import itertools
from typing import Any, cast

from fnopt._common.names import PyTree, flatten, listing
from fnopt.optim import factories
from fnopt.optim._drift import differences_from_saved
from fnopt.optim._partition import keep_leaves, per_member
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Group, NameSet
from fnopt.optim.hyperparameters import Values
from fnopt.optim.state_dict import Names, SavedState, read
from fnopt.optim.transforms import Transform, optimizer_of, partition


def from_state_dict(
    saved: Values | list[Values],
    params: PyTree,
    *,
    names: Names | list[Names] = None,
    count: int | list[int | None] | None = None,
    strict: bool = True,
    **overrides: Any,
) -> tuple[Transform, PyTree]:
    """Returns the optimizer that wrote a state dict, and its state.

    The algorithm, groups, hyperparameters, moments and counts are the saved ones. A
    parameter that no saved group lists is frozen, as it was in PyTorch.

    It refuses where the run would not go on as it was saved: a schedule that is missing or gives
    another rate, a saved setting that `groups=` changes, or a tied weight under two names.

    Args:
        saved: A state dict of fnopt or of PyTorch. A list of them gives a `partition`.
        params: The parameters that it belongs to.
        names: The parameter's name for each saved key: a mapping, or a list in the
            order of the saved groups. Integer keys need this or `param_names`.
            For a list of state dicts, it is a list of these.
        count: The number of steps taken, at which schedules go on. PyTorch saves none
            for SGD and Muon.
        strict: If false, accept those differences.
        **overrides: Arguments of the rule's function, which replace the saved value
            in every group. A state dict has only a schedule's current value, so
            pass `lr=schedule` to continue one. `groups=` replaces the saved groups,
            and the first of those then supplies the defaults. With several members,
            each override but `max_grad_norm` is a list with one value or `None` for each.

    Example:
        >>> import fnopt, jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> tx = fnopt.adamax(0.5)
        >>> from_state_dict(tx.state_dict(tx.init(params)), params, eps=1e-6)[0]
        adamax(lr=0.5, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, maximize=False)
    """
    leaves = flatten(params)
    if isinstance(saved, list | tuple):
        given = [None] * len(saved) if names is None else per_member("names=", names, len(saved))
        parsed = [read(one, leaves, its_names) for one, its_names in zip(saved, given, strict=True)]
    else:
        parsed = [read(saved, leaves, cast(Names, names))]
    if not (parts := [part for one in parsed for part in one.members()]):
        raise ValueError("The list of state dicts is empty.")
    size = len(parts)
    counts = per_member("count=", count, size) if isinstance(count, list) else [count] * size
    parts = list(map(SavedState.with_count, parts, counts))
    if size == 1 and not parts[0].is_of_partition():
        return _rebuild(parts[0], params, overrides, strict)

    norm = overrides.pop("max_grad_norm", parsed[0].joint_norm())
    lists = {k: per_member(f"{k}=", x, size) if size > 1 else [x] for k, x in overrides.items()}
    shares = [{name: leaves[name] for name in part.names()} for part in parts]
    for first, second in itertools.combinations(shares, 2):
        if twice := first.keys() & second.keys():
            raise ValueError(f"Two of the optimizers have {listing(twice)}.")
    # The last member is the rest, and freezes the parameters that no group lists.
    shares[-1] = {n: x for n, x in leaves.items() if not any(n in share for share in shares[:-1])}
    members, states = [], []
    for i, part in enumerate(parts):
        its_overrides = {key: values[i] for key, values in lists.items() if values[i] is not None}
        member, state = _rebuild(part, keep_leaves(params, shares[i]), its_overrides, strict)
        members.append(member)
        states.append(state)
    keys = (tuple(map(glob.escape, share)) for share in shares[:-1])
    tx = partition(dict(zip(keys, members, strict=False)), rest=members[-1], max_grad_norm=norm)
    return tx, tuple(states)


def _rebuild(
    saved: SavedState, params: PyTree, overrides: Values, strict: bool
) -> tuple[Transform, PyTree]:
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
    tx = getattr(factories, rule.name)(**arguments)
    optimizer = cast(RuleOptimizer, optimizer_of(tx))
    state = optimizer.restore(saved, params)
    if strict and (differences := differences_from_saved(optimizer, saved, leaves, overrides)):
        raise ValueError(
            f"This would not continue the saved run: {'; '.join(differences)}. "
            "To go on all the same, pass strict=False."
        )
    return tx, state
