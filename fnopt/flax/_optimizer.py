"""NNX's `Optimizer`, with the one-pass step."""

from typing import Any

import jax
import optax
from flax import nnx

from fnopt._common.names import PyTree
from fnopt.flax import _initial_state, _initial_step
from fnopt.optim import Metrics
from fnopt.optim.transforms import optimizer_of, step


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, for any `tx` of fnopt or optax.

    Donate the model and the optimizer to `nnx.jit`, and both are updated in place.
    `opt_state`, if given, takes the place of `tx.init(nnx.state(model, wrt))`. For an abstract
    model, such as `plan.abstract`, the optimizer is abstract too: a template to load into.
    """

    def __init__(
        self,
        model: object,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter,
        opt_state: PyTree = None,
        **kwargs: Any,
    ) -> None:
        optimizer_of(tx)  # Refuses what is no transformation.

        def init(params: PyTree) -> PyTree:
            state = _initial_state(tx, params) if opt_state is None else opt_state
            return jax.tree.map(_as_placed, state, is_leaf=lambda x: isinstance(x, nnx.Variable))

        super().__init__(model, optax.GradientTransformation(init, tx.update), wrt=wrt, **kwargs)
        self.tx = tx
        self.step.set_value(_initial_step(self._arrays(model), "uint32"))

    def update(self, model: object, grads: PyTree, /, **options: Any) -> Metrics | None:
        """Steps `model`. It returns the metrics if `metrics=True`, and never NNX's updates."""
        trees = self._arrays(grads), self._arrays(model), nnx.as_pure(self.opt_state)
        params, opt_state, *metrics = step(optimizer_of(self.tx), *trees, nnx.as_pure(options))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += 1
        return metrics[0] if metrics else None

    def _arrays(self, node: object) -> PyTree:
        return nnx.as_pure(nnx.state(node, self.wrt, graph=self.graph))


Optimizer.__module__ = "fnopt.flax"  # Pickles record it.


def _as_placed(node: PyTree) -> PyTree:
    """Unboxes a moment on a mesh. NNX would move it to its annotation, and drop a plan's axes."""
    if not isinstance(node, nnx.Variable) or "optimizer_sharding" in node.get_metadata():
        return node
    on_mesh = isinstance(getattr(node.get_value(), "sharding", None), jax.NamedSharding)
    return node.get_value() if on_mesh and "out_sharding" in node.get_metadata() else node
