"""A plan says where each array of a model goes. It holds no array."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from rich.filesize import decimal

from fnopt._common.names import Key, PyTree, listing, name_difference
from fnopt._common.patterns import matches
from fnopt._common.tables import Table
from fnopt.sharding import _model, _specs
from fnopt.sharding._model import Shaped
from fnopt.sharding._specs import Axes, Axis, Placement

Overrides: TypeAlias = dict[str, Any]  # Any of `strategy`, `axis` and `min_size`.
Selector: TypeAlias = str | type | Callable[[str, PyTree], bool | Overrides | None]
Policy: TypeAlias = Selector | Sequence[Selector] | Mapping[Selector, Overrides] | None


class Unit(NamedTuple):
    """A subtree that is sharded one way, less the units inside it. The root's name is ""."""

    name: str
    strategy: str
    axes: Axes
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    bytes_per_device: int
    state_bytes_per_device: int
    """What the plan's `tx` keeps for these arrays. Without one, two moments as `adamw` keeps."""


class StateCost(NamedTuple):
    """The bytes that an optimizer keeps for one parameter."""

    per_element: int = 0  # In arrays that are sharded as its state is.
    replicated: int = 0


class Plan:
    """What `plan` returns. Print it for a table.

    Attributes:
        mesh: The mesh that all its shardings are on.
        units: The `Unit`s, outermost first.
    """

    _costs: Mapping[str, StateCost] | None = None  # A pickle may lack it.

    def __init__(
        self,
        abstract: PyTree,
        annotations: Mapping[str, jax.P],
        mesh: Mesh,
        defaults: Overrides,
        overrides: Mapping[Key, Overrides],
        costs: Mapping[str, StateCost] | None,
    ) -> None:
        self.mesh, self._costs = mesh, costs
        self._abstract, self._defaults, self._overrides = abstract, defaults, overrides
        # Logical axis rules come from a context, which may have ended by the time of a `wrap`.
        self._annotations = annotations
        arrays = _model.arrays(abstract)
        existing = _specs.existing_specs(arrays, annotations, mesh)
        taken = {axis for entries in existing.values() for entry in entries for axis in entry}
        options = {
            key: _specs.options(mesh, taken, **{**defaults, **own})
            for key, own in overrides.items()
        }

        nodes = _model.subtrees(abstract)
        members: dict[Key, dict[str, Placement]] = {key: {} for key in nodes if key in options}
        keys = _model.keys(abstract)
        for name, array in arrays.items():
            key = keys[name]
            unit = next(key[:n] for n in range(len(key), -1, -1) if key[:n] in options)
            members[unit][name] = _specs.place(
                array, existing[name], name in annotations, mesh, options[unit]
            )
        self._placements = {name: p for placed in members.values() for name, p in placed.items()}
        self.units = tuple(
            _unit(key, options[key], placed, costs) for key, placed in members.items() if placed
        )

    @property
    def shardings(self) -> PyTree:
        """The model's tree with a `NamedSharding` for each array, as `out_shardings` takes it."""
        return _model.rebuilder(self._abstract)(
            {n: p.sharding for n, p in self._placements.items()}
        )

    def wrap(self, pattern: Selector, **overrides: Any) -> "Plan":
        """Returns a plan in which the subtrees that match are units with these options.

        An array follows the innermost unit around it, whatever the order of the calls.
        An option that a unit does not override is that of the plan.
        """
        return self._wrapped({pattern: overrides})

    def _wrapped(self, policy: Policy) -> "Plan":
        overrides = dict(self._overrides)
        for key, own in _pick(policy, _model.subtrees(self._abstract)):
            if own.pop("mesh", self.mesh) != self.mesh:
                raise ValueError(f"A plan has one mesh, but {'.'.join(key)!r} asks for a second.")
            if unknown := own.keys() - self._defaults.keys():
                raise ValueError(
                    f"A unit can set {listing(self._defaults)}, not {listing(unknown)}."
                )
            overrides[key] = {**overrides.get(key, {}), **own}
        kept = self._abstract, self._annotations, self.mesh, self._defaults
        return Plan(*kept, overrides, self._costs)

    def _match(self, arrays: Mapping[str, Shaped], *, whole: bool = True) -> dict[str, Placement]:
        """Returns the placements of `arrays`, if the plan was made for them."""
        expected = self._placements.keys() if whole else self._placements.keys() & arrays.keys()
        difference = name_difference(expected=expected, found=arrays) or "; ".join(
            f"{name!r} has shape {array.shape}, not {self._placements[name].shape}"
            for name, array in arrays.items()
            if array.shape != self._placements[name].shape
        )
        if difference:
            raise ValueError(f"The plan was made for another tree: {difference}.")
        return {name: self._placements[name] for name in arrays}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self.units, self._placements) == (
            other.units,
            other._placements,
        )

    def __hash__(self) -> int:
        return hash(self.units)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def _tables(self) -> list[Table]:
        def row(name: str, strategy: str, axes: Axes, units: tuple[Unit, ...]) -> tuple:
            params = decimal(sum(unit.bytes_per_device for unit in units))
            state = decimal(sum(unit.state_bytes_per_device for unit in units))
            return name, strategy, ", ".join(axes), sum(len(u.names) for u in units), params, state

        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        units = Table(
            f"Bytes per device, on the mesh ({mesh})",
            ("unit", "strategy", "axes", "arrays", "parameters", "optimizer state"),
            [
                *(row(u.name or "(root)", u.strategy, u.axes, (u,)) for u in self.units),
                row("(total)", "", (), self.units),
            ],
        )
        rows = [(name, p.shape, p.reason) for name, p in self._placements.items() if p.reason]
        replicated = Table("Replicated over their unit's axes", ("array", "shape", "why"), rows)
        return [units, replicated] if rows else [units]


