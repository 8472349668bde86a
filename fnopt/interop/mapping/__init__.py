"""Links a PyTorch model's tensors to a JAX model's parameters."""

from fnopt.interop.mapping._param_map import ParamMap
from fnopt.interop.mapping._rules import bare
from fnopt.interop.mapping._values import Offset, Pad, Reorder, Scale

__all__ = ["Offset", "Pad", "ParamMap", "Reorder", "Scale", "bare"]
