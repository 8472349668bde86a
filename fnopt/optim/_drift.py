"""Finds what would make a resumed run part from the saved one without any error."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from fnopt.optim._groups import assign
from fnopt.optim._hyperparameters import number
from fnopt.optim._saved import SHARED, Saved
from fnopt.optim._settings import Settings


def changed_settings(
    settings: Settings, saved: Saved, params: Mapping[str, Any], meant: Collection[str] = ()
) -> list[str]:
    """Names each saved value that `settings` contradicts, but for constants that are `meant`."""
    group_of, resolved = assign(settings.groups, params, whole=True), settings.resolve()
    shared = {key: getattr(settings, key) for key in SHARED}
    found: dict[str, str] = {}
    for listed, values in zip(saved.groups, saved.hyperparameters(settings.rule), strict=True):
        group = listed | values
        examples = {group_of[name]: name for name in reversed(group["params"]) if name in group_of}
        for index, name in examples.items():
            for text in _changes(shared | resolved[index], group, saved.count, meant):
                found.setdefault(text, name)
    return [f"for {name!r}, {text}" for text, name in found.items()]


def _changes(
    ours: Mapping[str, Any], group: Mapping[str, Any], count: int, meant: Collection[str]
) -> Iterator[str]:
    for key, value in ours.items():
        if not callable(value):
            if key in group and key not in meant and not _same(value, group[key]):
                yield f"{key} is {value}, but was saved as {group[key]}"
        # A PyTorch scheduler leaves `initial_lr` in the group, and its next rate as `lr`.
        elif key == "lr" and "initial_lr" in group:
            rate, rounding = float(value(jnp.int32(count))), 1e-6 * float(group["initial_lr"])
            if not math.isclose(rate, group["lr"], rel_tol=1e-4, abs_tol=rounding):
                yield f"the schedule gives {rate:g} at step {count}, but lr was {group['lr']:g}"


def _same(ours: Any, saved: Any) -> bool:
    if isinstance(ours, tuple):
        return all(map(_same, ours, saved))
    # A setting may have been through float32.
    return math.isclose(ours, saved, rel_tol=1e-6) if isinstance(ours, float) else ours == saved


def lost_ties(saved: Saved, params: Mapping[str, Any]) -> list[str]:
    """Names each matrix that no group lists, and that equals one which has been trained."""
    listed = {name for group in saved.groups for name in group["params"]}
    unlisted = [name for name, x in params.items() if name not in listed and jnp.ndim(x) > 1]
    shapes = {params[name].shape for name in unlisted}
    trained = [n for n, e in saved.entries.items() if e["step"] and jnp.shape(params[n]) in shapes]

    def fingerprint(name: str) -> tuple[Any, float]:
        return params[name].shape, float(jnp.abs(params[name]).sum(dtype=jnp.float32))

    twins = {fingerprint(name): name for name in trained}
    return [
        f"{name!r} equals {twin!r} but would be frozen, so keep only the latter if they are tied"
        for name in (unlisted if twins else ())
        if (twin := twins.get(fingerprint(name))) and jnp.array_equal(params[name], params[twin])
    ]


def stopped_schedules(saved: Saved, settings: Settings, params: Mapping[str, Any]) -> list[str]:
    """Names each rate that a PyTorch scheduler had moved, and that nothing moves from now on."""
    group_of = assign(settings.groups, params, whole=True)
    given = {
        i for i, group in enumerate(settings.groups) if callable(dict(group.overrides).get("lr"))
    }
    found = {
        f"lr stays at {own['lr']:g}, where a scheduler had taken it from {first:g}, "
        "unless lr= gives a schedule or a rate": None
        for group, own in zip(saved.groups, saved.hyperparameters(settings.rule), strict=True)
        if not _same(own["lr"], first := number("initial_lr", group.get("initial_lr", own["lr"])))
        and any(name in group_of and group_of[name] not in given for name in group["params"])
    }
    return list(found)


def cycled_betas(saved: Saved) -> list[str]:
    """`OneCycleLR` and `CyclicLR` schedule the first beta, which takes no schedule here."""
    cycled = any("max_momentum" in group for group in saved.groups)
    return cycled * ["the scheduler cycled betas[0], which stays fixed unless hyperparams= sets it"]
