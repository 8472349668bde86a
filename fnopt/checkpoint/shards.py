"""The distinct shards of an array, and which processes hold each."""

import functools
import hashlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from fnopt._common.tiling import Chunk, Grid, Shape, from_slices


class Holders(NamedTuple):
    """The processes that hold each chunk of an array."""

    table: np.ndarray  # A row of process numbers for each chunk, in the order of its `Grid`.
    digest: str
    is_here: bool  # Whether this process is among them.
    processes: int  # How many processes are.
    copies: int  # How many processes hold the first chunk.
    is_local: bool  # Whether each process has an array of its own, as it has of a NumPy array.


@functools.lru_cache(maxsize=1024)
def grid_of(sharding: Any, shape: Shape) -> Grid:
    """The distinct shards of an array."""
    return Grid(shape, shape if sharding is None else sharding.shard_shape(shape))


def holders_of(sharding: Any, shape: Shape) -> Holders:
    """Finds who holds each distinct shard. The work is shared among arrays of one sharding."""
    is_local = sharding is None or sharding.is_fully_addressable
    return _holders(None if is_local else sharding, grid_of(sharding, shape).counts)


@functools.lru_cache(maxsize=256)
def _holders(sharding: Any, counts: Shape) -> Holders:
    if sharding is None:
        table = np.tile(np.arange(jax.process_count()), (math.prod(counts), 1))
    elif isinstance(sharding, jax.NamedSharding):
        table = by_chunk(sharding, _processes_of(sharding.mesh)).reshape(math.prod(counts), -1)
    else:
        places = sharding.devices_indices_map(counts).items()
        pairs = sorted((from_slices(where, counts), d.process_index) for d, where in places)
        table = np.reshape([process for _, process in pairs], (math.prod(counts), -1))
    digest = hashlib.blake2b(repr(counts).encode() + table.tobytes(), digest_size=8).hexdigest()
    ranks, copies = set(table.ravel().tolist()), len(set(table[0].tolist()))
    return Holders(table, digest, jax.process_index() in ranks, len(ranks), copies, not sharding)


def by_chunk(sharding: jax.NamedSharding, per_device: np.ndarray) -> np.ndarray:
    """Reorders an array of the mesh's shape by the chunk that each device holds, then by replica.

    JAX's own map from devices to shards would take seconds on the largest meshes.
    """
    names = sharding.mesh.axis_names
    split = [names.index(axis) for axis in jax.tree.leaves(tuple(sharding.spec))]
    return per_device.transpose(split + [axis for axis in range(len(names)) if axis not in split])


@functools.lru_cache(maxsize=16)
def _processes_of(mesh: jax.sharding.Mesh) -> np.ndarray:
    return np.reshape([device.process_index for device in mesh.devices.flat], mesh.devices.shape)


@functools.lru_cache(maxsize=1024)
def wanted_chunks(sharding: Any, shape: Shape) -> tuple[Chunk, ...]:
    """The distinct shards that this process holds. There are none if it is outside the mesh."""
    if sharding is None or sharding.is_fully_addressable:
        return tuple(grid_of(sharding, shape))
    is_here = (holders_of(sharding, shape).table == jax.process_index()).any(axis=1)
    return tuple(grid_of(sharding, shape)[i] for i in np.flatnonzero(is_here))
