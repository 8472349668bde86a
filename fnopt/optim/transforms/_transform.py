"""The optax transformations that users hold, each a shell around an `Optimizer`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import optax
from jax import Array

from fnopt._common.errors import warn
from fnopt._common.names import PyTree, flatten
from fnopt.optim.rules import Values
from fnopt.optim.state_dict import Names, StateDict, read
from fnopt.optim.step import Metrics, Options
from fnopt.optim.transforms._chain import Chained
from fnopt.optim.transforms._optax import Optax, is_transformation
from fnopt.optim.transforms._optimizer import Optimizer, take_step
from fnopt.optim.transforms._partition import Partition
from fnopt.optim.transforms._rule import RuleOptimizer

S = TypeVar("S")


# `init` and `update` are the two fields of optax's NamedTuple. As dataclasses, they
# make transforms with equal settings equal, so that jit does not compile them twice.
@dataclass(frozen=True)
class _Init:
    optimizer: Optimizer

    def __call__(self, params: PyTree) -> PyTree:
        return self.optimizer.init(params)

    def __reduce__(self) -> tuple:
        return getattr, (transformation_of(self.optimizer), "init")


@dataclass(frozen=True)
class _Update:
    optimizer: Optimizer

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **options: Any
    ) -> PyTree:
        call = "update(grads, state, params)"
        self.optimizer.check_state(state, call)
        if params is None:
            raise ValueError(f"The optimizer needs the parameters: call {call}.")
        stepper = self.optimizer.stepper(options.pop("hyperparams", None))
        return take_step(stepper, updates, params, state, Options.for_update(options))

    def __reduce__(self) -> tuple:
        return getattr, (transformation_of(self.optimizer), "update")


def step(
    tx: optax.GradientTransformation,
    grads: PyTree,
    params: PyTree,
    state: PyTree,
    /,
    **options: Any,
) -> PyTree:
    """`Transform.step` for any transformation."""
    optimizer = optimizer_of(tx)
    optimizer.check_state(state, "step(grads, params, state)")
    stepper = optimizer.stepper(options.pop("hyperparams", None))
    return take_step(stepper, grads, params, state, Options.of(options, optimizer.takes_extras))


class _Shell(optax.GradientTransformationExtraArgs, Generic[S]):
    __slots__ = ()

    if TYPE_CHECKING:

        def init(self, params: PyTree) -> S: ...
        def update(
            self, updates: PyTree, state: S, params: PyTree = None, **options: Any
        ) -> tuple[PyTree, S]: ...

    def __repr__(self) -> str:
        def spelled(value: object) -> str:
            if isinstance(value, dict):
                return f"{{{', '.join(f'{key!r}: {spelled(tx)}' for key, tx in value.items())}}}"
            foreign = is_transformation(value) and not isinstance(value, _Shell)
            return "<optax transformation>" if foreign else repr(value)

        call = _call_of(optimizer_of(self))
        keywords = (f"{key}={spelled(value)}" for key, value in call.keywords.items())
        return f"{call.func.__name__}({', '.join([*map(spelled, call.args), *keywords])})"

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in optimizer_of(self).tables())

    def __reduce__(self) -> tuple:
        return _call_of(optimizer_of(self)), ()


class Transform(_Shell[S]):
    """An optax transformation that can also step in one pass, and has state dicts.

    `step`, `step_param` and `update` take these keywords, which may be traced:

    - `active`: Booleans, as a tree or by name. `False` skips a parameter as a `None`
      gradient does. A parameter that is not mentioned is active.
    - `hyperparams`: Replaces defaults for this call, as in `{"lr": 0.1}`. A group's
      own value still wins.
    - `grad_scale`: Divides the gradients, before any clipping.
    - `found_inf`: If it is true, nothing changes, not even the counts. `"auto"`, which
      is static, skips the step if the gradients' norm is not finite.

    With the static `metrics=True`, `step` and `step_param` return `Metrics` as a third result.
    """

    __slots__ = ()

    @overload
    def step(
        self, grads: PyTree, params: PyTree, state: S, *, metrics: Literal[True], **options: Any
    ) -> tuple[PyTree, S, Metrics]: ...
    @overload
    def step(self, grads: PyTree, params: PyTree, state: S, **options: Any) -> tuple[PyTree, S]: ...
    def step(self, grads: PyTree, params: PyTree, state: S, **options: Any) -> tuple:
        """Returns the new `params` and `state`, in one pass over memory.

        Donate both to work in place, and return them in this order: JAX pairs donated
        buffers with results by position. A gradient of `None` skips its parameter.
        """
        return step(self, grads, params, state, **options)

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: S, **options: Any
    ) -> tuple:
        """Steps one parameter, and returns it with the new state.

        It leaves `state.count` alone, and reads schedules at the parameter's own count.
        """
        optimizer, hyperparams = optimizer_of(self), options.pop("hyperparams", None)
        optimizer.check_state(state, "step_param(name, grad, param, state)")
        return optimizer.step_param(name, grad, param, state, hyperparams, Options.of(options))

    def state_dict(self, state: S, params: PyTree = None) -> StateDict:
        """Returns `{"state": ..., "param_groups": ...}` as PyTorch has it, keyed by name.

        It holds the state's own arrays, so donating `state` invalidates them. Pass
        `params` if a group's predicate looks at dtypes, which moments need not share,
        and for a partition with an optax member.
        """
        optimizer_of(self).check_state(state, "state_dict(state)")
        return optimizer_of(self).dump(state, params)

    def load_state_dict(self, saved: Values, params: PyTree, *, names: Names = None) -> S:
        """Returns the state that a state dict describes, in new buffers placed like `params`.

        A transform cannot change its settings, so this warns where a saved constant
        differs. `fnopt.from_state_dict` adopts them.

        Args:
            saved: A state dict of fnopt or of PyTorch.
            params: The parameters that it belongs to.
            names: The parameter's name for each saved key: a mapping, or a list in
                the order of the saved groups. Integer keys need this or `param_names`.
        """
        parsed = read(saved, leaves := flatten(params), names)
        state = optimizer_of(self).restore(parsed, params)
        if changes := optimizer_of(self).changed_settings(parsed, leaves):
            warn(
                f"The optimizer keeps its own settings: {'; '.join(changes)}. "
                "fnopt.from_state_dict adopts the saved ones."
            )
        return state


class Chain(_Shell[tuple]):
    """What `fnopt.chain` returns. Its state is that of `optax.chain`."""

    __slots__ = ()

    def step(self, grads: PyTree, params: PyTree, state: tuple, **options: Any) -> PyTree:
        """Does what `Transform.step` does, through all the members."""
        return step(self, grads, params, state, **options)


def optimizer_of(tx: optax.GradientTransformation) -> Optimizer:
    if isinstance(tx, _Shell):
        return tx[1].optimizer
    if not is_transformation(tx):
        hint = " If it is a factory, call it." if callable(tx) else ""
        raise TypeError(
            f"An optax transformation has `init` and `update`, but {tx!r} has not.{hint}"
        )
    return Optax(tx)


def transformation_of(optimizer: Optimizer) -> optax.GradientTransformation:
    if isinstance(optimizer, Optax):
        return optimizer.source
    shell = Chain if isinstance(optimizer, Chained) else Transform
    return shell(_Init(optimizer), _Update(optimizer))


def public(name: str) -> Callable[..., Transform]:
    """One of fnopt's functions. Their modules import this one, so it is looked up late."""
    return getattr(importlib.import_module("fnopt.optim"), name)


def _call_of(optimizer: Optimizer) -> partial:
    """The call of a public function that makes this optimizer."""
    match optimizer:
        case RuleOptimizer(settings):
            return partial(public(settings.rule.name), **settings.arguments())
        case Chained(before, core, after):
            return partial(public("chain"), *before, transformation_of(core), *after)
        case Partition(keys, members, max_grad_norm):
            txs = list(map(transformation_of, members))
            keywords = {
                "rest": txs[-1] if txs[len(keys) :] else None,
                "max_grad_norm": max_grad_norm,
            }
            by_key = {k[0] if len(k) == 1 else k: tx for k, tx in zip(keys, txs, strict=False)}
            return partial(
                public("partition"), by_key, **{k: x for k, x in keywords.items() if x is not None}
            )
    raise TypeError(f"No function of fnopt makes a {type(optimizer).__name__}.")
