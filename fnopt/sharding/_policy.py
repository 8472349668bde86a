"""Picks the subtrees that become units."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fnopt.tree._names import Key, listing
from fnopt.tree._patterns import matches

Selector: TypeAlias = str | type | Callable[[str, Any], bool | Mapping[str, Any] | None]
Policy: TypeAlias = Selector | Sequence[Selector] | Mapping[Selector, Mapping[str, Any]] | None


def pick(policy: Policy, nodes: Mapping[Key, Any]) -> list[tuple[Key, dict[str, Any]]]:
    """Returns each subtree that `policy` picks, with its overrides. `nodes` has parents first."""
    if policy is None:
        return []
    if isinstance(policy, str) or callable(policy):
        policy = [policy]
    if not isinstance(policy, Mapping):
        policy = {selector: {} for selector in policy}
    return [
        (key, {**overrides, **own})
        for selector, overrides in policy.items()
        for key, own in _select(selector, nodes).items()
    ]


def _select(selector: Selector, nodes: Mapping[Key, Any]) -> dict[Key, Mapping[str, Any]]:
    picked: dict[Key, Mapping[str, Any]] = {}
    for key, node in nodes.items():
        verdict: Any
        if isinstance(selector, type):
            verdict = isinstance(node, selector)
        elif isinstance(selector, str):
            # Since * crosses dots, "layers.*" would also match all that is inside a layer.
            inside = any(key[:depth] in picked for depth in range(len(key)))
            verdict = key and not inside and matches(selector, ".".join(key), node)
        elif callable(selector):
            verdict = selector(".".join(key), node)
        else:
            raise TypeError(f"A policy takes patterns, classes and predicates, not {selector!r}.")
        if verdict:
            picked[key] = verdict if isinstance(verdict, Mapping) else {}
    if not picked:
        hint = " Linen params and nnx.State have no classes." if isinstance(selector, type) else ""
        names = (".".join(key) for key in nodes if key)
        raise ValueError(f"The policy {selector!r} matches nothing among {listing(names)}.{hint}")
    return picked
