"""Opens a checkpoint, and reads parts of its arrays with a bounded number of bytes in flight."""

import collections
import contextlib
import dataclasses
import errno
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.paths import Level, name_of
from fnopt._common.tiling import Chunk, Shape, intersect, slices, tiles, whole
from fnopt._storage import Location, is_vacant, locate
from fnopt.checkpoint.entries import ArrayMetadata, Entry, arrays_of
from fnopt.checkpoint.format import _folder, _manifest, _store
from fnopt.checkpoint.format._orbax import OrbaxSource, find_items, json_entries

# The bytes and the cells that may be in flight.
LOCAL_WINDOW = 16 * 2**20, 256
REMOTE_WINDOW = 128 * 2**20, 4096

_ALIGNMENT = 64

STALE = (
    "Its files for Orbax are stale, as its save ended just after the commit. fnopt does not "
    "need them. `fnopt convert`, or another save, writes them anew."
)


class Source(Protocol):
    """Named entries whose arrays can be read one cell at a time."""

    entries: dict[str, Entry]
    cells: dict[str, Shape]  # The shape of the tiles in which each array is read.
    is_remote: bool  # Whether a read has to cross a network.

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits for its values."""


class FnoptSource:
    """A checkpoint with a manifest and checksums.

    Reads use the index that the manifest vouches for. Should the checkpoint be replaced
    meanwhile, they miss their files and fail, and never mix the values of two checkpoints.
    """

    def __init__(self, folder: Location, manifest: bytes) -> None:
        decoded = _manifest.decode(manifest)
        self.entries, self.cells, self._files, self.run, self._commit, self.item = decoded
        self._arrays, self._folder = arrays_of(self.entries), folder
        self.is_remote, self._index = folder.is_remote, f"{self.item}/{_store.INDEX}".lstrip("/")
        if self._commit:
            root = self._commit.root
        else:
            root = self._checked_file(self._index) if self._index in self._files else None
        self._database, self._opened = _store.Database(folder / self.item, root), time.time()
        # This fetches the top of the index. Damage there is raised by the reads that it affects.
        self.damaged_root = self._index_damage(self._fetch(""))

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        """Starts to read one cell. The function that is returned waits and checks it."""
        cell, dtype = self.cells[name], self._arrays[name].dtype
        wait = self._fetch(key := _store.cell_key(name, box, cell))

        def values() -> np.ndarray:
            try:
                return _store.decode(wait().value, dtype, cell, box)
            except DamageError:
                if not self.is_remote:
                    raise
            # The download may have been at fault. Try again, since damage makes a run skip a step.
            return _store.decode(self._fetch(key)().value, dtype, cell, box)

        return values

    def is_stale(self) -> bool:
        """Whether a save to a bucket ended after its commit, before it wrote Orbax's files."""
        # The commit mark is deleted first and written last. Until then the files are the old ones.
        dated = {_manifest.STEP, self._index} & self._files.keys()
        return self._commit is not None and (
            _manifest.COMMITTED in self._mismatches or dated <= self._mismatches.keys()
        )

    def damaged_files(self) -> list[str]:
        """Checks the files of Orbax against the manifest."""
        return [] if self.is_stale() else list(self._mismatches.values())

    def damaged_index(self) -> list[str]:
        """Checks all of the index, of which some parts serve only Orbax."""
        return self._index_damage(self._database.request(lambda keys: keys.list()))

    def _fetch(self, key: str) -> Callable[[], Any]:
        return self._database.request(lambda keys: keys.read(key, staleness_bound=self._opened))

    def _index_damage(self, wait: Callable[[], Any]) -> list[str]:
        try:
            wait()
        except DamageError as error:
            return [f"The index cannot be read: {error}"]
        return []

    @functools.cached_property
    def _mismatches(self) -> dict[str, str]:
        problems = {}
        for name in self._files:
            try:
                self._checked_file(name)
            except DamageError as error:
                problems[name] = str(error)
        return problems

    def _checked_file(self, name: str) -> bytes:
        if (content := _folder.read(self._folder, name)) is None:
            raise DamageError(f"{name} is missing.")
        # Orbax writes its own text into the mark of an item that it commits.
        if name != _manifest.COMMITTED and _manifest.file_checksum(content) != self._files[name]:
            raise DamageError(f"{name} is damaged: it does not match its checksum.")
        return content


