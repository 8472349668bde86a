"""The file that `torch.save` writes: one pickle, and the numbered storages that it refers to.

In the pickle, a tensor is a call that makes a view of a storage. Since PyTorch 1.6 the file is
a zip. Before that it was five pickles, and then each storage after its length.
"""

import dataclasses
import functools
import io
import itertools
import math
import os
import pickle
import struct
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt.interop.formats import _files, _pickle
from fnopt.interop.formats._files import Checksum, Span, byte_size, strided
from fnopt.interop.formats._pickle import PERSISTENT_ID, SAFE_MAKERS, Call, Placeholder, build
from fnopt.interop.formats._trees import is_array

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
_UNTYPED_STORAGE = "torch.storage.UntypedStorage"
_STORAGE_DTYPES = {x.storage: np.dtype(name) for name, x in _files.DTYPES.items() if x.storage}
_FLAGS: dict[str, np.ufunc] = {"conj": np.conjugate, "neg": np.negative}


def load(file: Span) -> Any:
    """Returns what was saved, with its tensors still on disk."""
    pickled, find_storage = _open_zip(file)
    return build(parse(pickled), _makers(find_storage))


def _open_zip(file: Span) -> tuple[Span, Callable[[str], Span]]:
    """Returns the pickle, and the function that finds a storage by its key."""
    with zipfile.ZipFile(cast(BinaryIO, _Window(file))) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    @functools.cache
    def locate(name: str) -> Span:
        if name not in records:
            raise ValueError(f"It is a zip without {name!r}: damaged, or not from torch.save.")
        info = records[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"Its record {name!r} is compressed, which torch.save never does.")
        header = file.part(info.header_offset, _LOCAL_HEADER.size)
        skipped = header.size + sum(_LOCAL_HEADER.unpack(header.head(header.size)))
        record = file.part(info.header_offset + skipped, info.file_size)
        # PyTorch stores 0 when it is told to compute no checksums.
        checksum = Checksum(name, record, info.CRC) if info.CRC else None
        return record._replace(checksum=checksum)

    if "byteorder" in records and locate("byteorder").head(8) != b"little":
        raise ValueError("It is not little-endian.")
    return locate("data.pkl"), lambda key: locate("data/" + key)


def load_legacy(file: Span) -> Any:
    """Like `load`, for a file from before PyTorch 1.6."""
    # Nothing says where the pickles end. A map reads only as far as they go.
    with _files.map_file(file.path) as stream:
        _, _, system, parsed, keys = (_pickle.parse(stream) for _ in range(5))
        position = stream.tell()
    if not build(system, SAFE_MAKERS)["little_endian"]:
        raise ValueError("It is not little-endian.")

    # Each storage's length counts elements, and only the pickle says how large those are.
    references: list[Any] = []
    build(parsed, {PERSISTENT_ID: lambda call: references.append(call.args)})
    classes = {args[2]: args[1] for args in references if args[0] == "storage"}
    storages = {}
    for key in build(keys, SAFE_MAKERS):
        length = int.from_bytes(file.part(position, 8).read(), "little")
        size = length * _storage_dtype(classes[key]).itemsize
        storages[key] = file.part(position + 8, size)
        position += 8 + size
    return build(parsed, _makers(storages.__getitem__))


def parse(pickled: Span) -> Any:
    """Parses a pickle that is within the limit of size."""
    if pickled.size > MAX_PICKLE_BYTES:
        raise ValueError(f"Its pickle has {pickled.size:,} bytes, past the limit of 256 MiB.")
    return _pickle.parse(io.BytesIO(pickled.read().data))


def save(tree: Any, path: Path) -> None:
    """Writes plain data as a file of its own."""
    with path.open("wb") as file:
        dump(tree, file)


def revise(source: Path, path: Path, edit: Callable[[Any], Any]) -> None:
    """Writes a file with `edit(tree)` for the tree in `source`.

    The parts that `edit` leaves unchanged are pickled exactly as they were, including objects
    that `load` could only give as placeholders.
    """
    pickled, find_storage = _open_zip(_files.open_file(source))
    if pickled.head(2) != pickle.PROTO + b"\x02":
        raise ValueError(f"{source} was saved with another pickle protocol than PyTorch's own, 2.")
    parsed = parse(pickled)
    old = build(parsed, _makers(find_storage))
    with path.open("wb") as file:
        dump(_revised(parsed, old, edit(old)), file, find_storage)


