"""What a step is given: its keywords, and trees that are matched to the parameters by name."""

import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from fnopt._common import names
from fnopt._common.names import PyTree, flatten, index, listing, name_difference, name_of
from fnopt.optim.encoding import compute_dtype
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Values
from fnopt.optim.rules import HYPERPARAMETERS

OPTIONS = ("active", "hyperparams", "grad_scale", "found_inf", "metrics", "axis_name")
STATIC = {"static": True}  # Marks a field of a registered dataclass as no leaf.
_ABSENT = object()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepOptions:
    """How one step is to be taken. `Transform` explains the keywords that users pass."""

    active: PyTree = None
    hyperparams: Values | None = None
    grad_scale: ArrayLike | None = None
    found_inf: ArrayLike | None = None
    detects_inf: bool = field(default=False, metadata=STATIC)  # `found_inf="auto"` was passed.
    metrics: bool = field(default=False, metadata=STATIC)
    # For a parameter or subtree, the mesh axes of `shard_map` over which it is split.
    axis_name: tuple[tuple[str, tuple], ...] | None = field(default=None, metadata=STATIC)
    extras: Values = field(default_factory=dict)  # The keywords that are meant for optax.
    # `tx.update` sets this, to get optax's updates in place of the new parameters.
    as_updates: bool = field(default=False, metadata=STATIC)
    # `step_in_backward` steps one row of stacked parameters. Its index positions the noise.
    row: Array | None = None

    @classmethod
    def parse(cls, keywords: Values, takes_extras: bool = False) -> "StepOptions":
        """Checks a call's keywords. With `takes_extras`, unknown ones are kept for optax."""
        known = {key: value for key, value in keywords.items() if key in OPTIONS}
        extras = {key: value for key, value in keywords.items() if key not in OPTIONS}
        # optax ignores what it does not know, so a slip would pass unnoticed.
        if wrong := [key for key in extras if not takes_extras or _is_a_slip(key)]:
            raise TypeError(
                f"A step has no option {listing(wrong)}. It takes {', '.join(OPTIONS)}."
            )
        if not isinstance(metrics := known.get("metrics", False), bool):
            if not takes_extras or getattr(metrics, "dtype", None) == np.bool_:
                raise TypeError(
                    f"metrics must be True or False, but it is {metrics!r}. Under jit it is "
                    "static: use functools.partial(tx.step, metrics=True)."
                )
            extras["metrics"] = known.pop("metrics")  # An optax member has a keyword of that name.
        if isinstance(found_inf := known.get("found_inf"), str):
            if found_inf != "auto":
                raise ValueError(f"found_inf must be a boolean or 'auto', but it is {found_inf!r}.")
            known |= {"found_inf": None, "detects_inf": True}
        known["axis_name"] = _axes_by_name(known.get("axis_name"))
        return cls(**known, extras=extras)

    def split_axes(self, name: str, array: Array) -> tuple:
        """The mesh axes of `shard_map` over which this parameter or gradient is split."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if not manual:
            return ()
        typed = manual if types_hide_shards() else jax.typeof(array).manual_axis_type.varying
        if self.axis_name is None and not types_hide_shards():
            return tuple(axis for axis in manual if axis in typed)
        for prefix, axes in sorted(self.axis_name or (), reverse=True):
            if not prefix or f"{name}.".startswith(f"{prefix}."):
                return tuple(axis for axis in axes if axis in typed or axis not in manual)
        raise ValueError(
            f"This step needs to know over which mesh axes {name!r} is split, which shard_map "
            "hides with check_vma=False. Pass axis_name=: the axes that split every parameter, or "
            "the parameters' in_specs. axis_name=() treats each shard as a whole parameter."
        )

    def loss_scale(self, dtype: np.dtype) -> Array:
        """`grad_scale` as a scalar. Without one it is NumPy's 1, which compiles to a constant."""
        if self.grad_scale is None:
            return np.ones((), dtype)  # type: ignore[return-value]
        return _scalar("grad_scale", self.grad_scale).astype(dtype)

    def unscaled(self, grad: Array) -> Array:
        """A gradient divided by the loss scale, in a dtype where that does not underflow."""
        if self.grad_scale is None or not is_float(grad):
            return grad
        dtype = compute_dtype(jnp.result_type(grad))
        return jnp.astype(grad, dtype) / self.loss_scale(dtype)

    def skipped(self) -> Array:
        return _scalar("found_inf", False if self.found_inf is None else self.found_inf) != 0

    def unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        return new if self.found_inf is None else optax.tree.where(self.skipped(), old, new)


def _is_a_slip(key: str) -> bool:
    """Whether a keyword is a misspelled option, or a hyperparameter outside `hyperparams=`."""
    is_hyperparameter = key in HYPERPARAMETERS or key == "learning_rate"
    return is_hyperparameter or bool(get_close_matches(key, OPTIONS, cutoff=0.8))


def _scalar(what: str, value: ArrayLike) -> Array:
    """Returns `grad_scale` or `found_inf` without the shape (1,) that PyTorch gives them."""
    if jnp.size(value) != 1:
        raise ValueError(f"{what} must be one number, but it has shape {jnp.shape(value)}.")
    return jnp.reshape(value, ())


