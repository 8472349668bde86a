import numpy as np
import pytest

from fnopt.tree import _vectors
from fnopt.tree._vectors import declare_vector, vector_names

X = np.zeros(3)


@pytest.fixture(autouse=True)
def declared(monkeypatch):
    monkeypatch.setattr(_vectors, "_declarations", [])
    declare_vector("ages", over="people", beside="year")


def node(length, people):
    return {"ages": np.zeros(length), "people": people, "year": 0}


def test_elements_are_the_leaves_sorted_by_name():
    tree = [node(3, {2: X, 10: {"people": X}, 3: None, 4: X}), node(1, X)]
    assert vector_names(tree) == {
        "0.ages": ("0.people.10.people", "0.people.2", "0.people.4"),
        "1.ages": ("1.people",),
    }


def test_a_vector_over_no_leaves():
    assert vector_names(node(1, {"a": None})) == {"ages": ()}


@pytest.mark.parametrize(
    "tree", [node(2, [X]), {"ages": np.zeros(1), "people": X}, {"ages": np.zeros(1), "year": 0}]
)
def test_a_mere_likeness_is_no_vector(tree):
    assert vector_names(tree) == {}
