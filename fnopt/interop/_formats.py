"""An old path."""

from fnopt.interop.formats import entry_points, open_tree

__all__ = ["entry_points", "open_tree"]
