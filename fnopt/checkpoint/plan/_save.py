"""Decides what a checkpoint holds and which process writes each chunk. No I/O."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnopt._common import optimizer_state, paths
from fnopt._common.errors import raise_all
from fnopt._common.names import PyTree
from fnopt._common.optimizer_state import vector_names
from fnopt._common.tiling import Chunk, Chunks
from fnopt._common.transfers import sharding_of
from fnopt.checkpoint.entries import (
    ArrayMetadata,
    Entry,
    Metadata,
    ValueMetadata,
    arrays_of,
    comparison_key,
    is_empty_entry,
    summary,
    validate,
)
from fnopt.checkpoint.plan import _leaves
from fnopt.checkpoint.plan._dedup import assign, find_copies


@dataclasses.dataclass
class SavePlanner:
    """Settles what is saved, and who writes it. Subclass it to change values on the way out.

    Attributes:
        dedup_save_to_lowest_rank: Whether the lowest process that holds a replicated
            chunk writes it. By default, such chunks even out the bytes per process.
    """

    dedup_save_to_lowest_rank: bool = False

    def transform(self, name: str, value: Any) -> Any:  # noqa: ARG002
        """Returns what to save in place of a leaf, which may differ in shape and dtype."""
        return value

    def metadata(self, tree: PyTree) -> Metadata:
        """Returns the metadata that saving `tree` on every process would give.

        Nothing is written or sent, and the leaves may be `jax.ShapeDtypeStruct`s.

        Example:
            >>> SavePlanner().metadata({"w": jax.ShapeDtypeStruct((8, 4), "float32")})["w"].nbytes
            128
        """
        contents = describe(tree, self.transform)
        plans = [local_plan(contents, process) for process in range(jax.process_count())]
        return Metadata(global_plan(plans, lowest_rank=self.dedup_save_to_lowest_rank).entries)


class Contents(NamedTuple):
    """One process's tree, flattened. The entries have no chunks yet."""

    arrays: dict[str, ArrayMetadata]
    values: dict[str, ValueMetadata]
    data: dict[str, Any]


class LocalPlan(NamedTuple):
    """What one process could write.

    The three parts are apart since they vary differently: `values` changes from save
    to save, `chunks` from process to process, and `arrays` seldom at all.
    """

    arrays: Mapping[str, ArrayMetadata]
    values: Mapping[str, ValueMetadata]
    chunks: Mapping[str, Chunks]


class GlobalPlan(NamedTuple):
    """The union of the local plans, and for each array the writer of each of its chunks."""

    entries: dict[str, Entry]
    writers: dict[str, np.ndarray]


def describe(tree: PyTree, transform: Callable[[str, Any], Any]) -> Contents:
    """Flattens a tree and sorts its transformed leaves into arrays and Python values."""
    contents, problems = Contents({}, {}, {}), []
    flat, vectors = paths.flatten(tree), vector_names(tree)
    coded = optimizer_state.coded_names({name: leaf for name, (_, leaf) in flat.items()})
    seen: dict[int, tuple[str, Any]] = {}  # Holds each leaf, so that its id is not reused.
    for name, (path, original) in flat.items():
        leaf = original if paths.is_empty(original) else transform(name, original)
        if name in coded and leaf is not None and getattr(leaf, "dtype", None) != original.dtype:
            problems.append(f"{name!r} holds eight-bit codes, so the planner must keep its dtype.")
        elif _leaves.is_value(leaf):
            contents.values[name] = ValueMetadata(_leaves.plain_value(leaf), path)
        elif obstacle := _obstacle(leaf):
            problems.append(f"{name!r} {obstacle}.")
        else:
            first, _ = seen.setdefault(id(leaf), (name, leaf))
            data, prng = _leaves.key_data(leaf) if _leaves.is_key(leaf) else (leaf, None)
            contents.data[name] = data
            contents.arrays[name] = ArrayMetadata(
                tuple(data.shape),
                data.dtype if data.dtype.isnative else data.dtype.newbyteorder("="),
                (),
                path=path,
                prng=prng,
                elements=vectors[name]
                if name in vectors and data.shape == original.shape
                else None,
                same_as=None if first == name else first,
                weak_type=bool(getattr(data, "weak_type", False)),
                encoding=optimizer_state.CODE_NAME if name in coded else None,
            )
    raise_all(
        problems
        or optimizer_state.unpaired_moment_errors(coded & contents.arrays.keys(), contents.arrays)
    )
    return contents


