"""`fnopt demo`: trains a small language model."""

from fnopt.cli._demo._command import register

__all__ = ["register"]
