"""`fully_shard` for pytrees, on JAX's own partitioner."""

from fnopt.sharding._arrays import fill, fully_shard, init_optimizer, materialize
from fnopt.sharding._plan import plan
from fnopt.sharding._report import report

__all__ = ["fill", "fully_shard", "init_optimizer", "materialize", "plan", "report"]
