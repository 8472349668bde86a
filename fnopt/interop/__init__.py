"""Moves weights and optimizer state between fnopt, PyTorch and optax. It needs no torch."""

import importlib
from typing import TYPE_CHECKING

from fnopt.interop.formats import read, write

if TYPE_CHECKING:
    from fnopt.interop._compare import compare
    from fnopt.interop._optax import from_optax, to_optax
    from fnopt.interop.mapping import ParamMap
    from fnopt.interop.mapping._links import Offset, Pad, Reorder, Scale
    from fnopt.interop.runs._run import read_run

__all__ = [
    "Offset",
    "Pad",
    "ParamMap",
    "Reorder",
    "Scale",
    "compare",
    "from_optax",
    "read",
    "read_run",
    "to_optax",
    "write",
]

# Imported on first use, so that reading a file loads neither optax nor the optimizers.
_LAZY = {
    **dict.fromkeys(["Offset", "Pad", "Reorder", "Scale"], "mapping._links"),
    "ParamMap": "mapping",
    "compare": "_compare",
    "read_run": "runs._run",
    "from_optax": "_optax",
    "to_optax": "_optax",
}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
