"""Weights on a mesh over two processes."""

import importlib.util

import jax
import numpy as np

from fnopt import interop
from tests import processes
from tests.interop.helpers import assert_same

WEIGHTS = {f"{i}.weight": np.arange(32, dtype="f4").reshape(4, 8) + i for i in range(4)}


def there_and_back():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    kernel = jax.ShapeDtypeStruct((8, 4), "float32", sharding=sharding)
    like, weights = [{"kernel": kernel}] * 4, dict(WEIGHTS)
    mapping = interop.ParamMap(weights, like, layouts={"*": "linear"})
    if jax.process_index() == 0:  # Alone, it would hang if placing took a collective.
        if importlib.util.find_spec("torch"):
            weights["0.weight"] = importlib.import_module("torch").tensor(weights["0.weight"])
        mapping.params_from_torch(weights, like)
    return mapping.params_to_torch(mapping.params_from_torch(weights, like))


def test_each_process_places_its_own_shards():
    for back in processes.run(there_and_back, 2):
        assert_same(back, WEIGHTS)
