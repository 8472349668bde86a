"""Merges the indexes that the processes wrote into the one index that readers use.

In a small job, process 0 does that alone. In a large one the index has millions of keys, and the
work is spread over about the square root of the number of processes, in three stages:

1. The first process of each group merges the indexes of its group.
2. Each of those then merges one range of keys from all the groups.
3. Process 0 writes a root node over the ranges. TensorStore has no call for that, so the node is
   encoded here, in the documented OCDBT format.
"""

import errno
import itertools
import math
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c
import tensorstore as ts

from fnopt._common.errors import DamageError
from fnopt._common.tiling import Grid
from fnopt._storage import SCRATCH, Location
from fnopt.checkpoint.entries import ArrayMetadata
from fnopt.checkpoint.format import _store

SPREAD_KEYS = 200_000  # Process 0 merges about this many keys in a second.

# A reader fetches a whole node for each array, so a large index gets small nodes.
_NODE_BYTES, _SPREAD_NODE_BYTES = 2**20, 2**16


def merge(folder: Location, roots: Mapping[int, bytes]) -> bytes:
    """Merges the processes' indexes, which have these roots, and returns the new root."""
    parts = [(folder / _part(process), root) for process, root in roots.items()]
    root = _merged(folder, parts, f"d/{folder.stamp}", _NODE_BYTES)
    _drop_scratch_nodes(folder, roots)
    return root


