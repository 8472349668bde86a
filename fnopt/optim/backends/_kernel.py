"""The step as calls into the C++ kernel, which makes one pass and works in place."""

import functools
import importlib
import importlib.util
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt.optim.backends._leaf import Leaf, Scalars, StepKind, Stepped, step_leaf
from fnopt.optim.encoding import compute_dtype

# XLA's compile time grows steeply with the number of aliased operands in one call.
_LEAVES_PER_CALL = 32


class KernelStatus(NamedTuple):
    """The instruction sets in which the kernel can run here, best first, or why it cannot."""

    instruction_sets: tuple[str, ...]
    obstacle: str | None = None
    rules: frozenset[str] = frozenset()


@functools.cache
def kernel_status() -> KernelStatus:
    """Registers the kernel with XLA, and says whether that worked. It starts JAX's backends."""
    if importlib.util.find_spec("fnopt.optim._native") is None:
        return KernelStatus((), "fnopt was installed without a C++ compiler")
    try:
        # Until the backend runs, JAX only queues a handler, and a refusal would stop its start.
        jax.devices("cpu")
        native = importlib.import_module("fnopt.optim._native")
        for name, calls in (handlers := native.handlers()).items():
            for call, capsule in calls.items():
                jax.ffi.register_ffi_target(f"fnopt_{call}_{name}", capsule, platform="cpu")
    except (ImportError, RuntimeError) as error:
        return KernelStatus((), f"JAX {jax.__version__} cannot load it ({error})")
    return KernelStatus(tuple(handlers), None, frozenset(native.rules()))


def obstacle(platforms: tuple[str, ...], devices: int, kind: StepKind | None) -> str | None:
    """Why the kernel cannot run such a step, or for `None` a gradient norm, on these devices."""
    if platforms != ("cpu",):
        return f"it is compiled for {', '.join(platforms)}"
    if devices != 1:
        return "it spans several devices"
    if reason := kernel_status().obstacle:
        return reason
    if kind and kind.rule.name not in kernel_status().rules:
        return f"it has no loop for {kind.rule.name}"
    if kind and kind.as_updates and kind.encoding.is_lossy:
        return "`update` needs the moments from before their rounding; `step` does not"
    return None


def step(kind: StepKind, table: Scalars, keys: Array, leaves: list[Leaf]) -> Stepped:
    """Does what `_xla.step` does."""
    by_moment_count = defaultdict(list)
    for row, (_, _, moments) in enumerate(leaves):
        by_moment_count[len(moments)].append(row)
    columns, structure = jax.tree.flatten(table)
    matrix = jnp.stack(columns, axis=1)
    results: dict[int, tuple] = {}
    for alike in by_moment_count.values():
        for start in range(0, len(alike), _LEAVES_PER_CALL):
            rows = alike[start : start + _LEAVES_PER_CALL]
            stepped = _call(kind, rows, matrix, keys, [leaves[row] for row in rows])
            results.update(zip(rows, stepped, strict=True))
    if kind.as_updates:
        # XLA fuses the rest into the caller's `apply_updates`, so no update is ever stored.
        for row, (grad, param, _) in enumerate(leaves):
            scalars, moments = jax.tree.unflatten(structure, matrix[row]), results[row][1]
            key = keys[row] if kind.stochastic else None
            update, _ = step_leaf(kind, scalars, key, grad, param, moments, accumulates=False)
            results[row] = update, moments
    return [results[row] for row in range(len(leaves))]


def squares(factor: Array, grads: list[Array]) -> Array:
    """Does what `_xla.squares` does."""
    result = jax.ShapeDtypeStruct((len(grads),), factor.dtype)
    return jax.ffi.ffi_call(_target("squares"), result)(factor, *grads)


def _call(
    kind: StepKind, rows: list[int], table: Array, keys: Array, leaves: list[Leaf]
) -> Stepped:
    """One custom call, for leaves with equally many moments. For updates, it moves no parameter."""
    grads, params, by_leaf = zip(*leaves, strict=True)
    moments = [moment for slot in zip(*by_leaf, strict=True) for moment in slot]
    operands = [table, keys, *map(_readable, grads, params), *params, *moments]
    written = moments if kind.as_updates else [*params, *moments]
    if not written:
        return [(param, ()) for param in params]
    call = jax.ffi.ffi_call(
        _target("step"),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written],
        input_output_aliases={len(operands) - len(written) + i: i for i in range(len(written))},
    )
    outputs = call(
        *operands,
        rows=np.array(rows, np.int32),
        rule=kind.rule.name,
        moments=np.int32(len(by_leaf[0])),
        stochastic=kind.stochastic,
        moves_param=not kind.as_updates,
    )
    outputs = [*params, *outputs] if kind.as_updates else outputs
    n = len(leaves)  # The outputs are n parameters, then n moments for each slot.
    return [(outputs[i], tuple(outputs[n + i :: n])) for i in range(n)]


def _readable(grad: Array, param: Array) -> Array:
    """The kernel reads a gradient in its parameter's dtype, or in the one that it computes in."""
    return grad if grad.dtype == param.dtype else jnp.astype(grad, compute_dtype(param.dtype))


def _target(call: str) -> str:
    return f"fnopt_{call}_{kernel_status().instruction_sets[0]}"
