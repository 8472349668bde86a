"""State dicts in PyTorch's shape: reading one by name, and converting a rule's state to and fro."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fnopt._common.names import PyTree, flatten, listing, name_difference, natural_order
from fnopt._common.optimizer_state import CODE_DTYPES
from fnopt._common.transfers import sharding_of, to_device, to_device_like, to_host
from fnopt.optim.encoding import values_of
from fnopt.optim.groups import Leaves, assign
from fnopt.optim.hyperparameters import Scalar, Values, at_count, checked, has_schedule, number
from fnopt.optim.rules import RULES, Moments, Rule, State
from fnopt.optim.state import moments_by_name, one_moment_each

if TYPE_CHECKING:
    from fnopt.optim._rule_optimizer import RuleOptimizer

Names: TypeAlias = Sequence[str] | Mapping[Any, str] | None
ParamGroup: TypeAlias = dict[str, Any]
StateDict: TypeAlias = dict[str, Any]

# The settings that affect results, and that no group can override.
SHARED = ("state_dtype", "rounding", "max_grad_norm")
# The key under which each group of a partition has the `max_grad_norm` of the whole.
JOINT_NORM = "partition_max_grad_norm"


class SavedState(NamedTuple):
    """A state dict whose keys are the names of existing parameters."""

    entries: Mapping[str, Values]
    groups: list[ParamGroup]
    count: int  # type: ignore[assignment]
    has_count: bool = True  # PyTorch saves none for some rules.
    by_position: bool = False  # Whether the names came from a list, which may be out of order.
    before_edit: bool = False  # Whether the groups were edited since, so that slots may differ.

    @classmethod
    def of(cls, entries: Mapping[str, Values], groups: list[ParamGroup]) -> "SavedState":
        steps = [_count(f"step of {n!r}", e["step"]) for n, e in entries.items() if "step" in e]
        counts = [_count("count", group["count"]) for group in groups if "count" in group]
        known = counts or steps
        return cls(entries, groups, max(known, default=0), bool(known) or not groups)

    def names(self) -> list[str]:
        return [name for group in self.groups for name in group["params"]]

    def part(self, names: Collection[str]) -> "SavedState":
        """What was saved for these parameters."""
        groups = [g | {"params": [n for n in g["params"] if n in names]} for g in self.groups]
        entries = {name: entry for name, entry in self.entries.items() if name in names}
        part = self.of(entries, [group for group in groups if group["params"]])
        # A member that has no group yet has counted the steps all the same.
        part = part if part.groups else part._replace(count=self.count)
        return part._replace(by_position=self.by_position, before_edit=self.before_edit)

    def is_of_partition(self) -> bool:
        """In a state dict that names no rule, "member" is a key of the user's own."""
        marked = ("rule" in g and isinstance(g.get("member"), Integral) for g in self.groups)
        return bool(self.names()) and all(marked)

    def members(self) -> list["SavedState"]:
        """The part of each member of a partition, or else the whole."""
        if not self.is_of_partition():
            return [self]
        names: dict[int, set[str]] = {}
        for group in self.groups:
            names.setdefault(group["member"], set()).update(group["params"])
        return [self.part(part) for _, part in sorted(names.items()) if part]

    def joint_norm(self) -> Scalar | None:
        norms = (number(JOINT_NORM, g[JOINT_NORM]) for g in self.groups if JOINT_NORM in g)
        return next(norms, None)

    def with_count(self, count: int | None = None) -> "SavedState":
        """Returns this with the count that the user gives, if any."""
        if count is None:
            return self
        return self._replace(count=_count("count", count), has_count=True)

    def shared(self) -> Values:
        """The saved settings that hold for all groups."""
        return {key: group[key] for group in self.groups for key in SHARED if key in group}

    def implied_rounding(self, params: Leaves, state_dtype: DTypeLike | None) -> str | None:
        """Gives "nearest" if the run had 16-bit values, and `state_dtype` narrows no moment.

        That is how PyTorch rounds them, and any run whose state dict has no `rounding`.
        """
        moments = (
            x for entry in self.entries.values() for key, x in entry.items() if key != "step"
        )
        sizes = {moment.dtype.itemsize for moment in moments if hasattr(moment, "dtype")}
        if state_dtype is not None and jnp.dtype(state_dtype).itemsize < max(sizes, default=4):
            return None
        if not sizes or "rule" in self.groups[0]:  # In PyTorch, a moment has its weight's dtype.
            sizes |= {jnp.result_type(params[name]).itemsize for name in self.names()}
        return "nearest" if 2 in sizes else None

    def hyperparameters(self, rule: Rule) -> list[ParamGroup]:
        return [plain_hyperparameters(rule, group) for group in self.groups]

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


