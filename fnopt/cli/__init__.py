"""The `fnopt` command."""

from fnopt.cli._main import main

__all__ = ["main"]
