"""Decides what a checkpoint holds, and which process writes each chunk. No I/O.

There is no central plan. Each process derives its own writes from the arrays' shardings, and all
get the same result if they hold the same tree, which they check by comparing one digest. Only
where their trees differ does process 0 hear of the leaves, and then only of those that differ.
"""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import google_crc32c
import jax
import numpy as np

from fnopt._common import optimizer_state, paths
from fnopt._common.errors import raise_all
from fnopt._common.names import PyTree, listing
from fnopt._common.tiling import Chunk
from fnopt._common.transfers import sharding_of, to_host
from fnopt.checkpoint import leaves, shards
from fnopt.checkpoint.entries import (
    ArrayMetadata,
    Entry,
    Metadata,
    ValueMetadata,
    arrays_of,
    comparison_key,
    is_empty_entry,
    summary,
)
from fnopt.checkpoint.format import decode_entry, encode_entry


@dataclasses.dataclass
class SavePlanner:
    """Decides what is saved, and who writes it. Subclass it to change values as they are saved.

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
        return Metadata(SavePlan(tree, self).entries)


class _Offer(NamedTuple):
    """What a process tells of one leaf. The digests are `None` where they do not apply."""

    record: dict[str, Any]
    placement: str | None  # Of an array's chunks and their holders, if this process is one.
    content: int | None  # Of an array's values, if the processes could disagree on them.


class SavePlan:
    """One process's tree, flattened and transformed. Call `merge`, and then `writes`.

    Attributes:
        entries: The metadata of each leaf. After `merge`, process 0 has that of all processes.
        arrays: The data of this process's arrays.
    """

    def __init__(self, tree: PyTree, planner: SavePlanner) -> None:
        self.entries: dict[str, Entry] = {}
        self.arrays: dict[str, Any] = {}
        self._lowest_rank = planner.dedup_save_to_lowest_rank
        self._savers: dict[str, list[int]] = {}  # Only for arrays that not all processes save.
        flat = paths.flatten(tree)
        if any(leaves.is_stateful(leaf) for _, leaf in flat.values()):
            flat = paths.flatten(tree := leaves.with_states(tree))
        self._per_process = leaves.per_process_prefixes(tree)
        vectors, problems = optimizer_state.vector_names(tree), []
        coded = optimizer_state.coded_names({name: leaf for name, (_, leaf) in flat.items()})
        seen: dict[int, tuple[str, Any]] = {}  # Holds each leaf, so that its id is not reused.
        for name, (path, original) in flat.items():
            leaf = original if paths.is_empty(original) else planner.transform(name, original)
            if name in coded and leaf is not None and getattr(leaf, "dtype", 0) != original.dtype:
                problems.append(
                    f"{name!r} holds eight-bit codes, so the planner must keep its dtype."
                )
            elif leaves.is_value(leaf):
                self.entries[name] = ValueMetadata(leaves.plain_value(leaf), path)
            elif reason := leaves.why_unstorable(leaf):
                problems.append(f"{name!r} {reason}.")
            else:
                first, _ = seen.setdefault(id(leaf), (name, leaf))
                data, prng = leaves.key_data(leaf) if leaves.is_key(leaf) else (leaf, None)
                is_vector = name in vectors and data.shape == original.shape
                self.arrays[name] = data
                self.entries[name] = ArrayMetadata(
                    tuple(data.shape),
                    data.dtype if data.dtype.isnative else data.dtype.newbyteorder("="),
                    shards.grid_of(sharding_of(data), tuple(data.shape)),
                    path=path,
                    prng=prng,
                    elements=vectors[name] if is_vector else None,
                    same_as=None if first == name else first,
                    weak_type=bool(getattr(data, "weak_type", False)),
                    encoding=optimizer_state.CODE_NAME if name in coded else None,
                    from_torch=isinstance(original, leaves.TorchArray),
                )
        kept = coded & self.arrays.keys()
        raise_all(problems or optimizer_state.unpaired_moment_errors(kept, self.arrays))

    def merge(self, together: Callable[..., Any]) -> None:
        """Compares the processes' trees, and gives process 0 their union.

        Args:
            together: `JointCall.together`, which runs one round among the processes.
        """
        if jax.process_count() == 1:
            return
        offers = {name: self._offer(name) for name in self.entries}
        digests = {name: _digest(offer) for name, offer in offers.items()}
        private = {name: offers[name] for name in offers if name.startswith(self._per_process)}
        common = sorted(digest for name, digest in digests.items() if name not in private)
        reference = together(
            lambda: _digest([common, self._per_process]),
            lambda reports: None if len(set(reports)) == 1 else list(digests.values()),
        )
        lacking, extra = list[int](), private
        if reference is not None:
            here, on_first = set(digests.values()), set(reference)
            lacking = [position for position, digest in enumerate(reference) if digest not in here]
            extra = {name: offers[name] for name in offers if digests[name] not in on_first}
        elif not self._per_process:
            return
        savers = together(lambda: (lacking, extra), functools.partial(self._unite, offers))
        self._savers = {name: [jax.process_index()] for name in extra} | savers
        for name, array in arrays_of(self.entries).items():
            # Two names share their bytes only if every process has one array under both.
            if array.same_as and (name in self._savers or array.same_as in self._savers):
                self.entries[name] = dataclasses.replace(array, same_as=None)

    def writes(self) -> dict[str, list[Chunk]]:
        """The chunks that this process writes, by name.

        PyTorch balances in the order of the state dict. Here the chunks that leave no choice
        count first and the rest follow from large to small, which ends more even.
        """
        entries: Any = self.entries
        grids = {n: entries[n].chunks for n in self.arrays if entries[n].same_as is None}
        if jax.process_count() == 1:
            return {name: list(grid) for name, grid in grids.items()}
        holders = {name: self._holders(name).table for name in grids}
        sizes = {name: math.prod(grids[name].tile) * entries[name].dtype.itemsize for name in grids}
        load, writes = np.zeros(jax.process_count()), {}
        for name in sorted(grids, key=lambda n: (holders[n].shape[1] > 1, -sizes[n], n)):
            if name in self._savers:
                writers = _lowest_savers(name, holders[name], self._savers[name])
            elif self._lowest_rank:
                writers = holders[name].min(axis=1)
            else:
                writers = _least_loaded(holders[name], load)
                load += sizes[name] * np.bincount(writers, minlength=len(load))
            writes[name] = np.flatnonzero(writers == jax.process_index()).tolist()
        return {name: [grid[i] for i in writes[name]] for name, grid in grids.items()}

    def _holders(self, name: str) -> shards.Holders:
        data = self.arrays[name]
        return shards.holders_of(sharding_of(data), tuple(data.shape))

    def _offer(self, name: str) -> _Offer:
        record = encode_entry(entry := self.entries[name])
        if isinstance(entry, ValueMetadata) or not (holders := self._holders(name)).is_here:
            return _Offer(record, None, None)
        content = None
        # JAX keeps the replicas of a global array equal, but only if they are of the same step.
        # A scalar such as the optimizer's count shows that, and costs next to nothing.
        if holders.is_local or not entry.shape:
            values = np.ascontiguousarray(to_host(self.arrays[name]), entry.dtype)
            content = google_crc32c.value(values.reshape(-1).view(np.uint8))
        return _Offer(record, holders.digest, content)

    def _unite(self, offers: dict[str, _Offer], reports: list[Any]) -> dict[str, list[int]]:
        """Adds the leaves of the other processes to those of process 0, which are `offers`.

        Returns who saves each array that differs, unless only one of the others has it.
        """
        names, lacks = list(offers), dict[str, set[int]]()
        claims: dict[str, dict[int, _Offer]] = {}
        for rank, (lacking, extra) in enumerate(reports):
            for position in lacking:
                lacks.setdefault(names[position], set()).add(rank)
            for name, offer in extra.items():
                claims.setdefault(name, {})[rank] = _Offer(*offer)
        for name, ranks in lacks.items():
            alike = {rank: offers[name] for rank in range(len(reports)) if rank not in ranks}
            claims[name] = alike | claims.get(name, {})
        raise_all([text for name in claims if (text := _conflict(name, claims[name]))])
        savers = {}
        for name, by_rank in claims.items():
            holding = [rank for rank, offer in by_rank.items() if offer.placement]
            entry = decode_entry(by_rank[min(holding or by_rank)].record | {"same_as": None})
            self.entries[name] = entry
            if isinstance(entry, ArrayMetadata) and (name in offers or len(by_rank) > 1):
                savers[name] = holding
        self.entries = _as_one_tree(self.entries)
        return savers


def _digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data).encode(), digest_size=8).hexdigest()


def _least_loaded(holders: np.ndarray, load: np.ndarray) -> np.ndarray:
    """For each chunk, the holder with the least to write. Ties go to each replica in turn."""
    chunks, replicas = holders.shape
    if replicas == 1:
        return holders[:, 0]
    rows = np.arange(chunks)
    cost = load[holders]
    cost[rows, rows % replicas] -= 0.5
    return holders[rows, cost.argmin(axis=1)]


def _lowest_savers(name: str, holders: np.ndarray, savers: list[int]) -> np.ndarray:
    """For each chunk, the lowest holder that has the array in its tree."""
    is_saver = np.isin(holders, savers)
    if len(orphans := holders[~is_saver.any(axis=1)]):
        raise ValueError(
            f"{name!r} has a gap: some of its shards are only on the processes "
            f"{listing(np.unique(orphans).tolist())}, whose trees lack it."
        )
    return np.where(is_saver, holders, holders.max()).min(axis=1)


def _conflict(name: str, offers: Mapping[int, _Offer]) -> str | None:
    """Says how the processes' leaves of one name contradict each other, if they do."""
    (origin, first), *others = sorted(offers.items(), key=lambda x: (not x[1].placement, x[0]))
    for rank, offer in (item for item in others if item[1] != first):
        a, b = decode_entry(first.record), decode_entry(offer.record)
        keys = [(x.path, comparison_key(x), getattr(x, "elements", None)) for x in (a, b)]
        if keys[0] != keys[1]:
            found = [f"{summary(x)} at {[level.key for level in x.path]}" for x in (a, b)]
            reason = f"{found[0]} on process {origin}, {found[1]} on process {rank}"
        elif offer.placement and offer.placement != first.placement:
            reason = f"it is sharded differently on processes {origin} and {rank}"
        elif offer.placement and offer.content != first.content:
            reason = f"it has other values on process {rank} than on process {origin}"
        else:
            continue
        return (
            f"{name!r} differs between processes: {reason}. Either a process has skipped a save, "
            "or each has its own, which `checkpoint.PerProcess` saves."
        )
    return None


def _as_one_tree(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Checks that the paths form one tree, and drops empty containers that others fill."""
    containers: dict[paths.LeafPath, set[str]] = {}
    for entry in entries.values():
        for depth, level in enumerate(entry.path):
            containers.setdefault(entry.path[:depth], set()).add(level.container)
    clashes = [path for path, kinds in containers.items() if len(kinds) > 1]
    clashes += [e.path for e in entries.values() if e.path in containers and not is_empty_entry(e)]
    raise_all([f"{paths.name_of(p)!r} differs in structure between processes." for p in clashes])
    return {name: entry for name, entry in entries.items() if entry.path not in containers}
