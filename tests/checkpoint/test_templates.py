import numpy as np
import pytest

from fnopt import checkpoint
from tests.checkpoint.helpers import assert_same


@pytest.mark.parametrize("like", [[0], []])
def test_a_list_of_numpy_scalars_loads_whole(path, like):
    order = list(np.array([3, 1, 2]))
    checkpoint.save(path, {"order": order})
    assert_same(checkpoint.load(path, {"order": like}), {"order": order})
