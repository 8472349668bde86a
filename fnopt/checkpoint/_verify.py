"""Looks into a checkpoint without loading it: `metadata` and `verify`."""

from collections.abc import Callable

from fnopt._common.errors import DamageError, naming, raise_all
from fnopt._common.tiling import tiles, whole
from fnopt._storage import PathLike, locate
from fnopt.checkpoint._entries import Metadata, arrays_of
from fnopt.checkpoint._read import prefetch
from fnopt.checkpoint._source import FnoptSource, Source, reading


def metadata(path: PathLike) -> Metadata:
    """Returns each entry of a checkpoint by name, and reads no array data.

    An array's entry is an `ArrayMetadata`. That of a Python value has it as `value`.
    """
    with naming(f"Cannot read {path}"), reading(locate(path)) as source:
        return Metadata(source.entries)


def verify(path: PathLike) -> None:
    """Reads all of a checkpoint, in bounded memory, and checks it against its checksums.

    A checkpoint of plain Orbax has none, so it is only checked to be readable.

    Raises:
        ValueError: With every entry and file that is damaged.
        OSError: If the checkpoint cannot be opened.
    """
    with naming(f"{path} fails verification"), reading(locate(path)) as source:
        check(source, lambda _: None)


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
    if isinstance(source, FnoptSource):
        problems = [*(problems or source.damaged_index()), *source.damaged_files()]
    raise_all(problems, DamageError)
