"""`fnopt verify`: reads a whole checkpoint and reports any damage."""

import argparse
from typing import Any

from rich import filesize

from fnopt._common.errors import DamageError, naming
from fnopt._common.tables import printable
from fnopt._storage import locate
from fnopt.checkpoint._entries import arrays_of
from fnopt.checkpoint._source import FnoptSource, reading
from fnopt.checkpoint._verify import check
from fnopt.cli._checkpoints import byte_progress, count


def register(subparsers: Any) -> None:
    """Adds the command."""
    parser = subparsers.add_parser(
        "verify",
        help="check a checkpoint for damage",
        description="Read all of a checkpoint and compare it with its checksums.",
        epilog="Exit code: 0 if intact, 1 if damaged, 2 if it cannot be checked.",
    )
    parser.add_argument("path", help="a checkpoint's folder")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Prints a verdict, and a line per damaged entry or file."""
    with naming(f"Cannot read {args.path}"):
        try:
            with reading(locate(args.path)) as source:
                arrays = arrays_of(source.entries)
                total = sum(array.nbytes for array in arrays.values())
                with byte_progress("Verifying", total) as advance:
                    check(source, advance)
        except DamageError as error:
            lines = [f"{args.path} is damaged:", *(error.problems or [str(error)])]
            print(*map(printable, lines), sep="\n  ")
            return 1
    checked = isinstance(source, FnoptSource)
    verdict = "intact" if checked else "readable, but plain Orbax saves no checksums"
    sizes = f"{count(len(arrays), 'array')}, {filesize.decimal(total)}"
    print(printable(f"{args.path} is {verdict} ({sizes})."))
    return 0
