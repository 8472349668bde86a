"""fnopt's save and load as an item of Orbax's own `CheckpointManager`.

Orbax keeps the commit and the retention. The item is an ordinary fnopt checkpoint, which Orbax's
standard handler reads too. Importing this module imports Orbax.
"""

from typing import Any

import orbax.checkpoint as ocp

from fnopt import checkpoint
from fnopt._common.names import PyTree
from fnopt._storage import PathLike
from fnopt.checkpoint import _save, exchange
from fnopt.checkpoint.entries import Metadata

__all__ = ["Restore", "Save"]


class Handler(ocp.AsyncCheckpointHandler):
    """What Orbax calls for an item that is given as `Save` or `Restore`."""

    def save(self, directory: PathLike, args: "Save") -> None:
        checkpoint.save(directory, args.tree, planner=args.planner)

    async def async_save(self, directory: PathLike, args: "Save") -> list[ocp.Future]:
        def plan(call: exchange.JointCall) -> _save.Save:
            return _save.Save(call, directory, args.tree, args.planner, False).take_snapshot()

        async def write(save: _save.Save) -> None:
            save.write()

        # Orbax runs it on a thread, once the item's folder has been made.
        writing = write(exchange.call(directory, plan))
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing)]

    def restore(self, directory: PathLike, args: "Restore | None" = None) -> PyTree:
        args = args or Restore()
        return checkpoint.load(directory, args.like, **args.options)

    def metadata(self, directory: PathLike) -> Metadata:
        return checkpoint.metadata(directory)


@ocp.args.register_with_handler(Handler, for_save=True)
class Save(ocp.args.CheckpointArgs):
    """Saves `tree` as `checkpoint.save` does. Pass it where you would pass `StandardSave`."""

    def __init__(self, tree: PyTree, planner: checkpoint.SavePlanner | None = None) -> None:
        self.tree, self.planner = tree, planner


@ocp.args.register_with_handler(Handler, for_restore=True)
class Restore(ocp.args.CheckpointArgs):
    """Loads an item of fnopt's or of Orbax's, with the arguments of `checkpoint.load`.

    As in `Manager.resume`, `strict` is true unless `keys` is given: a saved leaf that `like` lacks
    would be missing from every later step.
    """

    def __init__(self, like: PyTree = None, **options: Any) -> None:
        is_strict = like is not None and options.get("keys") is None
        self.like = like
        self.options: dict[str, Any] = {"strict": is_strict} | options
