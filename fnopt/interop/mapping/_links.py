"""A link is the sequence of operations that turns a PyTorch tensor into (part of) a parameter.

Each operation has an inverse, and maps one lazy array to another. So nothing is read until a
chunk of the result is asked for, and then only the values in that chunk are. The operations of
`ParamMap(values=...)` come first, here and in a link.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnopt._common.lazy import LazyArray, checks_of
from fnopt._common.tiling import Chunk, Shape, slices, whole
from fnopt._common.transfers import to_host

Key = TypeVar("Key")


class Operation(Protocol):
    def to_jax(self, x: LazyArray) -> LazyArray: ...
    def to_torch(self, x: LazyArray) -> LazyArray: ...


@dataclass(frozen=True)
class Offset:
    """Adds `value` on the way to JAX. Gemma, for one, stores each norm's scale minus 1.

    The moments stay as they are. They are refused if the tensor has weight decay, which would
    pull it towards another value in JAX.
    """

    value: float

    def to_jax(self, x: LazyArray) -> LazyArray:
        return _arithmetic(np.add, x, self.value)

    def to_torch(self, x: LazyArray) -> LazyArray:
        return _arithmetic(np.subtract, x, self.value)


@dataclass(frozen=True)
class Scale:
    """Multiplies by `factor` on the way to JAX.

    The optimizer's state is always refused, since a step would have another size in JAX.
    """

    factor: float

    def __post_init__(self) -> None:
        if not self.factor or not np.isfinite(self.factor):
            raise ValueError(f"Scale needs a factor that it can divide by, not {self.factor!r}.")

    def to_jax(self, x: LazyArray) -> LazyArray:
        return _arithmetic(np.multiply, x, self.factor)

    def to_torch(self, x: LazyArray) -> LazyArray:
        return _arithmetic(np.divide, x, self.factor)


@dataclass(frozen=True)
class Reorder:
    """Takes `indices` along `axis`, block by block if the axis is longer. So do the moments.

    For example, `Reorder([0, 2, 1, 3])` interleaves the rotary halves in each head of size 4.
    """

    indices: Sequence[int]
    axis: int = 0

    def __post_init__(self) -> None:
        indices = np.ravel(self.indices).tolist()
        if not indices or sorted(indices) != list(range(len(indices))):
            raise ValueError(f"Reorder needs each index from 0 up exactly once, not {indices}.")
        object.__setattr__(self, "indices", tuple(map(int, indices)))

    def to_jax(self, x: LazyArray) -> LazyArray:
        block, axis = len(self.indices), self.axis
        if x.shape[axis] % block:
            raise ValueError(f"Reorder's {block} indices do not divide {x.shape} on axis {axis}.")

        def fill(chunk: Chunk, out: np.ndarray) -> None:
            blocks, places = np.divmod(chunk.offsets[axis] + np.arange(chunk.sizes[axis]), block)
            wanted = blocks * block + np.take(self.indices, places)
            start, size = int(wanted.min()), int(np.ptp(wanted)) + 1
            span = Chunk(_with(chunk.offsets, axis, start), _with(chunk.sizes, axis, size))
            out[...] = x.read(span).take(wanted - start, axis)

        return LazyArray(x.shape, x.dtype, fill)

    def to_torch(self, x: LazyArray) -> LazyArray:
        return Reorder(np.argsort(self.indices).tolist(), self.axis).to_jax(x)


@dataclass(frozen=True)
class Pad:
    """Appends zeros along `axis`, up to the parameter's size. The moments get zeros too.

    The way back drops them. Muon's state is refused, since its step depends on the shape.
    """

    axis: int = 0


@dataclass(frozen=True)
class Transpose:
    """Puts a tensor's axes in the parameter's order."""

    axes: tuple[int, ...]

    def to_jax(self, x: LazyArray) -> LazyArray:
        back = np.argsort(self.axes).tolist()

        def fill(chunk: Chunk, out: np.ndarray) -> None:
            x.fill(Chunk(pick(chunk.offsets, back), pick(chunk.sizes, back)), out.transpose(back))

        return LazyArray(pick(x.shape, self.axes), x.dtype, fill)

    def to_torch(self, x: LazyArray) -> LazyArray:
        return Transpose(tuple(np.argsort(self.axes).tolist())).to_jax(x)


@dataclass(frozen=True)
class _Range:
    """`size` positions from `start`, on an axis that has `total`."""

    axis: int
    start: int
    size: int
    total: int

    def take(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            offsets = _with(chunk.offsets, self.axis, chunk.offsets[self.axis] + self.start)
            x.fill(Chunk(offsets, chunk.sizes), out)

        return LazyArray(_with(x.shape, self.axis, self.size), x.dtype, fill)

    def put(self, x: LazyArray) -> LazyArray:
        """The result fills only this range, and leaves the rest to other links."""
        fill = functools.partial(x.fill_overlap, _with((0,) * x.ndim, self.axis, self.start))
        return LazyArray(_with(x.shape, self.axis, self.total), x.dtype, fill)


class Split(_Range):
    """Takes one part of a tensor that several parameters share."""

    to_jax, to_torch = _Range.take, _Range.put


class Fuse(_Range):
    """Places a tensor beside those that it is fused with."""

    to_jax, to_torch = _Range.put, _Range.take


class Padding(_Range):
    """A `Pad` whose sizes have been worked out."""

    to_torch = _Range.take

    def to_jax(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            out[...] = 0
            self.put(x).fill(chunk, out)

        return replace(self.put(x), fill=fill)


@dataclass(frozen=True)
class Stack:
    """Places a tensor at `index` of a new axis that has `total` positions."""

    axis: int
    index: int
    total: int

    def to_jax(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            if 0 <= (index := self.index - chunk.offsets[self.axis]) < chunk.sizes[self.axis]:
                row = np.moveaxis(out, self.axis, 0)[index, ...]
                x.fill(Chunk(self._without(chunk.offsets), row.shape), row)

        return LazyArray(self._inserted(x.shape, self.total), x.dtype, fill)

    def to_torch(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            row = np.expand_dims(out, self.axis)
            x.fill(Chunk(self._inserted(chunk.offsets, self.index), row.shape), row)

        return LazyArray(self._without(x.shape), x.dtype, fill)

    def _inserted(self, numbers: Shape, number: int) -> Shape:
        return (*numbers[: self.axis], number, *numbers[self.axis :])

    def _without(self, numbers: Shape) -> Shape:
        return numbers[: self.axis] + numbers[self.axis + 1 :]


@dataclass(frozen=True)
class Reshape:
    """Divides some axes into several, as Flax does for attention heads."""

    merged: Shape
    divided: Shape

    @functools.cached_property
    def groups(self) -> list[range]:
        """For each axis of the merged shape, the axes that it is divided into."""
        groups, start = [], 0
        for size in self.merged:
            # An axis that is not divided takes its own place, even if its size is 1.
            stop = start + 1 if self.divided[start : start + 1] == (size,) else start
            while stop < len(self.divided) and math.prod(self.divided[start:stop]) < size:
                stop += 1
            groups.append(range(start, stop))
            start = stop
        return groups

    def to_jax(self, x: LazyArray) -> LazyArray:
        def runs(chunk: Chunk, group: range) -> Iterator[tuple[int, int, int]]:
            """Yields each run of adjacent indices: its start in `x` and in the chunk, its size."""
            flat = np.zeros(1, np.int64)
            for axis in group:
                along = chunk.offsets[axis] + np.arange(chunk.sizes[axis])
                flat = np.add.outer(flat * self.divided[axis], along).ravel()
            edges = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), len(flat)]
            return ((int(flat[i]), i, j - i) for i, j in itertools.pairwise(edges))

        def fill(chunk: Chunk, out: np.ndarray) -> None:
            dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
            merged = dense.reshape([math.prod(pick(chunk.sizes, group)) for group in self.groups])
            for run in itertools.product(*(runs(chunk, group) for group in self.groups)):
                starts, positions, sizes = (tuple(axis[i] for axis in run) for i in range(3))
                view = merged[slices(Chunk(positions, sizes), whole(merged.shape))]
                x.fill(Chunk(starts, sizes), view)
            if dense is not out:
                out[...] = dense

        return LazyArray(self.divided, x.dtype, fill)

    def to_torch(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            """Reads the whole heads that the chunk touches."""
            offsets, sizes = map(list, whole(self.divided))
            covered = []
            for group, start, size in zip(self.groups, *chunk, strict=True):
                head = math.prod(pick(self.divided, group[1:]))
                first, end = start // head, -(-(start + size) // head)
                if group:
                    offsets[group[0]], sizes[group[0]] = first, end - first
                covered.append((first * head, (end - first) * head))
            heads = Chunk(*(tuple(axis[i] for axis in covered) for i in range(2)))
            values = x.read(Chunk(tuple(offsets), tuple(sizes))).reshape(heads.sizes)
            out[...] = values[slices(chunk, heads)]

        return LazyArray(self.merged, x.dtype, fill)


class Link(NamedTuple):
    """How a tensor of `torch_shape` reaches the parameter `param`, which has `jax_shape`."""

    param: str
    torch_shape: Shape
    jax_shape: Shape
    operations: tuple[Operation, ...]

    def then(self, *operations: Operation) -> "Link":
        return self._replace(operations=self.operations + operations)

    def shape(self) -> Shape:
        """Returns the shape that the operations so far lead to."""
        never_read = LazyArray(self.torch_shape, np.dtype(np.float32), lambda *_: None)
        return _apply(never_read, self.operations, "to_jax").shape

    def to_torch(self, param: LazyArray) -> LazyArray:
        """Returns the tensor's part of `param`. It must be the tensor's only link."""
        return _combine([(param, self.operations[::-1])], "to_torch")

    def __str__(self) -> str:
        source, target, notes = [":"] * len(self.torch_shape), [":"] * len(self.torch_shape), ""
        for step in self.operations:
            match step:
                case Transpose(axes):
                    notes += f", axes {axes}"
                case Split(axis, start, size):
                    source[axes[axis]] = f"{start}:{start + size}"
                case Fuse(axis, start, size):
                    target[axis] = f"{start}:{start + size}"
                case Stack(axis, index):
                    target.insert(axis, str(index))
                case Reshape():
                    notes += f", reshaped to {self.jax_shape}"
                case Reorder(indices, axis):
                    notes += f", reordered in blocks of {len(indices)} on axis {axis}"
                case Padding(axis, total=total):
                    notes += f", padded to {total} on axis {axis}"
                case Offset() | Scale():
                    notes += f", {step}"
        old, new = (f"[{', '.join(x)}]" if set(x) - {":"} else "" for x in (source, target))
        return f"{old} -> {self.param!r}{new}{notes}"


def pickled(link: Link) -> tuple:
    """Returns a link as plain data."""
    steps: Any = link.operations
    return *link[:3], [(type(step).__name__, *astuple(step)) for step in steps]


def unpickled(param: str, *fields: Any) -> Link:
    """Reverses `pickled`, and reads the links that version 0.1.0 stored."""
    if isinstance(fields[2], list):
        return Link(param, fields[0], fields[1], tuple(globals()[n](*x) for n, *x in fields[2]))
    axes, torch_shape, jax_shape, split, fuse, stack = (fields + ((),) * 3)[:6]
    shape, steps = pick(torch_shape, axes), list[Operation]([Transpose(axes)])
    steps += [Split(split[0], split[1], split[2], shape[split[0]])] if split else []
    steps += [Fuse(fuse[0], fuse[1], shape[fuse[0]], fuse[2])] if fuse else []
    link = Link(param, torch_shape, jax_shape, (*steps, *itertools.starmap(Stack, stack)))
    return link if link.shape() == jax_shape else link.then(Reshape(link.shape(), jax_shape))


def by_param(links: Mapping[Key, tuple[Link, ...]]) -> dict[str, dict[Link, Key]]:
    """Returns the links that lead to each parameter, each with the first tensor that has it."""
    found: dict[str, dict[Link, Key]] = {}
    for tensor, tensor_links in links.items():
        for link in tensor_links:
            found.setdefault(link.param, {}).setdefault(link, tensor)
    return found


def build_param(tensors: Mapping[Link, LazyArray]) -> LazyArray:
    """Returns a parameter, or one of its moments, given the tensor behind each of its links."""
    return _combine([(x, link.operations) for link, x in tensors.items()], "to_jax")


def build_tensors(
    params: Mapping[str, Any],
    links: Mapping[Key, tuple[Link, ...]],
    prefix: str = "",
    dtype: DTypeLike | None = None,
) -> dict[Key, Any]:
    """Returns NumPy copies in PyTorch's layouts, or lazy arrays where `params` are lazy."""

    @functools.lru_cache(max(map(len, links.values()), default=1))
    def on_host(name: str, shape: Shape) -> LazyArray:
        return as_lazy(f"{prefix}{name!r}", params[name], shape)

    tensors = {}
    # Sorting brings a stack to the host once for all its layers, and in the same order on every
    # process, which matters because they gather it together.
    for parts in sorted(dict.fromkeys(links.values()), key=lambda parts: parts[0].param):
        sources = [(on_host(link.param, link.jax_shape), link.operations[::-1]) for link in parts]
        tensor = _combine(sources, "to_torch")
        if dtype is not None and jnp.issubdtype(tensor.dtype, jnp.floating):
            tensor = _rounded(parts[0].param, tensor, np.dtype(dtype))
        is_lazy = isinstance(params[parts[0].param], LazyArray)
        tensors[parts] = tensor if is_lazy else np.asarray(tensor)
    return {key: tensors[parts] for key, parts in links.items()}


