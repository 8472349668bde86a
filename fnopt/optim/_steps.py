"""The steps over pytrees."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree, flatten, map_named, unflatten
from fnopt.optim import _state
from fnopt.optim._advance import Controls, advance
from fnopt.optim._gradients import checked_grad, match_active, match_grads
from fnopt.optim._leaf import no_update
from fnopt.optim._settings import Layout
from fnopt.optim._state import Progress


def advance_tree(
    layout: Layout,
    controls: Controls,
    grads: PyTree,
    params: PyTree,
    progress: Progress,
    *,
    emits_updates: bool = False,
) -> tuple[PyTree, Progress]:
    """Returns the new parameters, or their updates, in the structure of `params`."""
    flat = flatten(params)
    group_of = _state.trained(layout, flat)
    controls = controls._replace(active=match_active(controls.active, params))
    matched = match_grads(grads, params, group_of)
    results, progress = advance(
        layout, controls, group_of, matched, flat, progress, emits_updates=emits_updates
    )
    if emits_updates:
        given = flatten(grads)
        flat = {n: _skipped_update(given.get(n), p) for n, p in flat.items() if n not in results}
    return unflatten(flat | results, like=params), progress


def _skipped_update(grad: Array | None, param: Array) -> Array:
    if grad is not None and jnp.issubdtype(grad.dtype, jnp.inexact):
        param = param.astype(grad.dtype)
    return no_update(param)


def step(
    layout: Layout,
    controls: Controls,
    grads: PyTree,
    params: PyTree,
    state: Any,
    *,
    emits_updates: bool,
) -> tuple[PyTree, Any]:
    """Returns the new parameters, or their updates, and the new state."""
    if isinstance(state.count, jax.core.Tracer):
        # The caller compiles, and XLA does that much faster with the numbers as constants.
        return _step(layout, controls, grads, params, state, emits_updates)
    try:
        # One cached dispatch for any numbers, with the names checked only while tracing.
        return _compiled_step(layout, controls, grads, params, state, emits_updates)
    except TypeError:
        as_arrays(params)  # For a leaf that is no array, jit would advise static_argnums.
        raise


def as_arrays(tree: PyTree) -> PyTree:
    """Converts Python's and NumPy's numbers, and refuses any other leaf by name."""

    def as_array(name: str, leaf: Any) -> Any:
        # A frozen integer parameter has a gradient of dtype float0, which JAX cannot hold.
        return leaf if _state.dtype_of(name, leaf) == jax.dtypes.float0 else jnp.asarray(leaf)

    return map_named(as_array, tree)


def _step(
    layout: Layout,
    controls: Controls,
    grads: PyTree,
    params: PyTree,
    state: Any,
    emits_updates: bool,
) -> tuple[PyTree, Any]:
    grads, params, state = map(as_arrays, (grads, params, state))
    flat = flatten(params)
    progress = _state.to_progress(layout, state, _state.trained(layout, flat), flat)
    results, progress = advance_tree(
        layout, controls, grads, params, progress, emits_updates=emits_updates
    )
    return results, _state.from_progress(progress, state)


_compiled_step = jax.jit(_step, static_argnames=("layout", "emits_updates"))


def unboxed(name: str, value: Any) -> Any:
    """Returns one parameter or gradient without its Flax box."""
    flat = flatten({name: value})
    if flat.keys() - {name}:
        raise TypeError(f"step_param takes one array for {name!r}, not a {type(value).__name__}.")
    return flat.get(name)


def for_one(controls: Controls, name: str, params: PyTree) -> Controls:
    """Keeps only this parameter's `active` flag, which may be that of a subtree of `params`."""
    flags = match_active(controls.active, params)
    return controls._replace(active={name: flags[name]} if name in flags else {})


def advance_one(
    layout: Layout,
    controls: Controls,
    name: str,
    group: int,
    row: int,
    grad: Array,
    param: Array,
    progress: Progress,
) -> tuple[Array, Progress]:
    """Steps one parameter, whose count is at `row` and serves as the schedules' count too.

    `progress` has only the buffers that hold its moments, and `controls` is from `for_one`.
    """
    if controls.max_grad_norm is not None:
        raise ValueError("step_param cannot clip: max_grad_norm needs all the gradients at once.")
    grad, param = jnp.asarray(grad), jnp.asarray(param)
    ((members, moments),) = progress.moments.items()
    at = members.index(name) if len(members) > 1 else ...
    steps = progress.steps[row : row + 1]
    own = Progress(steps[0], steps, {(name,): tuple(moment[at] for moment in moments)})
    grads = {name: checked_grad(name, grad, param)}
    results, own = advance(
        layout, controls, {name: group}, grads, {name: param}, own, emits_updates=False
    )
    moments = tuple(
        new if at is ... else old.at[at].set(new)
        for old, new in zip(moments, own.moments[name,], strict=True)
    )
    steps = progress.steps.at[row].set(own.steps[0])
    return results[name], Progress(progress.count, steps, {members: moments})


step_one = jax.jit(advance_one, static_argnames=("layout", "name", "group", "row"), inline=True)
