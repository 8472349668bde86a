"""`save` and `save_async`."""

from concurrent import futures

from fnopt._common.names import PyTree
from fnopt._storage import PathLike
from fnopt.checkpoint._planners import SavePlanner
from fnopt.checkpoint._saver import SAVER
from fnopt.checkpoint._write import Destination


def save(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> None:
    """Saves a tree as the folder `path`, which appears whole and synced or not at all.

    In a job of several processes, each must call this with the same path.

    Args:
        path: A new or empty folder, on a local or mounted file system.
        tree: Any pytree of arrays, PRNG keys, numbers, strings and bytes.
        overwrite: Whether to replace a checkpoint at `path`, with all else in its
            folder. A folder that is no checkpoint is never replaced.
        planner: Chooses who writes replicated chunks, and may transform leaves.

    Raises:
        ValueError: If a leaf cannot be stored, or the processes' trees conflict.
        OSError: If `path` is taken or cannot be written. What was there is kept.
    """
    SAVER.exchange.call(
        path, lambda call: SAVER.save(call, Destination(path, overwrite=overwrite), tree, planner)
    )


def save_async(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> futures.Future[None]:
    """Like `save`, but returns once this process's shards are copied to host memory.

    The tree may then be changed or donated. Saves run in the order of the calls, and
    Python does not exit before they end.

    Returns:
        A future whose `result()` waits for the commit, or raises what `save` would.
    """
    return SAVER.exchange.call(
        path,
        lambda call: SAVER.save_async(call, Destination(path, overwrite=overwrite), tree, planner),
    )
