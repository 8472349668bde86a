"""`fully_shard` for pytrees, on JAX's own partitioner."""

from fnopt.sharding._init import fill, init_optimizer, materialize
from fnopt.sharding._place import fully_shard
from fnopt.sharding._plan import plan

__all__ = ["fill", "fully_shard", "init_optimizer", "materialize", "plan"]
