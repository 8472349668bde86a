"""Links, which say where a tensor's values lie in a parameter, and move values along them.

From PyTorch to JAX, a tensor's axes are put in order, a part of it is taken if it is split,
and that is placed in a joined array of all that is fused and stacked. The parameter is the
joined array, perhaps with some axes split into heads. Nothing is read until a box of the
result is asked for, and then only that box.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape, intersect, slices, whole
from fnopt._common.transfers import to_host


class Link(NamedTuple):
    """One tensor's share in one parameter. A pickle holds these fields, so only add to them."""

    name: str
    """The parameter's."""
    axes: tuple[int, ...]
    """The order in which the parameter has the tensor's axes. `split` and `fuse` count in it."""
    torch_shape: Shape
    jax_shape: Shape
    split: tuple[int, int, int] | None = None
    """An axis, and the start and size of the part that is taken from it."""
    fuse: tuple[int, int, int] | None = None
    """An axis, the tensor's start on it, and its size with all the fused tensors."""
    stack: tuple[tuple[int, int, int], ...] = ()
    """Each new axis of the joined array, in order: the axis, the tensor's position, its size."""

    @property
    def is_plain(self) -> bool:
        """Whether it joins one whole tensor to one whole parameter."""
        return not (self.split or self.fuse or self.stack)

    @property
    def taken(self) -> Chunk:
        """Its part of the tensor, once the axes are in order."""
        offsets, sizes = map(list, whole(in_order(self.torch_shape, self.axes)))
        if self.split:
            axis, offsets[axis], sizes[axis] = self.split
        return Chunk(tuple(offsets), tuple(sizes))

    @property
    def placed(self) -> Chunk:
        """Its part of the joined array."""
        offsets, sizes = map(list, whole(self.taken.sizes))
        if self.fuse:
            axis, offsets[axis], _ = self.fuse
        for axis, position, _ in self.stack:
            offsets.insert(axis, position)
            sizes.insert(axis, 1)
        return Chunk(tuple(offsets), tuple(sizes))

    @property
    def joined_shape(self) -> Shape:
        shape = list(self.taken.sizes)
        if self.fuse:
            axis, _, shape[axis] = self.fuse
        for axis, _, size in self.stack:
            shape.insert(axis, size)
        return tuple(shape)

    @property
    def joined_axes(self) -> tuple[int, ...]:
        """For each axis of the tensor, that of the joined array."""
        new = {axis for axis, _, _ in self.stack}
        old = [axis for axis in range(len(self.axes) + len(new)) if axis not in new]
        return tuple(old[self.axes.index(axis)] for axis in range(len(old)))

    @property
    def jax_axes(self) -> list[tuple[int, ...]]:
        """For each axis of the tensor, those of the parameter."""
        groups = _axis_groups(self.joined_shape, self.jax_shape)
        return [tuple(groups[axis]) for axis in self.joined_axes]

    def boxes(self) -> tuple[Chunk, Chunk]:
        """Its part of the tensor in PyTorch's layout, and its part of the joined array."""
        back = [self.axes.index(axis) for axis in range(len(self.axes))]
        return Chunk(*(in_order(numbers, back) for numbers in self.taken)), self.placed


def from_torch(tensors: Mapping[Link, LazyArray]) -> LazyArray:
    """A parameter, or a slot of its state, made of the value behind each of its links."""
    first = next(iter(tensors))
    parts = [(x.joined_axes, *x.boxes(), tensor) for x, tensor in tensors.items()]

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        for axes, own, placed, tensor in parts:
            if part := _overlap(placed, chunk):
                offsets = (
                    start + part.offsets[axis] - placed.offsets[axis]
                    for start, axis in zip(own.offsets, axes, strict=True)
                )
                box = Chunk(tuple(offsets), in_order(part.sizes, axes))
                tensor.fill(box, _as_tensor(out[slices(part, chunk)], axes))

    joined = LazyArray(first.joined_shape, _common_dtype(tensors), fill)
    return joined if joined.shape == first.jax_shape else _with_heads(joined, first.jax_shape)


def to_torch(params: Mapping[Link, LazyArray]) -> LazyArray:
    """A tensor, or a slot of its state, made of the value behind each of its links."""
    parts = [(x.joined_axes, *x.boxes(), _joined(x, param)) for x, param in params.items()]

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        for axes, own, placed, joined in parts:
            if part := _overlap(own, chunk):
                offsets, sizes = map(list, placed)
                for axis, base, start, size in zip(axes, own.offsets, *part, strict=True):
                    offsets[axis] += start - base
                    sizes[axis] = size
                box = Chunk(tuple(offsets), tuple(sizes))
                joined.fill(box, _as_joined(out[slices(part, chunk)], axes, len(sizes)))

    return LazyArray(next(iter(params)).torch_shape, _common_dtype(params), fill)


