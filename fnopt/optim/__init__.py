"""Optimizers with PyTorch's results."""

from fnopt.optim.named import NamedOptimizer
from fnopt.optim.rules import AdamaxState, AdamState, AdamWState
from fnopt.optim.step import Group
from fnopt.optim.transforms import adam, adamax, adamw, chain, from_state_dict

__all__ = [
    "AdamState",
    "AdamWState",
    "AdamaxState",
    "Group",
    "NamedOptimizer",
    "adam",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
]

# Pickles record `__module__`, and must not depend on where inside this package a name is defined.
for _name in __all__:
    globals()[_name].__module__ = __name__
