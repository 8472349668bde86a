"""The manager and `Preemption` in a job of two real processes, and in one."""

import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from fnopt import checkpoint
from fnopt.checkpoint import _preemption, _save, exchange
from tests import processes
from tests.checkpoint.helpers import assert_same, data_files, flip, spread
from tests.test_docs import ROOT, examples

X = np.arange(8 * 600, dtype=np.float32).reshape(8, 600)


def stop_step(victim, number, *signals):
    """Process 1 is the faster, so the two are at different steps when the signal comes."""
    with checkpoint.Preemption(*signals) as notice:
        for step in itertools.count(0, 10):
            time.sleep(0.004 - 0.003 * jax.process_index())
            if (jax.process_index(), step) == (victim, 200):
                os.kill(os.getpid(), number)
            if notice.reached(step):
                break
    return step, notice.reached(step + 10)


def preempted(_):
    stops = [
        stop_step(1, signal.SIGTERM),
        stop_step(0, signal.SIGTERM),
        stop_step(1, signal.SIGUSR1, signal.SIGUSR1),
    ]
    with checkpoint.Preemption() as notice:
        assert not any(map(notice.reached, range(50)))
    # JAX's own handler is back: the signal is not fatal, and its sync point fires.
    multihost_utils.sync_global_devices("left")
    os.kill(os.getpid(), signal.SIGTERM)
    steps = itertools.count()
    while not multihost_utils.reached_preemption_sync_point(next(steps)):
        time.sleep(0.01)
    return stops


def resumed_past_damage(folder):
    manager = checkpoint.Manager(folder / "damage")
    for step in (1, 2, 3):
        manager.save(step, spread(X + step, "x"), metrics={"rank": jax.process_index()})
    if jax.process_index() == 1:
        flip(data_files(folder / "damage/3", 1)[0], 0)  # Only this process reads it.
    with warnings.catch_warnings(record=True, action="always") as caught:
        step, x = manager.resume(spread(0 * X, "x"))
    assert all(np.array_equal(s.data, (X + step)[s.index]) for s in x.addressable_shards)
    manager.save(3, x)
    manager.save_async(4, x)
    manager.rewind(2)
    return step, [str(w.message)[:17] for w in caught], manager.steps(), manager.metrics(2)


def resumed_with_own_names(folder):
    manager, own = checkpoint.Manager(folder / "own"), f"rng{jax.process_index()}"
    manager.save(1, {own: 1, "w": np.ones(2), "extra": np.ones(2)})
    with pytest.raises(ValueError, match="It has 'extra', which the template lacks"):
        manager.resume({own: 0, "w": np.zeros(2)})
    extra = {"extra": np.zeros(2)} if jax.process_index() else {}
    return manager.resume({own: 0, "w": np.zeros(2)} | extra)[1][own]


def messages_and_leftovers(folder):
    """Counts the posts after a signal to both processes, and the keys that stay behind."""
    client, posts, post = exchange.client(), [], exchange.post
    multihost_utils.sync_global_devices("before")
    before = {key for key, _ in client.key_value_dir_get("fnopt")}
    multihost_utils.sync_global_devices("counted")
    spy = mock.patch.object(exchange, "post", lambda *args: posts.append(args) or post(*args))
    with spy, checkpoint.Preemption() as notice:
        assert not any(map(notice.reached, range(1000)))
        idle = len(posts)
        multihost_utils.sync_global_devices("idle")
        signal.raise_signal(signal.SIGTERM)
        assert notice.reached(1000)
    time.sleep(0.05 * jax.process_index())  # The other process has to wait in the save.
    checkpoint.Manager(folder / "leftovers").save(1, 1)
    total = multihost_utils.process_allgather(np.int32(len(posts))).sum()
    return idle, int(total) <= 3 * 2, {key for key, _ in client.key_value_dir_get("fnopt")} - before


def saved_by_the_clock(folder):
    """Process 1's clock is ten seconds ahead, and runs faster. Each step is a collective."""
    rank, steps, posts, post = jax.process_index(), [], [], exchange.post
    clock = mock.Mock(monotonic=lambda: 10 * rank + (1 + rank) * step)
    spy = mock.patch.object(exchange, "post", lambda *args: posts.append(step) or post(*args))
    manager = checkpoint.Manager(folder / "clock", every_seconds=8)
    with spy, mock.patch.object(_preemption, "time", clock), manager:
        for step in range(30):
            multihost_utils.sync_global_devices("step")
            if manager.should_save(step):
                manager.save(step, {"own": checkpoint.PerProcess(np.full(300, rank))})
                steps.append(step)
        assert all(min(abs(sent - saved) for saved in steps) <= 1 for sent in posts if sent < 29)
    _, tree = manager.resume({"own": checkpoint.PerProcess(np.zeros(300, int))})
    return steps, set(tree["own"].value) == {rank}