def as_lazy(what: str, value: Any, shape: Shape) -> LazyArray:
    """An array of any framework, which must have the shape that the map was made for."""
    if (found := tuple(np.shape(value))) != shape:
        raise ValueError(f"{what} has the shape {found}, but the map was made for {shape}.")
    if isinstance(value, LazyArray):
        return value
    is_torch = hasattr(value, "new_empty")  # It stays on its device until a part is needed.
    source = value if is_torch else to_host(value)

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        out[...] = to_host(source[slices(chunk, whole(shape))])

    return LazyArray(shape, (to_host(value.new_empty(0)) if is_torch else source).dtype, fill)


def in_order(numbers: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(numbers[axis] for axis in axes)


def fits(joined: Shape, wanted: Shape) -> bool:
    """Whether `wanted` is `joined` with some axes split, as Flax splits attention into heads."""
    ours, theirs = ([1, *itertools.accumulate(s, operator.mul)] for s in (joined, wanted))
    return joined == wanted or (
        len(joined) < len(wanted) and ours[-1] == theirs[-1] and set(ours) <= set(theirs)
    )


def _overlap(a: Chunk, b: Chunk) -> Chunk | None:
    part = intersect(a, b)
    return part if all(size > 0 for size in part.sizes) else None


def _as_tensor(joined: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A view of one tensor's part of a joined array, in PyTorch's layout."""
    stacked = [axis for axis in range(joined.ndim) if axis not in axes]
    return joined.transpose(*stacked, *axes)[*[0] * len(stacked), ...]


def _as_joined(tensor: np.ndarray, axes: tuple[int, ...], ndim: int) -> np.ndarray:
    """Reverses `_as_tensor`."""
    stacked = [axis for axis in range(ndim) if axis not in axes]
    return np.moveaxis(tensor[*[None] * len(stacked), ...], range(ndim), [*stacked, *axes])


def _common_dtype(values: Mapping[Link, LazyArray]) -> np.dtype:
    return functools.reduce(jnp.promote_types, {value.dtype for value in values.values()})


def _axis_groups(joined: Shape, shape: Shape) -> list[range]:
    """For each axis of a joined array, the axes that the parameter splits it into."""
    groups, start = [], 0
    for size in joined:
        stop = start + (shape[start : start + 1] == (size,))
        while stop < len(shape) and math.prod(shape[start:stop]) < size:
            stop += 1
        groups.append(range(start, stop))
        start = stop
    return groups


def _with_heads(joined: LazyArray, shape: Shape) -> LazyArray:
    """Splits axes. A box of the result is one or more runs on each axis of `joined`."""
    groups = _axis_groups(joined.shape, shape)

    def runs(chunk: Chunk, group: range) -> Iterator[tuple[int, int, int]]:
        """Each run's start in `joined`, its start within the box, and its length."""
        flat = np.zeros(1, np.int64)
        for axis in group:
            along = chunk.offsets[axis] + np.arange(chunk.sizes[axis])
            flat = np.add.outer(flat * shape[axis], along).ravel()
        edges = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), len(flat)]
        return ((int(flat[i]), i, j - i) for i, j in itertools.pairwise(edges))

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        merged = dense.reshape([math.prod(in_order(chunk.sizes, group)) for group in groups])
        for run in itertools.product(*(runs(chunk, group) for group in groups)):
            starts, positions, sizes = (tuple(axis[i] for axis in run) for i in range(3))
            part = merged[slices(Chunk(positions, sizes), whole(merged.shape))]
            joined.fill(Chunk(starts, sizes), part)
        if dense is not out:
            out[...] = dense

    return LazyArray(shape, joined.dtype, fill)


def _joined(link: Link, param: LazyArray) -> LazyArray:
    """Reverses `_with_heads`, by reading whole heads."""
    shape = link.joined_shape
    if shape == param.shape:
        return param
    groups = _axis_groups(shape, param.shape)

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        offsets, sizes = map(list, whole(param.shape))
        covered = []
        for group, start, size in zip(groups, *chunk, strict=True):
            head = math.prod(in_order(param.shape, group[1:]))
            first, number = start // head, -(-(start + size) // head) - start // head
            if group:
                offsets[group[0]], sizes[group[0]] = first, number
            covered.append((first * head, number * head))
        box = Chunk(*(tuple(axis[i] for axis in covered) for i in range(2)))
        values = param.read(Chunk(tuple(offsets), tuple(sizes))).reshape(box.sizes)
        out[...] = values[slices(chunk, box)]

    return LazyArray(shape, param.dtype, fill)
