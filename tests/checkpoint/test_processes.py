"""Saves and loads on real processes, each with two devices."""

import logging
import os
import signal
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from fnopt.checkpoint import exchange
from fnopt.checkpoint.format import _read
from tests import processes
from tests.checkpoint import interrupted_saves
from tests.checkpoint.helpers import assert_same, data_files, spread

X = np.arange(24 * 600, dtype=np.float32).reshape(24, 600)
SAVED = {"rows": X, "tied": X, "a": X + 1, "b": X + 2, "last": X[:4] + 3, "step": 3}
SAVED |= {"only0": X[0], "only1": X[1]}


def failure(*args, save=checkpoint.save, **options):
    try:
        save(*args, **options)
    except (ValueError, OSError) as error:
        return error
    return None


def save_in_every_way(folder):
    rank, rows = jax.process_index(), spread(X, "x")
    tree = {"rows": rows, "tied": rows, "a": spread(X + 1), "b": X + 2, "step": 3}
    tree |= {"last": spread(X[:4] + 3, "x", devices=jax.devices()[2:]), f"only{rank}": X[rank]}
    checkpoint.save(folder / "balanced", tree)
    with mock.patch.object(exchange, "PATIENCE_SECONDS", 0.05):
        deadlock = failure(folder / f"bad{rank}", tree)
    errors = {
        "values": failure(folder / "bad", {"step": rank}),
        "local": failure(folder / "bad", {"x": X + rank}),
        "skipped": failure(
            folder / "bad", {"rows": rows, "count": spread(np.array(3 + rank, "i4"))}
        ),
        "leaf": failure(folder / "bad", {"x": object() if rank else 1}),
        "first leaf": failure(folder / "bad", {"x": 1 if rank else object()}),
        "paths": deadlock,
        "taken": failure(folder / "balanced", tree),
        "background": failure(folder / "bad", {"step": rank}, save=checkpoint.save_async),
        "disks": failure(folder / f"../disk{rank}/bad", tree),
    }
    planner = checkpoint.SavePlanner(dedup_save_to_lowest_rank=True)
    checkpoint.save_async(folder / "lowest", tree, planner=planner).result()
    manager = checkpoint.Manager(folder / "run", keep=1)
    for step in (1, 2):
        manager.save(step, tree)
        assert manager.latest_step() == step
    return errors


def load_by_rows(path):
    like = {
        "rows": spread(0 * X, "x"),
        "a": spread(0 * X, None, "x"),
        "b": spread(0 * X, devices=jax.devices()[:2]),
    }
    source = _read.FnoptSource
    with mock.patch.object(source, "request", autospec=True, side_effect=source.request) as spy:
        loaded = checkpoint.load(path, like)
    for name, array in loaded.items():
        assert array.sharding == like[name].sharding
        for shard in array.addressable_shards:
            assert_same(shard.data, SAVED[name][shard.index])
    return {(name, box.offsets[0]) for (_, name, box), _ in spy.call_args_list}


