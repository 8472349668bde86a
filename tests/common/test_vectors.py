import numpy as np
import pytest

from fnopt._common.vectors import vector_names

X = np.zeros(3)


def state(length, moments, batch=()):
    counts = {"count": np.zeros(batch, np.int32), "steps": np.zeros((*batch, length), np.int32)}
    return counts | {"first": moments, "second": None}


def test_elements_are_the_leaves_sorted_by_name():
    tree = [state(3, {2: X, 10: {"first": X}, 3: None, 4: X}), state(1, X, batch=(5,))]
    assert vector_names(tree) == {
        "0.steps": ("0.first.10.first", "0.first.2", "0.first.4"),
        "1.steps": ("1.first",),
    }


def test_a_vector_over_no_leaves():
    assert vector_names(state(1, {"a": None})) == {"steps": ()}


@pytest.mark.parametrize(
    "change", [{"first": [X, X]}, {"count": None}, {"count": X}, {"steps": np.zeros(1)}]
)
def test_a_mere_likeness_is_no_vector(change):
    assert vector_names(state(1, X) | change) == {}
