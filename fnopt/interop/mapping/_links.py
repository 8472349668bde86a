"""Pairs PyTorch's tensors with JAX's parameters, by name and by layout."""

import itertools
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.names import listing
from fnopt._common.patterns import matches
from fnopt._common.tiling import Shape
from fnopt._common.transfers import to_host

Layout: TypeAlias = Literal["same", "linear", "conv"] | Sequence[int]

# What DDP, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_FLAX_WEIGHTS = ("kernel", "embedding", "scale")


class Link(NamedTuple):
    """The parameter behind one tensor, and the order in which it has the tensor's axes."""

    name: str
    axes: tuple[int, ...]
    torch_shape: Shape
    jax_shape: Shape

    def from_torch(self, what: str, value: Any) -> np.ndarray:
        """A weight or a moment in JAX's layout."""
        return _checked(what, value, self.torch_shape).transpose(self.axes).reshape(self.jax_shape)

    def to_torch(self, what: str, value: Any) -> np.ndarray:
        """A copy in PyTorch's layout, which outlives a donation of `value`."""
        moved = _checked(what, value, self.jax_shape).reshape(_take(self.torch_shape, self.axes))
        return moved.transpose([self.axes.index(axis) for axis in range(moved.ndim)]).copy()


def bare(name: str) -> str:
    """A name without what PyTorch's wrappers add to it."""
    return _WRAPPERS.sub("", name)


def renamed(names: Collection[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Applies each rule in turn to each name. A `*` in the new name repeats one in the old."""
    result = {name: name for name in names}
    for old, new in rules.items():
        if new.count("*") > old.count("*"):
            raise ValueError(f"In rename=, {new!r} has more stars than {old!r}.")
        pattern = re.compile("(.*?)".join(map(re.escape, old.split("*"))))
        hits = {name: hit for name, now in result.items() if (hit := pattern.fullmatch(now))}
        if not hits:
            raise ValueError(f"In rename=, {old!r} matches none of {listing(result.values())}.")
        for name, hit in hits.items():
            first, *rest = new.split("*")
            result[name] = first + "".join(map(operator.add, hit.groups(), rest))
    return result


def counterpart(name: str, params: Collection[str]) -> str | None:
    """The parameter with this name, or else the one that is Flax's word for this `weight`."""
    if name in params:
        return name
    if _last(name) != "weight":
        return None
    found = [n for word in _FLAX_WEIGHTS if (n := name.removesuffix("weight") + word) in params]
    if len(found) > 1:
        raise ValueError(f"{name!r} could be any of {listing(found)}. Choose with rename=.")
    return found[0] if found else None


def link(
    tensor: str, shape: Shape, name: str, wanted: Shape, layouts: Mapping[str, Layout]
) -> Link:
    """Links a tensor to its parameter, in the first layout whose pattern matches the tensor."""
    layout = next((x for pattern, x in layouts.items() if matches(pattern, tensor, None)), None)
    # Shapes cannot settle this: a square matrix fits either way.
    if layout is None and len(shape) > 1 and _last(name) not in (_last(tensor), "embedding"):
        raise ValueError(
            f"{tensor!r} {shape} becomes {name!r} {wanted}, and layouts= does not say how: "
            "'linear' for nn.Linear, 'conv' for nn.Conv2d, 'same' for GPT-2's Conv1D."
        )
    axes = _axes(tensor, "same" if layout is None else layout, len(shape))
    if not _splits(_take(shape, axes), wanted):
        raise ValueError(
            f"{tensor!r} {shape} with its axes in the order {axes} does not fit {name!r} {wanted}."
        )
    return Link(name, axes, shape, wanted)


def _axes(tensor: str, layout: Layout, ndim: int) -> tuple[int, ...]:
    named = {"same": range(ndim), "linear": (1, 0), "conv": (*range(2, ndim), 1, 0)}
    axes = tuple(named.get(layout, ()) if isinstance(layout, str) else layout)
    if sorted(axes) != list(range(ndim)):
        raise ValueError(
            f"The layout {layout!r} does not suit {tensor!r}, which has {ndim} axes. "
            f"A layout is {listing(named)} or an order of the axes."
        )
    return axes


def _splits(shape: Shape, wanted: Shape) -> bool:
    """Whether `wanted` is `shape` with some axes split, as Flax splits attention into heads."""
    ours, theirs = ([1, *itertools.accumulate(s, operator.mul)] for s in (shape, wanted))
    return shape == wanted or (
        len(shape) < len(wanted) and ours[-1] == theirs[-1] and set(ours) <= set(theirs)
    )


def _checked(what: str, value: Any, shape: Shape) -> np.ndarray:
    if (array := to_host(value)).shape != shape:
        raise ValueError(f"{what} has the shape {array.shape}, but the map was made for {shape}.")
    return array


def _take(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _last(name: str) -> str:
    return name.rpartition(".")[2]
