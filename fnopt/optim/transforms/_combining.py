"""The public functions that make an optimizer of others, or of what others saved."""

import glob
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, cast

import optax

from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.patterns import Pattern
from fnopt.optim import state_dict
from fnopt.optim.rules import Scalar, Values, number
from fnopt.optim.state_dict import Names, Saved
from fnopt.optim.step import Leaves
from fnopt.optim.transforms._chain import Chained
from fnopt.optim.transforms._optax import Optax, has_learning_rate, is_transformation
from fnopt.optim.transforms._optimizer import Optimizer
from fnopt.optim.transforms._partition import Partition, one_each
from fnopt.optim.transforms._rule import RuleOptimizer
from fnopt.optim.transforms._transform import (
    Chain,
    Transform,
    optimizer_of,
    public,
    transformation_of,
)


def chain(*transforms: optax.GradientTransformation) -> Chain:
    """Like `optax.chain`, with `step`. If it ends in an fnopt optimizer, that steps in one pass.

    `grad_scale` and `found_inf` hold for the whole chain: the first member gets unscaled
    gradients, and an overflow changes no member's state.

    Example:
        >>> import fnopt, optax
        >>> tx = chain(optax.clip(1.0), fnopt.adamw(0.1, weight_decay=0))
        >>> params, state = tx.step({"w": 5.0}, {"w": 1.0}, tx.init({"w": 1.0}))
        >>> round(float(state[-1].exp_avg["w"]), 4)
        0.1
    """
    if not (members := list(map(optimizer_of, transforms))):
        raise TypeError("chain needs at least one transformation.")
    ours = [i for i, member in enumerate(members) if not isinstance(member, Optax)]
    at = max(ours, default=len(members) - 1)
    return transformation_of(Chained(transforms[:at], members[at], transforms[at + 1 :]))


def partition(
    transforms: Mapping[Pattern | tuple[Pattern, ...], optax.GradientTransformation],
    *,
    rest: optax.GradientTransformation | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[tuple]:
    """Gives each parameter to one of several optimizers. The state is a tuple of theirs.

    Args:
        transforms: For a pattern or a tuple of them, an optimizer of fnopt or optax. A
            parameter that two keys match is an error.
        rest: The last member, for the parameters that no key matches. Without it, those
            are an error.
        max_grad_norm: Clip by one norm over the gradients of all members.

    Example:
        >>> import fnopt
        >>> tx = partition({"w": fnopt.sgd(1.0)}, rest=fnopt.sgd(2.0), max_grad_norm=1.0)
        >>> params = {"w": 1.0, "b": 2.0}
        >>> params, state = tx.step({"w": 3.0, "b": 4.0}, params, tx.init(params))
        >>> {name: round(float(value), 4) for name, value in params.items()}
        {'b': 0.4, 'w': 0.4}
    """
    if not isinstance(transforms, Mapping) or not (transforms or rest):
        raise TypeError(f"partition takes a dict from patterns to optimizers, not {transforms!r}.")
    keys = tuple(key if isinstance(key, tuple) else (key,) for key in transforms)
    for key in keys:
        if not key or not all(isinstance(pattern, str) or callable(pattern) for pattern in key):
            raise TypeError(f"A key of partition is a pattern or a tuple of them, not {key!r}.")
    members = tuple(map(optimizer_of, [*transforms.values(), *([] if rest is None else [rest])]))
    if any(isinstance(member, Partition) for member in members):
        raise TypeError("A member cannot be a partition itself. List its members in this one.")
    norm = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm)
    return transformation_of(Partition(keys, members, norm))


def optimizer_from(source: Callable | optax.GradientTransformation, keywords: Values) -> Optimizer:
    """The optimizer for a finished transformation, or for a factory and its keywords."""
    if is_transformation(source) or not callable(source):
        if keywords:
            raise TypeError(
                f"A finished transformation takes no {', '.join(keywords)}. Give it those when "
                "you make it, or pass its factory, such as fnopt.adamw."
            )
        return optimizer_of(source)
    if has_learning_rate(source):
        arguments = {"learning_rate" if key == "lr" else key: x for key, x in keywords.items()}
        if "learning_rate" not in arguments:
            rate = inspect.signature(source).parameters["learning_rate"]
            if rate.default is rate.empty:  # Each group must bring its own.
                return Optax.of_factory(source, keywords)
    else:
        arguments = dict(keywords)
    made = optimizer_of(source(**arguments))
    is_ours = not isinstance(made.core if isinstance(made, Chained) else made, Optax)
    return made if is_ours else Optax.of_factory(source, keywords)