class ItemsSource:
    """A step of Orbax's with several items, as a dict by item.

    Attributes:
        unreadable: The items that are neither pytrees nor JSON.
    """

    def __init__(self, folder: Location, items: dict[str, list[str]]) -> None:
        self.entries, self.cells = dict[str, Entry](), dict[str, Shape]()
        self.is_remote, self.unreadable, self.sources = folder.is_remote, [], []
        self._origins: dict[str, tuple[Source, str]] = {}
        for item, files in items.items():
            if _manifest.TREE in files:
                self.sources.append(source := open_source(folder / item))
                entries: Any = source.entries
            elif (entries := json_entries(folder / item, files)) is None:
                self.unreadable.append(item)
                continue
            for inner, entry in entries.items():
                name = name_of(path := (Level("dict", item), *entry.path))
                changes: dict[str, Any] = {"path": path}
                if isinstance(entry, ArrayMetadata):
                    self.cells[name], self._origins[name] = source.cells[inner], (source, inner)
                    changes["same_as"] = entry.same_as and f"{item}.{entry.same_as}"
                    if entry.elements:
                        changes["elements"] = tuple(f"{item}.{x}" for x in entry.elements)
                self.entries[name] = dataclasses.replace(entry, **changes)

    def request(self, name: str, box: Chunk) -> Callable[[], np.ndarray]:
        source, inner = self._origins[name]
        return source.request(inner, box)


def open_source(folder: Location, manifest: bytes | None = None) -> Source:
    """Opens a checkpoint that fnopt or Orbax wrote. Pass its manifest if that has been read."""
    if is_vacant(manifest := manifest or _folder.read(folder, _manifest.FILE)):
        reason = "There is no checkpoint: a save or a deletion has begun there, and not finished."
        raise FileNotFoundError(errno.ENOENT, reason)
    if manifest is not None:
        return FnoptSource(folder, manifest)
    if not folder.children():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder, or it is empty.")
    if folder.name == _manifest.ITEM and _folder.is_item_of_a_step(folder):
        step = open_source(locate(str(folder).removesuffix(_manifest.ITEM)))
        if isinstance(step, FnoptSource) and step.item:
            return step
    (item, files), *others = (items := find_items(folder)).items()
    if others or _manifest.TREE not in files:
        return ItemsSource(folder, items)
    return open_source(folder / item) if _manifest.FILE in files else OrbaxSource(folder / item)


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Source]:
    """Opens a checkpoint for the block.

    If an error in the block came from a writer that replaced or deleted it, the error says so.
    """
    folder = location.current()
    opened = _folder.identity(folder)
    try:
        yield open_source(folder, opened if _folder.is_manifest(opened) else None)
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, ValueError) as error:
        now = _folder.identity(location.current())
        if now == opened and location.current() == folder:
            raise
        if now is None:
            raise OSError(errno.ENOENT, f"{location} was deleted while it was read.") from error
        raise OSError(errno.ESTALE, f"{location} was replaced while it was read.") from error


class Read(NamedTuple):
    """Asks for some chunks of a saved array, in a dtype."""

    name: str
    chunks: tuple[Chunk, ...]
    dtype: np.dtype


