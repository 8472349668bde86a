"""PyTorch's training state for JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fnopt import tree
from fnopt.optim import (
    AdamaxState,
    AdamWState,
    Group,
    NamedOptimizer,
    adamax,
    adamw,
    chain,
    from_state_dict,
)

if TYPE_CHECKING:
    from fnopt import checkpoint as checkpoint
    from fnopt import flax as flax
    from fnopt import interop as interop
    from fnopt import sharding as sharding

__version__ = "0.1.0"

__all__ = [
    "AdamWState",
    "AdamaxState",
    "Group",
    "NamedOptimizer",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
    "tree",
]

# Imported on first use, so that `import fnopt` loads neither Orbax nor Flax.
_LAZY = ("checkpoint", "flax", "interop", "sharding")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"fnopt.{name}")
    raise AttributeError(f"module 'fnopt' has no attribute {name!r}")
