"""Parses the command line and turns errors into exit codes."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

import fnopt
from fnopt.cli import _diff, _inspect, _verify

# Each has `register(subparsers)`, which sets a default `run(args) -> exit code`.
_COMMANDS: tuple[ModuleType, ...] = (_inspect, _verify, _diff)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Bad input ends with a message and exit code 2."""
    parser = argparse.ArgumentParser(prog="fnopt", description=fnopt.__doc__)
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(subparsers)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print(f"fnopt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
