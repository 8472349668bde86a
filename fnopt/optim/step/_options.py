"""The keywords of a step, the gradient norm that some of them need, and what a step reports."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from fnopt._common.names import PyTree, listing
from fnopt.optim import backends
from fnopt.optim.rules import Scalar, Values, compute_dtype, sqrt
from fnopt.optim.step._groups import Leaves
from fnopt.optim.step._inputs import match_active, scalar

OPTIONS = ("active", "hyperparams", "grad_scale", "found_inf", "metrics")
_STATIC = {"static": True}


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
class Options:
    """The keywords of one call, other than `hyperparams`. `Transform` explains them."""

    active: PyTree = None
    grad_scale: ArrayLike | None = None
    found_inf: ArrayLike | None = None
    norm: PyTree = None  # What `Stepper.norm` gave, if that is known already.
    extras: Values = field(default_factory=dict)  # The keywords that only optax may know.
    auto: bool = field(default=False, metadata=_STATIC)  # `found_inf` is to follow from the norm.
    metrics: bool = field(default=False, metadata=_STATIC)
    emits_updates: bool = field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, keywords: Values, takes_extras: bool = False) -> "Options":
        own = {key: value for key, value in keywords.items() if key in OPTIONS}
        extras = {key: value for key, value in keywords.items() if key not in OPTIONS}
        if extras and not takes_extras:
            raise TypeError(
                f"A step has no option {listing(extras)}. It takes {', '.join(OPTIONS)}."
            )
        if takes_extras and not isinstance(own.get("metrics", False), bool | Array):
            extras["metrics"] = own.pop("metrics")  # It is meant for an optax member.
        if not isinstance(metrics := own.get("metrics", False), bool):
            raise TypeError(
                f"metrics must be True or False, but it is {metrics!r}. Under jit it is static: "
                "use functools.partial(tx.step, metrics=True)."
            )
        if isinstance(found_inf := own.get("found_inf"), str):
            if found_inf != "auto":
                raise ValueError(f"found_inf must be a boolean or 'auto', but it is {found_inf!r}.")
            own |= {"found_inf": None, "auto": True}
        return cls(**own, extras=extras)

    @classmethod
    def for_update(cls, keywords: Values) -> "Options":
        """optax.chain sends every keyword to every member, and `update` cannot return metrics."""
        options = cls.of({key: x for key, x in keywords.items() if key != "metrics"}, True)
        foreign = {"metrics": keywords["metrics"]} if "metrics" in keywords else {}
        return replace(options, extras={**options.extras, **foreign}, emits_updates=True)

    def only_flag_of(self, name: str, params: PyTree) -> "Options":
        """Keeps only this parameter's `active` flag, which may be that of a subtree of `params`."""
        flags = match_active(self.active, params)
        return replace(self, active={name: flags[name]} if name in flags else {})

    def unscaling(self, dtype: np.dtype) -> Array:
        """The factor that undoes the loss scale. Without one it is NumPy's, and a constant."""
        one: Any = np.ones((), dtype)
        return (
            one
            if self.grad_scale is None
            else 1 / scalar("grad_scale", self.grad_scale).astype(dtype)
        )

    def unscaled(self, grad: Array) -> Array:
        if self.grad_scale is None or not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
            return grad
        dtype = compute_dtype(jnp.result_type(grad))  # In float16 the quotient would underflow.
        return jnp.astype(grad, dtype) / scalar("grad_scale", self.grad_scale).astype(dtype)

    def skipped(self) -> Array | None:
        return None if self.found_inf is None else scalar("found_inf", self.found_inf) != 0

    def unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        return new if self.found_inf is None else optax.tree.where(self.skipped(), old, new)

    def measured(self, norm: PyTree) -> "Options":
        found_inf = ~jnp.isfinite(joint(norm)) if self.auto else self.found_inf
        return replace(self, norm=norm, found_inf=found_inf, auto=False)

    def report(self, rates: Array) -> Metrics:
        skipped = self.skipped()
        return Metrics(
            joint(self.norm), rates, jnp.array(False if skipped is None else skipped, bool)
        )

    def report_of_nothing(self) -> tuple[Metrics, ...]:
        """The metrics, if they are wanted, of a `step_param` that has nothing to do."""
        return (self.report(jnp.zeros(0)),) if self.metrics else ()


def scalar_dtype(params: Leaves) -> np.dtype:
    """The dtype of a step's scalars."""
    wide = any(jnp.finfo(param.dtype).bits == 64 for param in params.values())
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def grad_norm(grads: Leaves, params: Leaves, options: Options, fused: bool | None) -> Array:
    """The norm of the unscaled `grads` that are active. `options.active` has flags by name."""
    dtype = scalar_dtype({name: params[name] for name in grads})
    if not grads:
        return jnp.zeros((), dtype)
    squares = backends.squares(fused, options.unscaling(dtype), list(grads.values()))
    if options.active:
        squares = jnp.where(jnp.stack([options.active.get(n, True) for n in grads]), squares, 0)
    return sqrt(jnp.sum(squares))


def joint(norms: PyTree) -> Array:
    """The norm of all the gradients behind a tree of norms."""
    if len(leaves := jax.tree.leaves(norms)) == 1:
        return leaves[0]
    return sqrt(jnp.sum(jnp.array(leaves) ** 2))


def clipping(norm: Array, max_grad_norm: Scalar) -> Array:
    """The factor of PyTorch's `clip_grad_norm_`."""
    return jnp.minimum(1, jnp.asarray(max_grad_norm, norm.dtype) / (norm + 1e-6))
