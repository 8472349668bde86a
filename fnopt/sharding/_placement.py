"""Decides how one array is split over a mesh, and gathers it for a layer to compute with."""

import math
from collections.abc import Mapping, Sequence, Set
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from fnopt._common.tiling import Shape
from fnopt.sharding._model import Shaped

Axes: TypeAlias = tuple[str, ...]
Axis: TypeAlias = str | Sequence[str] | None

STRATEGIES = ("full", "hybrid", "replicate", "optimizer_state")
_MOST_LAYERS = 256


class Settings(NamedTuple):
    """How one unit is sharded."""

    strategy: str
    axes: Axes
    min_size: int


class Placement(NamedTuple):
    """Where one parameter and its optimizer state go."""

    shape: Shape
    sharding: NamedSharding
    state_sharding: NamedSharding
    gathered: NamedSharding  # While a layer computes with it.
    reason: str | None  # Why the parameter is not split over its unit's axes.

    def gather(self, x: Any, dtype: DTypeLike | None) -> Array:
        """Gathers the parameter, or one layer of it, and sends its gradient back in shards."""
        stored_dtype = x.dtype
        sliced = len(self.shape) - x.ndim  # The leading axes that a scan has removed.

        def to(x: Array, sharding: NamedSharding) -> Array:
            return _constrained(x, sharding.mesh, [_axes_of(e) for e in sharding.spec[sliced:]])

        if not jnp.issubdtype(stored_dtype, jnp.inexact):
            return to(x, self.gathered)
        if dtype is None or not jnp.issubdtype(stored_dtype, jnp.floating):
            dtype = stored_dtype

        def forward(x: Array) -> Array:
            # The first constraint keeps the cast in front of the all-gather.
            return to(to(x.astype(dtype), self.sharding), self.gathered)

        gather = jax.custom_vjp(forward)
        gather.defvjp(
            lambda x: (forward(x), None),
            lambda _, grad: (to(grad, self.sharding).astype(stored_dtype),),
        )
        return gather(x)


def validated(mesh: Mesh, used: Set[str], strategy: str, axis: Axis, min_size: int) -> Settings:
    """Validates a unit's settings. `used` has the axes over which the model is split already."""
    if strategy not in STRATEGIES:
        raise ValueError(f"Unknown strategy {strategy!r}. Use one of {', '.join(STRATEGIES)}.")
    if not isinstance(min_size, Real) or min_size < 0:
        raise ValueError(f"min_size must be a number of elements, but it is {min_size!r}.")
    if axis is not None:
        axes = _axes_of(axis)
        if not axes or len(set(axes) & set(mesh.axis_names)) < len(axes):
            raise ValueError(f"Unknown or repeated axis {axis!r}. The mesh has {mesh.axis_names}.")
    elif len(mesh.axis_names) == 1:
        axes = tuple(mesh.axis_names)
    else:
        free = tuple(name for name in mesh.axis_names if name not in used)
        if not free:
            raise ValueError(
                f"The model is split over all of {mesh.axis_names} already. "
                "Pass axis= to say which of them is not for tensor parallelism."
            )
        axes = free[-1:] if strategy == "hybrid" else free
    if strategy == "hybrid" and len(axes) == len(mesh.axis_names):
        raise ValueError(
            "The strategy 'hybrid' shards over some axes and replicates over the others, "
            f"but {axes} is all that the mesh has."
        )
    return Settings(strategy, axes, min_size)


