"""Orbax's key-value store (OCDBT): a database per process, and one index over them all."""

import asyncio
import contextlib
import errno
import os
import re
import shutil
from collections.abc import Coroutine, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
import tensorstore as ts

INDEX = "manifest.ocdbt"
BATCH_BYTES = 64 * 2**20

_WRITE_OPTIONS = {
    "assume_config": True,
    # Apart from the values, so that the merge can drop them.
    "btree_node_data_prefix": "nodes/",
    "version_tree_node_data_prefix": "nodes/",
    "config": {
        "max_inline_value_bytes": 1024,
        # Each batch rewrites the nodes that it touches: large ones would take quadratic time.
        "max_decoded_node_bytes": 2**16,
        "compression": None,
    },
}


def spec(folder: Path, **options: Any) -> dict[str, Any]:
    """Describes the database in `folder` to TensorStore."""
    base = {"driver": "file", "path": f"{folder}/"}
    return {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index", **options}


def new_context() -> ts.Context:
    """A context that caches a database's index, and none of its data."""
    return ts.Context({"cache_pool#index": {"total_bytes_limit": 2**30}})


def open_store(folder: Path, **options: Any) -> ts.KvStore:
    """Opens the database in `folder`."""
    return wait(ts.KvStore.open(spec(folder, **options), context=new_context()))


def write(
    folder: Path,
    process: int,
    values: Iterable[tuple[str, bytes]],
    links: Iterable[tuple[str, str]],
) -> bool:
    """Writes one process's values, and a second key for each `(written, new)` link.

    Returns whether there was anything to write.
    """
    own = folder / f"ocdbt.process_{process}"
    store = open_store(own, **_WRITE_OPTIONS)
    batch, size = ts.Transaction(atomic=True), 0
    previous = ts.Transaction().commit_async()
    try:
        for key, value in values:
            store.with_transaction(batch)[key] = value
            size += len(value)
            if size >= BATCH_BYTES:
                # One batch goes to disk while the next is filled, which bounds the memory.
                wait(previous)
                previous, batch, size = batch.commit_async(), ts.Transaction(atomic=True), 0
    finally:
        wait(previous)
    wait(batch.commit_async())

    batch, only = ts.Transaction(atomic=True), ts.KvStore.KeyRange("", "\0")
    for written, new in links:
        destination = store.with_transaction(batch) + new
        wait((store + written).experimental_copy_range_to(destination, only))
    wait(batch.commit_async())
    return own.exists()


def merge(folder: Path, writers: int) -> None:
    """Has Orbax index every process's values, and drops the processes' own indexes.

    After that, each byte in the store is under a checksum that a reader checks.
    """
    indexes = list(folder.glob(f"ocdbt.process_*/{INDEX}"))
    if len(indexes) != writers:
        # Orbax merges whatever it finds, and a network file system may list a folder late.
        raise OSError(errno.EIO, f"Only {len(indexes)} of {writers} processes' data is visible.")
    if not indexes:
        return
    handlers = ocp.type_handlers
    merging = handlers.merge_ocdbt_per_process_files(
        folder, handlers.get_ts_context(), use_zarr3=True, enable_validation=False
    )
    try:
        _run(merging)
    except ValueError as error:
        raise from_tensorstore(error) from error
    for index in indexes:
        index.unlink()
        shutil.rmtree(index.parent / "nodes")


def wait(future: ts.Future) -> Any:
    """Returns the result of a TensorStore operation, or raises its error in short."""
    try:
        return future.result()
    except ValueError as error:
        raise from_tensorstore(error) from error


def from_tensorstore(error: ValueError) -> ValueError | OSError:
    """Shortens an error of TensorStore, which reports even a full disk as a `ValueError`."""
    text = str(error)
    if code := re.search(r"os_error_code='(\d+)'", text):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if short := re.search(r'local file "(.*?)": Requested byte range', text):
        return ValueError(f"{short[1]} is truncated.")
    cause = re.sub(r"^[A-Z_]+: ", "", text.partition(" [source locations")[0])
    return ValueError(cause.partition(" [tensorstore_spec")[0])


def _run(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine on a loop of its own, and leaves the caller's loop alone."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        if not _in_event_loop():
            return loop.run_until_complete(coroutine)
        # A notebook's thread has a running loop, and loops do not nest.
        with futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, coroutine).result()


def _in_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False
