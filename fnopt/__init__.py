"""PyTorch's training state for JAX."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

from fnopt import _legacy

__version__ = "0.1.0"

__all__ = [
    "AdamState",
    "AdamWState",
    "AdamaxState",
    "Group",
    "MuonState",
    "NamedOptimizer",
    "SGDState",
    "adam",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
    "muon",
    "partition",
    "sgd",
    "tree",
]

_MODULES = ("checkpoint", "flax", "interop", "optim", "sharding", "tree")

if TYPE_CHECKING:
    from fnopt import checkpoint as checkpoint
    from fnopt import flax as flax
    from fnopt import interop as interop
    from fnopt import sharding as sharding
    from fnopt import tree
    from fnopt.optim import *
else:
    # Everything is imported on first use, so a program loads only the libraries that it needs.
    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"fnopt.{name}")
        if name in __all__:
            return getattr(importlib.import_module("fnopt.optim"), name)
        raise AttributeError(f"module 'fnopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})


_legacy.register()
