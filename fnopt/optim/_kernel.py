"""The step as calls into the C++ kernel, which makes one pass and works in place."""

import functools
import importlib
import importlib.util
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt.optim._leaf import Mode, compute_dtype, finish_leaf
from fnopt.optim._rule import Coefficients
from fnopt.optim._xla import Pack, Results

T = TypeVar("T")

# XLA's compile time grows steeply with the number of aliased operands in one call.
LEAVES_PER_CALL = 32


class KernelStatus(NamedTuple):
    """The instruction sets in which the kernel can run here, best first, or why it cannot."""

    instruction_sets: tuple[str, ...]
    obstacle: str | None = None


@functools.cache
def kernel_status() -> KernelStatus:
    """Registers the kernel with XLA, and says whether that worked. It starts JAX's backends."""
    if importlib.util.find_spec("fnopt.optim._native") is None:
        return KernelStatus((), "fnopt was installed without a C++ compiler")
    try:
        # Until the backend runs, JAX only queues a handler, and a refusal would stop its start.
        jax.devices("cpu")
        handlers = importlib.import_module("fnopt.optim._native").handlers()
        for name, calls in handlers.items():
            for call, capsule in calls.items():
                jax.ffi.register_ffi_target(f"fnopt_{call}_{name}", capsule, platform="cpu")
    except (ImportError, RuntimeError) as error:
        return KernelStatus((), f"JAX {jax.__version__} cannot load it ({error})")
    return KernelStatus(tuple(handlers))


def instruction_sets() -> tuple[str, ...]:
    return kernel_status().instruction_sets


def step(mode: Mode, table: Coefficients, keys: Array, packs: list[Pack]) -> Results:
    """Does what `_xla.step` does."""
    alone = defaultdict(list)
    for i, pack in enumerate(packs):
        if len(pack.params) == 1:
            alone[len(pack.moments)].append(i)
    calls = [[i] for i, pack in enumerate(packs) if len(pack.params) > 1]
    calls += [call for same_moments in alone.values() for call in _batched(same_moments)]

    matrix = jnp.stack(table, axis=1)
    starts = [0, *itertools.accumulate(len(pack.params) for pack in packs)]
    results: dict[int, Any] = {}
    for call in calls:
        call_rows = [row for i in call for row in range(starts[i], starts[i + 1])]
        stepped = _call_step(mode, call_rows, matrix, keys, [packs[i] for i in call])
        results.update(zip(call, stepped, strict=True))
    return [results[i] for i in range(len(packs))]


def squares(factor: Array, grads: list[Array]) -> Array:
    """Does what `_xla.squares` does."""
    result = jax.ShapeDtypeStruct((len(grads),), factor.dtype)
    return jax.ffi.ffi_call(f"fnopt_squares_{instruction_sets()[0]}", result)(factor, *grads)


def _call_step(
    mode: Mode, rows: list[int], table: Array, keys: Array, packs: list[Pack]
) -> Results:
    grads = [grad for pack in packs for grad in pack.grads]
    params = [param for pack in packs for param in pack.params]
    kinds = len(packs[0].moments)
    moments = [pack.moments[k] for k in range(kinds) for pack in packs]
    operands = [table, keys, *map(_readable, grads, params), *params, *moments]
    written = moments if mode.emits_updates else params + moments
    call = jax.ffi.ffi_call(
        f"fnopt_step_{instruction_sets()[0]}",
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written],
        input_output_aliases={len(operands) - len(written) + i: i for i in range(len(written))},
    )
    outputs = call(
        *operands,
        rows=np.array(rows, np.int32),
        rule=mode.rule.name,
        moments=np.int32(kinds),
        stochastic=mode.stochastic,
        moves_param=not mode.emits_updates,
    )
    new_moments = [tuple(outputs[-len(moments) :][i :: len(packs)]) for i in range(len(packs))]
    if mode.emits_updates:
        # XLA fuses the rest into the caller's `apply_updates`, so no update is ever stored.
        leaves = zip(rows, grads, params, new_moments, strict=True)
        outputs = [finish_leaf(mode, table[row], keys[row], *leaf) for row, *leaf in leaves]
    remaining = iter(outputs)
    return [
        (tuple(next(remaining) for _ in pack.params), pack_moments)
        for pack, pack_moments in zip(packs, new_moments, strict=True)
    ]


def _readable(grad: Array, param: Array) -> Array:
    """The kernel reads a gradient in its parameter's dtype, or in the one that it computes in."""
    return grad if grad.dtype == param.dtype else jnp.astype(grad, compute_dtype(param.dtype))


def _batched(items: Sequence[T]) -> Iterator[list[T]]:
    for start in range(0, len(items), LEAVES_PER_CALL):
        yield list(items[start : start + LEAVES_PER_CALL])
