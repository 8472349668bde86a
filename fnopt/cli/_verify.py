"""`fnopt verify`: reads a whole checkpoint, or each step of a run, and reports any damage."""

import argparse
import contextlib
import errno

from rich import filesize

from fnopt._common.errors import DamageError, naming
from fnopt._common.tables import printable
from fnopt._storage import locate
from fnopt.checkpoint.entries import arrays_of
from fnopt.checkpoint.format import STALE, FnoptSource, check, reading
from fnopt.cli._output import byte_progress, count
from fnopt.cli._sources import run_at


def run(args: argparse.Namespace) -> int:
    """Prints a verdict, and a line per damaged entry or file."""
    if not (steps := run_at(args.path)):
        return _verify(args.path)
    codes = []
    for number in sorted(steps.numbers()):
        with contextlib.suppress(FileNotFoundError):  # The job may delete old steps meanwhile.
            if steps.condition(number) == "finished":
                codes.append(_verify(f"{args.path.rstrip('/')}/{number}"))
    if not codes:
        raise FileNotFoundError(errno.ENOENT, f"No step is saved in {args.path}.")
    return max(codes)


def _verify(path: str) -> int:
    with naming(f"Cannot read {path}"):
        try:
            with reading(locate(path)) as source:
                arrays = arrays_of(source.entries)
                total = sum(array.nbytes for array in arrays.values())
                with byte_progress("Verifying", total) as advance:
                    check(source, advance)
        except DamageError as error:
            lines = [f"{path} is damaged:", *(error.problems or [str(error)])]
            print(*map(printable, lines), sep="\n  ")
            return 1
    checked = isinstance(source, FnoptSource)
    verdict = "intact" if checked else "readable, but plain Orbax saves no checksums"
    sizes = f"{count(len(arrays), 'array')}, {filesize.decimal(total)}"
    print(printable(f"{path} is {verdict} ({sizes})."))
    if isinstance(source, FnoptSource) and source.is_stale():
        print(STALE)
    return 0
