"""Takes the gradient of a large batch in micro-batches, with one buffer for the sum."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnopt._common.names import PyTree, map_named


def accumulate(
    loss: Callable[..., Any],
    microbatches: int,
    *,
    has_aux: bool = False,
    weight: Callable[[PyTree], Any] | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Returns a function like `jax.value_and_grad(loss)` that works through micro-batches.

    Every leaf of the batch is split along its first axis: micro-batch `i` has the rows
    `i::microbatches`, so a batch that is sharded by rows stays on its devices. To give each
    micro-batch a dropout key, put `jax.random.split(key, microbatches)` in the batch, and use
    element 0 of it in `loss`.

    The gradients are summed in float32 or wider, and returned in the parameters' dtypes. A leaf
    of `params` that is not floating-point gets `None`.

    Args:
        loss: `loss(params, batch, *args, **kwargs)`, the mean loss over a batch. Every
            micro-batch gets the same further arguments.
        microbatches: The number of micro-batches.
        has_aux: Whether `loss` returns `(value, aux)`. Floats in `aux` are averaged like the
            loss, integers are summed, and arrays with a row for each example are joined.
        weight: The number of terms in a micro-batch's mean, such as its unmasked tokens. By
            default, all count equally. One of weight 0 adds nothing, even if its loss is NaN.

    Example:
        >>> mean = accumulate(lambda w, x: jnp.mean(w * x), 2)
        >>> [float(x) for x in mean(3.0, jnp.arange(4.0))]
        [4.5, 1.5]
    """
    if not isinstance(microbatches, Integral) or microbatches < 1:
        raise ValueError(f"microbatches must be a positive integer, but it is {microbatches!r}.")

    def value_and_grad(params: PyTree, batch: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        floats = {i: jnp.asarray(x) for i, x in enumerate(leaves) if is_float(x)}
        # The gradient is taken of a wide copy, so that it is summed in that dtype.
        wide = {i: x.astype(_sum_dtype(x)) for i, x in floats.items()}

        def loss_of(wide: dict[int, Array], batch: PyTree) -> tuple[Array, PyTree]:
            narrow = {i: x.astype(floats[i].dtype) for i, x in wide.items()}
            merged = structure.unflatten(narrow.get(i, x) for i, x in enumerate(leaves))
            result = loss(merged, batch, *args, **kwargs)
            value, aux = result if has_aux else (result, None)
            if not is_float(value) or jnp.shape(value):
                raise TypeError(
                    f"loss must return one float, but it returned {jax.tree.map(jax.typeof, value)}"
                    ". If it returns (value, aux), pass has_aux=True."
                )
            return jnp.asarray(value), aux

        def add_gradient(_: None, inputs: tuple[PyTree, Array]) -> tuple[None, PyTree]:
            part, share = inputs
            value, pullback, aux = jax.vjp(lambda w: loss_of(w, part), wide, has_aux=True)

            def backward() -> None:
                # Each layer adds to the sum in place, so no second whole gradient ever exists.
                pullback.with_refs(sums)(share.astype(value.dtype))

            if weight is None:
                backward()
            else:  # Multiplying by a share of 0 would not remove a NaN.
                jax.lax.cond(share != 0, backward, lambda: None)
            return None, (value, aux)

        parts = map_named(lambda name, x: _split(name, x, microbatches), batch)
        shares = _shares(weight, parts, microbatches)
        sums = {i: jax.new_ref(jnp.zeros_like(x)) for i, x in wide.items()}
        _, results = jax.lax.scan(add_gradient, None, (parts, shares))
        grads = {i: jax.freeze(ref).astype(floats[i].dtype) for i, ref in sums.items()}

        # Only a trace of the whole batch shows which arrays have a row for each example.
        has_arrays = any(x.ndim > 1 for x in jax.tree.leaves(results))
        whole = jax.eval_shape(loss_of, wide, batch) if has_arrays else results
        rows = {len(x) for x in jax.tree.leaves(batch)}
        value, aux = jax.tree.map(partial(_combine, shares, rows), results, whole)
        grads = structure.unflatten(grads.get(i) for i in range(len(leaves)))
        return ((value, aux) if has_aux else value), grads

    return value_and_grad


def is_float(x: Any) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact))


def _sum_dtype(x: Array) -> Any:
    return x.dtype if x.dtype.itemsize >= 4 else jnp.float32


def _split(name: str, x: Any, count: int) -> Array:
    """Returns the micro-batches of one leaf, stacked on a new first axis."""
    what = f"{name!r} in the batch" if name else "The batch"
    if not getattr(x, "shape", ()):
        raise ValueError(f"{what} has no rows to split. Pass it as a further argument.")
    sharding = jax.typeof(x).sharding
    rows, local_rows = len(x), sharding.shard_shape(x.shape)[0]
    if local_rows % count or not rows:
        where = " on each device" if local_rows < rows else ""
        fitting = [n for n in range(1, local_rows + 1) if local_rows % n == 0]
        raise ValueError(
            f"{what} has {local_rows} rows{where}, which {count} micro-batches do not divide. "
            f"These numbers do: {fitting}."
        )
    return jnp.swapaxes(jnp.reshape(x, (rows // count, count, *x.shape[1:])), 0, 1)


def _shares(weight: Callable[[PyTree], Any] | None, parts: PyTree, count: int) -> Array:
    """Returns each micro-batch's part of the total weight."""
    if weight is None:
        return jnp.full(count, 1 / count)
    weights = jax.vmap(weight)(parts).astype(float)
    if weights.shape != (count,):
        raise ValueError(f"weight must return one number, but its shape is {weights.shape[1:]}.")
    return jnp.where(weights == 0, 0, weights / weights.sum())


def _combine(shares: Array, rows: set[int], stacked: Array, whole: Any) -> Array:
    """Makes one result from those of the micro-batches.

    `whole` has that result's shape, and `rows` has the lengths of the batch's leaves.
    """
    if stacked.ndim > 1 and whole.shape != stacked.shape[1:]:
        if whole.shape[1:] != stacked.shape[2:] or whole.shape[0] not in rows:
            raise ValueError(
                f"An array in aux has the shape {whole.shape}, which depends on the batch. "
                "To be joined, it must have one row for each example."
            )
        return jnp.swapaxes(stacked, 0, 1).reshape(whole.shape)
    shares = shares.reshape(-1, *[1] * (stacked.ndim - 1))
    if not is_float(stacked):
        return jnp.where(shares == 0, 0, stacked).sum(0)
    terms = stacked.astype(_sum_dtype(stacked)) * shares
    return jnp.where(shares == 0, 0, terms).sum(0).astype(stacked.dtype)
