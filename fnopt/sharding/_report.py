"""Reads from a compiled program what each device sends, and which line of code makes it do so."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from rich.filesize import decimal

from fnopt._common.names import flatten
from fnopt._common.tables import Table, Tabular
from fnopt._common.tiling import Shape

# The bytes that one device of a ring of `n` sends for each byte of its operand.
_RING_COST = {
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-broadcast": lambda n: n > 1,
    "collective-permute": lambda _: 1,
}
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) .*\{\n((?:\s.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*|$)", re.M)
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_ROWS_SHOWN = 30
_FEW_NUMBERS = 256  # A vector up to this long holds losses or counts, as for each micro-batch.


class Collective(NamedTuple):
    """One array that the devices exchange, with all the times that they do so in a step."""

    kind: str
    dtype: str
    shape: Shape  # On one device: after an all-gather, and before any other collective.
    count: int  # type: ignore[assignment]
    sent_bytes: int
    line: str
    has_weight_shape: bool


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What `report` returns. Print it for a table.

    Attributes:
        sent_bytes: What one device sends in a step, at the cost of a ring.
        scratch_bytes: The memory that one device needs beside the arguments and results.
        collectives: The `Collective`s, those that send the most first.
        unknown_loops: How many loops with collectives run a number of times that depends on
            the data. Each is counted as running once.
    """

    sent_bytes: int
    scratch_bytes: int
    collectives: tuple[Collective, ...]
    unknown_loops: int

    def _tables(self) -> list[Table]:
        def row(c: Collective) -> tuple:
            array = f"{c.dtype}{list(c.shape)}"
            return decimal(c.sent_bytes), c.kind, array, c.count, _looks_like(c), c.line

        rows, rest = list(map(row, self.collectives[:_ROWS_SHOWN])), self.collectives[_ROWS_SHOWN:]
        if rest:
            rows.append((decimal(sum(c.sent_bytes for c in rest)), f"{len(rest)} more", *[""] * 4))
        others = sum(c.sent_bytes for c in self.collectives if not c.has_weight_shape)
        caption = (
            f"Each device sends {decimal(self.sent_bytes)} in a step, {decimal(others)} of it in "
            f"arrays with no parameter's shape, and needs {decimal(self.scratch_bytes)} of scratch."
        )
        if self.unknown_loops:
            caption += " A loop whose length depends on the data is counted as running once."
        header = "sent", "collective", "array", "count", "looks like", "line"
        return [Table(caption, header, rows)]


def report(compiled: jax.stages.Compiled) -> Report:
    """Counts what a compiled step sends between devices, with its loops multiplied out.

    Of a `lax.cond`, the branch that sends the most is counted. An array is taken for a weight
    or a gradient if it has the shape of a float in the step's first argument, or of one layer
    of it. Any other is shown as activations, unless it is a short vector.

    Args:
        compiled: The result of `jax.jit(step).lower(params, ...).compile()`, or of `nnx.jit`'s.
    """
    if type(compiled).__module__.startswith("flax.nnx"):
        compiled = getattr(compiled, "compiled", compiled)
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            "report needs jax.jit(step).lower(*args).compile(), "
            f"but it got a {type(compiled).__name__}."
        )
    program = _Program(compiled.as_text() or "", _parameter_shards(compiled))
    counts = program.collectives(program.entry).items()
    totals = [c._replace(count=count, sent_bytes=count * c.sent_bytes) for c, count in counts]
    totals.sort(key=lambda c: -c.sent_bytes)
    scratch = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
    return Report(sum(c.sent_bytes for c in totals), scratch, tuple(totals), program.unknown_loops)


def _looks_like(collective: Collective) -> str:
    size = math.prod(collective.shape)
    if collective.has_weight_shape:
        return "weights"
    if size == 1:
        return "a number"
    return "numbers" if len(collective.shape) == 1 and size <= _FEW_NUMBERS else "ACTIVATIONS"


