"""The keywords of a step, the gradient norm that some of them need, and what a step reports."""

import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from fnopt._common.names import PyTree, flatten, listing
from fnopt.optim import backends
from fnopt.optim._inputs import match_active
from fnopt.optim.encoding import compute_dtype
from fnopt.optim.groups import Leaves
from fnopt.optim.hyperparameters import Scalar, Values
from fnopt.optim.rules import HYPERPARAMETERS, sqrt

OPTIONS = ("active", "hyperparams", "grad_scale", "found_inf", "metrics", "axis_name")
STATIC = {"static": True}  # Marks a field of a registered dataclass as no leaf.


class Metrics(NamedTuple):
    """What a step returns with `metrics=True`."""

    grad_norm: Array
    """The 2-norm of the gradients that the step uses, unscaled and before any clipping."""
    lr: Array
    """The rate of each param group of the state dict, in that order. NaN where it is unknown."""
    skipped: Array
    """Whether `found_inf` kept the step from changing anything."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepOptions:
    """The keywords of one call, other than `hyperparams`. `Transform` explains them."""

    active: PyTree = None
    grad_scale: ArrayLike | None = None
    found_inf: ArrayLike | None = None
    extras: Values = field(default_factory=dict)  # The keywords that are meant for optax.
    # If the parameters are one row of stacked ones, its index. It positions the rounding noise.
    row: Array | None = None
    auto: bool = field(default=False, metadata=STATIC)  # `found_inf` follows from the norm.
    metrics: bool = field(default=False, metadata=STATIC)
    # For a parameter or subtree, the mesh axes of `shard_map` over which it is split.
    axis_name: tuple[tuple[str, tuple], ...] | None = field(default=None, metadata=STATIC)

    @classmethod
    def of(cls, keywords: Values, takes_extras: bool = False) -> "StepOptions":
        known = {key: value for key, value in keywords.items() if key in OPTIONS}
        extras = {key: value for key, value in keywords.items() if key not in OPTIONS}
        # optax ignores what it does not know, so a slip would pass unnoticed.
        if wrong := [key for key in extras if not takes_extras or _is_a_slip(key)]:
            raise TypeError(
                f"A step has no option {listing(wrong)}. It takes {', '.join(OPTIONS)}."
            )
        kind = getattr(known.get("metrics"), "dtype", type(known.get("metrics", False)))
        if takes_extras and kind not in (bool, np.dtype(bool)):
            extras["metrics"] = known.pop("metrics")  # It is meant for an optax member.
        if not isinstance(metrics := known.get("metrics", False), bool):
            raise TypeError(
                f"metrics must be True or False, but it is {metrics!r}. Under jit it is static: "
                "use functools.partial(tx.step, metrics=True)."
            )
        if isinstance(found_inf := known.get("found_inf"), str):
            if found_inf != "auto":
                raise ValueError(f"found_inf must be a boolean or 'auto', but it is {found_inf!r}.")
            known |= {"found_inf": None, "auto": True}
        known["axis_name"] = _axes_by_name(known.get("axis_name"))
        return cls(**known, extras=extras)

    def axis_name_keyword(self) -> Values:
        """`axis_name` as a keyword, for a rule that an optax transformation wraps."""
        if self.axis_name is None:
            return {}
        return {"axis_name": {name: jax.P(*axes) for name, axes in self.axis_name}}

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

    def unscaling(self, dtype: np.dtype) -> Array:
        """The factor that undoes the loss scale. Without one it is NumPy's, and a constant."""
        one: Any = np.ones((), dtype)
        return one if self.grad_scale is None else 1 / self.scale(dtype)

    def scale(self, dtype: np.dtype) -> Array:
        return _scalar("grad_scale", 1 if self.grad_scale is None else self.grad_scale).astype(
            dtype
        )

    def unscaled(self, grad: Array) -> Array:
        if self.grad_scale is None or not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
            return grad
        dtype = compute_dtype(jnp.result_type(grad))  # In float16 the quotient would underflow.
        return jnp.astype(grad, dtype) / self.scale(dtype)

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
    if axis_name is None:
        # pmap's programs are data parallel: each device has whole parameters. It is built on
        # shard_map, and only the call stack tells the two apart.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        is_pmap = types_hide_shards() and any(m == "jax._src.pmap" for m in modules)
        return (("", ()),) if is_pmap else None
    if all(isinstance(axis, str) for axis in jax.tree.leaves(axis_name)):
        axis_name = jax.P(*jax.tree.leaves(axis_name))
    return tuple((name, (*jax.tree.leaves([*spec]),)) for name, spec in flatten(axis_name).items())


def types_hide_shards() -> bool:
    """Whether this is inside `shard_map(check_vma=False)`, where no type lists its mesh axes."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual) and not jax.typeof(lax.axis_index(manual)).manual_axis_type.varying


def scalar_dtype(params: Leaves) -> np.dtype:
    """The dtype of a step's scalars."""
    wide = any(jnp.finfo(param.dtype).bits == 64 for param in params.values())
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def grad_norm(grads: Leaves, params: PyTree, options: StepOptions, fused: bool | None) -> Array:
    """The norm of the unscaled `grads` that are active, over all shards."""
    flags, leaves = match_active(options.active, params), flatten(params)
    dtype = scalar_dtype({name: leaves[name] for name in grads})
    by_axes = defaultdict(list)
    for name, grad in grads.items():
        by_axes[options.split_axes(name, grad)].append(name)
    sums = []
    for axes, names in by_axes.items():
        squares = backends.squares(fused, options.unscaling(dtype), [grads[n] for n in names])
        if flags:
            squares = jnp.where(jnp.stack([flags.get(name, True) for name in names]), squares, 0)
        sums.append(lax.psum(jnp.sum(squares), axes) if axes else jnp.sum(squares))
    return sqrt(sum(sums[1:], sums[0])) if sums else jnp.zeros((), dtype)


def joint_norm(norms: PyTree) -> Array:
    """The norm of all the gradients behind a tree of norms."""
    if len(leaves := jax.tree.leaves(norms)) == 1:
        return leaves[0]
    return sqrt(jnp.sum(jnp.array(leaves) ** 2))


def clip_factor(norm: Array, max_grad_norm: Scalar) -> Array:
    """The factor of PyTorch's `clip_grad_norm_`."""
    return jnp.minimum(1, jnp.asarray(max_grad_norm, norm.dtype) / (norm + 1e-6))
