"""Parses the command line and turns errors into exit codes."""

import argparse
import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from types import ModuleType

import jax

import fnopt
from fnopt._common.tables import printable
from fnopt.cli import _convert, _demo, _diff, _inspect, _verify
from fnopt.optim._kernel import instruction_sets

# Each has `register(subparsers)`, which sets a default `run(args) -> exit code`.
_COMMANDS: tuple[ModuleType, ...] = (_demo, _inspect, _verify, _diff, _convert)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fnopt", description=fnopt.__doc__)
    parser.add_argument(
        "--version", action="store_true", help="show the version, the devices and the kernel"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in _COMMANDS:
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Bad input ends with a message and exit code 2."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.version:
        print(_version())
        return 0
    if "run" not in args:
        parser.error("a command is required")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or a sample may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = args.run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would flush again, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        print("fnopt:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _version() -> str:
    kinds = Counter(device.device_kind for device in jax.devices())
    if not instruction_sets():
        kernel = "not built, so steps run in XLA. Reinstall fnopt with a C++ compiler at hand."
    elif jax.default_backend() == "cpu":
        kernel = f"in use ({instruction_sets()[0]}) for steps on one device"
    else:
        kernel = f"not in use, since steps on a {jax.default_backend().upper()} run in XLA"
    return (
        f"fnopt {fnopt.__version__}, JAX {jax.__version__}\n"
        f"Devices: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}\n"
        f"CPU kernel: {kernel}"
    )