def existing_specs(
    arrays: Mapping[str, Shaped], annotations: Mapping[str, jax.P], mesh: Mesh
) -> dict[str, list[Axes]]:
    """Returns the axes of each dimension of each array, from its annotation or its sharding."""
    specs: dict[str, list[Axes]] = {}
    meshes: dict[Mesh, str] = {}
    for name, array in arrays.items():
        sharding, spec = getattr(array, "sharding", None), jax.P()
        if isinstance(sharding, NamedSharding):
            spec = sharding.spec
            if isinstance(sharding.mesh, Mesh):
                meshes.setdefault(sharding.mesh, name)
        entries = [_axes_of(entry) for entry in annotations.get(name, spec)]
        if unknown := {axis for entry in entries for axis in entry} - set(mesh.axis_names):
            source = "is annotated with" if name in annotations else "is split on another mesh over"
            raise ValueError(
                f"{name!r} {source} {min(unknown)!r}, but the plan's mesh has {mesh.axis_names}."
            )
        sizes = [_size(mesh, entry) for entry in entries]
        if len(sizes) > len(array.shape) or any(map(int.__mod__, array.shape, sizes)):
            raise ValueError(f"{name!r} has shape {array.shape}, and cannot be split {sizes} ways.")
        specs[name] = entries + [()] * (len(array.shape) - len(entries))
    if len(meshes) > 1:
        (one, first), (other, second), *_ = meshes.items()
        raise ValueError(
            f"A plan has one mesh, but {first!r} is on {one} and {second!r} is on {other}."
        )
    return specs


def stacked_names(arrays: Mapping[str, Shaped]) -> set[str]:
    """Returns the arrays that may be stacks of layers, whose first axis a scan would slice.

    A stack of matrices has at least three axes. Its vectors have the same number of layers.
    """
    depths = {x.shape[:1] for x in arrays.values() if x.ndim > 2 and x.shape[0] <= _MOST_LAYERS}
    return {name for name, x in arrays.items() if x.shape[:1] in depths}


def place(
    shape: Shape, existing: list[Axes], mesh: Mesh, unit: Settings, annotated: bool, stacked: bool
) -> Placement:
    """Adds the unit's axes to the ones that the array is split over already."""
    axes = tuple(axis for axis in unit.axes if not any(axis in entry for entry in existing))
    candidates = range(1 if stacked else 0, len(shape))
    divisible = [d for d in candidates if shape[d] % _size(mesh, existing[d] + axes) == 0]
    split, reason = existing, None
    if axes and math.prod(shape) < unit.min_size:
        reason = f"fewer than {unit.min_size} elements"
    elif axes and not divisible:
        reason = f"no dimension{' after the layers' * stacked} is divisible by {_size(mesh, axes)}"
    elif axes:
        # Shards along the first dimension are gathered without a change of layout. A dimension
        # that tensor parallelism splits is the last resort.
        best = min(divisible, key=lambda d: bool(existing[d]))
        split = [entry + axes if d == best else entry for d, entry in enumerate(existing)]
    gathered = [tuple(axis for axis in entry if axis not in unit.axes) for entry in existing]
    param = state = split
    if unit.strategy in ("replicate", "optimizer_state"):
        # An annotation is the model's own, and stays. An earlier plan's axes are dropped.
        param = gathered = existing if annotated else gathered
        state = param if unit.strategy == "replicate" else split
        reason = f"strategy {unit.strategy!r}"
    stored = _sharding(mesh, param), _sharding(mesh, state)
    return Placement(shape, *stored, _sharding(mesh, gathered), reason)


def _constrained(x: Array, mesh: Any, entries: list[Axes]) -> Array:
    """Reshards over the Explicit axes, and asks XLA for the sharding over the Auto axes."""
    if mesh.explicit_axes:
        explicit = [tuple(a for a in entry if a in mesh.explicit_axes) for entry in entries]
        x = jax.reshard(x, _sharding(mesh, explicit))
    if mesh.auto_axes:
        auto = [tuple(a for a in entry if a in mesh.auto_axes) for entry in entries]
        x = jax.lax.with_sharding_constraint(x, _sharding(mesh, auto))
    return x


def _axes_of(entry: Axis) -> Axes:
    if isinstance(entry, tuple | list):
        return tuple(entry)
    return () if entry is None else (str(entry),)


def _size(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _sharding(mesh: Mesh, entries: list[Axes]) -> NamedSharding:
    return NamedSharding(mesh, jax.P(*entries) if any(entries) else jax.P())
