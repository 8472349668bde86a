"""Interrupts one of two real processes within a save. Tests take a sample, benchmarks all."""

import collections
import contextlib
import itertools
import random
import time
import timeit

import jax
import numpy as np

from fnopt import checkpoint
from fnopt.checkpoint import _save, exchange
from tests import interrupts, processes
from tests.checkpoint.helpers import spread

_meetings = itertools.count()


def run(folder, lines, signals, seed=0):
    """Counts the outcomes of interrupts at `lines` lines of each kind (or all), and of signals."""
    counts, _ = processes.run(sweep, 2, folder / "run", lines, signals, seed, timeout=3000)
    return counts


def sweep(path, lines, signals, seed):
    """What each of the two processes runs."""
    rng, outcomes, numbers = random.Random(seed), collections.Counter(), itertools.count(0, 2)
    ways = {"save": checkpoint.save, "save_async": _save_async}

    def trial(way, victim, fault):
        return _trial(
            path, next(numbers), ways[way], fault if jax.process_index() == victim else None
        )

    trial("save", None, None)
    for (way, tracer), victim in itertools.product(
        [("save", interrupts.AtLine), ("save_async", interrupts.AtLine), ("save", _OnThread)],
        (0, 1),
    ):
        counter = tracer()
        trial(way, victim, counter)
        numbered = _gather([] if jax.process_index() != victim else _distinct(counter))[victim]
        for line in numbered if lines is None else rng.sample(numbered, lines):
            outcomes["line", trial(way, victim, tracer(line))] += 1
    saving = timeit.repeat(lambda: checkpoint.save(path, _tree(0), overwrite=True), number=1)
    seconds = max(_gather(min(saving)))
    for _ in range(signals):
        way, victim, delay = rng.choice(list(ways)), rng.randrange(2), rng.uniform(0, seconds)
        outcomes["signal", trial(way, victim, _Signal(delay))] += 1
    return outcomes


def _trial(path, number, save, fault):
    """Saves `number` under a fault, and then the next number, at once and to the same path."""
    tree, following, verdict = _tree(number), _tree(number + 1), "saved"
    try:
        with fault or contextlib.nullcontext():
            save(path, tree, overwrite=True)
    except KeyboardInterrupt:
        verdict = "interrupted"
    except (OSError, ValueError) as error:
        # Process 0 deletes the draft as it fails, which the other may be the first to notice.
        if "nterrupt" not in str(error) and not isinstance(error, FileNotFoundError):
            raise
        verdict = "failed"
    # It starts only when the first has ended, and reads what that one left.
    checkpoint.save(path.with_name("marker"), number, overwrite=True)
    verdicts, found = _gather(verdict), _number_in(path)
    assert verdict == "interrupted" or not isinstance(fault, _Signal)
    assert ("failed" in verdicts) == (found != number) or set(verdicts) == {"interrupted"}, verdicts
    _gather(None)
    checkpoint.save(path, following, overwrite=True)
    assert _number_in(path) == number + 1
    _gather(None)
    return "committed on both" if found == number else "failed on both"


def _tree(number):
    rows = spread(np.full((4, 300), number, np.float32), "x")
    return {"rows": rows, f"only{jax.process_index()}": np.int32(number)}


def _number_in(path):
    checkpoint.verify(path)
    [number] = {x for leaf in checkpoint.load(path).values() for x in leaf.flat}
    return number


def _save_async(*args, **options):
    outcome = checkpoint.save_async(*args, **options)
    while not outcome.done():
        time.sleep(0.002)
    outcome.result()


def _distinct(counter):
    """The first time that each line runs once the save is entered, and the exchange's last."""
    start = next((i for i, line in enumerate(counter.lines) if line[1] == "_enter"), 1) - 1
    lines = list(enumerate(counter.lines))[start:]
    first, last = ({line: i for i, line in order} for order in (reversed(lines), lines))
    return sorted({*first.values(), *(i for line, i in last.items() if "exchange" in line[0])})


def _gather(value):
    key, client = f"tests/{next(_meetings)}", exchange.client()
    client.key_value_set(f"{key}/{jax.process_index()}", repr(value))
    return [eval(client.blocking_key_value_get(f"{key}/{rank}", 60_000)) for rank in (0, 1)]


class _OnThread(interrupts.AtLine):
    """Raises within the writing itself, which runs on a thread that no signal reaches."""

    def __enter__(self):
        self._write = write = _save.Save.write

        def traced(save):
            with contextlib.ExitStack() as stack:
                interrupts.AtLine.__enter__(self)
                stack.callback(interrupts.AtLine.__exit__, self)
                write(save)

        _save.Save.write = traced

    def __exit__(self, *_):
        _save.Save.write = self._write


class _Signal:
    """A real SIGINT, some time after the save is entered."""

    def __init__(self, delay):
        self._delay, self._stack = delay, contextlib.ExitStack()

    def __enter__(self):
        original = exchange._enter

        def enter(*args):
            exchange._enter = original
            self._stack.enter_context(interrupts.sigint_after(self._delay))
            return original(*args)

        exchange._enter = enter

    def __exit__(self, *_):
        self._stack.close()
