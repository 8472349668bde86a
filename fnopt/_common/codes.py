"""Finds the arrays of an optimizer's state that hold eight-bit codes in place of values.

A parameter's two codes mean something only together, and nothing in any other dtype. Code that
casts or selects leaves has to leave them alone, and learns here which they are.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

ENCODING = "adam8"  # Its name in a checkpoint's manifest.
DTYPES = {"exp_avg": np.dtype("int8"), "exp_avg_sq": np.dtype("uint8")}


def coded_names(leaves: Mapping[str, Any]) -> set[str]:
    """The leaves that hold codes.

    A state is known by its fields and not by its type, since `nnx.state` and `flax.serialization`
    turn a NamedTuple into a mapping. It has `count`, `steps`, and the two slots in `DTYPES`.
    """
    dtypes = {name: getattr(x, "dtype", None) for name, x in leaves.items() if "exp_avg" in name}
    slots = {n: slot for n, found in dtypes.items() for slot, d in DTYPES.items() if found == d}
    return {
        name
        for name, slot in slots.items()
        for state, own, other in _readings(name)
        if own == slot != slots.get(other, slot)
        and {state + "count", state + "steps"} <= leaves.keys()
    }


def parted(coded: Iterable[str], taken: Collection[str]) -> list[str]:
    """An error's text for each of the leaves `coded` whose other half is not among `taken`."""
    halves = {name: {other for _, _, other in _readings(name)} for name in sorted(coded)}
    return [
        f"{name!r} holds eight-bit codes, which have no value without those of "
        f"{min(others)!r}. Take both or neither."
        for name, others in halves.items()
        if others and not any(other in taken for other in others)
    ]


def _readings(name: str) -> Iterator[tuple[str, str, str]]:
    """Each way to cut a name at a slot: the state's prefix, the slot, and the other slot's leaf."""
    parts = name.split(".")
    for i, part in enumerate(parts):
        if part in DTYPES:
            (other,) = DTYPES.keys() - {part}
            yield ".".join([*parts[:i], ""]), part, ".".join([*parts[:i], other, *parts[i + 1 :]])
