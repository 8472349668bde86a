"""An old path."""

from fnopt.interop.formats import FORMATS

__all__ = ["FORMATS"]
