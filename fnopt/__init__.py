"""PyTorch's training state for JAX."""

from fnopt import tree

__version__ = "0.1.0"

__all__ = ["tree"]