class Copy(NamedTuple):
    """The part `source` of a cell goes to the part `destination` of a wanted chunk."""

    source: tuple[Any, ...]
    wanted: Chunk
    destination: tuple[Any, ...]


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """On the CPU, JAX adopts an aligned buffer where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def read(
    source: Source,
    reads: Sequence[Read],
    allocate: Callable[[Shape, np.dtype], np.ndarray] = _aligned_empty,
) -> Iterator[dict[Chunk, np.ndarray]]:
    """Yields the values of each read's chunks, while the next reads are under way."""
    arrays = arrays_of(source.entries)
    plan_once = functools.cache(copies_by_cell)  # A model has many arrays and few layouts.
    plans = [plan_once(arrays[r.name].shape, source.cells[r.name], r.chunks) for r in reads]
    cells = ((r.name, box) for r, plan in zip(reads, plans, strict=True) for box in plan)
    results = prefetch(source, cells)
    for (name, chunks, dtype), plan in zip(reads, plans, strict=True):
        buffers = {chunk: allocate(chunk.sizes, dtype) for chunk in chunks}
        with naming(f"{name!r} cannot be read"):
            for copies in plan.values():
                values = next(results)()
                for copy in copies:
                    part = values[copy.source]
                    part = part if part.dtype == dtype else _cast(part, dtype)
                    buffers[copy.wanted][copy.destination] = part
        yield buffers


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts with rounding, and raises if a value lies outside the range of `dtype`."""
    # Not every pair of narrow types has a cast, but float32 holds each of them exactly.
    wide = values if values.dtype.kind in "biufc" else values.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        result = wide.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        fits = limits.min - 1 < wide.min().item() and wide.max().item() < limits.max + 1
    else:
        fits = dtype.kind == "b" or np.array_equal(np.isfinite(result), np.isfinite(wide))
    if not fits:
        raise ValueError(f"it has a value outside the range of {dtype}. Load it in a wider dtype.")
    return result


def prefetch(
    source: Source, cells: Iterable[tuple[str, Chunk]]
) -> Iterator[Callable[[], np.ndarray]]:
    """Yields, for each cell, a function that waits for it. Later cells are requested ahead."""
    arrays = arrays_of(source.entries)
    window: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
    in_flight = 0
    most_bytes, most_cells = REMOTE_WINDOW if source.is_remote else LOCAL_WINDOW
    # Only the reads that start together are merged into one request, so they start in bursts.
    refill = 0.5 if source.is_remote else 1
    for name, box in cells:
        size = math.prod(box.sizes) * arrays[name].dtype.itemsize
        window.append((size, source.request(name, box)))
        in_flight += size
        if in_flight > most_bytes or len(window) > most_cells:
            while in_flight > refill * most_bytes or len(window) > refill * most_cells:
                size, result = window.popleft()
                in_flight -= size
                yield result
    while window:
        yield window.popleft()[1]


def copies_by_cell(shape: Shape, cell: Shape, wanted: Iterable[Chunk]) -> dict[Chunk, list[Copy]]:
    """Cuts the wanted chunks along cells, so that each cell is read once for all who want it."""
    copies: dict[Chunk, list[Copy]] = {}
    for chunk in wanted:
        for box in tiles(chunk, cell, shape):
            part = intersect(box, chunk)
            copies.setdefault(box, []).append(Copy(slices(part, box), chunk, slices(part, chunk)))
    return copies


def check(source: Source, advance: Callable[[int], None]) -> None:
    """Raises with a line per damaged entry or file. `advance` is told of the bytes read."""
    cells = [
        (name, box)
        for name, array in arrays_of(source.entries).items()
        for box in tiles(whole(array.shape), source.cells[name], array.shape)
    ]
    damage: dict[str, str] = {}
    for (name, _), result in zip(cells, prefetch(source, cells), strict=True):
        try:
            advance(result().nbytes)
        except DamageError as error:
            damage.setdefault(name, f"{name!r} cannot be read: {error}")
    problems = [*damage.values()]
    for part in getattr(source, "sources", [source]):
        if isinstance(part, FnoptSource):
            problems = [*(problems or part.damaged_index()), *part.damaged_files()]
    raise_all(problems, DamageError)
