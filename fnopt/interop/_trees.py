"""An old path."""

from fnopt.interop.formats import is_array, map_leaves, plain, select

__all__ = ["is_array", "map_leaves", "plain", "select"]
