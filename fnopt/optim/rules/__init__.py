"""The algorithms. All that is particular to one of them is in its module."""

from fnopt.optim.rules._adam import Adam, Adamax, AdamaxState, AdamState, AdamW, AdamWState
from fnopt.optim.rules._muon import Muon, MuonState
from fnopt.optim.rules._rule import Moments, Rule, sqrt
from fnopt.optim.rules._sgd import SGD, SGDState

State = AdamWState | AdamState | AdamaxState | SGDState | MuonState
# A state dict that names no rule is from the first that fits, so Adam without decay is AdamW.
RULES: dict[str, Rule] = {rule.name: rule for rule in (AdamW(), Adam(), Adamax(), SGD(), Muon())}
# Rules that share the name of a hyperparameter also share its check.
HYPERPARAMETERS = {key: check for r in RULES.values() for key, check in r.hyperparameters.items()}
