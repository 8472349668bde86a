"""Muon, which steps each matrix along its orthogonalized momentum."""

# ruff: noqa: ARG002, RUF012
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from fnopt._common.names import PyTree
from fnopt.optim.hyperparameters import (
    Axes,
    Scalar,
    Values,
    flag_or_tracer,
    number,
    number_or_schedule,
)
from fnopt.optim.rules._rule import Moments, Rule, finite, shrinkage, sqrt
from fnopt.optim.rules._sgd import momentum

_FLAX_KERNEL = 0, 1


class MuonState(NamedTuple):
    """The state of `muon`, laid out like `AdamWState`."""

    count: Array  # type: ignore[assignment]
    steps: Array
    momentum_buffer: PyTree


class Coefficients(NamedTuple):
    lr: Array
    shrinkage: Array
    momentum: Array
    one_minus_momentum: Array
    from_grad: Array  # The matrix is from_grad * grad + from_buffer * the new buffer.
    from_buffer: Array
    eps: Array
    a: Array
    b: Array
    c: Array


class Variant(NamedTuple):
    ns_steps: int
    adjust_lr_fn: str | None
    axes: Axes


def _ns_coefficients(what: str, value: Sequence[Scalar]) -> tuple[Scalar, ...]:
    if not hasattr(value, "__len__") or len(value) != 3:
        raise ValueError(f"{what} must be three numbers, but it is {value!r}.")
    return tuple(number(f"Each of {what}", x, least=-math.inf) for x in value)


def _ns_steps(what: str, value: Any) -> int:
    if isinstance(value, Tracer):
        raise TypeError(
            f"{what} cannot be traced. Give optax.inject_hyperparams static_args='ns_steps'."
        )
    if (steps := float(number(what, value, below=100))) % 1:
        raise ValueError(f"{what} must be a whole number, but it is {value}.")
    return int(steps)


def _adjust_lr_fn(what: str, value: object) -> object:
    if value not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f"{what} must be None, 'original' or 'match_rms_adamw', but it is {value!r}."
        )
    return value


def _axes(what: str, value: Any) -> Axes:
    def side(axes: Any) -> int | tuple[int, ...]:
        return (
            tuple(map(operator.index, axes)) if isinstance(axes, Sequence) else operator.index(axes)
        )

    try:
        inputs, outputs = (0, 1) if value is None else map(side, value)
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} must be (inputs, outputs), each an axis or a tuple of axes, not {value!r}."
        ) from None
    return None if value is None else (inputs, outputs)