def _axes_by_name(axis_name: Any) -> tuple[tuple[str, tuple], ...] | None:
    """Parses `axis_name=`, which is mesh axes or a tree of `PartitionSpec`s."""
    if axis_name is None:
        # Under pmap each device has whole parameters. JAX traces pmap as a plain
        # `shard_map(check_vma=False)`, and marks neither the mesh nor the types. Only the call
        # stack shows it, and if that ever fails to, the step asks for `axis_name=`.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        return (("", ()),) if types_hide_shards() and "jax._src.pmap" in modules else None
    if all(isinstance(axis, str) for axis in jax.tree.leaves(axis_name)):
        axis_name = jax.P(*jax.tree.leaves(axis_name))
    return tuple((name, (*jax.tree.leaves([*spec]),)) for name, spec in flatten(axis_name).items())


def types_hide_shards() -> bool:
    """Whether this is inside `shard_map(check_vma=False)`, where no type lists its mesh axes."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual) and not jax.typeof(lax.axis_index(manual)).manual_axis_type.varying


def is_float(leaf: Array) -> bool:
    """Whether a leaf is real or complex, and so can have a gradient."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def dtype_of(name: str, leaf: PyTree) -> np.dtype:
    """The dtype that JAX gives a leaf. Raises if it is no array or number."""
    plain = isinstance(leaf, Array | jax.ShapeDtypeStruct | int | float | complex)
    if not plain and not isinstance(getattr(leaf, "dtype", None), np.dtype):
        raise TypeError(
            f"{name!r} is a {type(leaf).__name__}, not a JAX or NumPy array. Convert it, filter "
            "it out (with Equinox, eqx.filter(model, eqx.is_array)), or register its class as a "
            "pytree (see jax.tree_util.register_dataclass)."
        )
    return jnp.result_type(leaf)


def as_arrays(tree: PyTree) -> PyTree:
    """Converts Python's and NumPy's numbers, and refuses any other leaf by name."""

    def as_array(name: str, leaf: Array) -> Array:
        # A frozen integer parameter has a gradient of dtype float0, which JAX cannot hold.
        return leaf if dtype_of(name, leaf) == jax.dtypes.float0 else jnp.asarray(leaf)

    return names.map_named(as_array, tree)


def match_grads(grads: PyTree, params: PyTree, trained: Collection[str]) -> dict[str, Array]:
    """Returns the gradients of the `trained` parameters, less those that are `None`."""
    given, leaves = grads_by_name(grads, params), flatten(params)
    return {
        name: _checked_grad(name, given[name], leaves[name]) for name in trained if name in given
    }


def grads_by_name(grads: PyTree, params: PyTree) -> Leaves:
    """Returns the gradients that are not `None`, having checked that the others are."""
    given = {name: grad for name, (_, grad) in index(grads, lambda x: x is None).items()}
    entries = index(params)
    skipped = {name: None for name, grad in given.items() if grad is None}
    found = {name for name, grad in given.items() if grad is not None}
    expected = [
        name
        for name, (path, _) in entries.items()
        if name in found or _lookup(skipped, path) is _ABSENT
    ]
    if difference := name_difference(expected=expected, found=found):
        raise ValueError(
            f"The gradients do not have the parameters' names: {difference}. "
            "To skip a parameter, give None as its gradient."
        )
    return {name: given[name] for name in found}


def _checked_grad(name: str, grad: Array, param: Array) -> Array:
    """Returns `grad` if it has the shape of `param` and is real or complex as that is."""
    kind = jnp.complexfloating if jnp.iscomplexobj(param) else jnp.floating
    if grad.shape != param.shape or not jnp.issubdtype(grad.dtype, kind):
        raise ValueError(
            f"The gradient of {name!r} is {grad.dtype}{list(grad.shape)}, "
            f"but the parameter is {param.dtype}{list(param.shape)}."
        )
    return grad if jnp.finfo(grad.dtype).bits >= 16 else grad.astype(jnp.float32)


def match_active(active: PyTree, params: PyTree) -> dict[str, Array]:
    """Returns the flags in `active` by parameter. One flag can stand for a whole subtree."""
    given = flatten(active)
    if not given:
        return {}
    for name, flag in given.items():
        if jnp.shape(flag) != () or jnp.result_type(flag) != jnp.bool:
            raise ValueError(
                f"active= takes one boolean for each name, but for {name!r} it has "
                f"{jnp.result_type(flag)}{list(jnp.shape(flag))}."
            )
    empty = type(None), optax.MaskedNode, optax.EmptyState
    nodes = list(names.walk(params, lambda node: isinstance(node, empty)))
    named = {name_of(path[:depth]) for path, _ in nodes for depth in range(len(path) + 1)}
    # optax.masked and optax.partition hide part of the model, but pass on all its flags.
    whole = not any(isinstance(node, optax.MaskedNode) for _, node in nodes)
    if whole and (unknown := given.keys() - named - {""}):
        raise ValueError(f"active= has names that match no parameter: {listing(unknown)}.")
    flags = {name_of(path): _lookup(given, path) for path, _ in nodes}
    return {name: flag for name, flag in flags.items() if flag is not _ABSENT}


def _lookup(given: Leaves, path: names.Path) -> PyTree:
    """The entry for this leaf, or else for the nearest subtree that holds it."""
    for depth in reversed(range(len(path) + 1 if given else 0)):
        if (name := name_of(path[:depth])) in given:
            return given[name]
    return _ABSENT
