"""Flax's training classes, with the one-pass step: Linen's `TrainState` and NNX's `Optimizer`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from fnopt import sharding
from fnopt._common.names import PyTree
from fnopt.optim.state import zero_counts
from fnopt.optim.transforms import optimizer_of, step

if TYPE_CHECKING:
    from fnopt.flax._optimizer import Optimizer

__all__ = ["Optimizer", "TrainState"]


def __getattr__(name: str) -> type:
    # NNX can lag a JAX release and fail to import. That must not take TrainState with it.
    if name == "Optimizer":
        from fnopt.flax._optimizer import Optimizer

        return Optimizer
    raise AttributeError(f"module 'fnopt.flax' has no attribute {name!r}")


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, for any `tx` of fnopt or optax.

    Donate the state to the jitted training step, and it is updated in place.

    Example:
        >>> import fnopt
        >>> state = TrainState.create(apply_fn=None, params={"w": 1.0}, tx=fnopt.adamw(0.1))
        >>> round(float(state.apply_gradients(grads={"w": 0.0}).params["w"]), 4)
        0.999
    """

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable,
        params: PyTree,
        tx: optax.GradientTransformation,
        opt_state: PyTree = None,
        **kwargs: Any,
    ) -> Self:
        """Returns the state at step 0, with `opt_state` if given and else with a fresh one.

        For abstract `params`, such as `plan.abstract`, it is abstract too: a template to load into.
        """
        if opt_state is None:
            opt_state = _initial_state(tx, params["params"] if _has_fp8(params) else params)
        return cls(_initial_step(params, "int32"), apply_fn, params, tx, opt_state, **kwargs)

    def apply_gradients(self, *, grads: PyTree, **kwargs: Any) -> Any:
        """Takes a step. A keyword that names a field replaces it, and the others go to `tx.step`.

        It returns the new state, or with `metrics=True` the pair of that and the metrics.
        """
        fields = {field.name for field in dataclasses.fields(self)}
        options = {key: kwargs.pop(key) for key in list(kwargs) if key not in fields}
        take_step = _step_with_fp8 if _has_fp8(grads) else step
        params, opt_state, *metrics = take_step(
            optimizer_of(self.tx), grads, self.params, self.opt_state, options
        )
        new = self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
        return (new, *metrics) if metrics else new


def _initial_state(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Returns `tx.init(params)`, which is abstract, and sharded like them, if `params` are."""
    optimizer, leaves = optimizer_of(tx), jax.tree.leaves(params)
    if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return optimizer.init(params)
    if _replicated(params):
        return sharding.init_optimizer(tx, params)
    return jax.eval_shape(optimizer.init, params)


def _initial_step(params: PyTree, dtype: str) -> Any:
    """Returns a zero on the devices of `params`, so that the second step reuses the first trace."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
        return jax.ShapeDtypeStruct((), dtype, sharding=_replicated(params))
    return zero_counts(params, ()).astype(dtype)


def _replicated(params: PyTree) -> jax.NamedSharding | None:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(params))
    mesh = next((s.mesh for s in shardings if isinstance(s, jax.NamedSharding)), None)
    return None if mesh is None else jax.NamedSharding(mesh, jax.P())


def _step_with_fp8(
    optimizer: Any, grads: PyTree, params: PyTree, state: PyTree, options: dict[str, Any]
) -> tuple:
    """Steps the parameters, and replaces the scales with their gradient unless it is skipped."""
    found_inf, wants_metrics = options.get("found_inf"), options.get("metrics") is True
    if isinstance(found_inf, str):  # Only the metrics tell what "auto" has found.
        options["metrics"] = True
    inner, state, *metrics = step(optimizer, grads["params"], params["params"], state, options)
    scales, skipped = grads[OVERWRITE_WITH_GRADIENT], metrics[0].skipped if metrics else found_inf
    if skipped is not None:
        scales = optax.tree.where(jnp.any(skipped), params[OVERWRITE_WITH_GRADIENT], scales)
    params = {"params": inner, OVERWRITE_WITH_GRADIENT: scales}
    return (params, state, *metrics) if wants_metrics else (params, state)


def _has_fp8(tree: PyTree) -> bool:
    """Linen's FP8 layers keep their scales in a collection that its gradient replaces."""
    return isinstance(tree, Mapping) and OVERWRITE_WITH_GRADIENT in tree
