"""Steps each layer during the backward pass, so that its gradient is freed at once."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fnopt._common.names import PyTree, flatten, listing, unflatten
from fnopt.optim.rows import RowSteps
from fnopt.training._accumulate import is_float
from fnopt.training._layers import Operands, Pieces, cut

Leaves: TypeAlias = Mapping[str, Array]
# Takes a layer's index, its gradients, the stacks and an accumulator. Returns the new last two.
Visit: TypeAlias = Callable[[Array, Leaves, Leaves, PyTree], tuple[Leaves, PyTree]]


def step_in_backward(
    tx: optax.GradientTransformation,
    loss: Callable[..., Any],
    params: PyTree,
    state: PyTree,
    *args: Any,
    layers: str = "layers",
    has_aux: bool = False,
    **options: Any,
) -> tuple:
    """Does `tx.step(jax.grad(loss)(params, *args), params, state)` with less memory.

    The gradient of the stacked layers never exists whole: each layer is stepped as soon as the
    backward pass has reached it. Call this under `jit`, and donate `params` and `state`.

    `max_grad_norm` and `found_inf="auto"` need the whole norm before the first layer moves. With
    either, the backward pass runs twice, and the first run keeps only a sum of squares.

    Args:
        tx: An optimizer of fnopt, or a partition of them.
        loss: `loss(params, *args)`. It must hand the subtree `layers` to one call of
            `scan_layers`, unchanged, and use it nowhere else.
        layers: The name of that subtree in `params`.
        has_aux: Whether `loss` returns `(value, aux)`.
        **options: Those of `tx.step`. Bind keywords for `loss` with `functools.partial`.

    Returns:
        The new `params`, the new `state` and what `loss` returned. With `metrics=True`, the
        metrics follow.

    Example:
        >>> import fnopt
        >>> def loss(params):
        ...     return fnopt.scan_layers(lambda x, w: x * w, 1.0, params["layers"])
        >>> tx, params = fnopt.sgd(0.5), {"layers": jnp.array([2.0, 3.0])}
        >>> params, state, value = step_in_backward(tx, loss, params, tx.init(params))
        >>> params["layers"].tolist(), float(value)
        ([0.5, 2.0], 6.0)
    """
    steps, leaves = RowSteps(tx, params, state, **options), flatten(params)
    pieces, structure = _trace(loss, params, args, layers, has_aux)
    positions = {name: i for name, i in pieces.positions.items() if name in steps.trained}
    stacks: Leaves = {name: jnp.asarray(leaves[name]) for name in positions}
    others = {name: leaves[name] for name in steps.trained if name not in stacks}
    moments, counts = steps.state_of(stacks)

    def before(others: Leaves) -> tuple[Operands, list[Array]]:
        return pieces.before([*{**leaves, **others}.values()])

    def after(carry: list[Array], residuals: list[Array]) -> tuple[Array, list[Array]]:
        results = pieces.after(carry, residuals)
        return results[0], results

    (operands, residuals), pull_before = jax.vjp(before, others)
    last, inputs = _forward(pieces, operands)
    value, pull_after, results = jax.vjp(after, last, residuals, has_aux=True)
    d_last, d_residuals = pull_after(jnp.ones_like(value))

    def backward(visit: Visit, start: PyTree) -> tuple[Leaves, Leaves, PyTree]:
        """Returns the other parameters' gradients, and what `visit` has made of the layers."""
        d_operands, stacks, accumulated = _backward(
            pieces, operands, inputs, d_last, positions, visit, start
        )
        (grads,) = pull_before((d_operands, d_residuals))
        return grads, stacks, accumulated

    def add_squares(total: PyTree, grads: Leaves) -> PyTree:
        return jax.tree.map(jnp.add, total, steps.squares(grads))

    def measure(_: Array, grads: Leaves, stacks: Leaves, total: PyTree) -> tuple[Leaves, PyTree]:
        return stacks, add_squares(total, grads)

    def step(i: Array, grads: Leaves, stacks: Leaves, accumulated: PyTree) -> tuple[Leaves, PyTree]:
        moments, _, total = accumulated

        def step_row(rows: Leaves, state_rows: Leaves) -> tuple[Leaves, Leaves]:
            return steps.step_row(i, grads, rows, state_rows, norm)

        rows, state_rows = _unfused(step_row, i, _row(stacks, i), {**_row(moments, i), **counts})
        total = add_squares(total, grads) if steps.reports_norm and norm is None else total
        new_counts = {name: state_rows[name] for name in counts}
        return _set_row(stacks, i, rows), (_set_row(moments, i, state_rows), new_counts, total)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(steps.squares, stacks))
    norm = None
    if steps.needs_norm:
        grads, _, total = backward(measure, zero)
        norm = jax.tree.map(jnp.sqrt, add_squares(total, grads))
        _, stacks, (moments, new_counts, _) = backward(step, (moments, counts, zero))
    else:
        grads, stacks, (moments, new_counts, total) = backward(step, (moments, counts, zero))
        norm = jax.tree.map(jnp.sqrt, add_squares(total, grads)) if steps.reports_norm else None
    params, state, *metrics = steps.finish(grads, stacks, moments, new_counts, norm)
    return params, state, jax.tree.unflatten(structure, results), *metrics


