"""The parts of a training step around the optimizer: its layers, and their gradients."""

from fnopt.training._accumulate import accumulate
from fnopt.training._backward import step_in_backward
from fnopt.training._layers import scan_layers

__all__ = ["accumulate", "scan_layers", "step_in_backward"]
