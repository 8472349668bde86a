"""What a checkpoint says about each of its leaves."""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from fnopt._common.errors import raise_all
from fnopt._common.paths import LeafPath, is_empty
from fnopt._common.tables import Table, Tabular
from fnopt._common.tiling import Chunk, Shape, coverage_faults


@dataclasses.dataclass(frozen=True, slots=True)
class ArrayMetadata:
    """An array, and the chunks in which it is saved.

    Attributes:
        shape: The shape of the whole array.
        dtype: The type of its elements.
        chunks: Boxes that cover the array once.
        path: Where it sits in the tree, as `(container, key)` pairs.
        prng: For PRNG keys, their implementation. The shape and dtype are then
            those of `jax.random.key_data`.
        elements: For a vector with one element per leaf, such as an optimizer's
            `steps`, the names of those leaves.
        same_as: The name whose bytes it shares, if one array has two names.
        weak_type: Whether JAX held it as weakly typed, like `jnp.asarray(0.5)`.
        encoding: `"adam8"` for a moment of an optimizer with `state_dtype="int8"`,
            whose elements are codes and not values.
        from_torch: Whether it was a tensor in the state of an object, such as a scheduler.
    """

    shape: Shape
    dtype: Any
    chunks: Sequence[Chunk]
    _: dataclasses.KW_ONLY
    path: LeafPath = dataclasses.field(default=(), repr=False)
    prng: str | None = None
    elements: tuple[str, ...] | None = None
    same_as: str | None = None
    weak_type: bool = False
    encoding: str | None = None
    from_torch: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the whole array in memory."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True, slots=True)
class ValueMetadata:
    """A Python value, which is kept in the manifest itself."""

    value: Any
    path: LeafPath = dataclasses.field(default=(), repr=False)


Entry: TypeAlias = ArrayMetadata | ValueMetadata


class Metadata(Mapping[str, Entry], Tabular):
    """A read-only mapping from name to entry, which a notebook shows as a table."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _tables(self) -> list[Table]:
        sizes = {n: (f"{len(a.chunks):,}", f"{a.nbytes:,}") for n, a in arrays_of(self).items()}
        rows = [(name, summary(entry), *sizes.get(name, ("", ""))) for name, entry in self.items()]
        return [Table("Checkpoint entries", ("name", "content", "chunks", "bytes"), rows)]


def arrays_of(entries: Mapping[str, Entry]) -> dict[str, ArrayMetadata]:
    """Leaves out the Python values."""
    return {name: entry for name, entry in entries.items() if isinstance(entry, ArrayMetadata)}


def validate(metadata: Mapping[str, Entry]) -> None:
    """Checks that each array's chunks stay in bounds, never overlap and leave no gap.

    Raises:
        ValueError: With the faults of every array.

    Example:
        >>> from fnopt.checkpoint import ArrayMetadata, Chunk
        >>> validate({"w": ArrayMetadata((8,), "float32", [Chunk((0,), (6,))])})
        Traceback (most recent call last):
        ValueError: 'w' has a gap: no chunk covers [6:8].
    """
    faults = {n: coverage_faults(tuple(a.shape), a.chunks) for n, a in arrays_of(metadata).items()}
    raise_all([f"{name!r} {fault}." for name in faults for fault in faults[name]])


def comparison_key(entry: Entry) -> tuple[Any, ...]:
    """What entries are compared by, whatever their chunks. NaN equals NaN, and 1 is not True."""
    if isinstance(entry, ArrayMetadata):
        return entry.shape, entry.dtype, entry.prng
    value = entry.value
    return type(value), repr(value) if isinstance(value, float | complex) else value


def is_empty_entry(entry: Entry) -> bool:
    """Whether an entry only keeps the tree's structure: `None`, or an empty container."""
    return isinstance(entry, ValueMetadata) and is_empty(entry.value)


def summary(entry: Entry) -> str:
    """A few words on an entry, such as `float32[8, 4]`."""
    if isinstance(entry, ArrayMetadata):
        text = f"{entry.dtype}{list(entry.shape)}"
        if entry.encoding:
            return f"{text} of {entry.encoding} codes"
        return f"{text} of {entry.prng} keys" if entry.prng else text
    if isinstance(entry.value, int) and entry.value.bit_length() > 256:
        # Python refuses to print the longest integers.
        return f"an int of {entry.value.bit_length()} bits"
    return reprlib.repr(entry.value)


@functools.cache
def is_storable(dtype: np.dtype) -> bool:
    """Whether arrays of `dtype` can be stored."""
    # Long doubles differ between machines, and NumPy counts a timedelta as an integer.
    if dtype.type in (np.longdouble, np.clongdouble, np.timedelta64):
        return False
    return dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)
