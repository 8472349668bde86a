"""The checkpoints of training frameworks: Hugging Face's Trainer and PEFT, and Lightning."""

import importlib
from typing import TYPE_CHECKING

from fnopt.interop.runs._formulas import Schedule
from fnopt.interop.runs._open import describe

if TYPE_CHECKING:
    from fnopt.interop.runs._run import Run, read_run

__all__ = ["Run", "Schedule", "describe", "read_run"]


def __getattr__(name: str) -> object:
    # These load the optimizers, which `fnopt inspect` needs only for a path that is a run.
    if name in ("Run", "read_run"):
        return getattr(importlib.import_module(f"{__name__}._run"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
