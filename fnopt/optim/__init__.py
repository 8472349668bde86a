"""Optimizers with PyTorch's results."""

from fnopt.optim.named import NamedOptimizer
from fnopt.optim.rules import AdamaxState, AdamState, AdamWState, MuonState, SGDState
from fnopt.optim.step import Group
from fnopt.optim.step import Metrics as Metrics
from fnopt.optim.transforms import adam, adamax, adamw, chain, from_state_dict, muon, partition, sgd

__all__ = [
    "AdamState",
    "AdamWState",
    "AdamaxState",
    "Group",
    "MuonState",
    "NamedOptimizer",
    "SGDState",
    "adam",
    "adamax",
    "adamw",
    "chain",
    "from_state_dict",
    "muon",
    "partition",
    "sgd",
]

# Pickles record `__module__`, and must not depend on where inside this package a name is defined.
for _name in (*__all__, "Metrics"):
    globals()[_name].__module__ = __name__
