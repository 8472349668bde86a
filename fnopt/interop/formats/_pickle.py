"""Turns a pickle into a description of what it would do, and such a description into a pickle.

Python's unpickler is not used even with a list of allowed globals: it allocates whatever
sizes a file claims, and lets a file set attributes on the globals themselves.
"""

import dataclasses
import itertools
import pickle
import pickletools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MAX_INSTRUCTIONS = 2**25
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
    """A placeholder that knows the instructions which make its object and add its items."""

    making: bytes = pickle.REDUCE
    adding: bytes = pickle.SETITEMS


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
                    stack[-1].adding = pickle.APPENDS
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = str(arg).split(" ", 1) if arg else pop_from(-2)
                module = "builtins" if module == "__builtin__" else module
                stack.append(Placeholder(".".join((module, attribute))))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*pop_from(-2), making=opcode.code.encode("latin1")))
            case "NEWOBJ_EX":
                cls, args, keywords = pop_from(-3)
                stack.append(_call(cls, (*args, keywords), making=pickle.NEWOBJ))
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


def dumps(value: Any, spell: Callable[[Any], Any] = lambda node: node) -> bytes:
    """Pickles plain data, and what `parse` made of protocol 2, as `weights_only` allows.

    `spell` sees each node first, and may replace it.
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
        match node := spell(node):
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
                yield from made(node)
            case bytes():
                # Python spells empty bytes another way, which `weights_only` refuses.
                yield from made(Placeholder("_codecs.encode", (node.decode("latin1"), "latin1")))
            case _:
                yield pickle.dumps(node, 2)[2:-1]

    def made(call: Any) -> Iterator[bytes]:
        if call.name == "builtins.dict" and not call.args:
            yield pickle.EMPTY_DICT
        else:
            callee, args = (
                call.args if call.name == _INDIRECT else (Placeholder(call.name), call.args)
            )
            yield from instructions(callee)
            yield from marked(args, pickle.TUPLE + getattr(call, "making", pickle.REDUCE))
        if isinstance(call, Call):
            yield remember(call)
        if call.items:
            yield from marked(call.items, call.adding)
        if call.state is not None:
            yield from instructions(call.state)
            yield pickle.BUILD

    return b"".join((pickle.PROTO, b"\x02", *instructions(value), pickle.STOP))


def _call(callee: Placeholder, args: tuple[Any, ...], *, making: bytes) -> Call:
    if not isinstance(args, tuple):
        raise ValueError("Its pickle is damaged: a call has no tuple of arguments.")
    if callee.name == "copy_reg._reconstructor" and args[1].name.startswith("builtins."):
        cls, _, value = args  # How protocol 1 spells NEWOBJ.
        return _call(cls, () if value is None else (value,), making=pickle.NEWOBJ)
    if callee.args is None:
        return Call(callee.name, args, making=making)
    return Call(_INDIRECT, (callee, args), making=making)
