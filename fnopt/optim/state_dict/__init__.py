"""State dicts in PyTorch's shape, and the rules that they come from."""

from fnopt.optim.rules import HYPERPARAMETERS, RULES, Rule
from fnopt.optim.state_dict._convert import (
    changed_settings,
    dump,
    restore,
    saved_arguments,
    warn_of_drift,
)
from fnopt.optim.state_dict._read import (
    JOINT_NORM,
    Names,
    ParamGroup,
    Saved,
    StateDict,
    check_group,
    names_by_key,
    read,
    rule_of,
)
