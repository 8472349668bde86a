"""Dotted names for the leaves of any pytree."""

from fnopt._common.names import flatten, unflatten

__all__ = ["flatten", "unflatten"]
__path__: list[str] = []  # This was a package, and old pickles name a module in it.
