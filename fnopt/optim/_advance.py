"""One optimizer step over flat dicts of arrays. Every entry point ends here."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt._common.names import PyTree
from fnopt.optim import _dispatch, _kernel, _xla
from fnopt.optim._coefficients import coefficient_table, group_numbers
from fnopt.optim._hyperparameters import Scalar
from fnopt.optim._leaf import Mode, compute_dtype
from fnopt.optim._rounding import noise_keys
from fnopt.optim._rule import Coefficients, sqrt
from fnopt.optim._settings import Layout, Settings
from fnopt.optim._state import Progress


class Controls(NamedTuple):
    """What steers one step, as data."""

    numbers: Any
    max_grad_norm: Scalar | None
    active: PyTree
    grad_scale: Any
    found_inf: Any


OPTIONS = ("active", "hyperparams", "grad_scale", "found_inf")


def prepare(
    settings: Settings,
    *,
    active: PyTree = None,
    hyperparams: Mapping[str, Any] | None = None,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> tuple[Layout, Controls]:
    """Splits the settings and a call's options into a static and a traced argument for jit."""
    numbers = group_numbers(settings.resolve(hyperparams))
    controls = Controls(numbers, settings.max_grad_norm, active, grad_scale, found_inf)
    return settings.layout(hyperparams), controls


def advance(
    layout: Layout,
    controls: Controls,
    group_of: Mapping[str, int],
    grads: Mapping[str, Array],
    params: Mapping[str, Array],
    progress: Progress,
    *,
    emits_updates: bool,
) -> tuple[dict[str, Array], Progress]:
    """Steps the parameters that are in `grads`, and returns their new values or updates.

    `group_of` has the parameters in the order of `progress.steps`. `controls.active`
    is by now a dict of booleans by name, with any of those names.
    """
    count, finite = _next(progress.count), None
    if controls.found_inf is not None:
        finite = scalar("found_inf", controls.found_inf) == 0
        count = jnp.where(finite, count, progress.count)
    if not grads:
        return {}, progress._replace(count=count)

    names = list(group_of)
    active: Any = np.array([name in grads for name in names])
    if controls.active:
        active = active & jnp.stack([controls.active.get(name, True) for name in names])
    if finite is not None:
        active = active & finite
    batch = [members for members in progress.moments if not grads.keys().isdisjoint(members)]
    batch.sort(key=lambda members: (params[members[0]].shape, params[members[0]].dtype.name))
    stepped = [name for members in batch for name in members]
    position = {name: i for i, name in enumerate(names)}
    order = np.array([position[name] for name in stepped])
    steps, groups = _next(progress.steps[order]), [group_of[name] for name in stepped]

    wide = any(jnp.finfo(params[name].dtype).bits == 64 for name in stepped)
    dtype = jnp.float64 if wide else jnp.float32
    counted = active[np.array([position[name] for name in grads])]
    table = coefficient_table(
        controls.numbers,
        layout.schedules,
        groups,
        count=progress.count,
        steps=steps,
        grad_factor=_grad_factor(layout, controls, grads, counted, dtype),
        active=active[order],
        dtype=dtype,
    )
    packs = [
        _xla.Pack(
            # A pack is stepped whole. A member without a gradient is inactive in it.
            tuple(grads[n] if n in grads else jnp.zeros_like(params[n]) for n in members),
            tuple(params[n] for n in members),
            progress.moments[members],
        )
        for members in batch
    ]
    masked = isinstance(active, Array) or len(stepped) > len(grads)
    mode = Mode(layout.rule, layout.stochastic, masked, emits_updates)
    results = _step_packs(mode, groups, layout.fused, table, noise_keys(stepped, steps), packs)

    outputs: dict[str, Array] = {}
    moments = dict(progress.moments)
    for members, (arrays, moments[members]) in zip(batch, results, strict=True):
        outputs.update(zip(members, arrays, strict=True))
    steps = jnp.where(active, _next(progress.steps), progress.steps)
    return outputs, Progress(count, steps, moments)


def _next(count: Array) -> Array:
    """One more, but never past the largest int32."""
    return jnp.minimum(count, 2**31 - 2) + 1


def _step_packs(
    mode: Mode,
    groups: list[int],
    fused: bool | None,
    table: Coefficients,
    keys: Array,
    packs: list[_xla.Pack],
) -> _xla.Results:
    def result_type(grad: Array, param: Array) -> Any:
        aval = jax.typeof(param)
        return aval.update(dtype=grad.dtype, weak_type=False) if mode.emits_updates else aval

    types = [
        (tuple(map(result_type, pack.grads, pack.params)), tuple(map(jax.typeof, pack.moments)))
        for pack in packs
    ]
    obstacle = None
    if mode.emits_updates and any(
        p.moments[0].dtype != compute_dtype(p.params[0].dtype) for p in packs
    ):
        obstacle = "`update` needs the bfloat16 moments from before their rounding; `step` does not"
    forms = _dispatch.Forms(partial(_xla.step, mode, groups), partial(_kernel.step, mode), fused)
    like = [(pack.params, pack.moments) for pack in packs]
    return _dispatch.run(forms, table, keys, packs, types=types, like=like, obstacle=obstacle)


def _grad_factor(
    layout: Layout, controls: Controls, grads: Mapping[str, Array], active: Any, dtype: Any
) -> Any:
    """The one factor that both unscales and clips the gradients."""
    factor: Any = np.ones((), dtype)
    if controls.grad_scale is not None:
        factor = 1 / scalar("grad_scale", controls.grad_scale).astype(dtype)
    if controls.max_grad_norm is None:
        return factor
    forms = _dispatch.Forms(_xla.squares, _kernel.squares, layout.fused)
    types = jax.typeof(jnp.zeros(len(grads), dtype))
    squares = _dispatch.run(forms, factor, list(grads.values()), types=types)
    norm = sqrt(jnp.sum(jnp.where(active, squares, 0)))
    return factor * jnp.minimum(1, jnp.asarray(controls.max_grad_norm, dtype) / (norm + 1e-6))


def scalar(what: str, value: Any) -> Array:
    """Returns `grad_scale` or `found_inf` without the shape (1,) that PyTorch gives them."""
    if jnp.size(value) != 1:
        raise ValueError(f"{what} must be one number, but it has shape {jnp.shape(value)}.")
    return jnp.reshape(value, ())
