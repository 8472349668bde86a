"""Progress bars and counts."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal's stderr, and yields the function that advances it."""
    console = Console(stderr=True)
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)


def count(number: int, noun: str) -> str:
    """Such as "1 array" or "2,000 arrays"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
