"""`optax.chain` that keeps the one-pass step of its last member."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnopt._common.names import PyTree
from fnopt.optim.rules import compute_dtype
from fnopt.optim.step import OPTIONS, scalar
from fnopt.optim.transforms._transform import Transform


@dataclass(frozen=True)
class _Init:
    members: tuple[optax.GradientTransformation, ...]

    def __call__(self, params: PyTree) -> PyTree:
        return optax.chain(*self.members).init(params)


@dataclass(frozen=True)
class _Update:
    members: tuple[optax.GradientTransformation, ...]

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **options: Any
    ) -> PyTree:
        *front, last = self.members
        _check_state(state, self.members, "update(grads, state, params)")
        grads, front_state, options = _run_front(front, updates, state[:-1], params, options)
        updates, last_state = last.update(grads, state[-1], params, **options)
        return updates, (*front_state, last_state)


def _check_state(state: PyTree, members: Sequence[optax.GradientTransformation], call: str) -> None:
    if type(state) is not tuple or len(state) != len(members):
        raise TypeError(
            f"The state must be the tuple of {len(members)} that `init` returns, but it is a "
            f"{type(state).__name__}. Mind the order of the arguments: {call}."
        )


def _run_front(
    front: Sequence[optax.GradientTransformation],
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    options: dict,
) -> tuple[PyTree, PyTree, dict]:
    """Returns what the members before the last make of the gradients, and the options left.

    They know nothing of loss scaling: they would clip scaled gradients, and remember an overflow.
    """
    if not front:
        return grads, (), options
    options = dict(options)
    if (scale := options.pop("grad_scale", None)) is not None:
        scale = scalar("grad_scale", scale)
        grads = jax.tree.map(lambda grad: _unscaled(grad, scale), grads)
    grads, new_state = optax.chain(*front).update(grads, state, params, **options)
    if (found_inf := options.get("found_inf")) is not None:
        new_state = optax.tree.where(scalar("found_inf", found_inf) == 0, new_state, state)
    return grads, new_state, options


def _unscaled(grad: jax.Array, scale: jax.Array) -> PyTree:
    if not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
        return grad
    dtype = compute_dtype(jnp.result_type(grad))  # In float16 the quotient would underflow.
    return jnp.astype(grad, dtype) / scale.astype(dtype)


class Chain(optax.GradientTransformationExtraArgs):
    """What `fnopt.chain` returns. Its state is that of `optax.chain`."""

    __slots__ = ()

    def step(
        self, grads: PyTree, params: PyTree, state: PyTree, **options: Any
    ) -> tuple[PyTree, PyTree]:
        """Transforms the gradients, and gives them to the `step` of the last member."""
        *front, last = self.update.members
        _check_state(state, self.update.members, "step(grads, params, state)")
        grads, front_state, options = _run_front(front, grads, state[:-1], params, options)
        if any(isinstance(member, optax.GradientTransformationExtraArgs) for member in front):
            # The other keywords may have been meant for that member.
            options = {key: value for key, value in options.items() if key in OPTIONS}
        params, last_state = last.step(grads, params, state[-1], **options)
        return params, (*front_state, last_state)

    def __reduce__(self) -> tuple:
        return chain, self.update.members

    def __repr__(self) -> str:
        *front, last = self.update.members
        return f"chain({'<optax transformation>, ' * len(front)}{last!r})"

    def _repr_html_(self) -> str:
        *front, last = self.update.members
        return f"<p>A chain of {len(front) + 1}, which ends in:</p>{last._repr_html_()}"


def chain(*transforms: optax.GradientTransformation) -> Chain:
    """Like `optax.chain`, for a chain that ends in an fnopt optimizer. The result has `step`.

    `grad_scale` and `found_inf` hold for the whole chain: the first member gets unscaled
    gradients, and an overflow changes no member's state.

    Example:
        >>> import fnopt, optax
        >>> tx = chain(optax.clip(1.0), fnopt.adamw(0.1, weight_decay=0))
        >>> params, state = tx.step({"w": 5.0}, {"w": 1.0}, tx.init({"w": 1.0}))
        >>> round(float(state[-1].exp_avg["w"]), 4)
        0.1
    """
    if not transforms or not isinstance(transforms[-1], Transform | Chain):
        raise TypeError(
            "fnopt.chain must end in fnopt.adamw or fnopt.adamax, whose step writes the "
            "parameters. To transform the updates after that, use optax.chain."
        )
    return Chain(_Init(transforms), _Update(transforms))


def require_step(tx: object, user: str) -> None:
    """Raises unless `tx` has the one-pass step."""
    if not isinstance(tx, Transform | Chain):
        raise TypeError(
            f"{user} needs a tx that has `step`: fnopt.adamw, fnopt.adamax or fnopt.chain. "
            "With any other optax transformation, use Flax's own class."
        )
