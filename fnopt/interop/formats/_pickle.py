"""Turns a pickle into a description of what it would do, and such a description into a pickle.

Python's unpickler is not used even with a list of allowed globals: it allocates whatever
sizes a file claims, and lets a file set attributes on the globals themselves.
"""

import dataclasses
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any

MAX_INSTRUCTIONS = 2**25
PERSISTENT_ID = "persistent id"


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
                stack.append(Placeholder(f"builtins.{name[6:].lower()}", ()))
            case "FROZENSET":
                stack.append(Placeholder("builtins.frozenset", (pop_from(marks.pop()),)))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                added = pop_from({"APPEND": -1, "SETITEM": -2}.get(name) or marks.pop())
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].items).extend(added)
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = str(arg).split(" ", 1) if arg else pop_from(-2)
                module = "builtins" if module == "__builtin__" else module
                stack.append(Placeholder(".".join((module, attribute))))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*pop_from(-2)))
            case "NEWOBJ_EX":
                cls, args, keywords = pop_from(-3)
                stack.append(_call(cls, (*args, keywords)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Placeholder(PERSISTENT_ID, tuple(stack.pop())))
            case "POP" | "POP_MARK":
                pop_from(-1 if name == "POP" else marks.pop())
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"Its pickle is damaged, or of protocol 0: it has {name}.")
    return stack.pop()


def dumps(value: Any) -> bytes:
    """Pickles plain data and placeholders, in the instructions that `weights_only` allows."""
    return b"".join((pickle.PROTO, b"\x02", *_instructions(value), pickle.STOP))


def _call(callee: Placeholder, args: tuple[Any, ...]) -> Placeholder:
    if not isinstance(args, tuple):
        raise ValueError("Its pickle is damaged: a call has no tuple of arguments.")
    if callee.name == "copy_reg._reconstructor":  # How protocol 1 spells NEWOBJ.
        cls, _, value = args
        return _call(cls, () if value is None else (value,))
    if callee.args is None:
        return Placeholder(callee.name, args)
    return Placeholder("operator.call", (callee, args))


def _instructions(value: Any) -> Iterator[bytes]:
    match value:
        case tuple():
            yield from _marked(value, pickle.TUPLE)
        case list():
            yield pickle.EMPTY_LIST
            yield from _marked(value, pickle.APPENDS)
        case dict():
            yield pickle.EMPTY_DICT
            yield from _marked([x for pair in value.items() for x in pair], pickle.SETITEMS)
        case Placeholder(name) if name == PERSISTENT_ID:
            yield from _instructions(value.args)
            yield pickle.BINPERSID
        case Placeholder(name, args, state):
            module, attribute = name.rsplit(".", 1)
            yield pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
            if args is not None:
                yield from _instructions(args)
                yield pickle.REDUCE if state is None else pickle.NEWOBJ
            if state is not None:
                yield from _instructions(state)
                yield pickle.BUILD
        case bytes():
            # Python spells empty bytes another way, which `weights_only` refuses.
            yield from _instructions(
                Placeholder("_codecs.encode", (value.decode("latin1"), "latin1"))
            )
        case _:
            yield pickle.dumps(value, 2)[2:-1]


def _marked(values: Any, instruction: bytes) -> Iterator[bytes]:
    yield pickle.MARK
    for value in values:
        yield from _instructions(value)
    yield instruction
