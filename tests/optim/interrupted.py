"""Interrupts the methods of a `NamedOptimizer`, and sees whether it is left whole."""

import contextlib
import gc
import random
import signal
import time

import jax
import numpy as np

import fnopt
from tests.interrupts import AtLine, sigint_after
from tests.optim.helpers import arrays

SHAPES = {"a": (5, 3), "b": (5, 3), "c": (4,), "late": (2,)}
PARAMS, GRADS = arrays(0, shapes=SHAPES), arrays(1, shapes=SHAPES)


def make():
    return fnopt.NamedOptimizer(PARAMS, groups=[fnopt.Group("late", frozen=True)])


def other_run():
    groups = [fnopt.Group("late", frozen=True), fnopt.Group("c", lr=0.5)]
    optimizer = fnopt.NamedOptimizer(PARAMS, groups=groups, max_grad_norm=1.0)
    optimizer.step(GRADS)
    return optimizer.state_dict()


def calls():
    saved = other_run()
    return {
        "step": lambda optimizer: optimizer.step(GRADS),
        "step_param": lambda optimizer: optimizer.step_param("b", GRADS["b"]),
        "load_state_dict": lambda optimizer: optimizer.load_state_dict(saved),
        "add_param_group": lambda optimizer: optimizer.add_param_group({"params": ["late"]}),
    }


def contents(optimizer):
    """Everything that it holds, as plain values. `None` if an array of it was deleted."""
    try:
        held = optimizer.params, optimizer.state_dict()
        return jax.tree.map(lambda x: np.asarray(x).tolist(), held)
    except RuntimeError:
        return None


class SignalAtLine(AtLine):
    """Sends a real SIGINT at the line, so that the code may defer it."""

    def _trace(self, *arguments):
        try:
            return super()._trace(*arguments)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
            return self._trace


@contextlib.contextmanager
def _audible():
    """A background job ignores SIGINT, and an exception in JAX's gc callback is only printed."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, handler)


@_audible()
def at_lines(call, sample=None):
    """Interrupts each line that `call` runs. Returns how many were tried, and those that failed.

    A `sample` has that many at random, and all the last lines, where the state changes hands.
    """
    optimizer = make()
    call(make())  # Compiles.
    before = contents(optimizer)
    with AtLine() as counted:
        call(optimizer)
    after = contents(optimizer)
    assert before != after
    numbers = range(len(counted.lines))
    if sample is not None:
        last = [i for i in numbers if counted.lines[i][1] in ("step", "_keep", "_adopt")]
        last += numbers[-10:]
        numbers = sorted({*random.Random(0).sample(numbers, sample), *last})
    failed, optimizer = [], make()
    for number in numbers:
        with contextlib.suppress(KeyboardInterrupt), SignalAtLine(number):
            call(optimizer)
        if (found := contents(optimizer)) != before:
            failed += [] if found == after else [counted.lines[number]]
            optimizer = make()
    return len(numbers), failed


@_audible()
def by_signals(tries, number=signal.SIGINT):
    """Sends real signals into a loop of steps. Returns how many of them left it broken."""
    rng, reference, failed = random.Random(0), make(), 0
    expected = [contents(reference)]
    make().step(GRADS)
    for _ in range(tries):
        optimizer, deadline = make(), time.monotonic() + 10
        with (
            contextlib.suppress(KeyboardInterrupt),
            sigint_after(rng.uniform(0.001, 0.005), number),
        ):
            while time.monotonic() < deadline:
                optimizer.step(GRADS)
            raise AssertionError("The signal was lost.")
        found = contents(optimizer)
        count = found[1]["param_groups"][0]["count"] if found else 0
        while len(expected) <= count:
            reference.step(GRADS)
            expected.append(contents(reference))
        failed += found != expected[count]
    return failed
