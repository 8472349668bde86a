"""`fnopt convert`: rewrites a checkpoint in another format, one array at a time."""

import argparse
import errno
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from fnopt import checkpoint
from fnopt._common.errors import naming
from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.tables import printable
from fnopt._common.tiling import Chunk
from fnopt.cli._output import byte_progress, count
from fnopt.cli._sources import is_foreign, open_path, sortable, tree_of
from fnopt.interop.formats import Placeholder, map_leaves, open_tree, plain, select, write

_SUFFIXES = {".pt": "torch", ".pth": "torch", ".bin": "torch", ".safetensors": "safetensors"}


def run(args: argparse.Namespace) -> int:
    """Writes the destination, whole or not at all, and prints what it holds."""
    destination = Path(args.destination).expanduser()
    format: Any = args.format or _SUFFIXES.get(destination.suffix.lower(), "fnopt")
    if not args.overwrite and (destination.is_file() or any(destination.glob("*"))):
        raise OSError(errno.EEXIST, f"{args.destination} exists. --overwrite replaces it.")
    if is_foreign(args.source):
        return _convert(args, open_tree(args.source), destination, format)
    with open_path(args.source) as source:
        if format == "fnopt":
            raise ValueError(
                f"fnopt loads {args.source} as it is. To leave for PyTorch, pass --format."
            )
        return _convert(args, tree_of(source, f"Cannot read {args.source}"), destination, format)


def _convert(args: argparse.Namespace, tree: Any, destination: Path, format: Any) -> int:
    with naming(f"Cannot read {args.source}"):
        tree = select(tree, args.keys) if args.keys else tree
        unknown = {leaf.name for leaf in _leaves(tree, Placeholder)}
        tree = plain(tree)
    if unknown:
        print(
            f"fnopt: objects of {listing(unknown)} become dicts of their fields.", file=sys.stderr
        )

    arrays = _leaves(tree, LazyArray)
    total = sum(array.nbytes for array in arrays)
    with byte_progress("Converting", total) as advance:
        # Views that are equal become one object, which the writers store once.
        counted = {array: _counted(array, advance) for array in arrays}
        tree = map_leaves(lambda _, x: counted[x] if isinstance(x, LazyArray) else x, tree)
        if format == "fnopt":
            checkpoint.save(destination, sortable(tree), overwrite=args.overwrite)
        else:
            write(destination, tree, format, overwrite=args.overwrite)
    sizes = f"{count(len(arrays), 'array')}, {filesize.decimal(total)}"
    print(printable(f"Wrote {args.destination} as {format} ({sizes})."))
    return 0


def _leaves(tree: Any, kind: Any) -> set[Any]:
    found: set[Any] = set()
    map_leaves(lambda _, leaf: found.add(leaf) if isinstance(leaf, kind) else None, tree)
    return found


def _counted(array: LazyArray, advance: Callable[[int], None]) -> LazyArray:
    def fill(chunk: Chunk, out: np.ndarray) -> None:
        array.fill(chunk, out)
        advance(out.nbytes)

    return LazyArray(array.shape, array.dtype, fill)
