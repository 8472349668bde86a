"""A plan says where each array of a model goes. It holds no array."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from rich.filesize import decimal

from fnopt._common.names import Key, PyTree, listing, matches, name_difference
from fnopt._common.tables import Table, Tabular
from fnopt.sharding import _model, _placement
from fnopt.sharding._model import Shaped
from fnopt.sharding._placement import Axes, Axis, Placement

Overrides: TypeAlias = dict[str, Any]  # Any of `strategy`, `axis` and `min_size`.
Selector: TypeAlias = str | type | Callable[[str, PyTree], bool | Overrides | None]
Policy: TypeAlias = Selector | Sequence[Selector] | Mapping[Selector, Overrides] | None


class Unit(NamedTuple):
    """A subtree with settings of its own, except for the units inside it. The root is ""."""

    name: str
    strategy: str
    axes: Axes
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    bytes_per_device: int
    state_bytes_per_device: int


class _Model(NamedTuple):
    """What a plan keeps of a model."""

    tree: PyTree  # With abstract arrays.
    annotations: Mapping[str, jax.P]  # Kept, as logical axis rules may be gone by a later `wrap`.
    sharded_state: Counter[str]  # Bytes of optimizer state for each element of a parameter.
    replicated_state: Counter[str]  # Bytes of a parameter's state that has another shape.


class Plan(Tabular):
    """What `plan` returns. Print it for a table.

    Attributes:
        mesh: The mesh that all its shardings are on.
        units: The `Unit`s, outermost first.
    """

    def __init__(
        self, model: _Model, mesh: Mesh, defaults: Overrides, overrides: Mapping[Key, Overrides]
    ) -> None:
        self.mesh, self._model, self._defaults, self._overrides = mesh, model, defaults, overrides
        self._arrays = arrays = _model.arrays(model.tree)
        existing = _placement.existing_specs(arrays, model.annotations, mesh)
        used_axes = {axis for entries in existing.values() for entry in entries for axis in entry}
        self._settings = {
            key: _placement.validated(mesh, used_axes, **defaults | overrides[key])
            for key in _model.subtrees(model.tree)
            if key in overrides
        }
        members: dict[Key, list[str]] = {key: [] for key in self._settings}
        self._placements: dict[str, Placement] = {}
        keys, stacked = _model.keys(model.tree), _placement.stacked_names(arrays)
        for name, array in arrays.items():
            key = keys[name]  # The array follows the innermost unit on its path.
            unit = next(key[:n] for n in range(len(key), -1, -1) if key[:n] in members)
            members[unit].append(name)
            settings, annotated = self._settings[unit], name in model.annotations
            self._placements[name] = _placement.place(
                array.shape, existing[name], mesh, settings, annotated, name in stacked
            )
        self.units = tuple(self._unit(key, names) for key, names in members.items() if names)

    @property
    def shardings(self) -> PyTree:
        """The model's tree with a `NamedSharding` for each array, as `out_shardings` takes it."""
        shardings = {name: placement.sharding for name, placement in self._placements.items()}
        return _model.rebuild(self._model.tree, shardings)

    @property
    def abstract(self) -> PyTree:
        """The model's tree with a sharded `jax.ShapeDtypeStruct` for each array."""
        arrays = self._arrays.items()
        sharded = {name: _model.abstract(x, self._placements[name].sharding) for name, x in arrays}
        return _model.rebuild(self._model.tree, sharded)

    def gather(self, tree: PyTree, name: str = "", *, dtype: DTypeLike | None = None) -> PyTree:
        """Returns weights as a layer computes with them: cast, and whole on every device.

        Call it where the weights are used. XLA then sends weights and their gradients, and no
        activations. Axes of tensor parallelism stay. Inside `jax.checkpoint` or `scan_layers`,
        the weights are freed after the layer, and gathered again for the backward pass.
        An NNX module's random state, batch statistics and caches are shared with the result.

        Args:
            tree: An array, subtree or module of the plan's tree, or a part of one. It may lack
                the leading axes that a scan has sliced off.
            name: Its name in the plan's tree, such as `"layers"`.
            dtype: The dtype in which floats are sent and used, and their gradients are summed.
        """
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, but it is {dtype!r}.")
        arrays = _model.arrays(tree)

        def full_name(prefix: str, leaf: str) -> str:
            return ".".join(filter(None, (prefix, leaf)))

        def fits(prefix: str, leaf: str) -> bool:
            found, shape = self._placements.get(full_name(prefix, leaf)), arrays[leaf].shape
            return found is not None and found.shape[len(found.shape) - len(shape) :] == shape

        if wrong := [leaf for leaf in arrays if not fits(name, leaf)]:
            names = [".".join(key) for key in _model.subtrees(self._model.tree)]
            fitting = [prefix for prefix in names if all(fits(prefix, leaf) for leaf in arrays)]
            advice = "Names that fit this tree" if fitting else "No name fits this tree. It has"
            raise ValueError(
                f"The plan has no {full_name(name, wrong[0])!r} whose shape ends in "
                f"{arrays[wrong[0]].shape}. {advice}: {listing(fitting or self._placements)}."
            )
        placements = {leaf: self._placements[full_name(name, leaf)] for leaf in arrays}
        gathered = {leaf: placements[leaf].gather(x, dtype) for leaf, x in arrays.items()}
        return _model.rebuild(tree, gathered, share_state=True)

    def wrap(self, pattern: Selector, **overrides: Any) -> "Plan":
        """Returns a plan in which the subtrees that match are units with these options.

        An array follows the innermost unit around it, whatever the order of the calls.
        An option that a unit does not override is that of the plan.
        """
        return self._wrapped({pattern: overrides})

    def _wrapped(self, policy: Policy) -> "Plan":
        overrides = dict(self._overrides)
        for key, settings in _pick(policy, _model.subtrees(self._model.tree)):
            if settings.pop("mesh", self.mesh) != self.mesh:
                raise ValueError(f"A plan has one mesh, but {'.'.join(key)!r} asks for a second.")
            if wrong := settings.keys() - self._defaults.keys():
                raise ValueError(f"A unit can set {listing(self._defaults)}, not {listing(wrong)}.")
            overrides[key] = overrides.get(key, {}) | settings
        return Plan(self._model, self.mesh, self._defaults, overrides)

    def _unit(self, key: Key, names: list[str]) -> Unit:
        param_bytes = state_bytes = 0
        for name in names:
            shape, sharding, state_sharding, *_ = self._placements[name]
            itemsize = self._arrays[name].dtype.itemsize
            param_bytes += math.prod(sharding.shard_shape(shape)) * itemsize
            elements = math.prod(state_sharding.shard_shape(shape))
            state_bytes += elements * self._model.sharded_state[name]
            state_bytes += self._model.replicated_state[name]
        strategy, axes, _ = self._settings[key]
        shapes = tuple(self._placements[name].shape for name in names)
        return Unit(".".join(key), strategy, axes, tuple(names), shapes, param_bytes, state_bytes)

    def _match(self, arrays: Mapping[str, Shaped], *, whole: bool = True) -> dict[str, Placement]:
        """Returns the placements of `arrays`. Without `whole`, they may be part of the model."""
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
        if not isinstance(other, Plan):
            return False
        return (self.units, self._placements) == (other.units, other._placements)

    def __hash__(self) -> int:
        return hash(self.units)

    def _tables(self) -> list[Table]:
        def row(name: str, strategy: str, axes: Axes, units: tuple[Unit, ...]) -> tuple:
            params = decimal(sum(unit.bytes_per_device for unit in units))
            state = decimal(sum(unit.state_bytes_per_device for unit in units))
            return name, strategy, ", ".join(axes), sum(len(u.names) for u in units), params, state

        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        header = "unit", "strategy", "axes", "arrays", "parameters", "optimizer state"
        rows = [row(u.name or "(root)", u.strategy, u.axes, (u,)) for u in self.units]
        rows.append(row("(total)", "", (), self.units))
        tables = [Table(f"Bytes per device, on the mesh ({mesh})", header, rows)]
        if rows := [(n, p.shape, why) for n, p in self._placements.items() if (why := p.reason)]:
            tables.append(Table("Arrays that are not sharded", ("array", "shape", "why"), rows))
        return tables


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

    An array of `min_size` elements or more is split on its first divisible dimension, and any
    other is replicated. The first dimension of stacked layers is never split. An axis that a
    Flax annotation or the array's present sharding uses for tensor parallelism stays where it is.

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
    tree = _model.rebuild(params, abstract)
    model = _Model(tree, _model.annotations(params), *_state_bytes(tx, tree))
    return Plan(model, mesh, defaults, {(): {}})._wrapped(policy)


