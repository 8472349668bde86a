"""The step as XLA operations, arranged for the platform that will compile it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from fnopt.optim._leaf import Mode, compute_dtype, step_leaf
from fnopt.optim._rule import Moments

# XLA merges the leaves of a bucket into one GPU kernel, if their operands fit its limit.
_BUCKET_SIZE = 12


class Pack(NamedTuple):
    """Parameters whose moments share buffers: one alone, or several of one shape, stacked."""

    grads: tuple[Array, ...]
    params: tuple[Array, ...]
    moments: Moments


# For each pack: its new parameters or their updates, and its new moments.
Results: TypeAlias = list[tuple[tuple[Array, ...], Moments]]
# For each pack: where its parameters are in the table of coefficients.
Rows: TypeAlias = Sequence[tuple[int, ...]]


def step(
    mode: Mode, rows: Rows, platform: str | None, table: Array, keys: Array, packs: list[Pack]
) -> Results:
    """Steps each parameter by its row of `table`. The packs come sorted by shape."""
    leaves = [
        (row, *leaf)
        for pack_rows, pack in zip(rows, packs, strict=True)
        for row, leaf in zip(pack_rows, _unstack(pack), strict=True)
    ]
    stepped = []
    for start in range(0, len(leaves), _BUCKET_SIZE):
        bucket = leaves[start : start + _BUCKET_SIZE]
        index = jnp.array([row for row, *_ in bucket])
        bucket_table, bucket_keys = table[index], keys[index]
        if platform in ("cuda", "rocm"):
            # Behind the barrier this is an operand of its own, which only the bucket shares.
            bucket_table, bucket_keys = lax.optimization_barrier((bucket_table, bucket_keys))
        for i, (_, *leaf) in enumerate(bucket):
            stepped.append(step_leaf(mode, bucket_table[i], bucket_keys[i], *leaf))
    remaining = iter(stepped)
    return [_stack([next(remaining) for _ in pack.params]) for pack in packs]


def squares(_platform: str | None, factor: Array, grads: list[Array]) -> Array:
    """Returns the sum of |factor * grad|**2 for each gradient."""
    sums = []
    for grad in grads:
        g = grad.astype(compute_dtype(grad.dtype))
        g *= factor.astype(g.dtype)
        sums.append(jnp.sum((g * g.conj()).real).astype(factor.dtype))
    return jnp.stack(sums)


def _unstack(pack: Pack) -> list[tuple[Array, Array, Moments]]:
    moments = [pack.moments] if len(pack.params) == 1 else zip(*pack.moments, strict=True)
    return list(zip(pack.grads, pack.params, moments, strict=True))


def _stack(leaves: list[tuple[Array, Moments]]) -> tuple[tuple[Array, ...], Moments]:
    results, moments = zip(*leaves, strict=True)
    stacked = moments[0] if len(leaves) == 1 else map(jnp.stack, zip(*moments, strict=True))
    return results, tuple(stacked)
