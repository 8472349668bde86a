"""The step of parameters whose moments lie in the host's memory.

The moments visit the device in waves. Left to itself, XLA would fetch many before it has sent the
first one back, so a barrier holds each wave until the one before it is back on the host.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax import Array, lax

from fnopt._common.transfers import fetched, is_offloaded, returned
from fnopt.optim.backends._leaf import Leaf, Stepped
from fnopt.optim.backends._matrices import owner_count
from fnopt.optim.rules import Moments, Rule


def in_waves(
    rule: Rule, step: Callable[[Mapping[int, Leaf]], Stepped], leaves: Sequence[Leaf]
) -> Stepped:
    """Steps `leaves`, a run of rows at a time, and puts each moment back where it came from.

    If none is offloaded, all are one wave.
    """
    sizes = [sum(m.size * m.dtype.itemsize for m in leaf[2] if is_offloaded(m)) for leaf in leaves]
    # XLA holds a wave twice, as input and as output. Waves of 0.75 times the largest leaf then need
    # no more memory than that leaf does. Muon needs one matrix for each device in a wave.
    share = 0.75 if rule.elementwise else owner_count(jax.typeof(leaves[0][1]).sharding.mesh)
    results: list[Array] = []
    new_moments: list[Moments] = []
    last = 0
    for rows in _waves(sizes, share * max(sizes)):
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
