"""The step of parameters whose moments lie in the host's memory.

The moments visit the device in waves. Left to itself, XLA would fetch many before it has sent the
first one back, so a barrier holds each wave until the one before it is home again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
from jax import Array, lax

from fnopt._common.transfers import fetched, is_offloaded, returned
from fnopt.optim.backends._leaf import Leaf
from fnopt.optim.backends._matrices import owner_count
from fnopt.optim.rules import Moments, Rule

Stepped: TypeAlias = list[tuple[Array, Moments]]


def in_waves(
    rule: Rule, step: Callable[[Mapping[int, Leaf]], Stepped], leaves: Sequence[Leaf]
) -> Stepped:
    """Steps `leaves`, a run of rows at a time, and puts each moment back where it came from.

    If none is offloaded, all are one wave.
    """
    sizes = [sum(m.size * m.dtype.itemsize for m in leaf[2] if is_offloaded(m)) for leaf in leaves]
    # XLA holds a wave twice, as it comes and as it goes. So this takes no more than the largest
    # leaf does when it is staged. Whole matrices are dealt out, and a wave needs one per device.
    share = 0.75 if rule.elementwise else owner_count(jax.typeof(leaves[0][1]).sharding.mesh)
    results: list[Array] = []
    home: list[Moments] = []
    last = 0
    for rows in _waves(sizes, share * max(sizes)):
        old = [leaves[i][2] for i in rows]
        if results and rule.elementwise:
            # An update must stay free to fuse with the caller's `apply_updates`.
            old, home[last:] = lax.optimization_barrier((old, home[last:]))
        elif results:
            old, home[last:], results[last:] = lax.optimization_barrier(
                (old, home[last:], results[last:])
            )
        last = len(home)
        here = [_staged(*old)] if len(rows) == 1 and sizes[rows[0]] else fetched(old)
        own = {i: (*leaves[i][:2], moments) for i, moments in zip(rows, here, strict=True)}
        arrays, new = zip(*step(own), strict=True)
        results += arrays
        home += returned(list(new), like=old)
    return list(zip(results, home, strict=True))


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
    """Fetches one leaf's moments so that a step can overwrite the first, and needs less room.

    XLA never writes in place over what a transfer delivered, but does over a kernel's result.
    """
    if len(moments) == 1:
        return fetched(moments)
    negated, rest = lax.optimization_barrier((-fetched(moments[0]), moments[1:]))
    return -negated, *fetched(rest)
