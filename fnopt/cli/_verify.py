"""`fnopt verify`: reads a whole checkpoint and reports any damage."""

import argparse

from rich import filesize

from fnopt._common.errors import DamageError, naming
from fnopt._common.tables import printable
from fnopt._storage import locate
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format import STALE, FnoptSource, check, reading
from fnopt.cli._output import byte_progress, count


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
    if isinstance(source, FnoptSource) and source.is_stale():
        print(STALE)
    return 0
