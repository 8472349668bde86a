"""Moves existing arrays onto a mesh."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from fnopt._common.names import PyTree, listing
from fnopt._common.transfers import to_device, to_host
from fnopt.sharding import _model
from fnopt.sharding._plan import Plan, require_plan

# A broadcast passes through every device, which must not have to hold a whole parameter.
_BROADCAST_BYTES = 1 << 24


def fully_shard(params: PyTree, plan: Plan, *, sync: bool = False) -> PyTree:
    """Returns a copy of `params` on the plan's mesh, with the same structure and classes.

    Args:
        params: Host or device arrays. With several processes, each has all of them.
        plan: The plan that was made for this tree.
        sync: Give every process the arrays of process 0, parameters and buffers
            alike. Without it, each process supplies its shards from its own values.
    """
    arrays = _model.arrays(params)
    sync = sync and jax.process_count() > 1
    if sync:
        _check_same_on_all_processes(arrays)
    placements = require_plan(plan)._match(arrays)
    if abstract := [name for name, x in arrays.items() if isinstance(x, jax.ShapeDtypeStruct)]:
        raise ValueError(
            f"There are no values to move in {listing(abstract)}. Use fill or materialize."
        )
    # Collectives pair up by their order, and an ordered dict may differ between processes.
    values = ((name, _from_process_zero(x) if sync else x) for name, x in sorted(arrays.items()))
    placed = {name: to_device(x, placements[name].sharding) for name, x in values}
    return _model.rebuilder(params)(placed)


def _from_process_zero(array: Any) -> Any:
    """Process 0's values. An array that is split over the processes has no others."""
    if isinstance(array, Array):
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = _from_process_zero(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        if not array.is_fully_addressable and not array.is_fully_replicated:
            return array
    array = to_host(array)
    # JAX broadcasts by adding zeros, so a float would lose the sign of its own zero.
    raw = array.flatten().view(np.uint8)
    for start in range(0, raw.size, _BROADCAST_BYTES):
        piece = raw[start : start + _BROADCAST_BYTES]
        piece[:] = multihost_utils.broadcast_one_to_all(piece)
    return raw.view(array.dtype).reshape(array.shape)


def _check_same_on_all_processes(arrays: Mapping[str, Any]) -> None:
    """Raises on every process, where a broadcast would hang or mix arrays up."""
    own = json.dumps({name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}).encode()
    longest = multihost_utils.process_allgather(np.int32(len(own))).max()
    rows = multihost_utils.process_allgather(np.frombuffer(own.ljust(longest), np.uint8))
    first, *others = (json.loads(row.tobytes()) for row in rows)
    for process, other in enumerate(others, 1):
        differences = [
            f"{name!r} is {first.get(name, 'absent')} on process 0 and "
            f"{other.get(name, 'absent')} on process {process}"
            for name in sorted(first | other)
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise ValueError(
                f"sync=True needs one tree on all processes: {'; '.join(differences[:10])}."
            )
