"""Links a PyTorch model's tensors to a JAX model's parameters."""

from fnopt.interop.mapping._pairing import bare
from fnopt.interop.mapping._param_map import ParamMap

__all__ = ["ParamMap", "bare"]
