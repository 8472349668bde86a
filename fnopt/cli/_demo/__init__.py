"""`fnopt demo`: trains a small language model."""

from fnopt.cli._demo._command import run

__all__ = ["run"]
