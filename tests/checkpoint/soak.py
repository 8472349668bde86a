"""Two real processes train while a scheduler signals and kills them, and damages their steps.

They read from Grain iterators, and save by the clock.
"""

import collections
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import time
import warnings
from multiprocessing import connection

import grain
import jax
import numpy as np
import orbax.checkpoint  # noqa: F401  The fork server imports it once for all restarts.

import fnopt
from fnopt import checkpoint, sharding
from tests import processes
from tests.checkpoint.helpers import assert_same, data_files, spread

SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGKILL
EXAMPLES = 2**18


def run(folder, restarts, seed=0, signals=SIGNALS):
    """Checks every restart and the final state, and counts what was done to the job."""
    rng, events = random.Random(seed), collections.Counter()
    path, saved, damaged = folder / "broken", set(), set()
    for restart in range(restarts + 1):
        fault = signals[restart] if restart < len(signals) else rng.choice(signals)
        floor = max(saved - damaged, default=0)
        # Half the time, Ctrl-C is not caught, and lands wherever it does.
        caught = SIGNALS[: rng.choice([1, 2])]
        with _job(path, 10 if restart == restarts else 10**9, caught) as (children, news):
            [(_, start)] = {pipe.recv() for pipe in news}
            assert start >= floor, (start, floor)
            assert start not in damaged
            if restart < restarts:
                time.sleep(rng.uniform(0.1, 0.5))
                for victim in rng.sample(children, rng.choice([1, 2])):
                    os.kill(victim.pid, fault)
                events[fault.name] += 1
            assert connection.wait([child.sentinel for child in children], 120)
            if restart == restarts or fault in caught:
                assert [child.join(60) or child.exitcode for child in children] == [0, 0]
            _end(children)  # As a scheduler does, once one task has died.
            reports = [list(_drain(pipe)) for pipe in news]
        if restart < restarts and fault in caught:
            assert len({own[-1] for own in reports}) == 1, reports
        saved |= {step for own in reports for _, step in own}
        present = {int(step.name) for step in path.glob("*") if step.name.isdigit()}
        damaged = {step for step in damaged & present if not _verifies(path / str(step))}
        if restart < restarts and len(present - damaged) > 1 and rng.random() < 0.3:
            step = max(present - damaged)
            folder_of_step = path / str(step)
            os.truncate(rng.choice([folder_of_step / "fnopt.json", *data_files(folder_of_step)]), 9)
            damaged.add(step)
            saved.discard(step)
            events["damaged steps"] += 1

    with _job(folder / "unbroken", start + 10, (), every=10**9) as (children, _):
        assert [child.join(600) or child.exitcode for child in children] == [0, 0]
    ends = [checkpoint.load(folder / name / str(start + 10)) for name in ("broken", "unbroken")]
    assert_same(*ends)
    seen = sum(ends[0]["seen"].values())
    assert (seen.max(), seen.sum()) == (1, 8 * (start + 10))
    return events + collections.Counter(steps=start + 10)


@contextlib.contextmanager
def _job(path, steps, caught, every=0.02):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    address, children, news = processes.free_address(), [], []
    try:
        for rank in (0, 1):
            receiver, sender = context.Pipe(duplex=False)
            args = address, rank, path, steps, caught, every, sender
            children.append(context.Process(target=_train, args=args))
            children[-1].start()
            sender.close()
            news.append(receiver)
        yield children, news
    finally:
        _end(children)
        for pipe in news:
            pipe.close()


def _train(address, rank, path, steps, caught, every, news):
    # The output of a process whose peer is killed is long, and says only that.
    log = os.open(path.with_name(f"{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    warnings.simplefilter("ignore")
    logging.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    processes.join(address, 2, rank)
    tx = fnopt.adamw(1e-2, max_grad_norm=1.0)
    params = {"w": np.eye(64, dtype=np.float32), "b": np.ones(600, np.float32)}
    plan = sharding.plan(params, spread(params["b"]).sharding.mesh)
    params = sharding.fully_shard(params, plan)
    state = {"params": params, "opt": fnopt.sharding.init_optimizer(tx, params)}

    def train_step(state, x):
        grads = jax.grad(lambda p: ((x @ p["w"]) ** 2).mean() * (p["b"] ** 2).sum())(
            state["params"]
        )
        return dict(
            zip(("params", "opt"), tx.step(grads, state["params"], state["opt"]), strict=True)
        )

    def batch(examples):
        rows = np.random.default_rng(examples).standard_normal((4, 64), np.float32)
        return jax.make_array_from_process_local_data(sharding_of_rows, rows)

    def report(step):
        return lambda outcome: outcome.exception() or news.send(("saved", step))

    sharding_of_rows = spread(np.zeros(8, np.float32), "x").sharding
    train_step = jax.jit(train_step, donate_argnums=0).lower(state, batch(0)).compile()
    examples = grain.MapDataset.range(EXAMPLES).shuffle(0)[rank::2].batch(4)
    data = iter(examples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
    tree = {"data": data, "seen": np.zeros(EXAMPLES, np.int8)}
    tree = {name: checkpoint.PerProcess(x) for name, x in tree.items()} | {"state": state}
    manager = checkpoint.Manager(path, keep=4, every_seconds=every)
    last, tree = manager.resume(tree)
    start = last or 0
    with checkpoint.Preemption(*caught) as notice, manager:
        news.send(("resumed", start))
        for step in range(start + 1, start + steps + 1):
            tree["seen"].value[examples := next(data)] += 1
            tree["state"] = jax.block_until_ready(train_step(tree["state"], batch(examples)))
            if notice.reached(step) or step == start + steps:
                manager.save(step, tree)
                news.send(("last", step))
                break
            if manager.should_save(step):
                manager.save_async(step, tree).add_done_callback(report(step))
    jax.distributed.shutdown()


def _end(children):
    for child in children:
        child.kill()
        child.join()


def _drain(pipe):
    with contextlib.suppress(EOFError):
        while True:
            yield pipe.recv()


def _verifies(path):
    with contextlib.suppress(ValueError):
        checkpoint.verify(path)
        return True
    return False
