"""Undoes what DCP does to a state dict: it flattens it, and makes strings of its keys."""

from collections import defaultdict
from typing import Any

from fnopt.interop import _flattened
from fnopt.interop._objects import MAX_DEPTH

# DCP saves nothing of an empty dict, so a list may lack some positions.
_MAX_GAPS = 1000


def restore(values: dict[str, Any], paths: dict[str, tuple[Any, ...]]) -> Any:
    """Nests `values` by their paths, in the order in which the state dict had them."""
    leaves = [(paths.get(name, (name,)), values[name]) for name in paths | values if name in values]
    if any(len(path) > MAX_DEPTH for path, _ in leaves):
        raise ValueError(f"It is nested past the limit of {MAX_DEPTH} levels.")
    return _nest(leaves)


def _nest(leaves: list[tuple[tuple[Any, ...], Any]]) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    branches = defaultdict(list)
    for path, value in leaves:
        branches[path[0]].append((path[1:], value))
    children = {key: _nest(branch) for key, branch in branches.items()}
    if all(isinstance(key, str) for key in children):
        return _as_optimizer(children)
    if not 0 <= min(children) <= max(children) < len(children) + _MAX_GAPS:
        raise ValueError("It is damaged: a position in a list is out of range.")
    return [children.get(i) for i in range(max(children) + 1)]


def _as_optimizer(node: dict[str, Any]) -> dict[str, Any]:
    """Gives an optimizer's state dict its usual form. Any other dict is returned as it is."""
    if _flattened.is_flattened(node):
        return _flattened.nest(node)
    groups = node.get("param_groups")
    if node.keys() <= {"state", "param_groups"} and isinstance(groups, list):
        listed = (group.get("params", ()) for group in groups if isinstance(group, dict))
        keys = {str(key): key for params in listed for key in params}
        state = {keys.get(key, key): entry for key, entry in node.get("state", {}).items()}
        return {"state": state, "param_groups": groups}
    return node
