"""Makes the few kinds of object that are safe to make from a parsed pickle."""

import argparse
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.paths import MAX_DEPTH
from fnopt.interop.formats import _dtypes
from fnopt.interop.formats._pickle import Placeholder

MAX_REPEATS = 2**23

# Gets a placeholder whose parts are already made. It may return it, to leave it as it is.
Maker: TypeAlias = Callable[[Any], Any]

_DTYPE_NAMES = {f"torch.{name}" for name in (*_dtypes.SHARED, *_dtypes.PACKED)}


class _Made(NamedTuple):
    """A value, with the size and height that it has as a tree."""

    value: Any
    size: int = 1
    height: int = 0


def build(parsed: Any, makers: Mapping[str, Maker]) -> Any:
    """Replaces each placeholder that has a maker. The result has no cycle.

    A few bytes of pickle can nest shared lists into a vast tree, so every repeated use
    counts with the size of what it repeats.
    """
    seen: dict[int, _Made] = {}
    repeats = 0

    def visit(node: Any, depth: int) -> _Made:
        nonlocal repeats
        made = seen.get(id(node))
        if depth + (made.height if made else 0) > MAX_DEPTH:
            raise ValueError(f"Its pickle is nested past the limit of {MAX_DEPTH} levels.")
        if made:
            repeats += made.size
            if repeats > MAX_REPEATS:
                raise ValueError(f"Its pickle repeats values past the limit of {MAX_REPEATS:,}.")
        elif isinstance(node, tuple | list | Placeholder):
            seen[id(node)] = _Made(Placeholder("a reference to an enclosing object"))
            parts = [visit(part, depth + 1) for part in _parts(node)]
            values, sizes, heights = zip(*parts, strict=True) if parts else ((), (), (0,))
            made = seen[id(node)] = _Made(
                _make(node, values, makers), 1 + sum(sizes), 1 + max(heights)
            )
        elif isinstance(node, str | bytes | bytearray) and len(node) >= 64:
            made = seen[id(node)] = _Made(node, len(node) // 64)
        return made or _Made(node)

    return visit(parsed, 0).value


def _parts(node: Any) -> Sequence[Any]:
    return (node.state, *(node.args or ()), *node.items) if isinstance(node, Placeholder) else node


def _make(node: Any, parts: tuple[Any, ...], makers: Mapping[str, Maker]) -> Any:
    if not isinstance(node, Placeholder):
        return type(node)(parts)
    if node.args is None:
        return node.name if node.name in _DTYPE_NAMES else Placeholder(node.name)
    end = 1 + len(node.args)
    call = Placeholder(node.name, parts[1:end], parts[0], list(parts[end:]))
    return makers[node.name](call) if node.name in makers else call


def _dict(call: Any) -> dict[Any, Any]:
    # A defaultdict's argument is its factory. A Counter's is its content.
    content = [arg for arg in call.args if isinstance(arg, dict | list)]
    return dict(*content) | dict(zip(call.items[::2], call.items[1::2], strict=True))


def _namespace(cls: type) -> Maker:
    def make(call: Any) -> Any:
        namespace = cls()
        vars(namespace).update(call.state or {})
        return namespace

    return make


def _bytes(call: Any) -> bytes:
    # Given a number, `bytes` would allocate that much.
    return b"".join(call.args)


def _numpy_dtype(call: Any) -> Any:
    kind = call.args[0]
    if isinstance(kind, Placeholder):  # A dtype from outside NumPy is given by its class.
        name = kind.name.removeprefix("ml_dtypes.")
        return np.dtype(name) if name in _dtypes.SHARED else call
    if not re.fullmatch(r"[biufcSU]\d{1,6}", kind):
        return call
    return np.dtype(kind).newbyteorder(call.state[1])


def _numpy_array(call: Any, data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        return call
    return np.frombuffer(data, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


def _numpy_reconstruct(call: Any) -> Any:
    _, shape, dtype, fortran, data = call.state
    return _numpy_array(call, data, dtype, shape, "F" if fortran else "C")


def _numpy_scalar(call: Any) -> Any:
    dtype, data = call.args
    return np.frombuffer(data, dtype)[0] if isinstance(dtype, np.dtype) and data else call


def _path(flavour: type) -> Maker:
    return lambda call: str(flavour(*call.args))


PLAIN: dict[str, Maker] = {
    "builtins.dict": _dict,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": _dict,
    "collections.Counter": _dict,
    "collections.deque": lambda call: call.items,
    "builtins.set": lambda call: set(*call.args).union(call.items),
    "builtins.frozenset": lambda call: frozenset(*call.args),
    "builtins.complex": lambda call: complex(*call.args),
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": lambda call: call.args[0].encode("latin1"),
    "argparse.Namespace": _namespace(argparse.Namespace),
    "types.SimpleNamespace": _namespace(types.SimpleNamespace),
    "torch.Size": lambda call: tuple(*call.args),
    "torch.device": lambda call: ":".join(map(str, call.args)),
    "torch.torch_version.TorchVersion": lambda call: "".join(call.args),
    "numpy.dtype": _numpy_dtype,
}
for _core in ("numpy.core", "numpy._core"):
    PLAIN[f"{_core}.multiarray._reconstruct"] = _numpy_reconstruct
    PLAIN[f"{_core}.multiarray.scalar"] = _numpy_scalar
    PLAIN[f"{_core}.numeric._frombuffer"] = lambda call: _numpy_array(call, *call.args)
for _module in ("pathlib", "pathlib._local"):
    for _kind, _flavour in (("Posix", PurePosixPath), ("Windows", PureWindowsPath)):
        PLAIN[f"{_module}.{_kind}Path"] = PLAIN[f"{_module}.Pure{_kind}Path"] = _path(_flavour)
