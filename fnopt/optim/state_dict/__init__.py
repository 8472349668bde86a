"""State dicts in PyTorch's shape."""

from fnopt.optim._hyperparameters import HYPERPARAMETERS
from fnopt.optim._saved import Names, names_by_key

__all__ = ["HYPERPARAMETERS", "Names", "names_by_key"]
