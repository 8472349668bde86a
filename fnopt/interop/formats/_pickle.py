"""Reads and writes pickles without running any code from them.

`parse` turns a pickle into a description of the calls that it would make, `build` makes the few
kinds of object that are safe to make, and `dumps` turns such a description back into a pickle.

Python's unpickler is not used even with a list of allowed globals: it allocates whatever
sizes a file claims, and lets a file set attributes on the globals themselves.
"""

import argparse
import dataclasses
import itertools
import pickle
import pickletools
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnopt._common.paths import MAX_DEPTH
from fnopt.interop.formats._files import DTYPES, PACKED_DTYPES

# Turns a placeholder, whose arguments are already built, into its object. It may decline by
# returning the placeholder.
Maker: TypeAlias = Callable[[Any], Any]

MAX_INSTRUCTIONS = 2**25
MAX_REPEATS = 2**23
_DTYPE_NAMES = {f"torch.{name}" for name in (*DTYPES, *PACKED_DTYPES)}
PERSISTENT_ID = "persistent id"
_INDIRECT = "operator.call"  # A call of what another call returned.


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Placeholder:
    """Stands for an object that only running code could make.

    Attributes:
        name: The class or function, with its module.
        args: What it would be called with. `None` if it is only named.
        state: What the object would be given next, usually its attributes.
        items: What would be added to it: elements, or keys and values in turn.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return f"Placeholder({self.name!r})"


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Call(Placeholder):
    """A parsed placeholder. It keeps its opcodes, so that `dumps` can write it as it was."""

    call_opcode: bytes = pickle.REDUCE
    items_opcode: bytes = pickle.SETITEMS


_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "INT", "LONG", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"),
}


def parse(stream: Any) -> Any:
    """Reads one pickle, of protocol 1 to 5, as literals, tuples, lists and placeholders."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> list[Any]:
        values = stack[start:]
        del stack[start:]
        return values

    for count, (opcode, arg, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_INSTRUCTIONS:
            raise ValueError(f"Its pickle is past the limit of {MAX_INSTRUCTIONS:,} instructions.")
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(arg)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if arg is None else arg] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[arg])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(pop_from(marks.pop())))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_from(-int(name[-1]))))
            case "EMPTY_TUPLE":
                stack.append(())
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Call(f"builtins.{name[6:].lower()}", ()))
            case "FROZENSET":
                stack.append(Placeholder("builtins.frozenset", (pop_from(marks.pop()),)))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                added = pop_from({"APPEND": -1, "SETITEM": -2}.get(name) or marks.pop())
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].items).extend(added)
                if isinstance(stack[-1], Call) and name.startswith("APPEND"):
                    stack[-1].items_opcode = pickle.APPENDS
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = str(arg).split(" ", 1) if arg else pop_from(-2)
                module = "builtins" if module == "__builtin__" else module
                stack.append(Placeholder(".".join((module, attribute))))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*pop_from(-2), call_opcode=opcode.code.encode("latin1")))
            case "NEWOBJ_EX":
                cls, args, keywords = pop_from(-3)
                stack.append(_call(cls, (*args, keywords), call_opcode=pickle.NEWOBJ))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Call(PERSISTENT_ID, tuple(stack.pop())))
            case "POP" | "POP_MARK":
                pop_from(-1 if name == "POP" else marks.pop())
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"Its pickle is damaged, or of protocol 0: it has {name}.")
    return stack.pop()


def dumps(value: Any, replace: Callable[[Any], Any] = lambda node: node) -> bytes:
    """Pickles plain data, and what `parse` made of protocol 2, as `weights_only` allows.

    `replace` is called on each node first, and returns what to write for it.
    """
    memo: dict[int, tuple[bytes, Any]] = {}  # It holds each node, so that no id is used again.

    def remember(node: Any) -> bytes:
        memo[id(node)] = len(memo).to_bytes(4, "little"), node
        return pickle.LONG_BINPUT + memo[id(node)][0]

    def marked(nodes: Iterable[Any], instruction: bytes) -> Iterator[bytes]:
        yield pickle.MARK
        for node in nodes:
            yield from instructions(node)
        yield instruction

    def instructions(node: Any) -> Iterator[bytes]:
        match node := replace(node):
            case _ if id(node) in memo:
                yield pickle.LONG_BINGET + memo[id(node)][0]
            case tuple():
                yield from marked(node, pickle.TUPLE)
            case list():
                yield pickle.EMPTY_LIST + remember(node)
                yield from marked(node, pickle.APPENDS)
            case dict():
                yield pickle.EMPTY_DICT
                yield from marked(itertools.chain(*node.items()), pickle.SETITEMS)
            case Placeholder(name, args) if name == PERSISTENT_ID:
                yield from marked(args or (), pickle.TUPLE + pickle.BINPERSID)
            case Placeholder(name, None):
                module, attribute = name.rsplit(".", 1)
                module = "__builtin__" if module == "builtins" else module  # As protocol 2 has it.
                yield pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
            case Placeholder():
                yield from call_instructions(node)
            case bytes():
                # Python pickles empty bytes in another way, which `weights_only` refuses.
                yield from instructions(
                    Placeholder("_codecs.encode", (node.decode("latin1"), "latin1"))
                )
            case _:
                yield pickle.dumps(node, 2)[2:-1]

    def call_instructions(call: Any) -> Iterator[bytes]:
        if call.name == "builtins.dict" and not call.args:
            yield pickle.EMPTY_DICT
        else:
            callee, args = (
                call.args if call.name == _INDIRECT else (Placeholder(call.name), call.args)
            )
            yield from instructions(callee)
            yield from marked(args, pickle.TUPLE + getattr(call, "call_opcode", pickle.REDUCE))
        if isinstance(call, Call):
            yield remember(call)
        if call.items:
            yield from marked(call.items, call.items_opcode)
        if call.state is not None:
            yield from instructions(call.state)
            yield pickle.BUILD

    return b"".join((pickle.PROTO, b"\x02", *instructions(value), pickle.STOP))