class _Program:
    """The text of a compiled HLO module."""

    def __init__(self, text: str, parameter_shards: set[Shape]) -> None:
        computations = _COMPUTATION.findall(text)
        self.entry = next(name for is_entry, name, _ in computations if is_entry)
        self.unknown_loops, self._shards = 0, parameter_shards
        self._bodies = {name: _INSTRUCTION.findall(body) for _, name, body in computations}
        self._devices = math.prod(map(int, re.findall(r"num_partitions=(\d+)", text)[:1]))
        # The call stacks are three tables: a frame names a location, and a location names a file.
        files = text.partition("\nFileNames\n")[2].partition("\n\n")[0]
        self._files = dict(re.findall(r'(\d+) "(.*)"', files))
        locations = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.M)
        self._locations = {key: (file, line) for key, file, line in locations}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.M)
        self._frames = {int(key): (location, int(parent)) for key, location, parent in frames}

    def collectives(self, computation: str) -> Counter[Collective]:
        """Counts the collectives in one run of a computation, and in all that it calls."""
        found, body = Counter[Collective](), self._bodies[computation]
        type_of = {name: result for name, result, *_ in body}
        for name, _, opcode, operands, attributes in body:
            kind = opcode.removesuffix("-start")
            called = re.findall(r"%[\w.-]+", re.sub(r'"[^"]*"', "", attributes))
            callees = [self.collectives(callee) for callee in called if callee in self._bodies]
            if kind in _RING_COST:
                names = re.findall(r"%[\w.-]+", operands)
                arrays = [type_of[x] for x in (names[:1] if kind == "ragged-all-to-all" else names)]
                # A collective of an argument has no line, but the instruction that uses it has.
                users = (user for *_, used, user in body if f"{name}," in f"{used},")
                line = self._line(attributes) or self._line(next(users, ""))
                found.update(self._sent(kind, " ".join(arrays), attributes, line))
            elif opcode == "conditional":
                found += max(callees, key=lambda c: sum(x.sent_bytes * c[x] for x in c))
            elif not opcode.endswith(("-done", "-update")):
                inner = sum(callees, Counter[Collective]())
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                self.unknown_loops += opcode == "while" and not trips and bool(inner)
                found.update({c: n * int(trips[1]) if trips else n for c, n in inner.items()})
        return found

    def _sent(self, kind: str, types: str, attributes: str, line: str) -> Iterator[Collective]:
        """Yields one `Collective` for each array in the operands' `types`."""
        devices = self._group_size(attributes)
        for dtype, sizes in _ARRAY.findall(types):
            shape = [int(size) for size in sizes.split(",") if size]
            bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8
            sent = math.prod(shape) * bits / 8 * _RING_COST[kind](devices)
            if kind == "all-gather":
                shape[int(re.findall(r"dimensions=\{(\d+)", attributes)[0])] *= devices
            is_weight = any(_is_made_of(tuple(shape), shard, devices) for shard in self._shards)
            yield Collective(kind, dtype, tuple(shape), 1, round(sent), line, is_weight)

    def _group_size(self, attributes: str) -> int:
        """XLA writes the groups of devices as lists, as a reshaped range, or as mesh axes."""
        groups = attributes.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", groups):
            return listed[1].count(",") + 1
        if reshaped := re.match(r"\[\d+,(\d+)\]", groups):
            return int(reshaped[1])
        if mesh := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
            sizes = dict(re.findall(r"'(.*?)'=(\d+)", mesh[1]))
            axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", mesh[2])
            return math.prod(int(part or sizes[axis]) for axis, part in axes)
        return self._devices

    def _line(self, attributes: str) -> str:
        """Returns the innermost line of the call stack that is in no library, if there is one."""
        frame = next(map(int, re.findall(r"stack_frame_id=(\d+)", attributes)), 0)
        lines = []
        while frame in self._frames:
            location, parent = self._frames[frame]
            file, line = self._locations[location]
            lines.append((Path(self._files[file]), line))
            frame = parent - 1  # XLA prints each parent's number one too high.
        package = Path(__file__).parents[1]
        lines.sort(key=lambda x: "site-packages" in x[0].parts or package in x[0].parents)
        return f"{lines[0][0].name}:{lines[0][1]}" if lines else ""


def _parameter_shards(compiled: jax.stages.Compiled) -> set[Shape]:
    """Returns the shapes of a device's shard of each parameter, and of one layer of that shard."""
    (arrays, _), (shardings, _) = compiled.args_info, compiled.input_shardings
    sharding_of = flatten(shardings[:1])
    return {
        sharding_of[name].shard_shape(x.shape)[sliced:]
        for sliced in (0, 1)
        for name, x in flatten(arrays[:1]).items()
        if name in sharding_of and jnp.issubdtype(x.dtype, jnp.floating)
    }


def _is_made_of(shape: Shape, shard: Shape, devices: int) -> bool:
    """Whether `shape` is one shard or `devices` of them, in any order of the axes."""
    wholes = [(*shard[:i], shard[i] * devices, *shard[i + 1 :]) for i in range(len(shard))]
    sizes = sorted(size for size in shape if size != 1)
    return bool(sizes) and any(sizes == sorted(n for n in x if n != 1) for x in [shard, *wholes])
