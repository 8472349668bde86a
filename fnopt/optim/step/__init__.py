"""One step of a rule: its settings, its state and its inputs, all matched by name."""

from fnopt.optim.step._groups import Exactly, Group, Leaves, assign
from fnopt.optim.step._inputs import OPTIONS, Options, as_arrays, beside, counter, scalar, unboxed
from fnopt.optim.step._settings import SHARED, Settings, Structure
from fnopt.optim.step._state import FlatState, mirrored, moments_by_name
from fnopt.optim.step._step import RuleStep