def failures(folder):
    """Only process 0 takes its failure at once, so the other raises it in place of a save."""
    manager, rank, raised = checkpoint.Manager(folder / "failures"), jax.process_index(), []
    manager.save(1, 1)
    manager.save_async(1, 1)
    if rank == 0:
        with pytest.raises(FileExistsError):
            manager.wait()
    for step in (2, 3, 4):
        try:
            manager.save_async(step, step).result()
        except FileExistsError:
            raised.append(step)
    with pytest.raises(ValueError, match="rewind to different steps"):
        manager.rewind(3 + rank)
    for own in (0, 1):
        checkpoint.Manager(folder / f"disk{own}").save(1, own)
    with pytest.raises(ValueError, match="not the one that process 0 found"):
        checkpoint.Manager(folder / f"disk{rank}").resume(0)
    return raised, manager.steps()


def copied_and_written(folder):
    copied, snapshot = [], _save.Save.take_snapshot

    def spy(save):
        snapshot(save)
        copied.extend(x.nbytes for x in save._snapshot)

    _save.Save.take_snapshot = spy
    checkpoint.save_async(folder / "replicas", [spread(X + i) for i in range(6)]).result()
    return sum(copied)


def manual(folder):
    """Runs the manual's loop, stops it with a signal to one process, and runs it again."""
    if not importlib.util.find_spec("grain"):
        return None
    os.chdir(folder)
    [(_, loop), *_] = examples(ROOT / "docs/cluster.md")
    loop = loop.replace("STEPS = 250", "STEPS = 25").replace("every=100", "every=10")
    signalled = "step == 13 and jax.process_index() and signal.raise_signal(signal.SIGTERM)"
    scopes = [{"signal": signal}, {}, {}]
    with pytest.raises(SystemExit, match="143"):
        exec(loop.replace("batch = jax.make", f"{signalled}; batch = jax.make"), scopes[0])
    exec(loop, scopes[1])
    exec(loop.replace('"run"', '"unbroken"'), scopes[2])
    return scopes[0]["step"], scopes[1]["last"]


def diverged(folder):
    manager = checkpoint.Manager(folder / "diverged", keep=1)
    for step, last in enumerate([0, 1, np.nan, np.nan]):
        manager.save(step, spread(np.array([0, 0, 0, last], np.float32), "x"))
    return manager.steps()


def everything(folder):
    # The last of them leaves JAX expecting the end.
    cases = resumed_past_damage, resumed_with_own_names, messages_and_leftovers, diverged
    cases += saved_by_the_clock, failures, copied_and_written, manual, preempted
    return {case.__name__: case(folder) for case in cases}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    first, second = processes.run(everything, 2, folder, timeout=600)
    assert first == second
    return first | {"folder": folder}


def test_a_signal_to_one_process_stops_both_at_one_step(job):
    assert [(step >= 200, stays) for step, stays in job["preempted"]] == [(True, True)] * 3


def test_damage_that_one_process_meets_sends_both_back(job):
    assert job["resumed_past_damage"] == (2, ["Step 3 is damaged"], [2], {"rank": 0})


def test_a_nan_in_another_process_keeps_the_last_good_step(job):
    assert job["diverged"] == [1, 3]


def test_resume_compares_a_step_with_all_templates_together(job):
    assert job["resumed_with_own_names"] == 1


def test_messages_are_few_and_leave_nothing_in_the_coordinator(job):
    assert job["messages_and_leftovers"] == (0, True, set())


def test_all_save_at_the_same_steps_whatever_their_clocks(job):
    steps, got_its_own = job["saved_by_the_clock"]
    assert len(steps) == 3
    assert set(np.diff([0, *steps])) <= {8, 9}
    assert got_its_own


def test_a_failure_costs_one_save_and_processes_that_disagree_are_stopped(job):
    assert job["failures"] == ([2], [1, 3, 4])


def test_a_background_save_copies_only_what_its_process_writes(job):
    assert job["copied_and_written"] == 3 * X.nbytes


