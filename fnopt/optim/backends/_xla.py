"""The step as XLA operations, arranged for the platform that will compile it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.transfers import fetched, is_offloaded, returned
from fnopt.optim.backends._leaf import Leaf, Scalars, StepKind, Stepped, on_mesh_of, step_leaf
from fnopt.optim.backends._matrices import owner_count, step_matrices
from fnopt.optim.encoding import compute_dtype
from fnopt.optim.rules import Moments, Muon, Rule

# XLA merges the leaves of a bucket into one GPU kernel, if their operands fit its limit.
_BUCKET_SIZE = 12

Reader: TypeAlias = Callable[
    [int, int], Array
]  # From a column and a position in a bucket to a scalar.


def step(
    kind: StepKind,
    groups: Sequence[int],
    platform: str | None,
    table: Scalars,
    keys: Array,
    leaves: list[Leaf],
) -> Stepped:
    """Steps each parameter by its row of `groups`, `table` and `keys`. Like shapes are adjacent."""
    # The keys travel as two exact halves, so that a leaf's scalars all have one dtype.
    halves = (keys >> 16, keys & 0xFFFF) if kind.stochastic else ()
    columns = [*jax.tree.leaves(table), *(half.astype(table.active.dtype) for half in halves)]
    isolates = platform in ("cuda", "rocm") and any(isinstance(column, Array) for column in columns)
    reader = _isolated(columns) if isolates else lambda rows: lambda col, i: columns[col][rows[i]]

    def step_wave(wave: Mapping[int, Leaf]) -> Stepped:
        rows, size = list(wave), _BUCKET_SIZE if isolates else len(wave)
        scalars = []
        for bucket in (rows[i : i + size] for i in range(0, len(rows), size)):
            read = functools.cache(reader(bucket))
            scalars += _scalars(kind, table, [groups[i] for i in bucket], read)
        by_row = dict(zip(rows, scalars, strict=True))
        if isinstance(kind.rule, Muon):
            return step_matrices(kind, kind.rule, groups, table, by_row, wave)
        return [step_leaf(kind, *by_row[i], *leaf) for i, leaf in wave.items()]

    return _in_waves(kind.rule, step_wave, leaves)


def _isolated(columns: list[Array]) -> Callable[[list[int]], Reader]:
    """Gives each bucket its rows of the traced columns, as an operand that no other shares."""
    traced = [col for col, column in enumerate(columns) if isinstance(column, Array)]
    # XLA gives every bare slice a kernel, but merges slices that feed some arithmetic.
    # So the table is negated before it is cut, and each part is negated back.
    negated = lax.optimization_barrier(-jnp.stack([columns[col] for col in traced], axis=1))

    def reader(rows: list[int]) -> Reader:
        part = lax.optimization_barrier(-negated[rows[0] : rows[-1] + 1])
        return lambda col, i: part[i, traced.index(col)] if col in traced else columns[col][rows[i]]

    return reader


def _scalars(
    kind: StepKind, table: Scalars, groups: Sequence[int], read: Reader
) -> list[tuple[Scalars, Array | None]]:
    """Returns each leaf's scalars and noise key.

    Each read costs compile time, and on a TPU kernels, so what a group shares is read once.
    """
    columns, structure = jax.tree.flatten_with_path(table)
    per_leaf = {*kind.rule.per_parameter, *(["active"] if kind.masked else [])}
    scalars = []
    for i, group in enumerate(groups):
        first_of_group = groups.index(group)
        positions = (i if path[-1].name in per_leaf else first_of_group for path, _ in columns)
        key = None
        if kind.stochastic:
            high, low = (read(len(columns) + half, i).astype(jnp.uint32) for half in (0, 1))
            key = high << 16 | low
        values = [read(col, position) for col, position in enumerate(positions)]
        scalars.append((jax.tree.unflatten(structure, values), key))
    return scalars


def squares(_platform: str | None, factor: Array, grads: list[Array]) -> Array:
    """Returns the sum of |factor * grad|**2 for each gradient."""
    sums = []
    for grad in grads:
        g = grad.astype(compute_dtype(grad.dtype))
        g *= on_mesh_of(g, factor.astype(g.dtype))
        sums.append(jnp.sum((g * g.conj()).real).astype(factor.dtype))
    return jnp.stack([on_mesh_of(sums[0], one) for one in sums])


def _in_waves(
    rule: Rule, step: Callable[[Mapping[int, Leaf]], Stepped], leaves: Sequence[Leaf]
) -> Stepped:
    """Steps `leaves`, a run of rows at a time, and puts each moment back where it came from.

    Offloaded moments visit the device in waves. Left to itself, XLA would fetch many before it has
    sent the first one back, so a barrier holds each wave until the one before it is on the host.
    If none is offloaded, all are one wave.
    """
    sizes = [sum(m.size * m.dtype.itemsize for m in leaf[2] if is_offloaded(m)) for leaf in leaves]
    # XLA holds a wave twice, as input and as output. Waves of 0.75 times the largest leaf then need
    # no more memory than that leaf does. Muon needs one matrix for each device in a wave.
    leaves_per_wave = (
        0.75 if rule.elementwise else owner_count(jax.typeof(leaves[0][1]).sharding.mesh)
    )
    results: list[Array] = []
    new_moments: list[Moments] = []
    last = 0
    for rows in _waves(sizes, leaves_per_wave * max(sizes)):
        old = [leaves[i][2] for i in rows]
        if results and rule.elementwise:
            # An update must stay free to fuse with the caller's `apply_updates`.
            old, new_moments[last:] = lax.optimization_barrier((old, new_moments[last:]))
        elif results:
            old, new_moments[last:], results[last:] = lax.optimization_barrier(
                (old, new_moments[last:], results[last:])
            )
        last = len(new_moments)
        on_device = [_staged(*old)] if len(rows) == 1 and sizes[rows[0]] else fetched(old)
        wave = {i: (*leaves[i][:2], moments) for i, moments in zip(rows, on_device, strict=True)}
        arrays, new = zip(*step(wave), strict=True)
        results += arrays
        new_moments += returned(list(new), like=old)
    return list(zip(results, new_moments, strict=True))


def _waves(sizes: Sequence[int], most: float) -> Iterator[range]:
    """Runs of rows whose sizes add up to `most` at most. A larger one goes alone."""
    start = total = 0
    for i, size in enumerate(sizes):
        if total and total + size > most:
            yield range(start, i)
            start, total = i, 0
        total += size
    yield range(start, len(sizes))


def _staged(moments: Moments) -> Moments:
    """Fetches one leaf's moments so that the step can overwrite the first of them in place.

    XLA never overwrites the result of a transfer, but does that of a kernel, such as a negation.
    """
    if len(moments) == 1:
        return fetched(moments)
    negated, rest = lax.optimization_barrier((-fetched(moments[0]), moments[1:]))
    return -negated, *fetched(rest)
