"""The former names of these functions."""

from fnopt.interop.formats._dcp import flatten_optimizer as flatten
from fnopt.interop.formats._dcp import is_flattened
from fnopt.interop.formats._dcp import nest_optimizer as nest

__all__ = ["flatten", "is_flattened", "nest"]