def plain_hyperparameters(rule: Rule, group: Values) -> ParamGroup:
    """A saved group's hyperparameters, validated and as plain Python values."""
    group = {"maximize": False, **rule.implied_by_torch, **group}  # Old PyTorch had no maximize.
    values = {key: group[key] for key in rule.hyperparameters if key in group}
    return checked(values, rule.hyperparameters, "the state dict")


def rule_of(group: Values) -> Rule | None:
    """The rule behind one param group of fnopt or PyTorch, if fnopt has it."""
    return next((rule for rule in _candidates(group) if not rule.mismatch(group)), None)


def _candidates(group: Values) -> list[Rule]:
    return [rule for name, rule in RULES.items() if group.get("rule") == name] or [*RULES.values()]


def read(saved: Values, params: Collection[str], names: Names = None) -> SavedState:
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
    return SavedState.of(entries, groups)._replace(by_position=by_position)


def names_by_key(saved: Values, names: Names) -> dict[Any, str]:
    """The name for each key of a state dict, from `names` or its own `param_names`."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        found = listing(saved) if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise ValueError(f"A state dict has the keys 'state' and 'param_groups', not {found}.")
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
    """Refuses names that were sorted as text, as those of a safetensors file or a JAX dict are."""

    for names in groups:
        if all(isinstance(name, str) for name in names) and names == sorted(names):
            for first, second in itertools.pairwise(names):
                if natural_order(first) > natural_order(second):
                    raise ValueError(
                        f"names= is in alphabetical order, with {first!r} before {second!r}. "
                        "PyTorch numbers the parameters in the order in which its optimizer got "
                        "them, so they would get each other's state. If the order is right, pass a "
                        "dict from each number to its name."
                    )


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


def dump_rule(optimizer: "RuleOptimizer", state: State, params: PyTree) -> StateDict:
    """Returns the state dict. The groups come in their order, and then the other parameters."""
    steps, count = to_host(state.steps).tolist(), int(state.count)
    entries = {
        name: {"step": step, **dict(zip(slots, values_of((*slots.values(),)), strict=True))}
        for step, (name, slots) in zip(steps, moments_by_name(state).items(), strict=False)
    }
    if params is None:
        group_of = _groups_from_moments(optimizer, state)
    else:
        group_of = assign(optimizer.groups, flatten(params), whole=False)
    expected = optimizer.names_with_moments(group_of)
    if difference := name_difference(expected=expected, found=entries):
        raise ValueError(f"The state was made for other parameters or groups: {difference}.")
    rule, resolved = optimizer.rule, optimizer.resolved()
    shared = {key: x for key, x in optimizer.arguments().items() if key in SHARED}
    # As with PyTorch's, a state dict without `rounding` is from a run that rounded to nearest.
    if (rounding := shared.pop("rounding", None)) != "nearest":
        shared["rounding"] = rounding
    groups = []
    for i in optimizer.listed_groups(group_of):
        values = {key: at_count(x, count) for key, x in rule.spelled_out(resolved[i]).items()}
        # A state dict cannot hold a schedule, so it says which of its values had one.
        schedules = {key: None for key, x in resolved[i].items() if has_schedule(x)}
        names = [name for name, group in group_of.items() if group == i]
        group = {"rule": rule.name, "params": names, **values, **rule.markers, **shared}
        groups.append(group | {"count": count} | ({"schedules": schedules} if schedules else {}))
    return {"state": entries, "param_groups": groups}


def _groups_from_moments(optimizer: "RuleOptimizer", state: State) -> dict[str, int]:
    """The group of each trained parameter, if the state shows all that the predicates look at."""

    def stand_in(moment: Array | None, dtype: DTypeLike) -> object:
        if moment is None:
            return _UnknownParameter()
        # A moment has its parameter's shape. It has its dtype only if that is 64 bits or wider.
        dtype = moment.dtype if moment.dtype.itemsize > 4 else dtype
        return jax.ShapeDtypeStruct(moment.shape, dtype)

    moments = one_moment_each(state)
    group_of: dict[str, int] = {}
    for dtype in ("float32", "bfloat16", "float16"):
        leaves = {name: stand_in(moment, dtype) for name, moment in moments.items()}
        for name, group in assign(optimizer.groups, leaves, whole=False).items():
            if group_of.setdefault(name, group) != group:
                raise _needs_params("dtype")
    return dict(sorted(group_of.items()))


class _UnknownParameter:
    """What a group's predicate sees of a parameter that has no moment."""

    def __getattr__(self, attribute: str) -> NoReturn:
        raise _needs_params(attribute)


