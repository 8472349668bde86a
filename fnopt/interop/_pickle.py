"""An old path."""

from fnopt.interop.formats import Placeholder

__all__ = ["Placeholder"]
