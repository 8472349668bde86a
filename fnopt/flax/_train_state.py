"""Linen's `TrainState`, with the one-pass step."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from fnopt._common.names import PyTree
from fnopt.optim.step import OPTIONS, counter, scalar
from fnopt.optim.transforms import require_step


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState` for a `tx` that has `step`.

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

        `step` is an array beside the parameters, so the second step reuses the first trace.
        """
        require_step(tx, "fnopt.flax.TrainState")
        if opt_state is None:
            opt_state = tx.init(params["params"] if _has_fp8(params) else params)
        return cls(counter(params, ()), apply_fn, params, tx, opt_state, **kwargs)

    def apply_gradients(self, *, grads: PyTree, **kwargs: Any) -> Self:
        """Takes a step. The options of `tx.step` go to it, and other keywords replace fields."""
        options = {
            key: kwargs.pop(key) for key in OPTIONS if key in kwargs and not hasattr(self, key)
        }
        step = self.tx.step
        if _has_fp8(grads):
            inner, opt_state = step(
                grads["params"], self.params["params"], self.opt_state, **options
            )
            scales, old = grads[OVERWRITE_WITH_GRADIENT], self.params[OVERWRITE_WITH_GRADIENT]
            if (found_inf := options.get("found_inf")) is not None:
                scales = optax.tree.where(scalar("found_inf", found_inf) == 0, scales, old)
            params = {"params": inner, OVERWRITE_WITH_GRADIENT: scales}
        else:
            params, opt_state = step(grads, self.params, self.opt_state, **options)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


TrainState.__module__ = "fnopt.flax"  # Pickles record it.


def _has_fp8(tree: PyTree) -> bool:
    """Linen's FP8 layers keep their scales in a collection that its gradient replaces."""
    return isinstance(tree, Mapping) and OVERWRITE_WITH_GRADIENT in tree