def require_plan(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from sharding.plan, but it is a {type(plan).__name__}.")
    return plan


def _pick(policy: Policy, nodes: Mapping[Key, PyTree]) -> list[tuple[Key, Overrides]]:
    """Returns each subtree that `policy` picks, with its overrides. `nodes` has parents first."""
    if isinstance(policy, str) or not isinstance(policy, Collection):
        policy = [] if policy is None else [policy]
    if not isinstance(policy, Mapping):
        policy = {selector: {} for selector in policy}
    return [
        (key, _overrides(selector, settings) | chosen)
        for selector, settings in policy.items()
        for key, chosen in _select(selector, nodes).items()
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
            has_settings = isinstance(verdict, str | Mapping)
            picked[key] = _overrides(selector, verdict) if has_settings else {}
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


def _state_bytes(tx: optax.GradientTransformation | None, tree: PyTree) -> tuple[Counter, Counter]:
    """Returns `_Model.sharded_state` and `replicated_state`. Step counts are left out."""
    params = _model.arrays(trainable := _model.trainable(tree))
    if tx is None:
        return Counter({n: 2 * max(4, x.dtype.itemsize) for n, x in params.items()}), Counter()
    if not callable(getattr(tx, "init", None)):
        raise TypeError(f"tx must be a transformation such as fnopt.adamw(), but it is {tx!r}.")
    sharded, replicated = Counter[str](), Counter[str]()
    leaves = _model.arrays(state := jax.eval_shape(tx.init, trainable))
    for name, (param, extra_axes) in _model.owners(state, trainable).items():
        size = math.prod(leaves[name].shape[:extra_axes]) * leaves[name].dtype.itemsize
        (replicated if extra_axes is None else sharded)[param] += size
    return sharded, replicated
