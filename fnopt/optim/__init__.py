"""Optimizers with PyTorch's results. `fnopt` exports them."""

from fnopt._legacy import pickled_factory as __getattr__  # noqa: F401
from fnopt.optim._named_optimizer import NamedOptimizer
from fnopt.optim._optimizer import Metrics
from fnopt.optim.groups import Group
from fnopt.optim.rules import AdamaxState, AdamState, AdamWState, MuonState, SGDState
from fnopt.optim.transforms import chain, from_state_dict, partition

__all__ = [
    "AdamState",
    "AdamWState",
    "AdamaxState",
    "Group",
    "Metrics",
    "MuonState",
    "NamedOptimizer",
    "SGDState",
    "chain",
    "from_state_dict",
    "partition",
]

# Pickles record `__module__`, and must not depend on where inside this package a name is defined.
for _name in __all__:
    globals()[_name].__module__ = __name__
