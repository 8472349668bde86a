"""AdamW and Adamax with PyTorch's results."""

from fnopt.optim._adamax import AdamaxState, adamax
from fnopt.optim._adamw import AdamWState, adamw
from fnopt.optim._chain import chain
from fnopt.optim._groups import Group
from fnopt.optim._named import NamedOptimizer
from fnopt.optim._rebuild import from_state_dict

__all__ = [
    "AdamWState",
    "AdamaxState",
    "Group",
    "NamedOptimizer",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
]
