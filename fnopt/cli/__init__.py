"""The `fnopt` command: parses the command line, and turns errors into exit codes."""

import argparse
import importlib
import io
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax

import fnopt
from fnopt._common.tables import printable
from fnopt.interop.formats import FORMATS

__all__ = ["main"]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fnopt", description=fnopt.__doc__)
    parser.add_argument(
        "--version", action="store_true", help="show the version, the devices and the kernel"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    any_checkpoint = "an fnopt, Orbax, torch.save, DCP or safetensors checkpoint"

    command = commands.add_parser(
        "demo",
        help="train a small language model",
        description="Trains a byte-level transformer, and prints a sample. A rerun resumes.",
    )
    command.add_argument(
        "text",
        nargs="?",
        type=Path,
        metavar="TEXT_FILE",
        help="UTF-8 text, 1 kB to 1 GiB (default: Python's language reference)",
    )
    command.add_argument(
        "--steps", type=int, default=1000, metavar="N", help="train up to step N (default: 1000)"
    )
    command.add_argument(
        "--dir",
        metavar="D",
        help="keep checkpoints in this folder, or gs:// or s3:// URL (default: under fnopt-demo/)",
    )

    command = commands.add_parser(
        "inspect",
        help="list a checkpoint, or the steps of a run",
        description="Show the names, shapes, dtypes and sizes in a checkpoint, or the steps and "
        "metrics of a run. It reads no array data.",
    )
    command.add_argument("path", help=f"{any_checkpoint}, or a run's folder")
    command.add_argument(
        "--json", action="store_true", help="print JSON, with a record per name or step"
    )

    command = commands.add_parser(
        "verify",
        help="check a checkpoint for damage",
        description="Read all of a checkpoint and compare it with its checksums.",
        epilog="Exit code: 0 if intact, 1 if damaged, 2 if it cannot be checked.",
    )
    command.add_argument("path", help="the folder or URL of a checkpoint, or of a run")

    command = commands.add_parser(
        "diff",
        help="compare two checkpoints",
        description="Compare two checkpoints by name, bit for bit, however they are sharded.",
        epilog="Exit code: 0 if they are equal, 1 if they differ, 2 if one cannot be read.",
    )
    command.add_argument("first", help=any_checkpoint)
    command.add_argument("second", help="the checkpoint to compare it with")

    command = commands.add_parser(
        "convert",
        help="convert between formats, or copy to and from a bucket",
        description="Rewrite a checkpoint in another format, or copy it between a disk and a "
        "bucket. Names and values stay as they are.",
    )
    command.add_argument("source", help=any_checkpoint)
    command.add_argument("destination", help="where to write; for fnopt's format, also a URL")
    command.add_argument(
        "--format",
        choices=("fnopt", *FORMATS),
        help="by default, the one that .pt, .pth, .bin or .safetensors stands for, or else fnopt",
    )
    command.add_argument("--keys", nargs="+", metavar="KEY", help="names, prefixes or patterns")
    command.add_argument("--overwrite", action="store_true", help="replace the destination")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Bad input ends with a message and exit code 2."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.version:
        print(_version())
        return 0
    if args.command is None:
        parser.error("a command is required")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or a sample may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Only now, since most commands need neither Flax nor optax, which are slow to import.
        code = importlib.import_module(f"fnopt.cli._{args.command}").run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would flush again, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        lines = re.sub(r"^\[Errno \d+\] ", "", str(error)).split("\n")
        print("fnopt:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _version() -> str:
    from fnopt.optim.backends import kernel_status

    kinds = Counter(device.device_kind for device in jax.devices())
    if obstacle := kernel_status().obstacle:
        kernel = f"not usable, so steps run in XLA: {obstacle}"
    elif jax.default_backend() == "cpu":
        kernel = f"in use ({kernel_status().instruction_sets[0]}) for steps on one device"
    else:
        kernel = f"not in use, since steps on a {jax.default_backend().upper()} run in XLA"
    return (
        f"fnopt {fnopt.__version__}, JAX {jax.__version__}\n"
        f"Devices: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}\n"
        f"CPU kernel: {kernel}"
    )
