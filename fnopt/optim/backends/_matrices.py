"""Muon's step, which needs each matrix whole.

Matrices of one shape are stacked, and the stack is resharded so that one device owns each matrix.
That takes one exchange there and one back, and no device repeats another's arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from fnopt.optim.backends._leaf import Leaf, Scalars, StepKind, matrix_of, on_mesh_of, step_leaf
from fnopt.optim.encoding import compute_dtype
from fnopt.optim.rules import Moments
from fnopt.optim.rules._muon import Coefficients, Muon, Variant

# The stacks are scratch memory. A device owns this many elements at once, or else one matrix.
OWNED_ELEMENTS = 1 << 25


def step_matrices(
    kind: StepKind,
    rule: Muon,
    groups: Sequence[int],
    table: Scalars,
    scalars: Mapping[int, tuple[Scalars, Array | None]],
    leaves: Mapping[int, Leaf],
) -> list[tuple[Array, Moments]]:
    """Does what `step_leaf` does for each leaf, with its row of `groups`, `table` and `scalars`."""
    variants = [kind.variants[group] for group in groups]
    results: dict[int, tuple[Array, Moments]] = {}
    unfinished: list[int] = []
    scratch = 0
    for batch, owned in _batches(rule, variants, leaves):
        inputs, variant = {i: leaves[i] for i in batch}, variants[batch[0]]
        if unfinished and scratch + owned > OWNED_ELEMENTS:
            # Left to itself, XLA may build every stack before it has used the first.
            inputs, done = lax.optimization_barrier((inputs, {i: results[i] for i in unfinished}))
            results, unfinished, scratch = results | done, [], 0
        unfinished, scratch = unfinished + batch, scratch + owned

        matrices = [matrix_of(rule, kind.encoding, scalars[i][0], *inputs[i]) for i in batch]
        c = jax.tree.map(itemgetter(np.array(batch)), table.coefficients)
        shape = matrices[0].shape
        sizes = (math.prod(shape[x] for x in side) for side in rule.sides(variant, len(shape)))
        scale = rule.scale(variant, *sizes)
        for i, x in zip(batch, _orthogonalized(rule, variant, c, matrices), strict=True):
            direction = scale * x.astype(compute_dtype(inputs[i][1].dtype))
            results[i] = step_leaf(kind, *scalars[i], *inputs[i], direction)
    return [results[i] for i in leaves]


def _batches(
    rule: Muon, variants: Sequence[Variant], leaves: Mapping[int, Leaf]
) -> Iterator[tuple[list[int], int]]:
    """The leaves of each stack, and about how many of its elements a device owns."""
    alike = defaultdict(list)
    for i, (_, _, (moment, *_)) in leaves.items():
        alike[variants[i], moment.shape, jax.typeof(moment).sharding].append(i)
    for (variant, shape, sharding), members in alike.items():
        devices, size = owner_count(sharding.mesh), max(1, math.prod(shape))
        inputs, outputs = rule.sides(variant, len(shape))
        # A leaf that is a stack already may be sharded along that, and so goes alone.
        is_matrix = len(inputs + outputs) == len(shape)
        batch_size = devices * max(1, OWNED_ELEMENTS // size) if is_matrix else 1
        for start in range(0, len(members), batch_size):
            batch = members[start : start + batch_size]
            yield batch, size * -(-len(batch) // devices) if is_matrix else size // devices


def owner_count(mesh: AbstractMesh) -> int:
    """How many devices share the matrices. Inside `shard_map`, each computes its own copy."""
    return 1 if mesh.empty or mesh.manual_axes else mesh.size


def _orthogonalized(
    rule: Muon, variant: Variant, c: Coefficients, leaves: list[Array]
) -> list[Array]:
    """Orthogonalizes leaves of one type, each by its element of the vectors `c`."""
    sharding = jax.typeof(leaves[0]).sharding
    if sharding.mesh.explicit_axes:
        # The exchanges are left to the partitioner, as they must be where a type has no sharding.
        c = jax.tree.map(lambda column: on_mesh_of(leaves[0], jnp.asarray(column)), c)
        on_auto = jax.sharding.auto_axes(
            partial(_orthogonalized, rule, variant),
            axes=sharding.mesh.explicit_axes,
            out_sharding=[sharding] * len(leaves),
        )
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return on_auto(c, leaves)

    shape = leaves[0].shape
    inputs, outputs = rule.sides(variant, len(shape))
    # Until the stack is with its owners, the matrix keeps its axes, and with them their shardings.
    kept = sorted(inputs + outputs)
    stacked = [axis for axis in range(len(shape)) if axis not in kept]
    per_leaf = math.prod(shape[axis] for axis in stacked)
    stack = jnp.concatenate(
        [x.transpose(stacked + kept).reshape(per_leaf, *(shape[k] for k in kept)) for x in leaves]
    )

    def orthogonalize(c: Coefficients, stack: Array) -> Array:
        order = [0, *(1 + kept.index(axis) for axis in outputs + inputs)]
        sizes = (math.prod(shape[axis] for axis in side) for side in (outputs, inputs))
        x = stack.transpose(order)
        result = rule.orthogonalize(variant, c, x.reshape(len(x), *sizes))
        return result.reshape(x.shape).transpose(np.argsort(order))

    c = jax.tree.map(lambda column: column.repeat(per_leaf).reshape(-1, 1, 1), c)
    if owner_count(sharding.mesh) == 1:
        stack = orthogonalize(c, stack)
    else:
        stack = _on_owners(orthogonalize, sharding.mesh, c, stack, was_stack=bool(stacked))
    moved = [shape[axis] for axis in stacked + kept]
    return [x.transpose(np.argsort(stacked + kept)) for x in stack.reshape(len(leaves), *moved)]


def _on_owners(
    function: Callable[..., Array],
    mesh: AbstractMesh,
    c: Coefficients,
    stack: Array,
    *,
    was_stack: bool,
) -> Array:
    """Returns `function(c, stack)`, with each device computing it for its part of the stack."""
    length, axes = len(stack), mesh.axis_names[::-1]
    c, stack = jax.tree.map(
        lambda x: jnp.pad(x, [(0, -length % mesh.size)] + [(0, 0)] * (x.ndim - 1)), (c, stack)
    )
    # The partitioner finds an all-to-all for one mesh axis at a time, the innermost first.
    # Given several at once, it gathers the whole stack on every device.
    free = [jax.P.UNCONSTRAINED] * (stack.ndim - 1)
    may_be_sharded = was_stack and length % mesh.shape[axes[0]] == 0
    stages = [jax.P(axes[:n] or None, *free) for n in range(1 if may_be_sharded else 0, len(axes))]
    for spec in stages:
        stack = lax.with_sharding_constraint(stack, jax.NamedSharding(mesh, spec))
    stack = jax.shard_map(function, mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P(axes))(
        c, stack
    )
    for spec in reversed(stages):
        stack = lax.with_sharding_constraint(stack, jax.NamedSharding(mesh, spec))
    return stack[:length]
