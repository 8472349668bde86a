import threading

import pytest

from fnopt.checkpoint.format import _read, _store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def small_cells(monkeypatch):
    """Makes small arrays take many cells, and many batches."""
    monkeypatch.setattr(_store, "CELL_BYTES", 2048)
    monkeypatch.setattr(_store, "BATCH_BYTES", 2**16)


@pytest.fixture
def gate(monkeypatch):
    """An event for which every save waits before it writes."""
    event, write = threading.Event(), _store.write
    monkeypatch.setattr(_store, "write", lambda *args: event.wait() and write(*args))
    yield event
    event.set()


@pytest.fixture
def requests(monkeypatch):
    """Collects the name and box of every cell that is read."""
    seen, request = [], _read.FnoptSource.request

    def spy(self, name, box):
        seen.append((name, box))
        return request(self, name, box)

    monkeypatch.setattr(_read.FnoptSource, "request", spy)
    return seen