def _revised(parsed: Any, old: Any, new: Any) -> Any:
    """Returns `new`, with the parsed form in place of each part that is unchanged from `old`."""
    if new is old:
        return parsed
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_revised, parsed, old, new)) if isinstance(parsed, list) else new
    if isinstance(old, dict) and isinstance(new, dict) and len(parsed.items) == 2 * len(old):
        was = dict(zip(old, parsed.items[1::2], strict=True))
        pairs = ((k, _revised(was[k], old[k], x) if k in old else x) for k, x in new.items())
        return dataclasses.replace(parsed, items=list(itertools.chain(*pairs)))
    return new


def dump(tree: Any, file: BinaryIO, find_storage: Callable[[str], Span] | None = None) -> None:
    """Appends plain data to `file`, an array at a time. An array under two names is stored once.

    `find_storage` has the bytes for those parts of `tree` that were parsed from another file.
    """
    storages: dict[int | str, tuple[str, Any]] = {}

    def replace(node: Any) -> Any:
        if is_array(node):
            return _rebuild_call(node, storages.setdefault(id(node), (str(len(storages)), node))[0])
        match node:
            case Call(name, (tag, cls, key, *rest)) if name == PERSISTENT_ID and find_storage:
                span = find_storage(key)
                data = strided(span, np.dtype("uint8"), 0, (span.size,), (1,))
                key, _ = storages.setdefault(key, (str(len(storages)), data))
                return Placeholder(name, (tag, cls, key, *rest))
        return node

    pickled, origin = _pickle.dumps(tree, replace), file.tell()
    # Given a stream that cannot tell its position, zipfile counts offsets from the zip's own
    # start. DCP needs that, as it puts many zips in one file.
    stream = cast(BinaryIO, types.SimpleNamespace(write=file.write, flush=file.flush))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, array in storages.values():
            info = _aligned(f"archive/data/{key}", file.tell() - origin)
            with archive.open(info, "w", force_zip64=True) as record:
                record.write(_files.raw_bytes(array))


def _makers(find_storage: Callable[[str], Span]) -> dict[str, _pickle.Maker]:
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

    return SAFE_MAKERS | _TENSORS | {PERSISTENT_ID: storage, _REBUILD_SUBCLASS: subclass}


def _storage_dtype(cls: Placeholder) -> np.dtype:
    """The elements of a class of storage. An untyped or quantized one is taken as bytes."""
    return _STORAGE_DTYPES.get(cls.name, np.dtype("uint8"))


def _rebuild_call(array: Any, key: str) -> Placeholder:
    """The call that makes `array` of the storage `key`, which holds its elements in order."""
    name, shape = array.dtype.name, tuple(array.shape)
    typed = _files.DTYPES[name].storage
    cls, length = (typed, math.prod(shape)) if typed else (_UNTYPED_STORAGE, byte_size(array))
    storage = Placeholder(PERSISTENT_ID, ("storage", Placeholder(cls), key, "cpu", length))
    hooks = Placeholder("collections.OrderedDict", ())
    args = storage, 0, shape, _files.row_major(shape), False, hooks
    if typed:
        return Placeholder(f"{_REBUILD}_v2", args)
    return Placeholder(f"{_REBUILD}_v3", (*args, Placeholder(f"torch.{name}")))


def _tensor(args: Any, dtype: np.dtype, flags: Any = None) -> LazyArray:
    storage, offset, shape, strides = args[:4]
    pending = tuple(_FLAGS[flag] for flag, is_set in (flags or {}).items() if is_set)
    span = storage.fill.storage
    tensor = strided(span, dtype, offset, shape, strides, pending)
    return dataclasses.replace(tensor, checks=(span.checksum.verify,) if span.checksum else ())


def _untyped(call: Any) -> Any:
    if not isinstance(dtype := call.args[6], str):
        return call
    return _tensor(call.args, _files.dtype_from_torch(dtype), *call.args[7:])


_TENSORS: dict[str, _pickle.Maker] = {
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
    """Presents a span to `zipfile` as if it were a whole file."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self._span.part(self._position, self._span.size - self._position)
        data = rest.head(rest.size if size < 0 else size)
        self._position += len(data)
        return data
