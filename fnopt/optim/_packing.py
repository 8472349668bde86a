"""Stacks the moments of small parameters, since JAX's cost per buffer exceeds their arithmetic."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from fnopt.optim._kernel import LEAVES_PER_CALL
from fnopt.optim._rule import Moments
from fnopt.optim._state import Progress

_SMALL = 1 << 16


def pack(progress: Progress, params: Mapping[str, Any]) -> Progress:
    """Stacks the moments of alike small parameters on one CPU device, where the kernel runs."""
    alike = defaultdict(list)
    packed: dict[tuple[str, ...], Moments] = {}
    for (name,), moments in progress.moments.items():
        param = params[name]
        if param.size <= _SMALL and [d.platform for d in param.sharding.device_set] == ["cpu"]:
            alike[param.shape, param.dtype, len(moments)].append(name)
        else:
            packed[name,] = moments
    for names in alike.values():
        for start in range(0, len(names), LEAVES_PER_CALL):
            members = tuple(names[start : start + LEAVES_PER_CALL])
            kinds = zip(*(progress.moments[name,] for name in members), strict=True)
            packed[members] = tuple(jnp.stack(k) if len(members) > 1 else k[0] for k in kinds)
    return progress._replace(moments=packed)


def unpack(progress: Progress) -> Progress:
    """Gives each parameter moments of its own again."""
    unpacked: dict[tuple[str, ...], Moments] = {}
    for members, moments in progress.moments.items():
        each = zip(*moments, strict=True) if len(members) > 1 else [moments]
        unpacked.update({(name,): own for name, own in zip(members, each, strict=True)})
    return progress._replace(moments=unpacked)
