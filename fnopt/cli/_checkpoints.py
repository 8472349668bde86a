"""What the commands that read checkpoints share: opening, progress and counts."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from fnopt._common.errors import naming
from fnopt._storage import locate
from fnopt.checkpoint._source import Source, reading
from fnopt.interop._bridge import ForeignSource, is_foreign


@contextlib.contextmanager
def open_path(path: str) -> Iterator[Source]:
    """Opens a checkpoint in fnopt's format, Orbax's or one of PyTorch's."""
    with contextlib.ExitStack() as stack:
        if is_foreign(path):
            source: Source = ForeignSource(path)
        else:
            with naming(f"Cannot read {path}"):
                source = stack.enter_context(reading(locate(path)))
        yield source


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
