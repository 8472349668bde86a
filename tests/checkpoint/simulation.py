"""Plans a save as each process of a job would, on devices that do not exist."""

import contextlib
import dataclasses
import json
from unittest import mock

import jax
import numpy as np

from fnopt.checkpoint import SavePlanner, shards
from fnopt.checkpoint.save_plan import SavePlan


@dataclasses.dataclass(frozen=True)
class Client:
    platform = "cpu"

    def process_index(self):
        return -1  # So that JAX takes no mesh for one process's own.


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    platform, device_kind, client = "cpu", "cpu", Client()

    def default_memory(self):
        return mock.Mock(kind="device")

    def addressable_memories(self):
        return [self.default_memory()]


def mesh_of(processes):
    """A mesh with the axes x, y and so on, from the process of each of its devices."""
    processes = np.asarray(processes)
    devices = [Device(i, process) for i, process in enumerate(processes.ravel().tolist())]
    return jax.sharding.Mesh(np.reshape(devices, processes.shape), tuple("xyz"[: processes.ndim]))


def abstract(shape, mesh, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, jax.P(*spec)))


@contextlib.contextmanager
def as_process(rank, count):
    """Within the block, fnopt takes this process for number `rank` of `count`."""
    with mock.patch.multiple(jax, process_index=lambda: rank, process_count=lambda: count):
        try:
            shards._holders.cache_clear()
            yield
        finally:
            shards._holders.cache_clear()
            shards.wanted_chunks.cache_clear()


class _NextRound(Exception):
    """A process has made its report, and the decision is not known yet."""


def plan(trees, lowest_rank=False):
    """Returns process 0's entries, each process's writes, and the bytes of each round's messages.

    Each process is run from its start once per round, with the decisions that are known so far.
    """
    decisions, sizes = [], []

    def attempt(rank, reports):
        known = iter(decisions)

        def together(work, decide):
            if (index := next(rounds)) < len(decisions):
                if rank == 0:
                    decide(history[index])
                return json.loads(next(known))
            reports.append((json.dumps(work()), decide))
            raise _NextRound

        rounds = iter(range(9))
        with as_process(rank, len(trees)), contextlib.suppress(_NextRound):
            save = SavePlan(trees[rank], SavePlanner(lowest_rank))
            save.merge(together)
            return save.entries, save.writes()

    history = []
    while True:
        reports = []
        results = [attempt(rank, reports) for rank in range(len(trees))]
        if not reports:
            return results[0][0], [writes for _, writes in results], sizes
        history.append([json.loads(text) for text, _ in reports])
        decisions.append(json.dumps(reports[0][1](history[-1])))
        sizes.append(max(len(text) for text in [decisions[-1], *(text for text, _ in reports)]))
