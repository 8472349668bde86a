"""How a tensor is spelled in a pickle: a call that makes a view of a numbered storage."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fnopt.interop import _dtypes
from fnopt.interop._files import Span
from fnopt.interop._objects import PLAIN, Maker
from fnopt.interop._pickle import PERSISTENT_ID, Placeholder
from fnopt.interop._stored import Strided, row_major, strided

_REBUILD = "torch._utils._rebuild_tensor"
_STORAGE_DTYPES = {storage: np.dtype(name) for name, storage in _dtypes.STORAGES.items()}
_FLAGS: dict[str, np.ufunc] = {"conj": np.conjugate, "neg": np.negative}


def makers(find_storage: Callable[[str], Span]) -> dict[str, Maker]:
    """The makers for a pickle whose storages `find_storage` locates by key."""

    def storage(call: Any) -> Any:
        if call.args[0] != "storage":
            return call
        # The device comes next, and makes no difference to the bytes.
        _, cls, key = call.args[:3]
        span, dtype = find_storage(key), storage_dtype(cls)
        return strided(span, dtype, 0, (span.size // dtype.itemsize,), (1,))

    def subclass(call: Any) -> Any:
        function, _, args, _ = call.args
        return _TENSORS.get(function.name, lambda _: call)(Placeholder(function.name, args))

    return (
        PLAIN | _TENSORS | {PERSISTENT_ID: storage, "torch._tensor._rebuild_from_type_v2": subclass}
    )


def storage_dtype(cls: Placeholder) -> np.dtype:
    """The elements of a class of storage. An untyped or quantized one is taken as bytes."""
    return _STORAGE_DTYPES.get(cls.name, np.dtype("uint8"))


def spell(array: Any, key: str) -> Placeholder:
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


def _tensor(args: Any, dtype: np.dtype, flags: Any = None) -> Strided:
    storage, offset, shape, strides = args[:4]
    pending = tuple(_FLAGS[flag] for flag, is_set in (flags or {}).items() if is_set)
    return dataclasses.replace(
        strided(storage.span, dtype, offset, shape, strides), pending=pending
    )


def _typed(call: Any) -> Strided:
    return _tensor(call.args, call.args[0].dtype, *call.args[6:])


def _untyped(call: Any) -> Any:
    if not isinstance(dtype := call.args[6], str):
        return call
    return _tensor(call.args, _dtypes.from_torch(dtype), *call.args[7:])


_TENSORS: dict[str, Maker] = {
    _REBUILD: _typed,
    f"{_REBUILD}_v2": _typed,
    f"{_REBUILD}_v3": _untyped,
    "torch._utils._rebuild_parameter": lambda call: call.args[0],
    "torch._utils._rebuild_parameter_with_state": lambda call: call.args[0],
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda call: call.args[0],
}
