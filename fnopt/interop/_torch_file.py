"""The file that `torch.save` writes: a zip of one pickle and the storages that it refers to."""

import io
import os
import struct
import types
import zipfile
from typing import Any, BinaryIO, cast

from fnopt.interop import _pickle, _tensors
from fnopt.interop._files import Span
from fnopt.interop._objects import build
from fnopt.interop._stored import raw_bytes
from fnopt.interop._trees import is_array, map_leaves

MAGIC = b"PK\x03\x04"
MAX_PICKLE_BYTES = 2**28

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extras.
_ZIP64_EXTRA_BYTES = 20
_ALIGNMENT = 64


def load(file: Span) -> Any:
    """Returns what was saved, with its tensors still on disk."""
    with zipfile.ZipFile(cast(BinaryIO, _Window(file))) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def locate(name: str) -> Span:
        if name not in records:
            raise ValueError(f"It is a zip without {name!r}: damaged, or not from torch.save.")
        info = records[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"Its record {name!r} is compressed, which torch.save never does.")
        header = file.part(info.header_offset, _LOCAL_HEADER.size)
        skipped = header.size + sum(_LOCAL_HEADER.unpack(header.read()))
        return file.part(info.header_offset + skipped, info.file_size)

    if "byteorder" in records and locate("byteorder").head(8) != b"little":
        raise ValueError("It is not little-endian.")
    return build(parse(locate("data.pkl")), _tensors.makers(lambda key: locate("data/" + key)))


def parse(pickled: Span) -> Any:
    """Parses a pickle that is within the limit of size."""
    if pickled.size > MAX_PICKLE_BYTES:
        raise ValueError(f"Its pickle has {pickled.size:,} bytes, past the limit of 256 MiB.")
    return _pickle.parse(io.BytesIO(pickled.read()))


def dump(tree: Any, file: BinaryIO) -> None:
    """Appends plain data to `file`, an array at a time. An array under two names is stored once."""
    storages: dict[int, tuple[str, Any]] = {}

    def spell(_: str, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        key, _ = storages.setdefault(id(leaf), (str(len(storages)), leaf))
        return _tensors.spell(leaf, key)

    pickled, origin = _pickle.dumps(map_leaves(spell, tree)), file.tell()
    # Given a stream that cannot tell its position, zipfile counts offsets from the zip's own
    # start. DCP needs that, as it puts many zips in one file.
    stream = cast(BinaryIO, types.SimpleNamespace(write=file.write, flush=file.flush))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, array in storages.values():
            info = _aligned(f"archive/data/{key}", file.tell() - origin)
            with archive.open(info, "w", force_zip64=True) as record:
                record.write(raw_bytes(array))


def _aligned(name: str, position: int) -> zipfile.ZipInfo:
    """A record whose header is padded, so that its data can be used where it is mapped."""
    info = zipfile.ZipInfo(name)
    padding = -(position + _LOCAL_HEADER.size + len(name) + 4 + _ZIP64_EXTRA_BYTES) % _ALIGNMENT
    info.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
    return info


class _Window(io.RawIOBase):
    """A span as a file of its own."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self._span.part(self._position, self._span.size - self._position)
        data = rest.read() if size < 0 else rest.head(size)
        self._position += len(data)
        return data
