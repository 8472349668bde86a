"""Merges the indexes that the processes wrote into the one index that readers use.

An index is a B+tree from each cell's key to the place of its bytes, so a merge copies no data. Its
root is a small value that names the tree's top node. In a small job, process 0 merges alone. In a
large one the index has millions of keys, so n processes form about sqrt(n) groups of equal
size. The first process of a group is its leader, and the leaders share the work:

1. Each leader merges the indexes of its group.
2. Each leader merges one range of keys from the indexes of all the groups.
3. Process 0 writes a top node over the ranges. TensorStore has no call for that, so the node is
   encoded here, in the documented OCDBT format.
"""

import errno
import itertools
import math
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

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
_NODE_MAGIC, _ROOT_MAGIC = 0x0CDB20DE, 0x0CDB3A2A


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
        self._leaders = _leaders(count)

    @staticmethod
    def range_starts(arrays: Mapping[str, ArrayMetadata], count: int) -> list[str]:
        """The first key of each range. There are no ranges if process 0 should merge alone."""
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
        self._write(self._root_file(self._process, stage), root)

    def merge_group(self) -> None:
        """Stage 1, once every process has offered the root of its own index."""
        if self._process in self._leaders:
            group = range(self._process, self._count)[: self._leaders.step]
            folders = [self._folder / _part(process) for process in group]
            nodes = f"{_part(self._process)}/nodes/{self._folder.stamp}{SCRATCH}"
            parts = list(zip(folders, self._roots(group, 0), strict=True))
            self.offer(_merged(self._folder, parts, nodes, _SPREAD_NODE_BYTES), 1)

    def merge_range(self) -> bytes:
        """Stage 2. Returns the root of this process's range, which is empty if it has none."""
        if self._process not in self._leaders:
            _drop_scratch_nodes(self._folder, [self._process])
        if self._process not in self._leaders[: len(self._starts)]:
            return b""
        keys = self._starts[self._leaders.index(self._process) :][:2]
        groups = [(self._folder, root) for root in self._roots(self._leaders, 1)]
        return _merged(self._folder, groups, f"d/{self._folder.stamp}", _SPREAD_NODE_BYTES, *keys)

    def join(self, roots: Mapping[int, bytes]) -> bytes:
        """Stage 3. Returns the root over the ranges, whose own roots are given by process."""
        file, content = f"d/{self._folder.stamp}{secrets.token_hex(16)}", bytearray()

        def add_node(height: int, children: Mapping[bytes, _Node]) -> _Node:
            offset, encoded = len(content), _encode_node(height, children)
            content.extend(encoded)
            keys, node_bytes, value_bytes = map(sum, list(zip(*children.values(), strict=True))[3:])
            return _Node(file, offset, len(encoded), keys, node_bytes + len(encoded), value_bytes)

        ranges = {self._starts[self._leaders.index(p)].encode(): _top(roots[p]) for p in roots}
        top, children = 1 + max(height for height, _ in ranges.values()), {}
        for start, (height, node) in sorted(ranges.items()):
            for level in range(height + 1, top):  # All leaves of a B+tree must be equally deep.
                node = add_node(level, {start: node})
            children[start] = node
        root = _encode_root(top, add_node(top, children))
        self._write(file, bytes(content))
        _drop_scratch_nodes(self._folder, self._leaders)
        return root

    def _root_file(self, process: int, stage: int) -> str:
        return f"{_part(process)}/nodes/{self._folder.stamp}{SCRATCH}{stage:032}"

    def _write(self, file: str, content: bytes) -> None:
        self._folder.retrying(lambda: self._folder.wait(_files(self._folder).write(file, content)))

    def _roots(self, processes: range, stage: int) -> list[bytes]:
        def read_all() -> dict[int, ts.KvStore.ReadResult]:
            files = _files(self._folder)
            reads = {process: files.read(self._root_file(process, stage)) for process in processes}
            return {process: self._folder.wait(read) for process, read in reads.items()}

        results = self._folder.retrying(read_all)
        if missing := [process for process in processes if results[process].state != "value"]:
            raise _not_visible(self._folder / _part(missing[0]), "It has no index.")
        return [result.value for result in results.values()]


def _files(folder: Location) -> ts.KvStore:
    return folder.wait(ts.KvStore.open(folder.kvstore(), context=folder.context()))


