"""Every fault point, of which the tests take a sample.

python -m benchmarks.faults [SECTION ...]
"""

import collections
import signal
import tempfile
from pathlib import Path

from benchmarks.options import parse_sections, parser_for
from fnopt._common.tables import Table
from tests.checkpoint import faults, interrupted_saves, soak
from tests.storage import faults as file_calls


def interrupts(folder):
    outcomes = interrupted_saves.run(folder, lines=None, signals=300)
    rows = [(*key, count) for key, count in sorted(outcomes.items())]
    print(Table("Interrupted saves on two processes", ("at a", "outcome", "trials"), rows).text())


def calls(folder):
    left = collections.defaultdict(collections.Counter)
    for (writer, _, outcome), count in file_calls.run(folder, calls=None).items():
        left[writer][outcome] += count
    columns = "old", "new", "FAILED"
    rows = [(writer, *(counts[c] for c in columns)) for writer, counts in left.items()]
    caption = "What is left after a kill, EIO or ENOSPC at each call that changes a file"
    print(Table(caption, ("writer", *columns), rows).text())


def restarts(folder):
    print(f"50 restarts ended as an unbroken run does: {dict(soak.run(folder, 50))}")


def loader(folder):
    events = dict(soak.run(folder, 20, signals=(signal.SIGKILL,)))
    print(f"Killed 20 times, a job saw each example once and ended as an unbroken one: {events}")


def kills(folder):
    left = faults.kill_overwrites(folder / "kills", 100)
    print(f"{left.total()} kills during an overwrite left a whole checkpoint: {dict(left)}")


def flips(folder):
    outcomes = faults.flip_bits(folder / "flips", 1000)
    print(f"{outcomes.total()} flipped bits failed `verify`. Loading them: {dict(outcomes)}")


def main():
    sections, _ = parse_sections(
        parser_for(__doc__), interrupts, calls, restarts, loader, kills, flips
    )
    for section in sections:
        with tempfile.TemporaryDirectory() as folder:
            section(Path(folder).resolve())


if __name__ == "__main__":
    main()
