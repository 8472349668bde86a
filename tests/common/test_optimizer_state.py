import numpy as np
import optax
import pytest

from fnopt._common.optimizer_state import MOMENT_FIELDS, mirrors, vector_names
from fnopt.optim.rules import RULES

X = np.zeros(3)


def state(length, moments, batch=()):
    counts = {"count": np.zeros(batch, np.int32), "steps": np.zeros((*batch, length), np.int32)}
    return counts | {"exp_avg": moments, "exp_inf": moments}


def test_every_rule_is_recognized():
    assert {rule.slots for rule in RULES.values()} <= set(MOMENT_FIELDS)


def test_elements_are_the_leaves_sorted_by_name():
    tree = [state(3, {2: X, 10: {"exp_avg": X}, 3: None, 4: X}), state(1, X, batch=(5,))]
    assert vector_names(tree) == {
        "0.steps": ("0.exp_avg.10.exp_avg", "0.exp_avg.2", "0.exp_avg.4"),
        "1.steps": ("1.exp_avg",),
    }


def test_a_vector_over_no_leaves():
    assert vector_names(state(1, {"a": None})) == {"steps": ()}


@pytest.mark.parametrize(
    "change",
    [{"exp_avg": [X, X]}, {"count": None}, {"count": X}, {"steps": np.zeros(1)}, {"notes": X}],
)
def test_a_mere_likeness_is_no_vector(change):
    assert vector_names(state(1, X) | change) == {}


def test_a_users_own_counts_are_left_alone():
    tree = {"count": np.int32(2), "steps": np.zeros(2, np.int32), "model": {"a": X, "b": X}}
    assert vector_names(tree) == {}


def test_mirrors_tell_moments_from_counts():
    params = {"a": {"w": X}, "w": X}
    assert mirrors(optax.adam(0.1).init(params), {"a.w", "w"}) == {
        "0.count": (None, ("0", "count")),
        "0.mu.a.w": ("a.w", ("0", "mu")),
        "0.mu.w": ("w", ("0", "mu")),
        "0.nu.a.w": ("a.w", ("0", "nu")),
        "0.nu.w": ("w", ("0", "nu")),
    }
