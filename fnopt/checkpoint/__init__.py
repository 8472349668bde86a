"""Checkpoints that reshard, that Orbax can read, and that are never lost or garbled."""

from fnopt._common.tiling import Chunk
from fnopt.checkpoint._load import load, metadata, verify
from fnopt.checkpoint._manager import Manager
from fnopt.checkpoint._preemption import Preemption
from fnopt.checkpoint._save import save, save_async
from fnopt.checkpoint.entries import ArrayMetadata, validate
from fnopt.checkpoint.leaves import PerProcess
from fnopt.checkpoint.load_plan import LoadPlanner
from fnopt.checkpoint.save_plan import SavePlanner

__all__ = [
    "ArrayMetadata",
    "Chunk",
    "LoadPlanner",
    "Manager",
    "PerProcess",
    "Preemption",
    "SavePlanner",
    "load",
    "metadata",
    "save",
    "save_async",
    "validate",
    "verify",
]
