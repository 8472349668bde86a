"""Links a PyTorch model's tensors to a JAX model's parameters."""

from fnopt.interop.mapping._param_map import ParamMap
from fnopt.interop.mapping._rules import bare

__all__ = ["ParamMap", "bare"]
