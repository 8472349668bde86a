"""One step of a rule: its settings, its state and its inputs, all matched by name."""

from fnopt.optim.step._groups import Exactly, Group, Leaves, assign, owners
from fnopt.optim.step._inputs import (
    as_arrays,
    beside,
    counter,
    grads_by_name,
    match_active,
    match_grads,
    scalar,
    unboxed,
)
from fnopt.optim.step._options import OPTIONS, Metrics, Options, clipping, grad_norm, joint
from fnopt.optim.step._settings import SHARED, Settings, Structure, label
from fnopt.optim.step._state import FlatState, mirrored, moments_by_name
from fnopt.optim.step._step import RuleStep, no_step
