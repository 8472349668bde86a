"""The stateful optimizer in PyTorch's style."""

from fnopt.optim.named._optimizer import NamedOptimizer
