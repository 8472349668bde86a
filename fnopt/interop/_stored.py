"""An old path."""

from fnopt._common.lazy import LazyArray as Stored

__all__ = ["Stored"]
