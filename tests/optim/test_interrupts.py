"""A sample of what benchmarks/interrupted_steps.py tries in full."""

import signal

import pytest

from fnopt._common.interrupts import deferred_signals
from tests.optim import interrupted


@pytest.mark.parametrize("method", ["step", "step_param", "load_state_dict", "add_param_group"])
def test_an_interrupt_at_any_line_leaves_the_state_before_or_after(method):
    tried, failed = interrupted.at_lines(interrupted.calls()[method], sample=20)
    assert tried > 25
    assert not failed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_real_signals_leave_a_whole_step(number):
    assert interrupted.by_signals(15, number) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGALRM, signal.SIGHUP])
def test_any_signal_waits_for_the_end_of_the_block(number):
    events = []
    before = signal.signal(number, lambda *_: events.append("handled"))
    try:
        with deferred_signals():
            signal.raise_signal(number)
            events.append("finished")
    finally:
        signal.signal(number, before)
    assert events == ["finished", "handled"]