def save_and_die(path, victim):
    class Fatal:
        shape, dtype = (1,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            os.kill(os.getpid(), signal.SIGKILL)

    tree = {"rows": spread(X, "x")} | ({"z": Fatal()} if jax.process_index() == victim else {})
    checkpoint.save(path, tree, overwrite=True)


def save_alone_until_ctrl_c(folder):
    """Process 0 gets its Ctrl-C as soon as it logs that it is waiting."""
    rank, log = jax.process_index(), []
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt(record):
            log.append(record.getMessage())
            signal.raise_signal(signal.SIGINT)

        with (
            mock.patch.object(exchange, "PATIENCE_SECONDS", 0.01),
            mock.patch.object(logging.getLogger("fnopt.checkpoint"), "filters", [interrupt]),
            pytest.raises(KeyboardInterrupt),
        ):
            checkpoint.save(folder / "alone", 1)
    checkpoint.save(folder / "elsewhere", {f"rank{rank}": rank})
    late = failure(folder / "alone", 1) if rank else None
    checkpoint.save(folder / "alone", {f"rank{rank}": rank})
    return log, late


def everything(folder):
    return {
        "errors": save_in_every_way(folder),
        "cells": load_by_rows(folder / "balanced"),
        "ctrl-c": save_alone_until_ctrl_c(folder.parent),
        "interrupts": interrupted_saves.sweep(folder.with_name("interrupted"), 5, 10, seed=0),
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks") / "job"
    return folder, processes.run(everything, 2, folder, timeout=600)


@pytest.mark.parametrize("name", ["balanced", "lowest", "run/2"])
def test_saved_on_two_and_loaded_on_one(job, name):
    assert_same(checkpoint.load(job[0] / name), SAVED)
    assert_same(ocp.v1.load(job[0] / name), SAVED)


def test_each_process_reads_only_its_own_part(job):
    assert [result["cells"] for result in job[1]] == [
        {("rows", 0), ("rows", 6), ("a", 0), ("b", 0)},
        {("rows", 12), ("rows", 18), ("a", 0)},
    ]


@pytest.mark.parametrize(
    ("name", "chunks"),
    # In rows of X: a half of "rows", its own row, then "last", "a" and "b" where they fall.
    [
        ("balanced", [[6, 6, 1, 24], [6, 6, 1, 2, 2, 24]]),
        ("lowest", [[6, 6, 1, 24, 24], [6, 6, 1, 2, 2]]),
    ],
)
def test_bytes_on_disk_match_the_plan(job, name, chunks):
    written = [sum(f.stat().st_size for f in data_files(job[0] / name, rank)) for rank in (0, 1)]
    assert written == [sum(rows * X[0].nbytes + 4 for rows in sizes) for sizes in chunks]


@pytest.mark.parametrize(
    ("case", "kind", "cause"),
    [
        ("values", ValueError, "'step' differs between processes: 0 at ['step'] on process 0"),
        ("local", ValueError, "'x' differs between processes: it has other values on process 1"),
        ("skipped", ValueError, "'count' differs between processes: it has other values"),
        ("leaf", ValueError, "'x' is a object"),
        ("first leaf", ValueError, "'x' is a object"),
        ("paths", FileNotFoundError, "one path on a shared disk"),
        ("disks", FileNotFoundError, "one path on a shared disk"),
        ("background", ValueError, "'step' differs between processes"),
        ("taken", FileExistsError, "overwrite=True"),
    ],
)
def test_an_error_on_one_process_is_raised_on_all(job, case, kind, cause):
    folder, errors = job[0], [result["errors"] for result in job[1]]
    assert [(type(e[case]), cause in str(e[case])) for e in errors] == [(kind, True)] * 2
    assert sorted(item.name for item in folder.iterdir()) == ["balanced", "lowest", "run"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_fails_and_nothing_is_published(path, victim):
    checkpoint.save(path, "old")
    outcomes = processes.launch(save_and_die, 2, path, victim, heartbeat=15)
    assert outcomes[victim].returncode == -signal.SIGKILL
    assert outcomes[1 - victim].returncode != 0
    assert checkpoint.load(path) == "old"


def test_an_interrupt_anywhere_fails_a_save_on_both_or_commits_it_on_both(job):
    outcomes = job[1][0]["interrupts"]
    assert outcomes.total() == 6 * 5 + 10
    assert outcomes["line", "failed on both"]


def test_ctrl_c_ends_a_wait_and_later_saves_work(job):
    ([logged], _), (_, late) = (result["ctrl-c"] for result in job[1])
    assert "for process 1, at the checkpoint 'alone'" in logged
    assert "Process 0 was stopped by KeyboardInterrupt" in str(late)
    for name in ("elsewhere", "alone"):
        assert checkpoint.load(job[0].with_name(name)) == {"rank0": 0, "rank1": 1}


def test_a_closed_generator_is_reported_as_an_interrupt():
    with pytest.raises(ValueError, match="Process 0 was stopped by an interrupt"):
        exchange._result(exchange._failure(GeneratorExit()))
