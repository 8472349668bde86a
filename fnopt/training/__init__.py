"""The parts of a training step that come before the optimizer."""

from fnopt.training._accumulate import accumulate
from fnopt.training._layers import scan_layers

__all__ = ["accumulate", "scan_layers"]
