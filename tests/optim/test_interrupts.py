"""A sample of what benchmarks/interrupted_steps.py tries in full."""

import pytest

from tests.optim import interrupted


@pytest.mark.parametrize("method", ["step", "step_param", "load_state_dict", "add_param_group"])
def test_an_interrupt_at_any_line_leaves_the_state_before_or_after(method):
    tried, failed = interrupted.at_lines(interrupted.calls()[method], sample=20)
    assert tried > 25
    assert not failed


def test_real_signals_leave_a_whole_step():
    assert interrupted.by_signals(20) == 0
