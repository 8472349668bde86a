"""Carries local plans to process 0, with a digest for each part that it already has."""

import functools
import hashlib
import json
from collections.abc import Sequence

from fnopt._common.tiling import Chunks
from fnopt.checkpoint.format import decode_entries, encode_entries
from fnopt.checkpoint.plan import LocalPlan


class PlanMessages:
    """One process's memory of the last save's messages."""

    def __init__(self) -> None:
        self._delivered: set[str] = set()
        self._sent: set[str] = set()
        self._received: dict[str, str] = {}

    def pack(self, plan: LocalPlan) -> list[str]:
        """Returns the parts of a plan, each as JSON or as the digest of that."""
        chunks = {name: (c.length, c.ndim, c.packed.hex()) for name, c in plan.chunks.items()}
        parts = encode_entries(plan.arrays), encode_entries(plan.values), chunks
        texts = [(_digest(text), text) for text in map(json.dumps, parts)]
        known, self._delivered, self._sent = self._delivered, set(), set(dict(texts))
        return [digest if digest in known else text for digest, text in texts]

    def confirm(self) -> None:
        """Notes that process 0 has unpacked the last message."""
        self._delivered = self._sent

    def unpack(self, messages: Sequence[list[str]]) -> list[LocalPlan]:
        """Returns every process's plan. Parts that are equal become one object."""
        texts = [[self._received.get(part, part) for part in message] for message in messages]
        self._received = {_digest(text): text for text in set().union(*texts)}
        entries = functools.cache(lambda text: decode_entries(json.loads(text)))
        return [
            LocalPlan(entries(arrays), entries(values), _decode_chunks(chunks))
            for arrays, values, chunks in texts
        ]


def _decode_chunks(text: str) -> dict[str, Chunks]:
    fields = json.loads(text).items()
    return {name: Chunks(n, ndim, bytes.fromhex(packed)) for name, (n, ndim, packed) in fields}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
