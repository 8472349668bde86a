"""Flax's training classes, stepping through `tx.step`."""

from typing import TYPE_CHECKING

from fnopt.flax._train_state import TrainState

if TYPE_CHECKING:
    from fnopt.flax._optimizer import Optimizer

__all__ = ["Optimizer", "TrainState"]


def __getattr__(name: str) -> type:
    # NNX can lag a JAX release and fail to import. That must not take TrainState with it.
    if name == "Optimizer":
        from fnopt.flax._optimizer import Optimizer

        return Optimizer
    raise AttributeError(f"module 'fnopt.flax' has no attribute {name!r}")