def _call(callee: Placeholder, args: tuple[Any, ...], *, call_opcode: bytes) -> Call:
    if not isinstance(args, tuple):
        raise ValueError("Its pickle is damaged: a call has no tuple of arguments.")
    if callee.name == "copy_reg._reconstructor" and args[1].name.startswith("builtins."):
        cls, _, value = args  # Protocol 1 has this in place of NEWOBJ.
        return _call(cls, () if value is None else (value,), call_opcode=pickle.NEWOBJ)
    if callee.args is None:
        return Call(callee.name, args, call_opcode=call_opcode)
    return Call(_INDIRECT, (callee, args), call_opcode=call_opcode)


class _Built(NamedTuple):
    """A value, with the number of nodes and of levels that it has as a tree."""

    value: Any
    size: int = 1
    height: int = 0


def build(parsed: Any, makers: Mapping[str, Maker]) -> Any:
    """Replaces each placeholder that has a maker. The result has no cycle.

    A few bytes of pickle can nest shared lists into a vast tree, so every repeated use
    counts with the size of what it repeats.
    """
    seen: dict[int, _Built] = {}
    repeats = 0

    def visit(node: Any, depth: int) -> _Built:
        nonlocal repeats
        made = seen.get(id(node))
        if depth + (made.height if made else 0) > MAX_DEPTH:
            raise ValueError(f"Its pickle is nested past the limit of {MAX_DEPTH} levels.")
        if made:
            repeats += made.size
            if repeats > MAX_REPEATS:
                raise ValueError(f"Its pickle repeats values past the limit of {MAX_REPEATS:,}.")
        elif isinstance(node, tuple | list | Placeholder):
            seen[id(node)] = _Built(Placeholder("a reference to an enclosing object"))
            parts = [visit(part, depth + 1) for part in _parts(node)]
            values, sizes, heights = zip(*parts, strict=True) if parts else ((), (), (0,))
            made = seen[id(node)] = _Built(
                _make(node, values, makers), 1 + sum(sizes), 1 + max(heights)
            )
        elif isinstance(node, str | bytes | bytearray) and len(node) >= 64:
            made = seen[id(node)] = _Built(node, len(node) // 64)
        return made or _Built(node)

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


def _namespace(call: Any) -> Any:
    namespace = argparse.Namespace() if "argparse" in call.name else types.SimpleNamespace()
    vars(namespace).update(call.state or {})
    return namespace


def _bytes(call: Any) -> bytes:
    # Given a number, `bytes` would allocate that much.
    return b"".join(call.args)


def _numpy_dtype(call: Any) -> Any:
    kind = call.args[0]
    if isinstance(kind, Placeholder):  # A dtype from outside NumPy is given by its class.
        name = kind.name.removeprefix("ml_dtypes.")
        return np.dtype(name) if name in DTYPES else call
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


SAFE_MAKERS: dict[str, Maker] = {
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
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    "torch.Size": lambda call: tuple(*call.args),
    "torch.device": lambda call: ":".join(map(str, call.args)),
    "torch.torch_version.TorchVersion": lambda call: "".join(call.args),
    "numpy.dtype": _numpy_dtype,
}
for _core in ("numpy.core", "numpy._core"):
    SAFE_MAKERS[f"{_core}.multiarray._reconstruct"] = _numpy_reconstruct
    SAFE_MAKERS[f"{_core}.multiarray.scalar"] = _numpy_scalar
    SAFE_MAKERS[f"{_core}.numeric._frombuffer"] = lambda call: _numpy_array(call, *call.args)
for _module, _pure in itertools.product(("pathlib", "pathlib._local"), ("", "Pure")):
    SAFE_MAKERS[f"{_module}.{_pure}PosixPath"] = lambda call: str(PurePosixPath(*call.args))
    SAFE_MAKERS[f"{_module}.{_pure}WindowsPath"] = lambda call: str(PureWindowsPath(*call.args))