class SpreadMerge:
    """One process's part in the stages above. All must finish a stage before the next begins.

    Roots pass between the stages as small files, since a message would go to every process.
    """

    def __init__(self, folder: Location, process: int, count: int, starts: list[str]) -> None:
        self._folder, self._process, self._count, self._starts = folder, process, count, starts
        self._files = folder.wait(ts.KvStore.open(folder.kvstore(), context=folder.context()))
        self._leaders = _leaders(count)

    @staticmethod
    def range_starts(arrays: Mapping[str, ArrayMetadata], count: int) -> list[str]:
        """Cuts the keys into even ranges. There are none if process 0 should merge alone."""
        if count < 4:
            return []
        sizes = {name: len(Grid(x.shape, _store.cell_shape(x))) for name, x in arrays.items()}
        if (total := sum(sizes.values())) <= SPREAD_KEYS:
            return []
        starts, before = {0: ""}, 0
        for name in sorted(sizes):
            starts.setdefault(before * len(_leaders(count)) // total, name)
            before += sizes[name]
        return list(starts.values())

    def offer(self, root: bytes, stage: int = 0) -> None:
        """Leaves a root for the next stage."""
        self._folder.wait(self._files.write(self._root_file(self._process, stage), root))

    def merge_group(self) -> None:
        if self._process in self._leaders:
            group = range(self._process, self._count)[: self._leaders.step]
            folders = [self._folder / _part(process) for process in group]
            nodes = f"{_part(self._process)}/nodes/{self._folder.stamp}{SCRATCH}"
            parts = zip(folders, self._roots(group, 0), strict=True)
            self.offer(_merged(self._folder, parts, nodes, _SPREAD_NODE_BYTES), 1)

    def merge_range(self) -> bytes:
        """Returns the root of this process's range, which is empty if it has none."""
        if self._process not in self._leaders:
            _drop_scratch_nodes(self._folder, [self._process])
        if self._process not in self._leaders[: len(self._starts)]:
            return b""
        keys = self._starts[self._leaders.index(self._process) :][:2]
        groups = [(self._folder, root) for root in self._roots(self._leaders, 1)]
        return _merged(self._folder, groups, f"d/{self._folder.stamp}", _SPREAD_NODE_BYTES, *keys)

    def join(self, roots: Mapping[int, bytes]) -> bytes:
        """Returns the root over the ranges, whose own roots are given by process."""
        file, content = f"d/{self._folder.stamp}{secrets.token_hex(16)}", bytearray()

        def append(height: int, children: list[tuple[bytes, _Node]]) -> _Node:
            encoded = _interior_node(height, children)
            keys, tree, values = map(sum, zip(*(node[3:] for _, node in children), strict=True))
            content.extend(encoded)
            return (
                file,
                len(content) - len(encoded),
                len(encoded),
                keys,
                tree + len(encoded),
                values,
            )

        ranges = {self._starts[self._leaders.index(p)].encode(): _top(roots[p]) for p in roots}
        top, children = 1 + max(height for height, _ in ranges.values()), []
        for start, (height, node) in sorted(ranges.items()):
            for level in range(height + 1, top):  # All leaves of a B+tree must be equally deep.
                node = append(level, [(start, node)])
            children.append((start, node))
        root = _root(top, append(top, children))
        self._folder.wait(self._files.write(file, bytes(content)))
        _drop_scratch_nodes(self._folder, self._leaders)
        return root

    def _root_file(self, process: int, stage: int) -> str:
        return f"{_part(process)}/nodes/{self._folder.stamp}{SCRATCH}{stage:032}"

    def _roots(self, processes: range, stage: int) -> list[bytes]:
        reads = [self._files.read(self._root_file(process, stage)) for process in processes]
        results = dict(zip(processes, map(self._folder.wait, reads), strict=True))
        if missing := [process for process in processes if results[process].state != "value"]:
            raise _not_visible(self._folder / _part(missing[0]), "It has no index.")
        return [result.value for result in results.values()]


def _part(process: int) -> str:
    return f"{_store.PART}{process}"


def _leaders(count: int) -> range:
    return range(0, count, math.isqrt(count))


def _merged(
    folder: Location,
    sources: Iterable[tuple[Location, bytes]],
    nodes: str,
    node_bytes: int,
    *keys: str,
) -> bytes:
    """Indexes the `keys` of some databases anew, in files whose names start with `nodes`.

    The keys are a start and perhaps an end. No data is copied. Returns the new root.
    """
    context, batch = _store.new_context(folder), ts.Transaction(atomic=True)
    options = _store.write_options(nodes, nodes, node_bytes, compression={"id": "zstd"})
    merged = _store.Database(folder, None, context, **options)
    into, span = merged.keys.with_transaction(batch), ts.KvStore.KeyRange(*keys)
    opened = [(at, _store.Database(at, root, context)) for at, root in sources if root]
    for at, copy in [(at, x.keys.experimental_copy_range_to(into, span)) for at, x in opened]:
        try:
            folder.wait(copy)
        except DamageError as error:
            raise _not_visible(at, error) from error
    folder.wait(batch.commit_async())
    return merged.root()


def _not_visible(part: Location, cause: object) -> OSError:
    return OSError(
        errno.EIO,
        f"The data of process {part.name.rpartition('_')[2]} is not visible to the others. All "
        f"processes must save to one path, on a shared disk or in a bucket. The cause: {cause}",
    )


def _drop_scratch_nodes(folder: Location, processes: Iterable[int]) -> None:
    """Afterwards, each byte in the store is under a checksum that a reader checks."""
    if not folder.is_remote:  # A bucket drops them at the commit, which spares a listing for each.
        files = folder.wait(ts.KvStore.open(folder.kvstore(), context=folder.context()))
        folders = (files + f"{_part(process)}/nodes/" for process in processes)
        for deletion in [nodes.delete_range(ts.KvStore.KeyRange()) for nodes in folders]:
            folder.wait(deletion)


# A node's file, offset and length, and its subtree's keys, bytes of nodes and bytes of values.
_Node = tuple[str, int, int, int, int, int]


def _top(root: bytes) -> tuple[int, _Node]:
    """The height and the top node of the tree with this root."""
    memory = ts.KvStore.open("memory://").result()
    memory[_store.INDEX] = root
    version = ts.ocdbt.dump(memory).result()["versions"][-1]
    *_, file, offset, length = version["root"]["location"].split(":")
    counts = version["root"]["statistics"]
    keys, tree, values = (
        counts[f"num_{x}"] for x in ("keys", "tree_bytes", "indirect_value_bytes")
    )
    return version["root_height"], (file, int(offset), int(length), keys, tree, values)


def _interior_node(height: int, children: list[tuple[bytes, _Node]]) -> bytes:
    """Encodes a node from each child's lowest key. It shares no prefixes between keys."""
    keys, (files, *columns) = (
        [key for key, _ in children],
        zip(*(x for _, x in children), strict=True),
    )
    count = len(keys)
    lengths = _varints(count, *[0] * (count - 1), *map(len, keys), *[0] * count)
    body = lengths + b"".join(keys) + _varints(*range(count), *itertools.chain(*columns))
    return _framed(0x0CDB20DE, bytes([height]) + _file_table(files) + body)


def _root(height: int, node: _Node) -> bytes:
    """Encodes an OCDBT manifest with one version, and without compression."""
    config = secrets.token_bytes(16) + _varints(0, _store.INLINE_BYTES, _SPREAD_NODE_BYTES, 4, 0)
    version = _varints(1, 1, height, 0, *node[1:]) + time.time_ns().to_bytes(8, "little")
    return _framed(0x0CDB3A2A, config + _file_table(node[:1]) + version + _varints(0))


def _file_table(files: Any) -> bytes:
    count = len(files)
    lengths = _varints(count, *[0] * (count - 1), *map(len, files), *[0] * count)
    return lengths + "".join(files).encode()


def _framed(magic: int, body: bytes) -> bytes:
    content = magic.to_bytes(4, "big") + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body
    return content + google_crc32c.value(content).to_bytes(4, "little")


def _varints(*numbers: int) -> bytes:
    encoded = bytearray()
    for number in numbers:
        while number >= 128:
            encoded.append(number % 128 + 128)
            number //= 128
        encoded.append(number)
    return bytes(encoded)
