"""Interrupts a `NamedOptimizer` at every line of its methods, and with real signals.

python -m benchmarks.interrupted_steps [--signals 500]
"""

import argparse

from fnopt._common.tables import Table
from tests.optim import interrupted


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--signals", type=int, default=500, help="SIGINTs sent at random times")
    signals = parser.parse_args().signals
    rows = []
    for method, call in interrupted.calls().items():
        tried, failed = interrupted.at_lines(call)
        rows.append((f"Each line of {method}", tried, len(failed)))
    rows.append(("SIGINT in a loop of steps", signals, interrupted.by_signals(signals)))
    caption = "A point fails unless it leaves the state from before the call, or from after it"
    print(Table(caption, ("", "tried", "failed"), rows).text())
    raise SystemExit(any(failed for *_, failed in rows))


if __name__ == "__main__":
    main()
