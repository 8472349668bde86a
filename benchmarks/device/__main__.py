"""Checks fnopt on the device that JAX finds, and times it there, in under 8 minutes.

python -m benchmarks.device [--small] [--dir FOLDER]

It runs from the working tree, with nothing built. A part that lacks a package is skipped, and
the exit code is 1 if any other failed. JAX_NUM_CPU_DEVICES=4 gives a CPU something to shard over.
"""

import collections
import os
import tempfile
from functools import partial
from pathlib import Path

import jax

from benchmarks.device import timings
from benchmarks.options import parser_for
from fnopt._common.tables import Table
from tests.device import checks
from tests.device.parts import FAILED, OK, SKIPPED, run

SECONDS, SECONDS_EACH = 460, 180


def parts(small, folder):
    """The checks come first, so that a slow machine runs out of time for the timings only."""
    shapes = checks.SMALL if small else checks.LARGE
    return {
        "device": checks.describe_device,
        **{name: partial(checks.steps, case, shapes) for name, case in checks.CASES.items()},
        **{
            f"checkpoint, {name}": partial(checks.round_trip, case, shapes, folder / name)
            for name, case in checks.SAVED.items()
        },
        "step": partial(timings.step, small),
        "background save": partial(timings.background_save, small, folder),
        "whole step": partial(timings.whole_step, small),
    }


def main():
    parser = parser_for(__doc__, disk=True)
    parser.add_argument("--small", action="store_true", help="tiny arrays, whose times mean little")
    args = parser.parse_args()
    # The workers inherit these. This process starts no backend, so it leaves the device to them.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms.split(","):
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"  # The first stays the default.
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        rows = run(parts(args.small, Path(folder).resolve()), SECONDS, SECONDS_EACH)
    counts = collections.Counter(row.outcome for row in rows)
    caption = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (OK, SKIPPED, FAILED))
    print(Table(caption, ("part", "outcome", "details"), rows).text())
    raise SystemExit(1 if counts[FAILED] else 0)


if __name__ == "__main__":
    main()
