"""PyTorch's file formats. Nothing here knows of models or optimizers' rules."""

from fnopt.interop.formats import flattened
from fnopt.interop.formats._files import located
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._read import entry_points, open_tree, read
from fnopt.interop.formats._trees import is_array, map_leaves, plain, select
from fnopt.interop.formats._write import FORMATS, write

__all__ = ["FORMATS", "Placeholder", "entry_points", "flattened", "is_array", "located"]
__all__ += ["map_leaves", "open_tree", "plain", "read", "select", "write"]
