"""Checkpoints that reshard, that Orbax can read, and that are never lost or garbled."""

from fnopt._common.tiling import Chunk
from fnopt.checkpoint._entries import ArrayMetadata
from fnopt.checkpoint._load import load
from fnopt.checkpoint._manager import Manager
from fnopt.checkpoint._planners import LoadPlanner, SavePlanner
from fnopt.checkpoint._save import save, save_async
from fnopt.checkpoint._validate import validate
from fnopt.checkpoint._verify import metadata, verify

__all__ = [
    "ArrayMetadata",
    "Chunk",
    "LoadPlanner",
    "Manager",
    "SavePlanner",
    "load",
    "metadata",
    "save",
    "save_async",
    "validate",
    "verify",
]
