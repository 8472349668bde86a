"""Picks the subtrees that become units."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from fnopt._common.names import Key, listing
from fnopt._common.patterns import matches

Selector: TypeAlias = str | type | Callable[[str, Any], bool | Mapping[str, Any] | None]
Policy: TypeAlias = Selector | Sequence[Selector] | Mapping[Selector, Mapping[str, Any]] | None


def pick(policy: Policy, nodes: Mapping[Key, Any]) -> list[tuple[Key, dict[str, Any]]]:
    """Returns each subtree that `policy` picks, with its overrides. `nodes` has parents first."""
    if policy is None:
        return []
    if isinstance(policy, str) or not isinstance(policy, Collection):
        policy = [policy]
    if not isinstance(policy, Mapping):
        policy = {selector: {} for selector in policy}
    return [
        (key, _overrides(selector, overrides) | own)
        for selector, overrides in policy.items()
        for key, own in _select(selector, nodes).items()
    ]


def _select(selector: Selector, nodes: Mapping[Key, Any]) -> dict[Key, dict[str, Any]]:
    picked: dict[Key, dict[str, Any]] = {}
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
            picked[key] = (
                _overrides(selector, verdict) if isinstance(verdict, str | Mapping) else {}
            )
    if not picked:
        hint = " Linen params and nnx.State have no classes." if isinstance(selector, type) else ""
        names = (".".join(key) for key in nodes if key)
        raise ValueError(f"The policy {selector!r} matches nothing among {listing(names)}.{hint}")
    return picked


def _overrides(selector: Selector, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"The overrides for {selector!r} must be a dict such as "
            f"{{'strategy': 'replicate'}}, not {given!r}."
        )
    return dict(given)
