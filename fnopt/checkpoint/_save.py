"""`save` and `save_async`."""

import functools
import logging
from collections.abc import Callable
from concurrent import futures

import jax
import numpy as np

from fnopt._common.errors import naming, raise_all
from fnopt._common.names import PyTree
from fnopt.checkpoint._commit import PathLike, local_path
from fnopt.checkpoint._leaves import on_host
from fnopt.checkpoint._manifest import check_values
from fnopt.checkpoint._planners import SavePlanner
from fnopt.checkpoint._save_plan import Contents, LocalPlan, describe, local_plan
from fnopt.checkpoint._write import Fetch, withdraw, write_checkpoint

# One thread, so that saves happen in the order of the calls on every process.
_background = futures.ThreadPoolExecutor(1, thread_name_prefix="fnopt-checkpoint")
_pending: set[futures.Future[None]] = set()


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
    write = _prepare(path, tree, overwrite, planner or SavePlanner(), _views)
    _wait_for_background()
    write()


def save_async(
    path: PathLike, tree: PyTree, *, overwrite: bool = False, planner: SavePlanner | None = None
) -> futures.Future[None]:
    """Like `save`, but returns once this process's shards are copied to host memory.

    The tree may then be changed or donated. Saves run in the order of the calls, and
    Python does not exit before they end.

    Returns:
        A future whose `result()` waits for the commit, or raises what `save` would.
    """
    write = _prepare(path, tree, overwrite, planner or SavePlanner(), _copies)
    future: futures.Future[None] = futures.Future()
    future.set_running_or_notify_cancel()  # The other processes would wait for a cancelled save.
    _background.submit(_settle, future, write)
    _pending.add(future)
    future.add_done_callback(_pending.discard)
    return future


def _prepare(
    path: PathLike,
    tree: PyTree,
    overwrite: bool,
    planner: SavePlanner,
    capture: Callable[[Contents, LocalPlan], Fetch],
) -> Callable[[], None]:
    """Does the part of a save that needs the tree, and returns the rest as a function."""
    subject = f"Cannot save {path}"
    with naming(subject):
        try:
            target = local_path(path)
            contents = describe(tree, planner.transform)
            abstract = [n for n, x in contents.data.items() if isinstance(x, jax.ShapeDtypeStruct)]
            raise_all([f"{name!r} is a ShapeDtypeStruct and has no values." for name in abstract])
            check_values(contents.values.values())
            plan = local_plan(contents, jax.process_index())
            fetch = capture(contents, plan)
        except Exception as error:
            _wait_for_background()
            withdraw(error)
    options = {"overwrite": overwrite, "lowest_rank": planner.dedup_save_to_lowest_rank}
    return functools.partial(naming(subject)(write_checkpoint), target, plan, fetch, **options)


def _views(contents: Contents, _: LocalPlan) -> Fetch:
    return lambda name, chunk: on_host(contents.data[name], chunk)


def _copies(contents: Contents, plan: LocalPlan) -> Fetch:
    originals = {name: array.same_as or name for name, array in plan.arrays.items()}
    copies = {
        (name, chunk): np.array(on_host(contents.data[name], chunk))
        for name in set(originals.values())
        for chunk in plan.chunks[name]
    }
    return lambda name, chunk: copies[originals[name], chunk]


def _wait_for_background() -> None:
    futures.wait(_pending.copy())


def _settle(future: futures.Future[None], write: Callable[[], None]) -> None:
    try:
        write()
    except BaseException as error:
        # Nobody may ever ask for the result, and a lost checkpoint must not go unnoticed.
        logging.getLogger("fnopt.checkpoint").error("%s", error)
        future.set_exception(error)
    else:
        future.set_result(None)