def _trace(
    loss: Callable[..., Any], params: PyTree, args: tuple, layers: str, has_aux: bool
) -> tuple[Pieces, Any]:
    """The pieces of `loss` as functions of the parameters' leaves, and its result's structure."""
    names = list(flatten(params))
    stacked = {name: i for i, name in enumerate(names) if f"{name}.".startswith(f"{layers}.")}
    if not stacked:
        subtrees = {name.rpartition(".")[0] or name for name in names}
        raise ValueError(f"layers={layers!r} names no subtree. There are {listing(subtrees)}.")

    def loss_of(*leaves: Array) -> PyTree:
        return loss(unflatten(dict(zip(names, leaves, strict=True)), like=params), *args)

    traced, result = jax.make_jaxpr(loss_of, return_shape=True)(*flatten(params).values())
    pieces = cut(traced, stacked)
    value = result[0] if has_aux and isinstance(result, tuple | list) and result else result
    is_loss = getattr(value, "shape", None) == () and jnp.issubdtype(value.dtype, jnp.floating)
    if not is_loss or (has_aux and value is result):
        expected = "(value, aux)" if has_aux else "one float, or (value, aux) with has_aux=True"
        raise TypeError(f"loss must return {expected}, but it returned {result}.")
    return pieces, jax.tree.structure(result)


def _forward(pieces: Pieces, operands: Operands) -> tuple[list[Array], list[Array]]:
    """Returns the last carry, and each layer's input."""

    def body(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        return pieces.layer(Operands(operands.shared, carry, rows)), carry

    return lax.scan(body, operands.carry, operands.stacks)


def _backward(
    pieces: Pieces,
    operands: Operands,
    inputs: list[Array],
    d_last: list[Array],
    positions: Mapping[str, int],
    visit: Visit,
    start: PyTree,
) -> tuple[Operands, Leaves, PyTree]:
    """Goes through the layers in reverse, and hands `visit` the gradient of each.

    The stacks at `positions` are in the loop's carry, where `visit` can overwrite them in place.
    Returns the gradient of the operands, with zeros for those stacks, and `visit`'s last results.
    """

    def body(loop: tuple, scanned: tuple) -> tuple[tuple, list]:
        (d_shared, d_carry, stacks, accumulated), (i, carry, rows) = loop, scanned
        for name, row in _row(stacks, i).items():
            rows[positions[name]] = row[0]
        _, pull = jax.vjp(pieces.layer, Operands(operands.shared, carry, rows))
        (d,) = _without_float0(pull(_with_float0(d_carry, carry)))
        grads = {name: d.stacks[position][None] for name, position in positions.items()}
        # All that reads the old weights must be done first, or XLA would copy the whole stacks.
        d_shared = jax.tree.map(jnp.add, d_shared, d.shared)
        d_rows = [None if k in positions.values() else x for k, x in enumerate(d.stacks)]
        d_carry, grads, stacks = lax.optimization_barrier((d.carry, grads, stacks))
        return (d_shared, d_carry, *visit(i, grads, stacks, accumulated)), d_rows

    stacks = {name: operands.stacks[position] for name, position in positions.items()}
    read_only = [None if k in positions.values() else x for k, x in enumerate(operands.stacks)]
    d_shared = [jnp.zeros_like(x) if is_float(x) else None for x in operands.shared]
    loop = d_shared, _without_float0(d_last), stacks, start
    scanned = jnp.arange(len(operands.stacks[0])), inputs, read_only
    (d_shared, d_carry, stacks, accumulated), d_stacks = lax.scan(body, loop, scanned, reverse=True)
    d_operands = Operands(*map(_with_float0, (d_shared, d_carry, d_stacks), operands))
    return d_operands, stacks, accumulated


def _unfused(function: Callable, i: Array, *rows: Leaves) -> PyTree:
    """`function(*rows)`, which returns rows like those. `i` is a loop's index.

    On a CPU, XLA would fuse it into the reads and writes of each stack, and then copy whole stacks
    to keep those apart. It cannot fuse across a condition, even one that always holds.
    """

    def in_condition(*rows: Leaves) -> PyTree:
        return lax.cond(i >= 0, function, lambda *rows: rows, *rows)

    return lax.platform_dependent(*rows, cpu=in_condition, default=function)


def _row(stacks: Leaves, i: Array) -> Leaves:
    return {name: lax.dynamic_index_in_dim(x, i) for name, x in stacks.items()}


def _set_row(stacks: Leaves, i: Array, rows: Leaves) -> Leaves:
    return {
        name: lax.dynamic_update_index_in_dim(x, rows[name], i, 0) for name, x in stacks.items()
    }


# JAX gives an integer a gradient of dtype float0, which a loop cannot carry. It travels as None.
def _without_float0(grads: PyTree) -> PyTree:
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, grads)


def _with_float0(grads: list[Array | None], values: list[Array]) -> list[Any]:
    def zeros(x: Array) -> Any:
        return jnp.zeros_like(x) if is_float(x) else np.zeros(jnp.shape(x), jax.dtypes.float0)

    return [zeros(x) if grad is None else grad for grad, x in zip(grads, values, strict=True)]