def as_lazy(what: str, value: Any, shape: Shape) -> LazyArray:
    """Wraps an array of any framework, which must have the shape that the map was made for."""
    if (found := tuple(np.shape(value))) != shape:
        raise ValueError(f"{what} has the shape {found}, but the map was made for {shape}.")
    if isinstance(value, LazyArray):
        return value
    is_torch = hasattr(value, "new_empty")  # It stays on its device until a part is needed.
    source = value if is_torch else to_host(value)

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        out[...] = to_host(source[slices(chunk, whole(shape))])

    return LazyArray(shape, (to_host(value.new_empty(0)) if is_torch else source).dtype, fill)


def pick(numbers: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(numbers[axis] for axis in axes)


def _arithmetic(function: np.ufunc, x: LazyArray, number: float) -> LazyArray:
    """Computes in float64, so that the result is rounded only once, to the dtype of `out`."""

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        function(x.read(chunk), float(number), out=out, dtype=np.float64, casting="unsafe")

    return LazyArray(x.shape, x.dtype, fill)


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    changed = list(numbers)
    changed[axis] = number
    return tuple(changed)


def _rounded(name: str, x: LazyArray, dtype: np.dtype) -> LazyArray:
    def fill(chunk: Chunk, out: np.ndarray) -> None:
        wide = replace(x, dtype=np.dtype(jnp.promote_types(x.dtype, dtype))).read(chunk)
        with np.errstate(all="ignore"):
            out[...] = wide
        if np.count_nonzero(np.isfinite(out)) < np.count_nonzero(np.isfinite(wide)):
            raise ValueError(f"{name!r} has values that are too large for {dtype}.")

    return LazyArray(x.shape, dtype, fill)


def _combine(sources: Sequence[tuple[LazyArray, Sequence[Operation]]], method: str) -> LazyArray:
    """Takes each source through its operations, and overlays the regions that the results fill.

    The operations that all sources end with run once, after the regions have come together.
    """
    columns = zip(*(reversed(operations) for _, operations in sources), strict=False)
    shared = [ops[0] for ops in itertools.takewhile(lambda ops: len(set(ops)) == 1, columns)]
    parts = [_apply(x, ops[: len(ops) - len(shared)], method) for x, ops in sources]

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        for part in parts:
            part.fill(chunk, out)

    dtype = functools.reduce(jnp.promote_types, {part.dtype for part in parts})
    result = _apply(LazyArray(parts[0].shape, dtype, fill), shared[::-1], method)
    return replace(result, checks=checks_of(x for x, _ in sources))


def _apply(x: LazyArray, operations: Sequence[Operation], method: str) -> LazyArray:
    for operation in operations:
        x = getattr(operation, method)(x)
    return x
