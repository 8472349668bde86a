"""The file `fnopt.json`: a format version, a checksum, and all that is known of each entry."""

import json
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import google_crc32c

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Shape
from fnopt.checkpoint._codec import decode_entries, encode_entries
from fnopt.checkpoint._entries import Entry, ValueMetadata, arrays_of
from fnopt.checkpoint._validate import validate

FILE = "fnopt.json"
VERSION = 1
MAX_BYTES = 256 * 2**20

_VERSION = re.compile(rb'\{"version":(\d{1,9}),')
_ENVELOPE = re.compile(rb'\{"version":1,"crc32c":(\d{1,10}),"content":(.*)\}\n', re.DOTALL)


class Manifest(NamedTuple):
    """The entries, the cell shape of each array, and the checksums of Orbax's files."""

    entries: dict[str, Entry]
    cells: dict[str, Shape]
    files: dict[str, int]


def encode(manifest: Manifest) -> bytes:
    """Returns the file's bytes, unless a reader would refuse them."""
    records = encode_entries(manifest.entries)
    for name, record in zip(manifest.entries, records, strict=True):
        if name in manifest.cells:
            record["cell"] = manifest.cells[name]
    fields = {"entries": records, "files": manifest.files}
    content = json.dumps(fields, separators=(",", ":")).encode()
    checksum = google_crc32c.value(content)
    text = b'{"version":%d,"crc32c":%d,"content":%b}\n' % (VERSION, checksum, content)
    _check_size(len(text))
    return text


def decode(text: bytes) -> Manifest:
    """Reads the manifest, and checks its version, checksum and chunks."""
    if (version := _VERSION.match(text)) and int(version[1]) > VERSION:
        raise ValueError(
            f"{FILE} has format version {int(version[1])}, and this fnopt reads "
            f"version {VERSION}. Upgrade fnopt."
        )
    envelope = _ENVELOPE.fullmatch(text)
    if not envelope or int(envelope[1]) != google_crc32c.value(envelope[2]):
        raise DamageError(f"{FILE} is damaged: it does not match its checksum.")
    try:
        manifest = _parse(envelope[2])
    except RecursionError:
        raise ValueError(f"{FILE} is nested too deeply.") from None
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{FILE} is malformed: {error!r}.") from error
    validate(manifest.entries)
    return manifest


def file_checksum(content: bytes) -> int:
    """The checksum by which the manifest knows one of Orbax's files."""
    # Not CRC-32C: an index ends in its own, which gives every index the same one.
    return zlib.crc32(content)


def check_values(values: Iterable[ValueMetadata]) -> None:
    """Refuses values that could never fit, before a save spends time on its arrays."""
    _check_size(sum(len(entry.value) for entry in values if isinstance(entry.value, str | bytes)))


def _parse(content: bytes) -> Manifest:
    fields = json.loads(content)
    entries = decode_entries(fields["entries"])
    records = dict(zip(entries, fields["entries"], strict=True))
    cells = {}
    for name, array in arrays_of(entries).items():
        cell = cells[name] = tuple(records[name]["cell"])
        if len(cell) != len(array.shape) or any(size < 1 for size in cell):
            raise ValueError(f"{name!r} has cells of shape {cell}")
    return Manifest(entries, cells, dict(fields["files"]))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{FILE} takes {size:,} bytes or more, past the limit of {MAX_BYTES:,}. "
            "Save large data as arrays, not as Python values."
        )