def plan(
    params: PyTree,
    mesh: Mesh,
    *,
    policy: Policy = None,
    strategy: str = "full",
    axis: Axis = None,
    min_size: int = 4096,
    tx: optax.GradientTransformation | None = None,
) -> Plan:
    """Plans how to shard a model, without touching its arrays.

    An array of `min_size` elements or more is split on its largest divisible
    dimension, and any other is replicated. An axis that a Flax annotation or the
    array's present sharding uses for tensor parallelism stays where it is.

    Args:
        params: A tree of arrays or of `jax.ShapeDtypeStruct`s, or an NNX or Equinox module.
        mesh: The devices, on Auto or Explicit axes.
        policy: Picks subtrees as units: a pattern, a module class, a predicate
            `(name, subtree)`, a list of these, or a dict from these to overrides of the
            three options below. A predicate may return such overrides in place of `True`.
        strategy: `"full"` shards the parameters and the optimizer state. `"hybrid"`
            does so over part of the mesh, and replicates over the rest.
            `"optimizer_state"` shards only the state, and `"replicate"` nothing.
        axis: The mesh axis or axes to shard over. By default, those that the model
            does not use yet; for `"hybrid"`, the last of those.
        min_size: The number of elements below which an array is replicated.
        tx: The optimizer whose state the plan counts. By default, AdamW in float32.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be one jax.sharding.Mesh, but it is a {type(mesh).__name__}.")
    abstract = {name: _model.abstract(array) for name, array in _model.arrays(params).items()}
    if not abstract:
        raise ValueError(
            f"params must hold arrays, but this {type(params).__name__} has none. "
            "For a Linen module, pass jax.eval_shape(module.init, ...)."
        )
    defaults = {"strategy": strategy, "axis": axis, "min_size": min_size}
    tree = _model.rebuilder(params)(abstract)
    costs = None if tx is None else _state_costs(tx, tree)
    return Plan(tree, _model.annotations(params), mesh, defaults, {(): {}}, costs)._wrapped(policy)


def require_plan(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from sharding.plan, but it is a {type(plan).__name__}.")
    return plan


def _pick(policy: Policy, nodes: Mapping[Key, PyTree]) -> list[tuple[Key, Overrides]]:
    """Returns each subtree that `policy` picks, with its overrides. `nodes` has parents first."""
    if policy is None:
        return []
    if isinstance(policy, str) or not isinstance(policy, Collection):
        policy = [policy]
    if not isinstance(policy, Mapping):
        policy = {selector: {} for selector in policy}
    return [
        (key, _overrides(selector, overrides) | own)
        for selector, overrides in policy.items()
        for key, own in _select(selector, nodes).items()
    ]


def _select(selector: Selector, nodes: Mapping[Key, PyTree]) -> dict[Key, Overrides]:
    picked: dict[Key, Overrides] = {}
    for key, node in nodes.items():
        verdict: object
        if isinstance(selector, type):
            verdict = isinstance(node, selector)
        elif isinstance(selector, str):
            # Since * crosses dots, "layers.*" would also match all that is inside a layer.
            inside = any(key[:depth] in picked for depth in range(len(key)))
            verdict = key and not inside and matches(selector, ".".join(key), node)
        elif callable(selector):
            verdict = selector(".".join(key), node)
        else:
            raise TypeError(f"A policy takes patterns, classes and predicates, not {selector!r}.")
        if verdict:
            picked[key] = (
                _overrides(selector, verdict) if isinstance(verdict, str | Mapping) else {}
            )
    if not picked:
        hint = " Linen params and nnx.State have no classes." if isinstance(selector, type) else ""
        names = (".".join(key) for key in nodes if key)
        raise ValueError(f"The policy {selector!r} matches nothing among {listing(names)}.{hint}")
    return picked


def _overrides(selector: Selector, given: object) -> Overrides:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"The overrides for {selector!r} must be a dict such as "
            f"{{'strategy': 'replicate'}}, not {given!r}."
        )
    return dict(given)


def _state_costs(tx: optax.GradientTransformation, tree: PyTree) -> dict[str, StateCost]:
    """Leaves out what belongs to no parameter, such as a count."""
    if not callable(getattr(tx, "init", None)):
        raise TypeError(f"tx must be a transformation such as fnopt.adamw(), but it is {tx!r}.")
    state, params = jax.eval_shape(tx.init, _model.trainable(tree)), _model.arrays(tree)
    leaves, costs = _model.arrays(state), dict.fromkeys(params, StateCost())
    for name, (param, stacked) in _model.owners(state, params).items():
        size = math.prod(leaves[name].shape[:stacked]) * leaves[name].dtype.itemsize
        each, whole = costs[param]
        costs[param] = StateCost(*(each, whole + size) if stacked is None else (each + size, whole))
    return costs


def _unit(
    key: Key,
    options: _specs.Options,
    placed: Mapping[str, Placement],
    costs: Mapping[str, StateCost] | None,
) -> Unit:
    param_bytes = state_bytes = 0
    for name, p in placed.items():
        param_bytes += math.prod(p.sharding.shard_shape(p.shape)) * p.dtype.itemsize
        if jnp.issubdtype(p.dtype, jnp.inexact):
            cost = StateCost(2 * max(4, p.dtype.itemsize)) if costs is None else costs[name]
            elements = math.prod(p.state_sharding.shard_shape(p.shape))
            state_bytes += elements * cost.per_element + cost.replicated
    shapes = tuple(p.shape for p in placed.values())
    return Unit(
        ".".join(key),
        options.strategy,
        options.axes,
        tuple(placed),
        shapes,
        param_bytes,
        state_bytes,
    )
