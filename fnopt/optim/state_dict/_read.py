"""Reads a state dict, fnopt's or PyTorch's, into a checked form that is keyed by name."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from fnopt._common.errors import warn
from fnopt._common.names import listing
from fnopt.optim.rules import RULES, Rule, Scalar, Values, checked, number
from fnopt.optim.step import SHARED

Names: TypeAlias = Sequence[str] | Mapping[Any, str] | None
ParamGroup: TypeAlias = dict[str, Any]
StateDict: TypeAlias = dict[str, Any]

# The key under which each group of a partition has the `max_grad_norm` of the whole.
JOINT_NORM = "partition_max_grad_norm"


class Saved(NamedTuple):
    """A state dict whose keys are the names of existing parameters."""

    entries: Mapping[str, Values]
    groups: list[ParamGroup]
    count: int  # type: ignore[assignment]
    has_count: bool = True  # PyTorch saves none for some rules.
    by_position: bool = False  # Whether the names came from a list, which may be out of order.
    is_carried: bool = False  # Whether it is from before an edit, so that slots may come and go.

    @classmethod
    def of(cls, entries: Mapping[str, Values], groups: list[ParamGroup]) -> "Saved":
        steps = [_count(f"step of {n!r}", e["step"]) for n, e in entries.items() if "step" in e]
        counts = [_count("count", group["count"]) for group in groups if "count" in group]
        known = counts or steps
        return cls(entries, groups, max(known, default=0), bool(known) or not groups)

    def names(self) -> list[str]:
        return [name for group in self.groups for name in group["params"]]

    def part(self, names: Collection[str]) -> "Saved":
        """What was saved for these parameters."""
        groups = [g | {"params": [n for n in g["params"] if n in names]} for g in self.groups]
        entries = {name: entry for name, entry in self.entries.items() if name in names}
        part = self.of(entries, [group for group in groups if group["params"]])
        # A member that has no group yet has counted the steps all the same.
        part = part if part.groups else part._replace(count=self.count)
        return part._replace(by_position=self.by_position, is_carried=self.is_carried)

    def is_of_partition(self) -> bool:
        """In a state dict that names no rule, "member" is a key of the user's own."""
        marked = ("rule" in g and isinstance(g.get("member"), Integral) for g in self.groups)
        return bool(self.names()) and all(marked)

    def members(self) -> list["Saved"]:
        """The part of each member of a partition, or else the whole."""
        if not self.is_of_partition():
            return [self]
        names: dict[int, set[str]] = {}
        for group in self.groups:
            names.setdefault(group["member"], set()).update(group["params"])
        return [self.part(own) for _, own in sorted(names.items()) if own]

    def joint_norm(self) -> Scalar | None:
        norms = (number(JOINT_NORM, g[JOINT_NORM]) for g in self.groups if JOINT_NORM in g)
        return next(norms, None)

    def at(self, count: int | None) -> "Saved":
        """Returns this with the count that the user gives, if any."""
        return (
            self if count is None else self._replace(count=_count("count", count), has_count=True)
        )

    def shared(self) -> Values:
        """The saved settings that hold for all groups."""
        return {key: group[key] for group in self.groups for key in SHARED if key in group}

    def hyperparameters(self, rule: Rule) -> list[ParamGroup]:
        """Each group's hyperparameters, validated and as plain Python values."""
        checks = rule.hyperparameters
        given = ({key: group[key] for key in checks if key in group} for group in self.groups)
        return [
            checked({**rule.implied_by_torch, **values}, checks, "the state dict")
            for values in given
        ]

    def mismatch(self, rule: Rule) -> str | None:
        """Says why this is not from the rule's algorithm, if it is not."""
        for name, entry in self.entries.items():
            if not set(rule.saved_fields) <= entry.keys() <= {"step", *rule.slots}:
                return f"the state of {name!r} has {listing(entry)}"
        return next(filter(None, map(rule.mismatch, self.groups)), None)

    def check(self, rule: Rule) -> None:
        if reason := self.mismatch(rule):
            raise ValueError(f"This is not a state dict of {rule.name}: {reason}.")

    def rule(self) -> Rule:
        """The rule that the groups name, or else the first that could have saved this."""
        if not self.groups:
            raise ValueError(
                "The state dict has no param groups, so it does not show its algorithm."
            )
        if self.groups[0].get("rule") == "optax":
            raise ValueError(
                f"{listing(self.names())} had an optax transformation, which a state dict cannot "
                "rebuild. Make the optimizer as before, and call its load_state_dict."
            )
        reasons = []
        for rule in _candidates(self.groups[0]):
            if (reason := self.mismatch(rule)) is None:
                return rule
            reasons.append(f"not from {rule.title}, since {reason}")
        raise ValueError(f"The state dict is {'; '.join(reasons)}.")


