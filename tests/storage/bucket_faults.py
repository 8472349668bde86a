"""A kill, a lost answer, an outage or a rival at each request that is made of a bucket.

Each sweep counts its outcomes, and fails unless the checkpoint stays whole. Tests take a sample
of the requests, and `benchmarks.buckets` takes all.
"""

import collections
import contextlib
import errno
import itertools
import multiprocessing
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from fnopt import checkpoint
from fnopt._storage import _client, locate
from fnopt.checkpoint.format import condition
from tests.storage.servers import environment

FILES = 8  # The manifest, Orbax's five, the index and the data.
_trials = itertools.count()


def tree(number):
    return {"small": np.full(3, number), "large": np.full(2000, number)}


def number_in(loaded):
    [number] = {int(x) for leaf in loaded.values() for x in leaf}
    return number


def quick_retries():
    """The same retries, without the waits between them."""
    _client._client.cache_clear()
    stack = contextlib.ExitStack()
    stack.callback(_client._client.cache_clear)
    stack.enter_context(mock.patch.dict(_client.RETRIES, initial_delay="1ms", max_delay="2ms"))
    return stack


def save(url, number):
    checkpoint.save(url, tree(number), overwrite=True)


def save_step(url, number):
    checkpoint.Manager(url, keep=1).save(number, tree(number))


def delete(url, _):
    locate(url).delete()


def read(url):
    """The number that was saved, or `None` if there is no checkpoint."""
    if condition(locate(url)) != "finished":
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are stale")
        checkpoint.verify(url)
    return number_in(checkpoint.load(url))


def read_step(url):
    return number_in(checkpoint.Manager(url).load())


# What comes first, what is disturbed, how to read, and what may be read before and after.
SCENES = {
    "first save": (None, save, read, (None, 2)),
    "overwrite": (save, save, read, (1, 2)),
    "delete": (save, delete, read, (1, None)),
    "Manager.save": (save_step, save_step, read_step, (1, 2)),
}


@contextlib.contextmanager
def _hooked(cloud, point, at, after=None):
    """Gives request number `point` to `at`, and the later ones to `after`."""
    numbers = itertools.count()

    def hook(request):
        number = next(numbers)
        handler = at if number == point else after if after and number > point else cloud.forward
        return handler(request)

    cloud.hook = hook
    try:
        yield
    finally:
        cloud.hook = cloud.forward


