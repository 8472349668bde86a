"""Moved names."""

from fnopt.optim.options import Metrics as Metrics
from fnopt.optim.options import StepOptions as Options  # noqa: F401
from fnopt.optim.state import counter as counter
from fnopt.optim.state import on_device_of as beside  # noqa: F401