def rule_of(group: Values) -> Rule | None:
    """The rule behind one param group of fnopt or PyTorch, if fnopt has it."""
    return next((rule for rule in _candidates(group) if not rule.mismatch(group)), None)


def _candidates(group: Values) -> list[Rule]:
    return [rule for name, rule in RULES.items() if group.get("rule") == name] or [*RULES.values()]


def read(saved: Values, params: Collection[str], names: Names) -> Saved:
    """Checks the structure of `saved`, and replaces its keys with names from `params`."""
    name_of, groups = names_by_key(saved, names), saved["param_groups"]
    if unknown := [name for name in name_of.values() if name not in params]:
        raise ValueError(
            f"The state dict has names that match no parameter: {listing(unknown)}. "
            f"The parameters are {listing(params)}. To translate them, pass names=."
        )
    listed = Counter(name_of[key] for group in groups for key in group["params"])
    if repeated := [name for name, times in listed.items() if times > 1]:
        raise ValueError(f"The state dict's groups list {listing(repeated)} more than once.")
    if stray := [key for key in saved["state"] if name_of[key] not in listed]:
        raise ValueError(f"The state dict has state for {listing(stray)}, but in no group.")

    # Older PyTorch saved None for a buffer that it had not made yet.
    state = saved["state"].items()
    entries = {name_of[key]: e for key, e in state if any(x is not None for x in e.values())}
    groups = [{**group, "params": [name_of[key] for key in group["params"]]} for group in groups]
    by_position = names is not None and not isinstance(names, Mapping)
    return Saved.of(entries, groups)._replace(by_position=by_position)


def names_by_key(saved: Values, names: Names) -> dict[Any, str]:
    """The name for each key of a state dict, from `names` or its own `param_names`."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        found = (
            f"has {listing(saved)}"
            if isinstance(saved, Mapping)
            else f"is a {type(saved).__name__}"
        )
        raise ValueError(
            f"A state dict has the keys 'state' and 'param_groups', but this one {found}."
        )
    state = saved["state"]
    if not isinstance(state, Mapping) or not all(isinstance(e, Mapping) for e in state.values()):
        raise ValueError("A state dict's 'state' must map each parameter to a dict of its state.")
    groups = [check_group(group) for group in saved["param_groups"]]
    listed = [key for group in groups for key in group["params"]]
    if names is None:
        names = {
            key: name
            for group in groups
            if "param_names" in group
            for key, name in zip(group["params"], group["param_names"], strict=True)
            if not isinstance(key, str)
        }
    elif not isinstance(names, Mapping):
        if len(names) != len(listed):
            raise ValueError(f"names= has {len(names)} names, but the groups list {len(listed)}.")
        names = dict(zip(listed, names, strict=True))
        _check_order([[names[key] for key in group["params"]] for group in groups])
    name_of = {key: names.get(key, key) for key in (*listed, *state)}
    if numbered := [key for key, name in name_of.items() if not isinstance(name, str)]:
        raise ValueError(
            f"The state dict numbers its parameters ({listing(numbered)}) and has no "
            "'param_names'. Pass names=, in the order in which PyTorch's optimizer got them, "
            "group by group. With several groups, that is not the model's order."
        )
    return name_of


def _check_order(groups: list[list[str]]) -> None:
    """Warns of names that were sorted as text, as those of a safetensors file or a JAX dict are."""

    def numeric(name: str) -> list[str | int]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    for names in groups:
        if all(isinstance(name, str) for name in names) and names == sorted(names):
            for first, second in itertools.pairwise(names):
                if numeric(first) > numeric(second):
                    return warn(
                        f"names= is in alphabetical order, with {first!r} before {second!r}. "
                        "PyTorch numbers the parameters in the order in which its optimizer got "
                        "them, so they may get each other's state. If the order is right, pass a "
                        "dict from each number to its name."
                    )
    return None


def check_group(group: object) -> ParamGroup:
    """Returns `group` if it is a dict with the key `params`."""
    if not isinstance(group, dict):
        raise TypeError(f"A param group must be a dict, but this one is a {type(group).__name__}.")
    if "params" not in group:
        raise ValueError(
            f"A param group needs the key 'params', but this one has {listing(group)}."
        )
    return group


def _count(what: str, value: Any) -> int:
    if not hasattr(value, "__float__") or not 0 <= float(value) < 2**31 or float(value) % 1:
        raise ValueError(
            f"The saved {what} must be a whole number in [0, 2**31), but it is {value}."
        )
    return int(value)
