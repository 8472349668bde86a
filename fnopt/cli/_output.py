"""Progress bars and counts."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import filesize, progress
from rich.console import Console

LINE_SECONDS = 30


@contextlib.contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows progress on stderr, and yields the function that advances it.

    A terminal gets a bar. A log gets a line now and then, and none if the work is brief.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _lines(label, total)
        return
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)


def _lines(label: str, total: int) -> Callable[[int], None]:
    done, last = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, last
        done += size
        if time.monotonic() - last >= LINE_SECONDS:
            last = time.monotonic()
            print(
                f"{label}: {filesize.decimal(done)} of {filesize.decimal(total)}", file=sys.stderr
            )

    return advance


def count(number: int, noun: str) -> str:
    """Such as "1 array" or "2,000 arrays"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
