import random

import numpy as np
import pytest

from fnopt._common import tiling
from fnopt.checkpoint import ArrayMetadata, Chunk, validate
from tests.checkpoint.helpers import grid, random_layout


def faults(shape, chunks):
    try:
        validate({"w": ArrayMetadata(shape, "float32", chunks)})
    except ValueError as error:
        return str(error)
    return ""


def test_each_kind_of_fault_agrees_with_counting_elements():
    rng = random.Random(0)
    for _ in range(300):
        shape, chunks = random_layout(rng)
        padded = np.zeros([size + 2 for size in shape], int)
        for offsets, sizes in chunks:
            padded[tuple(slice(o + 1, o + s + 1) for o, s in zip(offsets, sizes, strict=True))] += 1
        inside = padded[(slice(1, -1),) * len(shape)]
        text = faults(shape, chunks)
        assert ("out of bounds" in text) == (padded.sum() > inside.sum())
        assert bool(text) == (padded.sum() > inside.sum() or (inside != 1).any())
        if "more faults" not in text:
            assert ("overlap" in text, "gap" in text) == ((inside > 1).any(), (inside == 0).any())


def test_every_fault_of_every_array_is_reported():
    arrays = {
        "a": ArrayMetadata((8,), "float32", [Chunk((0,), (4,)), Chunk((2,), (4,))]),
        "b": ArrayMetadata((4, 2), "int8", [Chunk((0, 0), (5, 2))]),
    }
    with pytest.raises(ValueError, match="3 problems") as error:
        validate(arrays)
    assert str(error.value).split("\n  ")[1:] == [
        "'a' has an overlap: 2 chunks cover [2:4].",
        "'a' has a gap: no chunk covers [6:8].",
        "'b' has a chunk out of bounds: [0:5, 0:2] in (4, 2).",
    ]


@pytest.mark.parametrize(
    ("shape", "chunks", "fault"),
    [
        ((), [Chunk((), ())], ""),
        ((), [], "gap"),
        ((), [Chunk((), ())] * 2, "overlap"),
        ((0, 3), [], ""),
        ((4,), [Chunk((0,), (4,)), Chunk((4,), (0,))], ""),
        ((4,), [Chunk((0,), (4,)), Chunk((3,), (-1,))], "out of bounds"),
        ((4, 1), [Chunk((0,), (4,))], "not 2 offsets"),
        ((4,), [Chunk((0,), (2**70,))], "not 1 offsets"),
        ((-1,), [], "negative"),
        ((2**40, 2**40), [Chunk((0, 0), (2**40, 2**40))], ""),
        ((100,), grid((100,), (1,))[::2], "30 more faults"),
    ],
)
def test_edge_cases(shape, chunks, fault):
    text = faults(shape, chunks)
    assert fault in text if fault else not text


@pytest.mark.parametrize(("shape", "size"), [((10**6, 16384), (10**6, 1)), ((256, 384), (2, 3))])
def test_one_fault_among_16384_chunks(shape, size):
    chunks = grid(shape, size)
    assert faults(shape, chunks) == ""
    assert faults(shape, chunks[:9000] + chunks[9001:]).startswith("'w' has a gap")
    assert faults(shape, [*chunks, chunks[9000]]).startswith("'w' has an overlap")


def test_ragged_chunks_take_near_linear_work(monkeypatch):
    # A staircase has as many edges as chunks on both axes, so one grid would be quadratic.
    cells, depth = [], tiling._depth
    monkeypatch.setattr(tiling, "_depth", lambda *a: cells.append((d := depth(*a)).size) or d)

    def work(n):
        cells.clear()
        left = [Chunk((i, 0), (1, i + 1)) for i in range(n)]
        right = [Chunk((i, i + 1), (1, n - i - 1)) for i in range(n)]
        assert faults((n, n), left + right) == ""
        return sum(cells)

    assert work(8192) < 10 * work(1024)
