import itertools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnopt.checkpoint import Chunk
from tests.helpers import bits


def sharding(shape, *spec, devices=None):
    """A sharding on a mesh of `shape`, whose axes are x and y."""
    devices = np.array(devices or jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")[: devices.ndim]), PartitionSpec(*spec))


def spread(values, *spec, devices=None):
    devices = devices or jax.devices()
    target = sharding((len(devices),), *spec, devices=devices)
    return jax.make_array_from_callback(values.shape, target, values.__getitem__, values.dtype)


def fingerprint(leaf):
    return bits(leaf) if hasattr(leaf, "dtype") else (type(leaf), repr(leaf))


def assert_same(actual, expected):
    """Like `assert_same_bits`, but a Python value must also keep its type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert fingerprint(a) == fingerprint(b), jax.tree_util.keystr(path)


def data_files(path, process="*"):
    return sorted(path.glob(f"**/ocdbt.process_{process}/d/*"))


def flip(file, bit):
    data = bytearray(file.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    file.write_bytes(data)


def random_tiling(rng, shape, cuts):
    """Uneven chunks that cover `shape`, and that form no grid."""
    chunks = [Chunk((0,) * len(shape), shape)]
    for _ in range(cuts):
        index, axis = rng.randrange(len(chunks)), rng.randrange(len(shape))
        offsets, sizes = chunks[index]
        if sizes[axis] > 1:
            cut = rng.randrange(1, sizes[axis])
            chunks[index] = Chunk(offsets, _set(sizes, axis, cut))
            moved = _set(offsets, axis, offsets[axis] + cut)
            chunks.append(Chunk(moved, _set(sizes, axis, sizes[axis] - cut)))
    return chunks


def random_layout(rng):
    """A shape and its chunks, which about half the time have a fault."""
    shape = tuple(rng.randint(1, 40) for _ in range(rng.randint(1, 3)))
    chunks = random_tiling(rng, shape, rng.choice([0, 3, 20, 150]))
    index, axis = rng.randrange(len(chunks)), rng.randrange(len(shape))
    offsets, sizes = chunks[index]
    match rng.randrange(8):
        case 0:
            del chunks[index]
        case 1:
            chunks.append(chunks[index])
        case 2:
            chunks[index] = Chunk(_set(offsets, axis, offsets[axis] + rng.choice([-1, 1])), sizes)
        case 3:
            chunks[index] = Chunk(offsets, _set(sizes, axis, sizes[axis] + 1))
    return shape, chunks


def grid(shape, size):
    starts = itertools.product(*map(range, [0] * len(shape), shape, size))
    return [Chunk(offsets, size) for offsets in starts]


def _set(values, axis, value):
    return (*values[:axis], value, *values[axis + 1 :])
