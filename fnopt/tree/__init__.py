"""Dotted names for the leaves of any pytree."""

from fnopt.tree._names import flatten, unflatten

__all__ = ["flatten", "unflatten"]
