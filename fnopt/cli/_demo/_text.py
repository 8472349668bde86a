"""The text to train on, as bytes."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

CONTEXT = 64
_MIN_BYTES, _MAX_BYTES = 1_000, 1 << 30


def read(path: Path | None) -> np.ndarray:
    """Returns the UTF-8 bytes of a text file, or else of the language reference behind `help()`."""
    if path is None:
        return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 GiB, the most that the demo reads.")
    try:
        data = path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if b"\0" in data:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    if len(data) < _MIN_BYTES:
        raise ValueError(f"{path} has {len(data)} bytes, but the demo needs {_MIN_BYTES:,}.")
    return np.frombuffer(data, np.uint8)


def split(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the text to train on, and the last tenth, which is held out."""
    cut = len(data) * 9 // 10
    return data[:cut], data[cut:]


def windows(data: np.ndarray, count: int, *seed: int) -> np.ndarray:
    """Returns rows of `CONTEXT + 1` bytes. They depend on `seed` alone, so a run can resume."""
    starts = np.random.default_rng(seed).integers(len(data) - CONTEXT, size=(count, 1))
    return data[starts + np.arange(CONTEXT + 1)]
