"""The rules against PyTorch in every mode, and on the inputs of PyTorch's own tests.

It is too slow for each run: `pytest tests/optim/parity_sweep.py`.
"""

import pytest
import torch

from fnopt.optim.rules import RULES
from tests.optim.helpers import both_forms, both_routes, by_step
from tests.optim.test_parity import CASES, MORE_CASES, TOLERANCE, distance_after_200_steps


def inputs_of_optim_db():
    """The options that PyTorch tests, less those that only pick an implementation."""
    from torch.testing._internal.common_optimizers import optim_db

    for name in ("adam", "adamw", "adamax", "sgd"):
        rule = RULES[name]
        (info,) = (info for info in optim_db if info.optim_cls.__name__ == rule.title)
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float32):
            options = {key: case.kwargs[key] for key in rule.hyperparameters if key in case.kwargs}
            # With a float32 tensor, PyTorch would also compute its scalars in float32.
            plain = {
                key: tuple(map(float, x))
                if key == "betas"
                else x.item()
                if torch.is_tensor(x)
                else x
                for key, x in options.items()
            }
            yield pytest.param(name, plain, id=f"{name}, {case.desc}")


@both_forms
@both_routes
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rule", "options"), CASES + MORE_CASES, ids=str)
def test_every_mode(rule, options, dtype, route, fused):
    assert distance_after_200_steps(rule, options, dtype, route, fused) <= TOLERANCE[dtype]


@both_forms
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rule", "options"), list(inputs_of_optim_db()))
def test_optim_db(rule, options, dtype, fused):
    assert distance_after_200_steps(rule, options, dtype, by_step, fused) <= TOLERANCE[dtype]
