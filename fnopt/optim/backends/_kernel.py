"""The step as calls into the C++ kernel, which makes one pass and works in place."""

import functools
import importlib
import importlib.util
import itertools
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt.optim.backends._leaf import Pack, Results, Scalars, StepKind, finish_leaf
from fnopt.optim.rules import compute_dtype

# XLA's compile time grows steeply with the number of aliased operands in one call.
LEAVES_PER_CALL = 32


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
    if kind and kind.emits_updates and kind.encoding.is_lossy:
        return "`update` needs the moments from before their rounding; `step` does not"
    return None


def step(kind: StepKind, table: Scalars, keys: Array, packs: list[Pack]) -> Results:
    """Does what `_xla.step` does."""
    alone = defaultdict(list)
    for i, pack in enumerate(packs):
        if len(pack.params) == 1:
            alone[len(pack.moments)].append(i)
    calls = [[i] for i, pack in enumerate(packs) if len(pack.params) > 1]
    for same in alone.values():
        calls += [same[i : i + LEAVES_PER_CALL] for i in range(0, len(same), LEAVES_PER_CALL)]

    columns, structure = jax.tree.flatten(table)
    matrix = jnp.stack(columns, axis=1)
    starts = [0, *itertools.accumulate(len(pack.params) for pack in packs)]
    results: dict[int, tuple] = {}
    for call in calls:
        rows = [row for i in call for row in range(starts[i], starts[i + 1])]
        results.update(
            zip(call, _call(kind, rows, matrix, keys, [packs[i] for i in call]), strict=True)
        )
    if kind.emits_updates:
        # XLA fuses the rest into the caller's `apply_updates`, so no update is ever stored.
        for i, ((grad,), (param,), _) in enumerate(packs):
            scalars, moments = jax.tree.unflatten(structure, matrix[i]), results[i][1]
            key = keys[i] if kind.encoding.stochastic else None
            results[i] = (finish_leaf(kind, scalars, key, grad, param, moments),), moments
    return [results[i] for i in range(len(packs))]


def squares(factor: Array, grads: list[Array]) -> Array:
    """Does what `_xla.squares` does."""
    result = jax.ShapeDtypeStruct((len(grads),), factor.dtype)
    return jax.ffi.ffi_call(_target("squares"), result)(factor, *grads)


def _call(kind: StepKind, rows: list[int], table: Array, keys: Array, packs: list[Pack]) -> Results:
    grads = [grad for pack in packs for grad in pack.grads]
    params = [param for pack in packs for param in pack.params]
    slots = len(packs[0].moments)
    moments = [pack.moments[k] for k in range(slots) for pack in packs]
    operands = [table, keys, *map(_readable, grads, params), *params, *moments]
    written = moments if kind.emits_updates else params + moments
    if not written:
        return [(pack.params, ()) for pack in packs]
    call = jax.ffi.ffi_call(
        _target("step"),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written],
        input_output_aliases={len(operands) - len(written) + i: i for i in range(len(written))},
    )
    outputs = call(
        *operands,
        rows=np.array(rows, np.int32),
        rule=kind.rule.name,
        moments=np.int32(slots),
        stochastic=kind.encoding.stochastic,
        moves_param=not kind.emits_updates,
    )
    first = len(written) - len(moments)
    new_moments = [tuple(outputs[first + i :: len(packs)]) for i in range(len(packs))]
    remaining = iter(params if kind.emits_updates else outputs)
    return [
        (tuple(next(remaining) for _ in pack.params), pack_moments)
        for pack, pack_moments in zip(packs, new_moments, strict=True)
    ]


def _readable(grad: Array, param: Array) -> Array:
    """The kernel reads a gradient in its parameter's dtype, or in the one that it computes in."""
    return grad if grad.dtype == param.dtype else jnp.astype(grad, compute_dtype(param.dtype))


def _target(call: str) -> str:
    return f"fnopt_{call}_{kernel_status().instruction_sets[0]}"
