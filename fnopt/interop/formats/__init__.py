"""PyTorch's file formats. Nothing here knows of models or optimizers' rules."""

from fnopt.interop.formats import flattened
from fnopt.interop.formats._files import located
from fnopt.interop.formats._gather import on_first_process
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._read import entry_points, in_memory, open_tree, read, read_json
from fnopt.interop.formats._torch import revise
from fnopt.interop.formats._trees import is_array, map_leaves, plain, select
from fnopt.interop.formats._write import FORMATS, write

__all__ = [
    "FORMATS",
    "Placeholder",
    "entry_points",
    "flattened",
    "in_memory",
    "is_array",
    "located",
    "map_leaves",
    "on_first_process",
    "open_tree",
    "plain",
    "read",
    "read_json",
    "revise",
    "select",
    "write",
]
