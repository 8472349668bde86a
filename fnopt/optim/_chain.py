"""`optax.chain` that keeps the one-pass step of its last member."""

from dataclasses import dataclass
from typing import Any

import optax

from fnopt.optim._advance import OPTIONS
from fnopt.optim._transform import Transform
from fnopt.tree._names import PyTree


@dataclass(frozen=True)
class _Init:
    members: tuple[Any, ...]

    def __call__(self, params: PyTree) -> Any:
        return optax.chain(*self.members).init(params)


@dataclass(frozen=True)
class _Update:
    members: tuple[Any, ...]

    def __call__(self, updates: PyTree, state: Any, params: PyTree = None, **options: Any) -> Any:
        return optax.chain(*self.members).update(updates, state, params, **options)


class Chain(optax.GradientTransformationExtraArgs):
    """What `fnopt.chain` returns. Its state is that of `optax.chain`."""

    __slots__ = ()

    def step(self, grads: PyTree, params: PyTree, state: Any, **options: Any) -> tuple[PyTree, Any]:
        """Transforms the gradients, and gives them to the `step` of the last member."""
        *front, last = self.update.members
        if type(state) is not tuple or len(state) != len(front) + 1:
            raise TypeError(
                "The state must be the tuple that `init` returns, but it is a "
                f"{type(state).__name__}. "
                "Mind the order of the arguments: step(grads, params, state)."
            )
        front_state: Any = ()
        if front:
            grads, front_state = optax.chain(*front).update(grads, state[:-1], params, **options)
        if any(isinstance(member, optax.GradientTransformationExtraArgs) for member in front):
            # The other keywords may have been meant for that member.
            options = {key: value for key, value in options.items() if key in OPTIONS}
        params, last_state = last.step(grads, params, state[-1], **options)
        return params, (*front_state, last_state)

    def __repr__(self) -> str:
        *front, last = self.update.members
        return f"chain({'<optax transformation>, ' * len(front)}{last!r})"

    def _repr_html_(self) -> str:
        *front, last = self.update.members
        return f"<p>A chain of {len(front) + 1}, which ends in:</p>{last._repr_html_()}"


def chain(*transforms: optax.GradientTransformation) -> Chain:
    """Like `optax.chain`, for a chain that ends in an fnopt optimizer. The result has `step`.

    Example:
        >>> import fnopt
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


def require_step(tx: Any, user: str) -> None:
    """Raises unless `tx` has the one-pass step."""
    if not isinstance(tx, Transform | Chain):
        raise TypeError(
            f"{user} needs a tx that has `step`: fnopt.adamw, fnopt.adamax or fnopt.chain. "
            "With any other optax transformation, use Flax's own class."
        )