def from_state_dict(
    saved: Values | list[Values],
    params: PyTree,
    *,
    names: Names | list[Names] = None,
    count: int | list[int | None] | None = None,
    **overrides: Any,
) -> tuple[Transform, PyTree]:
    """Returns the optimizer that wrote a state dict, and its state.

    The algorithm, groups, hyperparameters, moments and counts are the saved ones. A
    parameter that no saved group lists is frozen, as it was in PyTorch. It warns of a
    schedule that is missing or does not go on from PyTorch's rate, of a saved setting
    that `groups=` changes, and of what looks like a tied weight under two names.

    Args:
        saved: A state dict of fnopt or of PyTorch. A list of them gives a `partition`.
        params: The parameters that it belongs to.
        names: The parameter's name for each saved key: a mapping, or a list in the
            order of the saved groups. Integer keys need this or `param_names`.
            For a list of state dicts, it is a list of these.
        count: The number of steps taken, at which schedules go on. PyTorch saves none
            for SGD and Muon.
        **overrides: Arguments of the rule's function, which replace the saved value
            in every group. A state dict has only a schedule's current value, so
            pass `lr=schedule` to continue one. `groups=` replaces the saved groups,
            and the first of those then supplies the defaults. With several members,
            each override but `max_grad_norm` is a list with one value or `None` for each.

    Example:
        >>> import jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> tx = adamax(0.5)
        >>> from_state_dict(tx.state_dict(tx.init(params)), params, eps=1e-6)[0]
        adamax(lr=0.5, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, maximize=False)
    """
    leaves = flatten(params)
    if isinstance(saved, list | tuple):
        given = [None] * len(saved) if names is None else one_each("names=", names, len(saved))
        parsed = [state_dict.read(one, leaves, own) for one, own in zip(saved, given, strict=True)]
    else:
        parsed = [state_dict.read(saved, leaves, cast(Names, names))]
    parts = [part for one in parsed for part in one.members()]
    if not parts:
        raise ValueError("The list of state dicts is empty.")
    counts = (
        one_each("count=", count, len(parts)) if isinstance(count, list) else [count] * len(parts)
    )
    parts = [part.at(own) for part, own in zip(parts, counts, strict=True)]
    if len(parts) == 1 and not parts[0].is_of_partition():
        tx = _rebuilt(parts[0], leaves, overrides)
        return tx, optimizer_of(tx).restore(parts[0], params)

    norm = overrides.pop("max_grad_norm", parsed[0].joint_norm())
    shares = [overrides]
    if len(parts) > 1:
        lists = {key: one_each(f"{key}=", x, len(parts)) for key, x in overrides.items()}
        shares = [
            {k: x[i] for k, x in lists.items() if x[i] is not None} for i in range(len(parts))
        ]
    owned = [{name: leaves[name] for name in part.names()} for part in parts]
    for own, other in itertools.combinations(owned, 2):
        if twice := own.keys() & other.keys():
            raise ValueError(f"Two of the optimizers have {listing(twice)}.")
    # The last member is the rest, and freezes the parameters that no group lists.
    owned[-1] = {n: x for n, x in leaves.items() if not any(n in own for own in owned[:-1])}
    members = list(map(_rebuilt, parts, owned, shares))
    keys = (tuple(map(glob.escape, own)) for own in owned[:-1])
    tx = partition(dict(zip(keys, members, strict=False)), rest=members[-1], max_grad_norm=norm)
    trees = (map_named(lambda name, _, own=own: own.get(name), params) for own in owned)  # type: ignore[misc]
    return tx, tuple(
        optimizer_of(m).restore(*own) for m, *own in zip(members, parts, trees, strict=True)
    )


def _rebuilt(saved: Saved, params: Leaves, overrides: Values) -> Transform:
    rule = saved.rule()
    tx = public(rule.name)(**state_dict.saved_arguments(rule, saved, params, overrides))
    state_dict.warn_of_drift(
        cast(RuleOptimizer, optimizer_of(tx)).settings, saved, params, overrides
    )
    return tx
