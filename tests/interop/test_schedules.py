"""Schedules rebuilt from the state of PyTorch's own schedulers."""

import copy
import pickle

import jax
import numpy as np
import pytest

from fnopt.interop.runs._schedules import (
    Clock,
    Schedule,
    Scheduler,
    UnknownScheduleError,
    advanced,
    momentum_schedule,
    rate_schedules,
)

torch = pytest.importorskip("torch")
lr = torch.optim.lr_scheduler

STEPS = 24
SCHEDULERS = {
    "step": lambda o: lr.StepLR(o, 4, 0.5),
    "multi_step": lambda o: lr.MultiStepLR(o, [3, 9, 9], 0.5),
    "constant": lambda o: lr.ConstantLR(o, 0.25, 7),
    "linear": lambda o: lr.LinearLR(o, 0.1, 0.9, 11),
    "exponential": lambda o: lr.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lr.PolynomialLR(o, 20, 2.0),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 15, 1e-3),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 7),
    "longer_restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2, 1e-3),
    "one_cycle": lambda o: lr.OneCycleLR(o, [1.0, 0.5], STEPS + 1, cycle_momentum=False),
    "three_phases": lambda o: lr.OneCycleLR(
        o, 1.0, STEPS + 1, anneal_strategy="linear", three_phase=True, cycle_momentum=False
    ),
    "triangular2": lambda o: lr.CyclicLR(o, 0.1, [1, 2], 3, 4, "triangular2", cycle_momentum=False),
    "exp_range": lambda o: lr.CyclicLR(o, 0.1, 1, 3, None, "exp_range", 0.9, cycle_momentum=False),
    "sequential": lambda o: lr.SequentialLR(
        o,
        [lr.LinearLR(o, 0.1, 1, 4), lr.CosineAnnealingWarmRestarts(o, 3), lr.MultiStepLR(o, [2])],
        [4, 15],
    ),
    "chained": lambda o: lr.ChainedScheduler([lr.LinearLR(o, 0.1, 1, 8), lr.ExponentialLR(o, 0.9)]),
}


def history(make, algorithm=torch.optim.SGD):
    """The scheduler's state and the groups before each step."""
    groups = [{"params": [torch.ones(1)], "lr": rate} for rate in (0.1, 0.02)]
    scheduler, states = make(optimizer := algorithm(groups)), []
    for _ in range(STEPS):
        states.append(copy.deepcopy((scheduler.state_dict(), optimizer.state_dict())))
        optimizer.step()
        scheduler.step()
    return states


def positions(state):
    own = {key: state.get(key) for key in ("last_epoch", "T_cur", "T_i")}
    return [own, *map(positions, state.get("_schedulers", ()))]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_rates_and_positions_are_pytorchs(name):
    states = history(SCHEDULERS[name])
    state, saved = states[2]
    scheduler = Scheduler(state, Clock(0))
    schedules = rate_schedules([scheduler], saved["param_groups"], 2)
    assert pickle.loads(pickle.dumps(schedules)) == schedules
    rates = jax.jit(jax.vmap(lambda t: [schedule(t) for schedule in schedules]))(np.arange(STEPS))
    expected = [[group["lr"] for group in saved["param_groups"]] for _, saved in states]
    np.testing.assert_allclose(np.transpose(rates), expected, rtol=5e-6, atol=1e-8)
    for count, (later, saved) in list(enumerate(states))[2:]:
        moved = advanced(state, scheduler.steps_until(count), saved["param_groups"])
        assert (positions(moved), moved["_last_lr"]) == (positions(later), later["_last_lr"])


@pytest.mark.parametrize("algorithm", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr.OneCycleLR(o, 1.0, STEPS + 1, max_momentum=[0.95, 0.9]),
        lambda o: lr.OneCycleLR(o, 1.0, STEPS + 1, anneal_strategy="linear", three_phase=True),
        lambda o: lr.CyclicLR(o, 0.1, 1, 3, 4, "triangular2", base_momentum=[0.5, 0.7]),
    ],
)
def test_the_momentum_cycles_as_pytorchs(make, algorithm):
    states = history(make, algorithm)
    state, saved = states[2]
    for i, group in enumerate(saved["param_groups"]):
        cycle = momentum_schedule([Scheduler(state, Clock(0))], group, 2)
        groups = (saved["param_groups"][i] for _, saved in states)
        expected = [g["betas"][0] if "betas" in g else g["momentum"] for g in groups]
        np.testing.assert_allclose(jax.vmap(cycle)(np.arange(STEPS)), expected, rtol=1e-6)


def test_a_slow_decay_keeps_its_digits():
    rate = Schedule.of("ExponentialLR", base=1.0, gamma=0.99999)(100_000)
    assert rate == pytest.approx(0.99999**100_000, rel=1e-6)


class Warmed(lr.CosineAnnealingLR):
    def __init__(self, optimizer):
        self.warmup = 3
        super().__init__(optimizer, 10)


class Halved(lr.StepLR):
    def get_lr(self):
        return [base / 2 for base in self.base_lrs]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda o: lr.LambdaLR(o, lambda t: 1), "does not save its function"),
        (Warmed, "'warmup', is none of PyTorch's"),
        (lambda o: Halved(o, 100), r"StepLR\(.*gives 0.1 at step 2, but the saved value is 0.05"),
        (
            lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.CosineAnnealingLR(o, 9, 1e-9)]),
            "no closed form together",
        ),
    ],
)
def test_what_has_no_known_formula(make, cause):
    state, saved = history(make)[2]
    with pytest.raises(UnknownScheduleError, match=cause):
        rate_schedules([Scheduler(state, Clock(0))], saved["param_groups"], 2)