def _needs_params(attribute: str) -> ValueError:
    return ValueError(
        f"A group's predicate looks at `{attribute}`, which this state does not show. "
        "Call state_dict(state, params)."
    )


def restore_rule(optimizer: "RuleOptimizer", saved: SavedState, params: PyTree) -> State:
    """Returns the state with the saved moments and counts. The other parameters are at step 0."""
    rule, encoding = optimizer.rule, optimizer.encoding
    leaves, entries = flatten(params), saved.entries
    if saved.before_edit:
        entries = {name: rule.fill_optional_moments(entry) for name, entry in entries.items()}
    else:
        saved.check(rule)
    if optimizer.layout.schedules and not (saved.has_count or rule.torch_counts_steps):
        raise ValueError(
            f"PyTorch's {rule.title} saves no count, so a schedule would start over. "
            "Give from_state_dict the number of steps taken as count=, or set 'count' in each "
            "saved param group."
        )

    def moment(name: str, slot: str) -> Array:
        if (value := entries[name].get(slot)) is None:
            raise ValueError(
                f"The state of {name!r} has no {slot!r}: it was saved without {rule.slot_option}."
            )
        value = value if isinstance(getattr(value, "dtype", None), np.dtype) else to_host(value)
        if value.dtype in CODE_DTYPES.values():
            raise ValueError(
                f"The saved {slot} of {name!r} is {value.dtype}, so it holds an eight-bit "
                "optimizer's codes. A state dict must hold values, as `tx.state_dict` gives them."
            )
        shape, dtype = jnp.shape(leaves[name]), encoding.value_dtype(jnp.result_type(leaves[name]))
        if value.shape != shape or (value.dtype.kind == "c") != (dtype.kind == "c"):
            hint = " names= may be out of order." if saved.by_position else ""
            raise ValueError(
                f"The saved {slot} of {name!r} is {jnp.result_type(value)}{list(value.shape)}, "
                f"but its parameter calls for {dtype}{list(shape)}.{hint}"
            )
        return to_device(value, sharding_of(leaves[name]), dtype)

    def moments(name: str, slots: Sequence[str]) -> Moments:
        if name not in entries:
            return ()
        return encoding.from_values(tuple(moment(name, slot) for slot in slots))

    state = optimizer.init(params, moments)
    # An entry that has no count of its own is at least past its first step.
    taken = {name: int(entry.get("step", max(saved.count, 1))) for name, entry in entries.items()}
    steps = [taken.get(name, 0) for name in moments_by_name(state)] or [0]
    count = to_device_like(saved.count, state.count)
    return state._replace(count=count, steps=to_device_like(steps, state.steps))
