"""`fnopt convert`: rewrites a checkpoint in another format or place, one array at a time."""

import argparse
import errno
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
from rich import filesize

from fnopt import checkpoint
from fnopt._common import optimizer_state
from fnopt._common.errors import naming, raise_all
from fnopt._common.lazy import LazyArray, verify
from fnopt._common.names import listing
from fnopt._common.tables import printable
from fnopt._common.tiling import Chunk
from fnopt._storage import Location, locate, on_disk
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format import Source, copy, is_checkpoint
from fnopt.checkpoint.load_plan import choose, unpaired_code_errors
from fnopt.cli._output import byte_progress, count
from fnopt.cli._sources import SUFFIXES, is_foreign, open_path, sortable, tree_of
from fnopt.interop.formats import (
    Placeholder,
    map_leaves,
    named_leaves,
    open_tree,
    plain,
    select,
    write,
)


def run(args: argparse.Namespace) -> int:
    """Writes the destination, whole or not at all, and prints what it holds."""
    format: Any = args.format or SUFFIXES.get(PurePath(args.destination).suffix.lower(), "fnopt")
    with naming(f"Cannot write {args.destination}"):
        destination = locate(args.destination) if format == "fnopt" else on_disk(args.destination)
        is_taken = not args.overwrite and _is_taken(destination)
    if is_taken:
        raise OSError(errno.EEXIST, f"{args.destination} exists. --overwrite replaces it.")
    if is_foreign(args.source):
        return _convert(args, open_tree(args.source), format)
    with open_path(args.source) as source:
        if format != "fnopt":
            return _convert(args, tree_of(source, f"Cannot read {args.source}"), format)
        if not (args.format or source.is_remote or destination.is_remote):
            raise ValueError(
                f"fnopt loads {args.source} as it is. To leave for PyTorch, pass --format."
            )
        return _copy(args, source, destination)


def _is_taken(destination: Location) -> bool:
    if destination.is_remote:  # What an unfinished save left there is no obstacle.
        return is_checkpoint(destination)
    try:
        return bool(destination.children())
    except NotADirectoryError:
        return True


def _copy(args: argparse.Namespace, source: Source, destination: Location) -> int:
    names = set(source.entries)
    if args.keys:
        names, problems = choose(args.keys, source.entries)
        with naming(f"Cannot read {args.source}"):
            raise_all(
                problems + unpaired_code_errors({name: source.entries[name] for name in names})
            )
    arrays = [a for n, a in arrays_of(source.entries).items() if n in names]
    sizes = [array.nbytes for array in arrays if array.same_as not in names]
    with (
        naming(f"Cannot copy {args.source} to {args.destination}"),
        byte_progress("Copying", sum(sizes)) as advance,
    ):
        copy(source, names, destination, advance, overwrite=args.overwrite)
    return _report(args, "fnopt", len(sizes), sum(sizes))


def _convert(args: argparse.Namespace, tree: Any, format: Any) -> int:
    with naming(f"Cannot read {args.source}"):
        tree = _selected(tree, args.keys) if args.keys else tree
        unknown = {x.name for _, x in named_leaves(tree) if isinstance(x, Placeholder)}
        tree = plain(tree)
    if unknown:
        print(
            f"fnopt: objects of {listing(unknown)} become dicts of their fields.", file=sys.stderr
        )

    arrays = {x for _, x in named_leaves(tree) if isinstance(x, LazyArray)}
    total = sum(array.nbytes for array in arrays)
    with byte_progress("Converting", total) as advance:
        # Views that are equal become one object, which the writers store once.
        counted = {array: _counted(array, advance) for array in arrays}
        tree = map_leaves(lambda _, x: counted[x] if isinstance(x, LazyArray) else x, tree)
        if format == "fnopt":
            checkpoint.save(args.destination, sortable(tree), overwrite=args.overwrite)
        else:
            write(args.destination, tree, format, overwrite=args.overwrite)
    return _report(args, format, len(arrays), total)


def _selected(tree: Any, keys: list[str]) -> Any:
    part = select(tree, keys)
    taken = dict(named_leaves(part)).keys()
    coded = optimizer_state.coded_names(dict(named_leaves(tree))) & taken
    raise_all(optimizer_state.unpaired_moment_errors(coded, taken))
    return part


def _report(args: argparse.Namespace, format: str, arrays: int, total: int) -> int:
    sizes = f"{count(arrays, 'array')}, {filesize.decimal(total)}"
    print(printable(f"Wrote {args.destination} as {format} ({sizes})."))
    return 0


def _counted(array: LazyArray, advance: Callable[[int], None]) -> LazyArray:
    """Returns the array, made to report progress and to verify checksums as a writer reads it."""

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        array.fill(chunk, out)
        if tuple(np.add(chunk.offsets, chunk.sizes)) == array.shape:  # This is its last chunk.
            verify([array])
        advance(out.nbytes)

    return LazyArray(array.shape, array.dtype, fill)
