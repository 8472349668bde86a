"""The operations of `ParamMap(values=...)`, which change a tensor in PyTorch's layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape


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
class Padding:
    """A `Pad` whose sizes have been worked out."""

    axis: int
    size: int
    padded_size: int

    def to_jax(self, x: LazyArray) -> LazyArray:
        def fill(chunk: Chunk, out: np.ndarray) -> None:
            saved = max(0, min(chunk.sizes[self.axis], self.size - chunk.offsets[self.axis]))
            values, zeros = np.split(out, [saved], self.axis)
            zeros[...] = 0
            if saved:
                x.fill(Chunk(chunk.offsets, values.shape), values)

        return LazyArray(_with(x.shape, self.axis, self.padded_size), x.dtype, fill)

    def to_torch(self, x: LazyArray) -> LazyArray:
        return LazyArray(_with(x.shape, self.axis, self.size), x.dtype, x.fill)


def _arithmetic(function: np.ufunc, x: LazyArray, number: float) -> LazyArray:
    """Computes in float64, so that the result is rounded only once, to the dtype of `out`."""

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        function(x.read(chunk), float(number), out=out, dtype=np.float64, casting="unsafe")

    return LazyArray(x.shape, x.dtype, fill)


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    changed = list(numbers)
    changed[axis] = number
    return tuple(changed)
