"""Finds the weight behind each of an optimizer's integer ids, and never guesses."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from fnopt._common.names import listing
from fnopt._common.tiling import Shape
from fnopt.interop.mapping import bare
from fnopt.interop.runs._saved import SavedRun, StateDict
from fnopt.optim.state_dict import names_by_key

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]]
# For each group, the shape of each id's state. `None` where it has no state.
Shapes: TypeAlias = list[list[Shape | None]]

_REMEDY = (
    "Pass model=, the torch module with `requires_grad` as in the run (the meta device will do), "
    "or names=, in the order in which the optimizer got the parameters."
)
# What PEFT has in a parameter's name, and leaves out of its file.
_ADAPTER = re.compile(r"(?<=lora_magnitude_vector)\.\w+\.weight$|(\.modules_to_save)?\.default\b")
_STATISTICS = ("running_mean", "running_var")
_MOST_ASSIGNMENTS_TRIED = 10**6


def names_of(run: SavedRun, names: Names | None, model: Any) -> tuple[list[list[str]], str]:
    """Each group's parameters as `run.weights` has them, and where that order comes from."""
    groups = [group for saved in run.optimizers for group in saved["param_groups"]]
    shapes = [
        [_shape(saved["state"].get(key, {})) for key in group["params"]]
        for saved in run.optimizers
        for group in saved["param_groups"]
    ]
    named = [group.get("param_names", group["params"]) for group in groups]
    if all(isinstance(name, str) for group in named for name in group):
        try:
            return _checked(run, named, shapes, _spellings(run, model), ""), "param_names"
        except ValueError:  # They may be those within a submodule.
            if names is None and model is None:
                raise
    if names is not None:
        given, hint = _by_group(names, groups), " names= may be out of order."
        return _checked(run, given, shapes, _spellings(run, model), hint), "names="
    source = "the model of config.json" if model is None else "model="
    model = run.build_model() if model is None else model
    if isinstance(model, str):
        raise ValueError(f"The optimizer only numbers its parameters, and {model} {_REMEDY}")
    if model is None:
        source = "state_dict, if each group keeps the model's order"
    found, spelled = _from_order(run, model, shapes), _spellings(run, model)
    return _checked(run, found, shapes, spelled, f" {_REMEDY}"), source


def _shape(entry: StateDict) -> Shape | None:
    return next((shape for x in entry.values() if (shape := tuple(np.shape(x)))), None)


def _by_group(names: Names, groups: list[StateDict]) -> list[list[str]]:
    sizes = [len(group["params"]) for group in groups]
    flat = [name for item in names for name in ([item] if isinstance(item, str) else item)]
    nested = [len(item) for item in names if not isinstance(item, str)]
    if isinstance(names, str | Mapping) or not all(isinstance(name, str) for name in flat):
        raise TypeError("names= takes a list of names, or one such list for each group.")
    if nested and list(filter(None, nested)) != list(filter(None, sizes)):
        raise ValueError(f"names= has groups of {nested} names, but the optimizer's have {sizes}.")
    ids = iter(range(sum(sizes)))
    numbered = [{"params": [next(ids) for _ in range(size)]} for size in sizes]
    name_of = names_by_key({"state": {}, "param_groups": numbered}, flat)
    return [[name_of[key] for key in group["params"]] for group in numbered]


def _from_order(run: SavedRun, model: Any, shapes: Shapes) -> list[list[str]]:
    """The framework's own groups if they fit, or else the one way that keeps the model's order."""
    if model is None:
        ties = run.ties()
        order = {
            name: x.shape
            for name, x in run.weights.items()
            if name not in ties and not name.endswith(_STATISTICS)
            if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)
        }
    else:
        params = dict(model.named_parameters())
        order = {name: tuple(x.shape) for name, x in params.items()}
        grouped = run.grouped(model)
        if grouped and list(map(len, grouped)) == list(map(len, shapes)):
            pairs = zip(_flat(grouped), _flat(shapes), strict=True)
            if all(shape in (None, order[name]) for name, shape in pairs):
                return grouped
        if sum(x.requires_grad for x in params.values()) >= sum(map(len, shapes)):
            order = {name: shape for name, shape in order.items() if params[name].requires_grad}
    found = _assignments(order, shapes)
    if len(found) != 1:
        how = "in more than one way" if found else "in no way"
        raise ValueError(
            f"The optimizer only numbers its parameters, and they fit the model's {how}. {_REMEDY}"
        )
    return found[0]


def _assignments(order: Mapping[str, Shape], shapes: Shapes) -> list[list[list[str]]]:
    """Up to two ways to deal the names out to the groups in order, leaving out any.

    A way is a chain of (earlier way, name, group), kept under how far it has filled each group.
    """
    sizes, tried = tuple(map(len, shapes)), 0
    ways: dict[tuple[int, ...], list[Any]] = {(0,) * len(sizes): [None]}
    for left, (name, shape) in zip(range(len(order) - 1, -1, -1), order.items(), strict=True):
        after = {at: list(own) for at, own in ways.items() if sum(sizes) - sum(at) <= left}
        for at, own in ways.items():
            for i, group in enumerate(shapes):
                if at[i] < sizes[i] and group[at[i]] in (None, shape):
                    further = after.setdefault((*at[:i], at[i] + 1, *at[i + 1 :]), [])
                    further += [(way, name, i) for way in own][: 2 - len(further)]
        ways, tried = after, tried + len(after) * len(sizes)
        if tried > _MOST_ASSIGNMENTS_TRIED:
            raise ValueError(f"The optimizer only numbers its parameters. {_REMEDY}")

    def unrolled(way: Any) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in shapes]
        while way:
            way, name, i = way
            groups[i].insert(0, name)
        return groups

    return list(map(unrolled, ways.get(sizes, [])))


def _spellings(run: SavedRun, model: Any) -> dict[str, str]:
    """For each name that a weight may go by, the first that it has in the files."""
    ties = run.ties()
    spelled = {bare(name): ties.get(name, name) for name in run.weights}
    if model is not None:  # A safetensors file has one name of a tied weight, and it may be either.
        named = [(bare(n), id(x)) for n, x in model.named_parameters(remove_duplicate=False)]
        saved = {identity: spelled[name] for name, identity in named if name in spelled}
        spelled = {name: saved[identity] for name, identity in named if identity in saved} | spelled
    return spelled


def _checked(
    run: SavedRun, groups: list[list[str]], shapes: Shapes, spelled: Mapping[str, str], hint: str
) -> list[list[str]]:
    found = {
        name: spelled.get(bare(name)) or spelled.get(_ADAPTER.sub("", bare(name)), "")
        for name in _flat(groups)
    }
    if unknown := [name for name, own in found.items() if not own]:
        raise ValueError(
            f"The optimizer has {listing(unknown, 5)}, which the weights lack. They are "
            f"{listing(run.weights, 5)}. Pass names= as the weights are named."
        )
    for name, shape in zip(_flat(groups), _flat(shapes), strict=True):
        if shape not in (None, own := np.shape(run.weights[found[name]])):
            raise ValueError(
                f"{name!r} is {own}, and would get a state of the shape {shape}.{hint}"
            )
    return [[found[name] for name in group] for group in groups]


def _flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]
