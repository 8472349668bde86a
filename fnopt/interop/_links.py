"""An old path."""

from fnopt.interop.mapping._links import Link

__all__ = ["Link"]
