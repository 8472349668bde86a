"""Looks into a checkpoint without loading it: `metadata` and `verify`."""

from collections.abc import Callable

from fnopt._common.errors import naming, raise_all
from fnopt._common.tiling import tiles, whole
from fnopt.checkpoint._commit import PathLike
from fnopt.checkpoint._entries import Metadata, arrays_of
from fnopt.checkpoint._read import prefetch
from fnopt.checkpoint._source import FnoptSource, Source, open_source


def metadata(path: PathLike) -> Metadata:
    """Returns each entry of a checkpoint by name, and reads no array data.

    An array's entry is an `ArrayMetadata`. That of a Python value has it as `value`.
    """
    with naming(f"Cannot read {path}"):
        return Metadata(open_source(path).entries)


def verify(path: PathLike) -> None:
    """Reads all of a checkpoint, in bounded memory, and checks it against its checksums.

    A checkpoint of plain Orbax has none, so it is only checked to be readable.

    Raises:
        ValueError: With every entry and file that is damaged.
        OSError: If the checkpoint cannot be opened.
    """
    with naming(f"{path} fails verification"):
        raise_all(find_damage(open_source(path), lambda _: None))


def find_damage(source: Source, advance: Callable[[int], None]) -> list[str]:
    """Returns a line per damaged entry or file. `advance` is told of the bytes read."""
    cells = [
        (name, box)
        for name, array in arrays_of(source.entries).items()
        for box in tiles(whole(array.shape), source.cells[name], array.shape)
    ]
    damage: dict[str, str] = {}
    for (name, _), result in zip(cells, prefetch(source, cells), strict=True):
        try:
            advance(result().nbytes)
        except (OSError, ValueError) as error:
            damage.setdefault(name, f"{name!r} cannot be read: {error}")
    if not isinstance(source, FnoptSource):
        return [*damage.values()]
    return [*(damage.values() or source.damaged_index()), *source.damaged_files()]
