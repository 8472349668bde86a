"""The algorithms. Each module owns all that is particular to one, and the rest of fnopt asks it."""

from fnopt.optim.rules._adam import Adam, AdamState, AdamW, AdamWState
from fnopt.optim.rules._adamax import Adamax, AdamaxState
from fnopt.optim.rules._encoding import (
    Encoding,
    change,
    compute_dtype,
    noise_keys,
    noise_like,
    values_of,
)
from fnopt.optim.rules._hyperparameters import (
    SCHEDULED,
    Scalar,
    ScalarOrSchedule,
    Values,
    checked,
    flag,
    number,
)
from fnopt.optim.rules._muon import Axes, Muon, MuonState
from fnopt.optim.rules._rule import MatrixRule, Moments, Rule, State, sqrt
from fnopt.optim.rules._sgd import SGD, SGDState

# A state dict that names no rule is from the first that fits, so Adam without decay is AdamW.
RULES: dict[str, Rule] = {rule.name: rule for rule in (AdamW(), Adam(), Adamax(), SGD(), Muon())}
# Rules that share the name of a hyperparameter also share its check.
HYPERPARAMETERS = {key: check for r in RULES.values() for key, check in r.hyperparameters.items()}