def test_the_manuals_loop_goes_on_bit_for_bit(job):
    pytest.importorskip("grain")
    stopped, resumed = job["manual"]
    assert 13 <= stopped == resumed < 25
    assert_same(*(checkpoint.load(job["folder"] / name / "25") for name in ("run", "unbroken")))


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    # In a process of its own, whose fork server has imported only what the job needs.
    code = f"from tests.checkpoint import soak; print(dict(soak.run({tmp_path!r}, 4, seed=1)))"
    command = [sys.executable, "-c", f"from pathlib import PosixPath; {code}"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert all(fault.name in output for fault in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL))
    assert "damaged steps" in output


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_only_a_loaders_workers_outlive_a_signal_and_not_their_parents():
    code = """
import multiprocessing, subprocess
from fnopt import checkpoint
from fnopt.checkpoint import _preemption

def started(method, setup=""):
    ours, theirs = multiprocessing.Pipe()
    echo = f"import signal, sys; {setup}\\nwhile True: pipe.send(pipe.recv())"
    worker = multiprocessing.get_context(method).Process(target=exec, args=(echo, {"pipe": theirs}))
    worker.start(), theirs.close()
    return worker, ours

def ended(worker, pipe):
    pipe.send(1), pipe.recv(), worker.terminate(), worker.join()
    print(worker.exitcode)

with checkpoint.Preemption():
    worker, pipe = started("spawn")
    pipe.send(1), pipe.recv(), subprocess.run(f"kill -TERM {worker.pid}", shell=True), worker.join()
    print(worker.exitcode)
    _preemption._LOADER_MODULES = exec.__module__  # From here on, these workers are a loader's.
    ended(*started("fork", "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"))
    for worker, pipe in map(started, ["fork", "spawn", "forkserver"]):
        subprocess.run(f"kill -TERM {worker.pid}", shell=True)
        # Two pending signals would merge into one, so the worker has to take the first.
        while "ShdPnd:\\t0000000000000000" not in open(f"/proc/{worker.pid}/status").read():
            pipe.send(1), pipe.recv()
        ended(worker, pipe)
ended(*started("forkserver"))
"""
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], timeout=300)
    assert list(map(int, output.split())) == [-signal.SIGTERM, 7, *[-signal.SIGTERM] * 4]


@pytest.mark.slow
def test_the_manuals_loop_saves_when_grains_spawned_workers_are_signalled_too(tmp_path):
    pytest.importorskip("grain")
    [(_, loop), *_] = examples(ROOT / "docs/cluster.md")
    loop = loop.replace("iter(batches)", "iter(batches.mp_prefetch(workers))")
    loop = f"""
import grain, multiprocessing, os
workers = grain.multiprocessing.MultiprocessingOptions(2)

def signal_all():
    children = " ".join(str(child.pid) for child in multiprocessing.active_children())
    assert children and not os.system(f"kill -TERM {{children}} {{os.getpid()}}")
    [next(loader) for _ in range(40)]  # It is more than the workers can have made ahead.

{loop.replace("batch = jax.make", "step == 13 and signal_all(); batch = jax.make")}
"""
    command = [sys.executable, "-W", "ignore", "-c", loop]
    ended = subprocess.run(command, cwd=tmp_path, timeout=300)
    assert (ended.returncode, checkpoint.Manager(tmp_path / "run").steps()) == (143, [13])


@pytest.mark.slow
def test_a_loop_on_a_data_loader_saves_when_all_its_processes_are_signalled(path):
    pytest.importorskip("torch")
    code = """
import os, signal, sys, time, torch
from fnopt import checkpoint
loader = torch.utils.data.DataLoader(range(10**6), num_workers=2)
with checkpoint.Preemption() as notice, checkpoint.Manager(sys.argv[1]) as manager:
    batches = iter(loader)
    for step, _ in enumerate(batches):
        if step == 5:
            workers = " ".join(str(worker.pid) for worker in batches._workers)
            os.system(f"kill -TERM {workers} {os.getpid()}")
            time.sleep(0.5)
            [next(batches) for _ in range(20)]
        if notice.reached(step):
            manager.save(step, step)
            raise SystemExit(143)
"""
    ended = subprocess.run([sys.executable, "-W", "ignore", "-c", code, path], capture_output=True)
    assert (ended.returncode, ended.stderr, checkpoint.Manager(path).load()) == (143, b"", 5)


def test_one_process_gets_its_handlers_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    notice = checkpoint.Preemption(signal.SIGINT, signal.SIGTERM)
    with pytest.raises(RuntimeError, match="outside `with"):
        notice.reached(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        with notice:
            assert not notice.reached(0)
            signal.raise_signal(number)
            assert [notice.reached(1), notice.reached(2)] == [True, True]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    with pytest.raises(TypeError, match="signal.SIGUSR1"):
        checkpoint.Preemption("SIGTERM")


@pytest.mark.parametrize("save", [checkpoint.save, lambda *a: checkpoint.save_async(*a).result()])
def test_transfers_start_ahead_of_the_waits_within_a_window(path, monkeypatch, save):
    events, start = [], _save.start_to_host

    def spy(array, chunk):
        events.append("s")
        return lambda: events.append("w") or start(array, chunk)()

    monkeypatch.setattr(_save, "start_to_host", spy)
    monkeypatch.setattr(_save, "WINDOW_BYTES", X.nbytes // 2)
    save(path, spread(X, "x", devices=jax.devices()[:4]))
    assert events == list("sswswsww")
    assert_same(checkpoint.load(path), X)