class Muon(Rule[Coefficients]):
    """In place of the gradient, its `descend` gets `scale(...) * orthogonalize(matrix(...))`."""

    name, title = "muon", "Muon"
    state_type = MuonState
    hyperparameters = {
        "lr": number_or_schedule,
        "weight_decay": number_or_schedule,
        "momentum": momentum,
        "nesterov": flag_or_tracer,
        "ns_coefficients": _ns_coefficients,
        "eps": number,
        "ns_steps": _ns_steps,
        "adjust_lr_fn": _adjust_lr_fn,
        "axes": _axes,
    }
    structural = Variant._fields
    elementwise = False
    saved_fields = ("momentum_buffer",)
    implied_by_torch = {"axes": (1, 0)}

    def variant(self, values: Values) -> Variant:
        return Variant(*(values[key] for key in Variant._fields))

    def spelled_out(self, values: Values) -> Values:
        return {**values, "axes": values["axes"] or _FLAX_KERNEL}

    def check_param(self, variant: Variant, name: str, param: Array) -> None:
        shape, elsewhere = jnp.shape(param), "Give it to another rule with fnopt.partition"
        if jnp.iscomplexobj(param) or len(shape) < 2:
            found = f"{jnp.result_type(param)}{list(shape)}"
            raise ValueError(f"muon steps real matrices, but {name!r} is {found}. {elsewhere}.")
        if variant.axes is None and len(shape) > 2:
            raise ValueError(
                f"{name!r} has shape {shape}, so muon cannot tell which axes are its matrix. Set "
                "axes=(inputs, outputs) in a Group: (0, (1, 2)) for attention's query, key and "
                "value kernels, ((0, 1), 2) for its output kernel, or (1, 2) for a stack of layers."
            )
        sides = _sides(variant)
        distinct = {x % len(shape) for x in sides[0] + sides[1] if -len(shape) <= x < len(shape)}
        if not all(sides) or len(distinct) < len(sides[0] + sides[1]):
            raise ValueError(
                f"axes={variant.axes} must name distinct axes of {name!r} on each side, but that "
                f"has shape {shape}."
            )

    def coefficients(self, h: Values, t: Array) -> Coefficients:
        lr, m, nesterov = h["lr"].value, h["momentum"], h["nesterov"]
        return Coefficients(
            lr,
            shrinkage(lr, h["weight_decay"].value),
            m.value,
            m.complement,
            nesterov.value * m.complement,
            nesterov.value * m.value + nesterov.complement,
            h["eps"].value,
            *(x.value for x in h["ns_coefficients"]),
        )

    def accumulate(self, c: Coefficients, grad: Array, param: Array, moments: Moments) -> Moments:
        return (c.momentum * moments[0] + c.one_minus_momentum * grad,)

    def sides(self, variant: Variant, ndim: int) -> list[tuple[int, ...]]:
        """The axes of a parameter's inputs, and those of its outputs. Any others make a stack."""
        return [tuple(axis % ndim for axis in side) for side in _sides(variant)]

    def matrix(self, c: Coefficients, grad: Array, moments: Moments) -> Array:
        """Given the new moments, returns the input of `orthogonalize`, element by element."""
        return _rounded(c.from_grad * grad + c.from_buffer * moments[0])

    def orthogonalize(self, variant: Variant, c: Coefficients, x: Array) -> Array:
        """The Newton-Schulz iteration. It rounds to bfloat16 exactly where PyTorch does.

        `x` has the shape (matrices, outputs, inputs), and each of `c` the shape (matrices, 1, 1).
        """
        tall = x.shape[1] > x.shape[2]
        x = x.mT if tall else x
        norm = _rounded(_frobenius_norm(_wide(x)))
        x = _rounded(_wide(x) / _wide(_rounded(jnp.maximum(_wide(norm), _wide(c.eps)))))
        for _ in range(variant.ns_steps):
            gram = _rounded(_product(x, x.mT))
            polynomial = _rounded(_wide(c.b) * _wide(gram) + _wide(c.c) * _product(gram, gram))
            x = _rounded(_wide(c.a) * _wide(x) + _product(polynomial, x))
        return x.mT if tall else x

    def scale(self, variant: Variant, inputs: int, outputs: int) -> float:
        if variant.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(inputs, outputs))
        return math.sqrt(max(1, outputs / max(1, inputs)))

    def descend(
        self, c: Coefficients, grad: Array, param: Array, moments: Moments
    ) -> tuple[Array, Array]:
        return param - c.shrinkage * finite(param), c.lr * grad


def _sides(variant: Variant) -> list[tuple[int, ...]]:
    return [side if isinstance(side, tuple) else (side,) for side in variant.axes or _FLAX_KERNEL]


def _frobenius_norm(x: Array) -> Array:
    """XLA flushes the squares of tiny elements to 0, so the same pass also sums them scaled up."""
    plain, scaled = (jnp.sum(y**2, (1, 2), keepdims=True) for y in (x, x.clip(-1, 1) * 2.0**80))
    is_tiny = plain < 2.0**-80
    return sqrt(jnp.where(is_tiny, scaled, plain)) * jnp.where(is_tiny, 2.0**-80, 1)


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=jnp.float32)


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)


def _rounded(x: Array) -> Array:
    # XLA may skip a pair of casts, but not `reduce_precision`.
    return lax.reduce_precision(x, 8, 7).astype(jnp.bfloat16)
