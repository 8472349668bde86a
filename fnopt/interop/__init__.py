"""Moves weights and optimizer state between fnopt, PyTorch and optax. It needs no torch."""

from fnopt.interop._optax import from_optax, to_optax
from fnopt.interop._param_map import ParamMap
from fnopt.interop._read import read
from fnopt.interop._write import write

__all__ = ["ParamMap", "from_optax", "read", "to_optax", "write"]