def _killed(cloud, point, action, url):
    """Kills a process as it makes a request, which arrives all the same."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    child = context.Process(target=_as_child, args=(cloud.url, action, url))
    started = threading.Event()

    def kill(request):
        started.wait()
        cloud.forward(request)
        child.kill()

    with _hooked(cloud, point, kill, after=lambda request: None):
        child.start()
        started.set()
        child.join()
        cloud.settle()
    assert child.exitcode in (0, -9)
    return child.exitcode == 0


def _as_child(server, action, url):
    with mock.patch.dict("os.environ", environment(server)):
        action(url, 2)


def _unanswered(cloud, point, action, url):
    """The request arrives, and its answer does not. The action must succeed all the same."""
    with _hooked(cloud, point, lambda request: cloud.forward(request) and None):
        action(url, 2)
    return True


def _cut_off(cloud, point, action, url):
    """The request arrives, and from then on the server only fails."""

    def fail(request):
        return request.refusal(503, "SlowDown")

    with (
        _hooked(cloud, point, lambda request: cloud.forward(request) and fail(request), fail),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            action(url, 2)
        except ConnectionError:
            return False
        finally:
            cloud.settle()
    return True


FAULTS = {"kill": _killed, "lost answer": _unanswered, "outage": _cut_off}


def _prepared(bucket, prepare):
    url = f"{bucket}/trial-{next(_trials)}"
    if prepare:
        prepare(url, 1)
    return url


def _points(cloud, bucket, prepare, action, sample, rng):
    url = _prepared(bucket, prepare)
    cloud.log.clear()
    action(url, 2)
    points = range(len(cloud.log))
    return points if sample is None else rng.sample(points, sample)


def _assert_next_save_clears_up(cloud, url, write=save):
    write(url, 9)
    assert len(keys := cloud.keys(url)) == FILES + (write is save_step), (
        keys
    )  # An item has a mark too.


def faults(cloud, bucket, sample=None, seed=0, scenes=SCENES):
    """Counts what each fault left, at `sample` requests of each scene, or at all."""
    rng, outcomes = random.Random(seed), collections.Counter()
    for scene in scenes:
        prepare, action, reader, (old, new) = SCENES[scene]
        for name, fault in FAULTS.items():
            for point in _points(cloud, bucket, prepare, action, sample, rng):
                url = _prepared(bucket, prepare)
                succeeded, left = fault(cloud, point, action, url), reader(url)
                assert left in ((new,) if succeeded else (old, new)), (scene, name, point)
                _assert_next_save_clears_up(cloud, url, prepare or save)
                outcomes[scene, name, "new" if left == new else "old"] += 1
    return outcomes


def _attempt(action, url, number):
    """What an action gives, or the error by which a rival has stopped it."""
    try:
        return action(url, number) or "done"
    except OSError as error:
        if error.errno not in (errno.ESTALE, errno.ENOENT):
            raise
        return "stopped"


def load(url, _):
    return number_in(checkpoint.load(url))


def load_step(url, _):
    return read_step(url)


# What comes first, what is held up at a request, and what runs meanwhile. Then, by what the two
# give, what must be left.
RIVALS = {
    "first saves": (None, save, save, {("done", "done"): (2, 3), ("stopped", "done"): (3,)}),
    "overwrites": (save, save, save, {("done", "done"): (2, 3), ("stopped", "done"): (3,)}),
    "save, delete": (
        save,
        save,
        delete,
        {("done", "done"): (2, None), ("stopped", "done"): (None,)},
    ),
    "save, load": (save, save, load, {("done", 1): (2,), ("done", 2): (2,)}),
    "load, save": (save, load, save, {(x, "done"): (3,) for x in (1, 3, "stopped")}),
    "load, delete": (save, load, delete, {(x, "done"): (None,) for x in (1, "stopped")}),
    "retention, watcher": (save_step, save_step, load_step, {("done", n): (2,) for n in (1, 2)}),
    "watcher, retention": (save_step, load_step, save_step, {(n, "done"): (3,) for n in (1, 3)}),
}


def rivals(cloud, bucket, sample=None, seed=0, scenes=RIVALS):
    """Holds up one request, runs a rival from start to end, and counts how the two fared."""
    rng, outcomes = random.Random(seed), collections.Counter()
    for scene in scenes:
        prepare, action, rival, allowed = RIVALS[scene]
        for point in _points(cloud, bucket, prepare, action, sample, rng):
            url = _prepared(bucket, prepare)
            results = _interleaved(cloud, point, action, rival, url)
            left = read_step(url) if prepare is save_step else read(url)
            assert left in allowed.get(results, ()), (scene, point, results, left)
            if prepare is not save_step:
                _assert_tidy(cloud, url, left)
            outcomes[scene, *map(str, results)] += 1
    return outcomes


def _interleaved(cloud, point, action, rival, url):
    theirs = []
    with ThreadPoolExecutor(1) as pool:

        def hold(request):
            theirs.append(pool.submit(_attempt, rival, url, 3))
            theirs[0].exception()
            return cloud.forward(request)

        with _hooked(cloud, point, hold):
            ours = _attempt(action, url, 2)
    # The number of requests varies a little, so the last point may never come.
    return ours, theirs[0].result() if theirs else _attempt(rival, url, 3)


def _assert_tidy(cloud, url, left):
    """With nobody killed, Orbax's files are those of the winner, and the loser's data is gone."""
    keys = cloud.keys(url)
    assert len(keys) == FILES if left else keys in ([], ["fnopt.json"]), keys
    if left:
        with warnings.catch_warnings(action="error"):
            checkpoint.verify(url)


def races(cloud, bucket, rounds, seed=0):
    """Lets three writers and a reader loose on one path, with every request delayed at random."""
    rng, outcomes = random.Random(seed), collections.Counter()

    def delayed(request):
        time.sleep(rng.expovariate(200) * rng.choice([1, 1, 1, 1, 20]))
        return cloud.forward(request)

    def later(delay, *args):
        time.sleep(delay)
        return _attempt(*args)

    for round in range(rounds):
        url, cloud.hook = _prepared(bucket, save if round % 2 else None), delayed
        with ThreadPoolExecutor(4) as pool:
            jobs = {n: pool.submit(later, rng.random() / 2, save, url, n) for n in (2, 3, 4)}
            reader = pool.submit(later, rng.random(), load, url, 0) if round % 2 else None
        cloud.hook = cloud.forward
        winners = [number for number, job in jobs.items() if job.result() == "done"]
        assert reader is None or reader.result() in (1, *jobs, "stopped")
        left = read(url)
        assert left in winners
        _assert_tidy(cloud, url, left)
        outcomes["three writers", f"{len(winners)} done"] += 1
    return outcomes
