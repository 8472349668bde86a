"""The file that `torch.save` writes: one pickle, and the numbered storages that it refers to.

In the pickle, a tensor is a call that makes a view of a storage. Since PyTorch 1.6 the file is
a zip. Before that it was five pickles, and then each storage after its length.
"""

import io
import math
import os
import struct
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt.interop.formats import _dtypes, _pickle
from fnopt.interop.formats._files import Span, map_file, raw_bytes, row_major, strided
from fnopt.interop.formats._objects import PLAIN, Maker, build
from fnopt.interop.formats._pickle import PERSISTENT_ID, Placeholder
from fnopt.interop.formats._trees import is_array, map_leaves

MAGIC = b"PK\x03\x04"
# The first of the five pickles holds this number: in binary, or before protocol 2 in digits.
_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_MAGICS = _NUMBER.to_bytes(10, "little"), str(_NUMBER).encode()
MAX_PICKLE_BYTES = 2**28

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extras.
_ZIP64_EXTRA_BYTES = 20
_ALIGNMENT = 64
_REBUILD = "torch._utils._rebuild_tensor"
_REBUILD_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_STORAGE_DTYPES = {storage: np.dtype(name) for name, storage in _dtypes.STORAGES.items()}
_FLAGS: dict[str, np.ufunc] = {"conj": np.conjugate, "neg": np.negative}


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
    return build(parse(locate("data.pkl")), _makers(lambda key: locate("data/" + key)))


def load_legacy(file: Span) -> Any:
    """The same, for a file from before PyTorch 1.6."""
    # Nothing says where the pickles end. A map reads only as far as they go.
    with map_file(file.path) as stream:
        _, _, system, parsed, keys = (_pickle.parse(stream) for _ in range(5))
        position = stream.tell()
    if not build(system, PLAIN)["little_endian"]:
        raise ValueError("It is not little-endian.")

    # A length counts elements, whose size only the references in the pickle tell.
    references: list[Any] = []
    build(parsed, {PERSISTENT_ID: lambda call: references.append(call.args)})
    classes = {args[2]: args[1] for args in references if args[0] == "storage"}
    storages = {}
    for key in build(keys, PLAIN):
        length = int.from_bytes(file.part(position, 8).read(), "little")
        size = length * _storage_dtype(classes[key]).itemsize
        storages[key] = file.part(position + 8, size)
        position += 8 + size
    return build(parsed, _makers(storages.__getitem__))


def parse(pickled: Span) -> Any:
    """Parses a pickle that is within the limit of size."""
    if pickled.size > MAX_PICKLE_BYTES:
        raise ValueError(f"Its pickle has {pickled.size:,} bytes, past the limit of 256 MiB.")
    return _pickle.parse(io.BytesIO(pickled.read()))


def save(tree: Any, path: Path) -> None:
    """Writes plain data as a file of its own."""
    with path.open("wb") as file:
        dump(tree, file)


def dump(tree: Any, file: BinaryIO) -> None:
    """Appends plain data to `file`, an array at a time. An array under two names is stored once."""
    storages: dict[int, tuple[str, Any]] = {}

    def spell(_: str, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        key, _ = storages.setdefault(id(leaf), (str(len(storages)), leaf))
        return _spell(leaf, key)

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


def _makers(find_storage: Callable[[str], Span]) -> dict[str, Maker]:
    """The makers for a pickle whose storages `find_storage` locates by key."""

    def storage(call: Any) -> Any:
        if call.args[0] != "storage":
            return call
        # The device comes next, and makes no difference to the bytes.
        _, cls, key = call.args[:3]
        span, dtype = find_storage(key), _storage_dtype(cls)
        return strided(span, dtype, 0, (span.size // dtype.itemsize,), (1,))

    def subclass(call: Any) -> Any:
        function, _, args, _ = call.args
        return _TENSORS.get(function.name, lambda _: call)(Placeholder(function.name, args))

    return PLAIN | _TENSORS | {PERSISTENT_ID: storage, _REBUILD_SUBCLASS: subclass}


def _storage_dtype(cls: Placeholder) -> np.dtype:
    """The elements of a class of storage. An untyped or quantized one is taken as bytes."""
    return _STORAGE_DTYPES.get(cls.name, np.dtype("uint8"))


def _spell(array: Any, key: str) -> Placeholder:
    """The call that makes `array` of the storage `key`, which holds its elements in order."""
    name, shape = array.dtype.name, tuple(array.shape)
    typed = name in _dtypes.STORAGES
    cls = Placeholder(_dtypes.STORAGES.get(name, _dtypes.UNTYPED_STORAGE))
    length = math.prod(shape) * (1 if typed else array.dtype.itemsize)
    storage = Placeholder(PERSISTENT_ID, ("storage", cls, key, "cpu", length))
    args = storage, 0, shape, row_major(shape), False, Placeholder("collections.OrderedDict", ())
    if typed:
        return Placeholder(f"{_REBUILD}_v2", args)
    return Placeholder(f"{_REBUILD}_v3", (*args, Placeholder(f"torch.{name}")))


def _tensor(args: Any, dtype: np.dtype, flags: Any = None) -> LazyArray:
    storage, offset, shape, strides = args[:4]
    pending = tuple(_FLAGS[flag] for flag, is_set in (flags or {}).items() if is_set)
    return strided(storage.fill.span, dtype, offset, shape, strides, pending)


def _untyped(call: Any) -> Any:
    if not isinstance(dtype := call.args[6], str):
        return call
    return _tensor(call.args, _dtypes.from_torch(dtype), *call.args[7:])


_TENSORS: dict[str, Maker] = {
    _REBUILD: lambda call: _tensor(call.args, call.args[0].dtype),
    f"{_REBUILD}_v2": lambda call: _tensor(call.args, call.args[0].dtype, *call.args[6:]),
    f"{_REBUILD}_v3": _untyped,
    "torch._utils._rebuild_parameter": lambda call: call.args[0],
    "torch._utils._rebuild_parameter_with_state": lambda call: call.args[0],
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda call: call.args[0],
}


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
