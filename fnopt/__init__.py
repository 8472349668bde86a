"""PyTorch's training state for JAX."""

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
    "accumulate",
    "adam",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
    "muon",
    "partition",
    "scan_layers",
    "sgd",
    "step_in_backward",
    "tree",
]

_MODULES = ("checkpoint", "flax", "interop", "optim", "sharding", "tree")
_HOMES = {
    **dict.fromkeys(__all__, "optim"),
    **dict.fromkeys(("adam", "adamax", "adamw", "muon", "sgd"), "optim.factories"),
    **dict.fromkeys(("accumulate", "scan_layers", "step_in_backward"), "training"),
}

if TYPE_CHECKING:
    from fnopt import checkpoint as checkpoint
    from fnopt import flax as flax
    from fnopt import interop as interop
    from fnopt import sharding as sharding
    from fnopt import tree
    from fnopt.optim import (
        AdamaxState,
        AdamState,
        AdamWState,
        Group,
        MuonState,
        NamedOptimizer,
        SGDState,
        chain,
        from_state_dict,
        partition,
    )
    from fnopt.optim.factories import adam, adamax, adamw, muon, sgd
    from fnopt.training import accumulate, scan_layers, step_in_backward
else:
    # Everything is imported on first use, so a program loads only the libraries that it needs.
    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"fnopt.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"fnopt.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'fnopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})


_legacy.register()