def _part(process: int) -> str:
    return f"{_store.PART}{process}"


def _leaders(count: int) -> range:
    return range(0, count, math.isqrt(count))


def _merged(
    folder: Location,
    sources: list[tuple[Location, bytes]],
    prefix: str,
    node_bytes: int,
    start: str = "",
    end: str = "",
) -> bytes:
    """Merges the databases `sources`, each a folder and a root, and returns the new root.

    The names of the new files start with `prefix`. `start` and `end` may limit the keys.
    """
    options = _store.write_options(prefix, prefix, node_bytes, compression={"id": "zstd"})

    def attempt() -> bytes:
        merged, batch = _store.Database(folder, None, **options), ts.Transaction(atomic=True)
        into, span = merged.keys.with_transaction(batch), ts.KvStore.KeyRange(start, end)
        opened = [(at, _store.Database(at, root).keys) for at, root in sources if root]
        for at, copy in [(at, x.experimental_copy_range_to(into, span)) for at, x in opened]:
            try:
                folder.wait(copy)
            except DamageError as error:
                raise _not_visible(at, error) from error
        folder.wait(batch.commit_async())
        return merged.root()

    return folder.retrying(attempt)


def _not_visible(part: Location, cause: object) -> OSError:
    return OSError(
        errno.EIO,
        f"The data of process {part.name.rpartition('_')[2]} is not visible to the others. All "
        f"processes must save to one path, on a shared disk or in a bucket. The cause: {cause}",
    )


def _drop_scratch_nodes(folder: Location, processes: Iterable[int]) -> None:
    """Deletes the unmerged indexes, since no reader would check them for damage."""
    if not folder.is_remote:  # A bucket drops them at the commit, which spares a listing for each.
        files = _files(folder)
        folders = (files + f"{_part(process)}/nodes/" for process in processes)
        for deletion in [nodes.delete_range(ts.KvStore.KeyRange()) for nodes in folders]:
            folder.wait(deletion)


class _Node(NamedTuple):
    """Where a node is stored, and the totals of its subtree, in the order that OCDBT encodes."""

    file: str
    offset: int
    length: int
    keys: int
    node_bytes: int
    value_bytes: int


def _top(root: bytes) -> tuple[int, _Node]:
    """The height and the top node of the tree with this root."""
    memory = ts.KvStore.open("memory://").result()
    memory[_store.INDEX] = root
    version = ts.ocdbt.dump(memory).result()["versions"][-1]
    *_, file, offset, length = version["root"]["location"].split(":")
    statistics = version["root"]["statistics"]
    totals = (statistics[f"num_{x}"] for x in ("keys", "tree_bytes", "indirect_value_bytes"))
    return version["root_height"], _Node(file, int(offset), int(length), *totals)


def _encode_node(height: int, children: Mapping[bytes, _Node]) -> bytes:
    """Encodes an interior node, given each child by its lowest key."""
    files, *columns = zip(*children.values(), strict=True)
    file_table = _strings([file.encode() for file in files])
    references = _varints(*range(len(files)), *itertools.chain(*columns))
    return _framed(_NODE_MAGIC, bytes([height]) + file_table + _strings([*children]) + references)


def _encode_root(height: int, node: _Node) -> bytes:
    """Encodes an OCDBT manifest with one version, and without compression."""
    kind, version_tree_arity_log2, compression, versions, generation, file_id = 0, 4, 0, 1, 1, 0
    sizes = _store.INLINE_BYTES, _SPREAD_NODE_BYTES
    config = secrets.token_bytes(16) + _varints(kind, *sizes, version_tree_arity_log2, compression)
    version = _varints(versions, generation, height, file_id, *node[1:])
    ending = time.time_ns().to_bytes(8, "little") + _varints(0)  # There are no older versions.
    return _framed(_ROOT_MAGIC, config + _strings([node.file.encode()]) + version + ending)


def _strings(texts: Sequence[bytes]) -> bytes:
    """Encodes keys or file names. The zeros say that they share no prefixes."""
    count = len(texts)
    return _varints(count, *[0] * (count - 1), *map(len, texts), *[0] * count) + b"".join(texts)


def _framed(magic: int, body: bytes) -> bytes:
    """Adds OCDBT's 18 bytes: a magic number, the length, version 0, no compression and a CRC."""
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
