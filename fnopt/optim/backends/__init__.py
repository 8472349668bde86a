"""The ways to compute a step: the C++ kernel and XLA."""

from fnopt.optim._kernel import KernelStatus, kernel_status

__all__ = ["KernelStatus", "kernel_status"]
