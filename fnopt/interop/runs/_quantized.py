"""Decodes the states of the low-bit Adams of bitsandbytes and torchao.

Both store a moment as codes into a table, with one scale for each block of elements.
"""

import math
from typing import Any

import numpy as np

from fnopt._common.lazy import LazyArray, checks_of
from fnopt._common.tiling import Chunk, Shape, intersect, slices, tile_shape, tiles
from fnopt.interop.formats import Placeholder

_BNB_STATE = "__bnb_optimizer_quant_state__"
_BNB_FIELDS = _BNB_STATE, "state", "qmap", "absmax"  # The last three end in 1 or 2.
_BNB_BLOCKS = 256, 2048  # The size is not saved. It was 2,048 before version 0.44.
_TILE_ELEMENTS = 2**17  # Decoding needs about 40 bytes for each element of a tile.


def decoded(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a state dict as PyTorch's Adam would have it, or `saved` if it is not quantized."""
    entries = {key: entry | entry.get(_BNB_STATE, {}) for key, entry in saved["state"].items()}
    if any("state1" in entry for entry in entries.values()):
        # Its Adam and its AdamW are the same, with decoupled weight decay.
        adamw = {"amsgrad": False, "decoupled_weight_decay": True}
        state = {key: _from_bitsandbytes(entry) for key, entry in entries.items()}
        return {"state": state, "param_groups": [adamw | g for g in saved["param_groups"]]}
    state = {k: {slot: _from_torchao(x) for slot, x in e.items()} for k, e in entries.items()}
    return saved | {"state": state}


def _from_bitsandbytes(entry: dict[str, Any]) -> dict[str, Any]:
    if "unorm_vec" in entry or np.shape(entry.get("state2", 0)) != entry["state1"].shape:
        kind = "LAMB or LARS" if "unorm_vec" in entry else "Lion, SGD, RMSprop, Adagrad or AdEMAMix"
        raise ValueError(f"Its optimizer is bitsandbytes' {kind}. fnopt continues only its Adam.")

    def moment(number: int) -> LazyArray:
        codes = entry[f"state{number}"]
        if codes.dtype != np.uint8:
            return codes
        scales, size = entry.get(f"absmax{number}", 0), math.prod(codes.shape)
        blocks = [n for n in _BNB_BLOCKS if np.shape(scales) == (-(-size // n),)]
        if not blocks:
            raise ValueError("Its bitsandbytes state is not quantized in blocks of 256 or 2,048.")
        return _dequantized(codes.shape, codes, entry[f"qmap{number}"], scales, blocks[0])

    # Any other field, such as that of percentile clipping, is kept so that the state is refused.
    others = {key: x for key, x in entry.items() if key.rstrip("12") not in _BNB_FIELDS}
    return others | {"exp_avg": moment(1), "exp_avg_sq": moment(2)}


def _from_torchao(value: Any) -> Any:
    """A tensor subclass is saved as a call whose last argument has the tensor's attributes."""
    if not isinstance(value, Placeholder):
        return value
    _, cls, (_, _, shape, *_), fields = value.args or ()
    if not cls.name.endswith((".OptimState8bit", ".OptimState4bit")):
        cause = ", as under tensor parallelism" if cls.name.endswith(".DTensor") else ""
        raise ValueError(f"Its moments are of the class {cls.name}{cause}, which is not supported.")
    return _dequantized(shape, *(fields[key] for key in ("codes", "qmap", "scale", "block_size")))


def _dequantized(
    shape: Shape, codes: LazyArray, table: LazyArray, scales: LazyArray, block: int
) -> LazyArray:
    """Returns `table[codes] * scales[index // block]`. A byte's high four bits come first."""
    is_packed = 2 * codes.nbytes == math.prod(shape)

    def take(vector: LazyArray, indices: np.ndarray) -> np.ndarray:
        first, last = int(indices.flat[0]), int(indices.flat[-1])
        return vector.read(Chunk((first,), (last + 1 - first,)))[indices - first]

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        values = np.asarray(table)
        for tile in tiles(chunk, tile_shape(shape, _TILE_ELEMENTS, (0,) * len(shape)), shape):
            part = intersect(tile, chunk)
            axes = (np.arange(start, start + size) for start, size in zip(*part, strict=True))
            index = np.ravel_multi_index(np.ix_(*axes), shape)
            if is_packed:
                found = take(codes, index // 2) >> np.where(index % 2, 0, 4) & 15
            else:
                found = codes.read(part)
            out[slices(part, chunk)] = values[found] * take(scales, index // block)

    return LazyArray(shape, np.dtype("float32"), fill, checks_of([codes, scales]))
