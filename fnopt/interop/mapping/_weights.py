"""Moves a whole model's values along its links, and checks that none is changed on the way."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from fnopt._common.errors import naming, warn
from fnopt._common.lazy import LazyArray
from fnopt._common.tiling import Chunk, Shape, slices, tile_shape, tiles, whole
from fnopt._common.transfers import to_device_like, to_host
from fnopt.interop.mapping._links import Link, as_lazy, from_torch, to_torch

Key = TypeVar("Key")

_BLOCK_ELEMENTS = 2**20
_SAMPLE_ELEMENTS = 256


def by_param(links: Mapping[Key, tuple[Link, ...]]) -> dict[str, dict[Link, Key]]:
    """For each parameter, its links and the first tensor that has each."""
    found: dict[str, dict[Link, Key]] = {}
    for tensor, own in links.items():
        for link in own:
            found.setdefault(link.name, {}).setdefault(link, tensor)
    return found


def params_of(
    weights: Mapping[str, Any], links: Mapping[str, tuple[Link, ...]], like: Mapping[str, Any]
) -> dict[str, jax.Array]:
    """Returns copies, so that the files behind `weights` may change and they may be donated."""
    tensors: dict[tuple[Link, ...], LazyArray] = {}
    for name, own in links.items():
        tensor = as_lazy(repr(name), weights[name], own[0].torch_shape)
        if not _equal(tensors.setdefault(own, tensor), tensor):
            raise ValueError(f"{name!r} differs from the weight that tied= ties it to.")
    _warn_of_ties(tensors)
    return {
        name: _placed(name, from_torch({x: tensors[own] for x, own in sources.items()}), like[name])
        for name, sources in by_param({own: own for own in tensors}).items()
    }


def tensors_of(
    values: Mapping[str, Any], links: Mapping[Key, tuple[Link, ...]], prefix: str = ""
) -> dict[Key, Any]:
    """Returns NumPy copies in PyTorch's layouts, or lazy arrays where `values` are lazy.

    The order is the same on every process, since they gather each array together.
    """

    @functools.lru_cache(max(map(len, links.values()), default=1))
    def on_host(name: str) -> Any:
        value = values[name]
        return value if isinstance(value, LazyArray) else to_host(value)

    tensors = {}
    # By parameter, so that a stack comes to the host once for all its layers.
    for own in sorted(dict.fromkeys(links.values()), key=lambda own: own[0].name):
        params = {x: as_lazy(f"{prefix}{x.name!r}", on_host(x.name), x.jax_shape) for x in own}
        tensor = to_torch(params)
        tensors[own] = tensor if isinstance(values[own[0].name], LazyArray) else np.asarray(tensor)
    return {key: tensors[own] for key, own in links.items()}


def _placed(name: str, value: LazyArray, like: Any) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    refusal = ValueError(
        f"It is {dtype}{list(like.shape)}, which cannot hold the saved "
        f"{value.dtype}{list(value.shape)}. Cast one of them first."
    )

    def cast(chunk: Chunk, out: np.ndarray) -> None:
        saved = value.read(chunk)
        for block in _blocks(chunk.sizes):
            index = slices(block, whole(chunk.sizes))
            with np.errstate(all="ignore"):
                out[index] = saved[index]
                if not np.array_equal(out[index].astype(value.dtype), saved[index], True):
                    raise refusal

    with naming(repr(name)):
        if value.shape != like.shape:
            raise refusal
        exact = value if value.dtype == dtype else LazyArray(value.shape, dtype, cast)
        return to_device_like(exact, like)


def _blocks(shape: Shape, most: int = _BLOCK_ELEMENTS) -> Iterator[Chunk]:
    return tiles(whole(shape), tile_shape(shape, most, (0,) * len(shape)), shape)


def _equal(a: LazyArray, b: LazyArray) -> bool:
    blocks = _blocks(a.shape)
    return a == b or all(np.array_equal(a.read(box), b.read(box), True) for box in blocks)


def _warn_of_ties(tensors: Mapping[tuple[Link, ...], LazyArray]) -> None:
    """No format marks a tie for sure, but trained matrices are not equal by chance."""
    seen: dict[object, tuple[str, LazyArray]] = {}
    for (link, *_), tensor in tensors.items():
        if len(tensor.shape) > 1 and tensor.nbytes:
            sample = tensor.read(next(_blocks(tensor.shape, _SAMPLE_ELEMENTS)))
            if (sample != sample.flat[0]).any():
                key = tensor.shape, sample.tobytes()
                name, twin = seen.setdefault(key, (link.name, tensor))
                if name != link.name and _equal(twin, tensor):
                    warn(
                        f"{name!r} and {link.name!r} get equal values. If PyTorch ties them, give "
                        "the JAX model one parameter and pass tied=, or they will train apart."
                    )
