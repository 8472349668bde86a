"""`fully_shard` for pytrees, on JAX's own partitioner."""

from fnopt.sharding._arrays import fill, fully_shard, materialize
from fnopt.sharding._plan import plan
from fnopt.sharding._state import init_optimizer

__all__ = ["fill", "fully_shard", "init_optimizer", "materialize", "plan"]