def local_plan(contents: Contents, process: int) -> LocalPlan:
    """Lists the chunks that a process holds."""
    chunks = {
        name: _leaves.held_chunks(sharding_of(data), tuple(data.shape), process)
        for name, data in contents.data.items()
    }
    return LocalPlan(contents.arrays, contents.values, chunks)


def global_plan(plans: Sequence[LocalPlan], *, lowest_rank: bool) -> GlobalPlan:
    """Merges the local plans, validates the result, and gives each chunk one writer."""
    entries = _union(plans)
    arrays = arrays_of(entries)
    copies = find_copies([plan.chunks for plan in plans], arrays)
    for name, array in arrays.items():
        entries[name] = dataclasses.replace(array, chunks=copies[name].chunks)
        if array.same_as is not None:
            del copies[name]
    validate(entries)
    return GlobalPlan(entries, assign(copies, len(plans), lowest_rank=lowest_rank))


def writes_by_process(plan: GlobalPlan, processes: int) -> list[dict[str, list[Chunk]]]:
    """The chunks that each process writes, by name."""
    writes: list[dict[str, list[Chunk]]] = [{} for _ in range(processes)]
    for name, array in arrays_of(plan.entries).items():
        if name in plan.writers:
            for chunk, writer in zip(array.chunks, plan.writers[name].tolist(), strict=True):
                writes[writer].setdefault(name, []).append(chunk)
    return writes


def _obstacle(leaf: Any) -> str | None:
    if isinstance(leaf, jax.core.Tracer):
        return "is being traced. Save outside `jit` and other transformations"
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return "has been deleted, perhaps by donation. Save what the last step returned"
    if getattr(getattr(getattr(leaf, "sharding", None), "spec", None), "unreduced", None):
        return "is unreduced, so each device holds only a summand. Sum it with `jax.reshard`"
    if not _leaves.is_array(leaf):
        dtype = f" of {leaf.dtype}" if hasattr(leaf, "dtype") else ""
        return (
            f"is a {type(leaf).__name__}{dtype}, which cannot be stored. "
            "Use a JAX or NumPy array of numbers, a number, a string or bytes"
        )
    return None


def _union(plans: Sequence[LocalPlan]) -> dict[str, Entry]:
    first = plans[0]
    others = [(rank, plan) for rank, plan in enumerate(plans) if not _same_tree(plan, first)]
    entries = _entries(first)
    if not others:
        return entries
    origins, problems = dict.fromkeys(entries, 0), {}
    for rank, plan in others:
        for name, entry in _entries(plan).items():
            known, origin = entries.setdefault(name, entry), origins.setdefault(name, rank)
            if not _agree(known, entry):
                problems[name] = (
                    f"{name!r} differs between processes: {_place(known)} on process {origin}, "
                    f"{_place(entry)} on process {rank}."
                )
            elif isinstance(known, ArrayMetadata) and known != entry:
                # Bytes are shared only where every process has one array under both names.
                entries[name] = dataclasses.replace(known, same_as=None)
    raise_all(list(problems.values()))
    return _one_structure(entries)


def _entries(plan: LocalPlan) -> dict[str, Entry]:
    return {**plan.arrays, **plan.values}


def _same_tree(a: LocalPlan, b: LocalPlan) -> bool:
    # Identity, since equality would take 1 for True and would not take NaN for NaN.
    return a.arrays is b.arrays and a.values is b.values


def _agree(a: Entry, b: Entry) -> bool:
    elements = [entry.elements for entry in (a, b) if isinstance(entry, ArrayMetadata)]
    return a.path == b.path and comparison_key(a) == comparison_key(b) and len(set(elements)) <= 1


def _place(entry: Entry) -> str:
    return f"{summary(entry)} at {[step.key for step in entry.path]}"


def _one_structure(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Checks that the paths form one tree, and drops empty containers that others fill."""
    containers: dict[paths.Path, set[str]] = {}
    for entry in entries.values():
        for depth, step in enumerate(entry.path):
            containers.setdefault(entry.path[:depth], set()).add(step.container)
    clashes = [path for path, kinds in containers.items() if len(kinds) > 1]
    clashes += [e.path for e in entries.values() if e.path in containers and not is_empty_entry(e)]
    raise_all([f"{paths.name_of(p)!r} differs in structure between processes." for p in clashes])
    return {name: entry for name, entry in entries.items() if entry.path not in containers}
