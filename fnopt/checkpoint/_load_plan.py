"""Decides which saved entry fills each wanted leaf, and finds every mismatch. No I/O."""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fnopt._common.errors import raise_all
from fnopt._common.patterns import Pattern, select
from fnopt.checkpoint._entries import ArrayMetadata, Entry, is_hollow
from fnopt.checkpoint._leaves import is_value
from fnopt.checkpoint._targets import AS_SAVED, Target, mismatch, natural_target, target_of


class Saved(NamedTuple):
    """An entry, and the name under which it is stored."""

    name: str
    entry: Entry


class Fill(NamedTuple):
    """How one leaf is loaded.

    For a vector with an element per leaf, `positions` has the saved position of each
    wanted element, or `None` where the template's element stays.
    """

    saved: Saved
    target: Target
    positions: tuple[int | None, ...] | None = None


def renamed(entries: Mapping[str, Entry], rename: Callable[[str], str]) -> dict[str, Saved]:
    """Returns the entries by wanted name, with the names behind vectors renamed too."""
    saved: dict[str, Saved] = {}
    problems = []
    for old, entry in entries.items():
        new = rename(old)
        if isinstance(entry, ArrayMetadata) and entry.elements:
            entry = dataclasses.replace(entry, elements=tuple(map(rename, entry.elements)))
        if not isinstance(new, str):
            problems.append(f"`rename` must return a name, and gave {new!r} for {old!r}.")
        elif saved.setdefault(new, Saved(old, entry)).name != old:
            problems.append(f"`rename` gives both {saved[new].name!r} and {old!r} as {new!r}.")
    raise_all(problems)
    return saved


def choose(keys: Iterable[Pattern], leaves: Mapping[str, Any]) -> tuple[set[str], list[str]]:
    """Returns the names that `keys` pick by name, prefix or pattern, and any problems."""
    chosen: set[str] = set()
    names, problems = sorted(leaves), []
    for key in keys:
        found = select(key, leaves)
        if isinstance(key, str):
            # "/" follows "." in order, so the names with this prefix lie between the two.
            low, high = (bisect.bisect_left(names, key + end) for end in "./")
            found += names[low:high]
        if not found:
            problems.append(f"The key {key!r} matches nothing.")
        chosen.update(found)
    return chosen, problems


def plan_all(saved: Mapping[str, Saved], chosen: set[str]) -> dict[str, Fill]:
    """Plans a load without a template: the chosen entries, as they were saved."""
    fills = {}
    for name, item in saved.items():
        if name in chosen:
            positions = None
            if elements := _elements(item):
                positions = _positions(elements, sorted(_followed(elements, chosen)), set(elements))
            fills[name] = Fill(item, natural_target(item.entry, positions), positions)
    return fills


def plan_into(
    saved: Mapping[str, Saved],
    chosen: set[str],
    leaves: Mapping[str, Any],
    vectors: Mapping[str, Sequence[str]],
    *,
    allow_partial: bool,
    strict: bool,
    cast: bool,
) -> tuple[dict[str, Fill], list[str]]:
    """Plans a load into the leaves of a template. Returns the plan and all its problems."""
    fills, problems, matched = {}, [], set()
    for name, leaf in leaves.items():
        item, wanted = saved.get(name), vectors.get(name)
        # A parameter's count comes along with its moments.
        if name not in chosen and not (item and chosen.intersection(wanted or ())):
            continue
        if leaf is None:
            # It may stand for a value that is yet to come, but never for an array.
            if item and not isinstance(item.entry, ArrayMetadata):
                fills[name] = Fill(item, AS_SAVED)
        elif item is None or (is_hollow(item.entry) and not is_value(leaf)):
            if not allow_partial:
                problems.append(f"Missing key in checkpoint state_dict: {name}.")
        else:
            matched.add(name)
            try:
                fills[name] = _fill(item, leaf, wanted, chosen, cast)
            except ValueError as error:
                problems.append(f"{name!r}: {error}")
    if strict:
        unread = chosen.difference(matched, fills)
        extra = (
            name for name, item in saved.items() if name in unread and not is_hollow(item.entry)
        )
        problems += [f"Unexpected key in checkpoint: {name}." for name in extra]
    return fills, problems


def _fill(
    item: Saved, leaf: Any, wanted: Sequence[str] | None, chosen: set[str], cast: bool
) -> Fill:
    target, entry, positions = target_of(leaf, item.entry), item.entry, None
    if isinstance(entry, ArrayMetadata) and entry.elements is not None:
        if wanted is not None:
            positions = _positions(entry.elements, wanted, _followed(wanted, chosen))
            entry = dataclasses.replace(entry, shape=target.shape)
        elif entry.elements:
            positions = _positions(entry.elements, sorted(entry.elements), set(entry.elements))
    if problem := mismatch(entry, target, cast=cast):
        raise ValueError(problem)
    return Fill(item, target, positions)


def _elements(item: Saved) -> tuple[str, ...] | None:
    return item.entry.elements if isinstance(item.entry, ArrayMetadata) else None


def _followed(elements: Sequence[str], chosen: set[str]) -> set[str]:
    """The elements of the chosen leaves. A vector that is chosen alone keeps them all."""
    return chosen.intersection(elements) or set(elements)


def _positions(
    saved: Sequence[str], wanted: Sequence[str], taken: set[str]
) -> tuple[int | None, ...]:
    index = {name: position for position, name in enumerate(saved) if name in taken}
    return tuple(index.get(name) for name in wanted)
