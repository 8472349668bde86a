"""The checks that `benchmarks.device` runs can fail, and their runner goes on past a failure."""

import os
import time
from functools import partial
from importlib import import_module

import jax.numpy as jnp
import pytest

import fnopt
from tests.device import checks, parts
from tests.device.checks import through_step

SHAPES = {"w1": (48, 192)}


def test_a_part_that_fails_or_lacks_a_package_does_not_stop_the_rest():
    todo = {
        "raises": partial(int, "x"),
        "lacks a package": partial(import_module, "no_such_package.module"),
        "lacks a module": partial(import_module, "json.no_such_module"),
        "dies": partial(os._exit, 7),
        "passes": partial(str, "fine"),
    }
    assert parts.run(todo, 600, 600) == [
        ("raises", "FAILED", "ValueError: invalid literal for int() with base 10: 'x'"),
        ("lacks a package", "skipped", "no_such_package is not installed"),
        ("lacks a module", "FAILED", "ModuleNotFoundError: No module named 'json.no_such_module'"),
        ("dies", "FAILED", "its process ended with code 7"),
        ("passes", "ok", "fine"),
    ]


def test_a_part_that_hangs_is_stopped_and_one_that_never_ran_has_not_passed():
    todo = {"hangs": partial(time.sleep, 600), "late": partial(str, "fine")}
    assert [row.outcome for row in parts.run(todo, 0.1, 600)] == ["FAILED", "FAILED"]


def test_a_contender_that_cannot_run_drops_out_alone():
    makers = {"absent": partial(import_module, "no_such_package"), "present": lambda: int}
    started, rows = parts.start("step", makers, lambda run: run(1))
    assert started == {"present": int}
    assert rows == {"absent": ("step: absent", "skipped", "no_such_package is not installed")}


def stepping_as(tx):
    return lambda _, **options: through_step(tx, **options)


def with_one_nan(tx):
    def step(grads, carry):
        params, state = tx.step(grads, *carry)
        return {"w1": params["w1"].at[-1, -1].set(jnp.nan)}, state

    return step


@pytest.mark.parametrize(
    ("name", "route", "message"),
    [
        ("adamw", stepping_as(fnopt.adamw(0.01, weight_decay=0.098)), "params.w1.*float32 error"),
        ("adamw", with_one_nan, "params.w1 after step 1: float32 error nan"),
        (
            "stochastic rounding",
            stepping_as(
                fnopt.adamw(0.01, weight_decay=0.1, state_dtype="bfloat16", rounding="nearest")
            ),
            "rounded otherwise",
        ),
        ("muon", stepping_as(fnopt.muon(0.01, ns_steps=4)), "Muon's error"),
        (
            "loss scaling, one step skipped",
            lambda tx, grad_scale, found_inf: through_step(tx, grad_scale=grad_scale),
            "a skipped step changed params.w1",
        ),
    ],
)
def test_a_wrong_result_fails_a_check(name, route, message):
    with pytest.raises(checks.WrongResult, match=message):
        checks.steps(checks.CASES[name]._replace(route=route), SHAPES)
