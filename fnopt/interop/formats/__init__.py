"""Reads and writes PyTorch's file formats. Nothing here knows about models or training runs."""

from fnopt.interop.formats._dcp import flatten_optimizer, is_dcp, is_flattened, nest_optimizer
from fnopt.interop.formats._files import located, reshaped, row_major
from fnopt.interop.formats._io import (
    FILE,
    FORMATS,
    entry_points,
    folder_kind,
    on_first_process,
    open_part,
    open_tree,
    parse_tree,
    read,
    read_json,
    write,
)
from fnopt.interop.formats._pickle import Placeholder
from fnopt.interop.formats._torch import revise
from fnopt.interop.formats._trees import is_array, map_leaves, plain, select

__all__ = [
    "FILE",
    "FORMATS",
    "Placeholder",
    "entry_points",
    "flatten_optimizer",
    "folder_kind",
    "is_array",
    "is_dcp",
    "is_flattened",
    "located",
    "map_leaves",
    "nest_optimizer",
    "on_first_process",
    "open_part",
    "open_tree",
    "parse_tree",
    "plain",
    "read",
    "read_json",
    "reshaped",
    "revise",
    "row_major",
    "select",
    "write",
]
