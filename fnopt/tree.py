"""Dotted names for the leaves of any pytree."""

from fnopt._common.names import flatten, unflatten

__all__ = ["flatten", "unflatten"]
