"""The optax transformations that users hold, each a shell around an `Optimizer`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import jax.numpy as jnp
import optax
from jax import Array

import fnopt
from fnopt._common.names import Pattern, PyTree, flatten, map_named
from fnopt.optim import _resume
from fnopt.optim._combined import Chained, Partition
from fnopt.optim._inputs import StepOptions
from fnopt.optim._optax import Optax, is_transformation
from fnopt.optim._optimizer import Metrics, Optimizer
from fnopt.optim._rule_optimizer import RuleOptimizer
from fnopt.optim.groups import Group
from fnopt.optim.hyperparameters import Scalar, Values, optional_number
from fnopt.optim.state_dict import Names, StateDict, read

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
        self.optimizer.check_state(state, call := "update(grads, state, params)")
        parsed = StepOptions.parse(options, takes_extras=True)  # optax.chain sends every keyword.
        if params is None:
            raise ValueError(f"The optimizer needs the parameters: call {call}.")
        if parsed.metrics:
            raise TypeError("update cannot return metrics. Call step.")
        return self.optimizer.step(updates, params, state, replace(parsed, as_updates=True))

    def __reduce__(self) -> tuple:
        return getattr, (transformation_of(self.optimizer), "update")


def step(
    optimizer: Optimizer, grads: PyTree, params: PyTree, state: PyTree, options: Values
) -> tuple:
    """`Transform.step` for any optimizer."""
    optimizer.check_state(state, "step(grads, params, state)")
    parsed = StepOptions.parse(options, optimizer.takes_extras())
    return optimizer.step(grads, params, state, parsed)


def step_param(
    optimizer: Optimizer, name: str, grad: PyTree, param: PyTree, state: PyTree, options: Values
) -> tuple:
    """`Transform.step_param` for any optimizer. `grad` and `param` may be in Flax's boxes."""

    def unboxed(x: PyTree) -> Any:
        if (leaves := flatten({name: x})).keys() - {name}:
            raise TypeError(f"step_param takes one array for {name!r}, not a {type(x).__name__}.")
        return leaves.get(name)

    optimizer.check_state(state, "step_param(name, grad, param, state)")
    parsed = StepOptions.parse(options)
    if results := optimizer.step_param(name, unboxed(grad), unboxed(param), state, parsed):
        return map_named(lambda *_: results[0], param), *results[1:]
    if parsed.metrics:
        return param, state, Metrics(jnp.zeros(()), jnp.zeros(0), parsed.skipped())
    return param, state


class _Shell(optax.GradientTransformationExtraArgs, Generic[S]):
    """optax's pair of `init` and `update`, shown and pickled as a call. `S` is the state's type."""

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
    - `axis_name`: Static. Inside `shard_map(check_vma=False)`, the mesh axes that split every
      parameter, or the parameters' `in_specs`. `()` treats each shard as a whole parameter.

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
        return step(optimizer_of(self), grads, params, state, options)

    def step_param(
        self, name: str, grad: Array | None, param: Array, state: S, **options: Any
    ) -> tuple:
        """Steps one parameter, and returns it with the new state.

        It leaves `state.count` alone, and reads schedules at the parameter's own count.
        """
        return step_param(optimizer_of(self), name, grad, param, state, options)

    def state_dict(self, state: S, params: PyTree = None) -> StateDict:
        """Returns `{"state": ..., "param_groups": ...}` as PyTorch has it, keyed by name.

        It holds the state's own arrays, so donating `state` invalidates them. It asks
        for `params` if a group's predicate looks at dtypes, and if a member is optax's.
        """
        optimizer_of(self).check_state(state, "state_dict(state)")
        return optimizer_of(self).dump(state, params)

    def load_state_dict(
        self, saved: Values, params: PyTree, *, names: Names = None, strict: bool = True
    ) -> S:
        """Returns the state that a state dict describes, in new buffers placed like `params`.

        A transform cannot change its settings, so this warns where a saved constant
        differs. `fnopt.from_state_dict` adopts them.

        Args:
            saved: A state dict of fnopt or of PyTorch.
            params: The parameters that it belongs to.
            names: The parameter's name for each saved key: a mapping, or a list in
                the order of the saved groups. Integer keys need this or `param_names`.
            strict: If false, drop the saved state of parameters that are frozen here.
        """
        return _resume.load(optimizer_of(self), read(saved, flatten(params), names), params, strict)


class Chain(_Shell[tuple]):
    """What `fnopt.chain` returns. Its state is that of `optax.chain`."""

    __slots__ = ()

    def step(self, grads: PyTree, params: PyTree, state: tuple, **options: Any) -> PyTree:
        """Does what `Transform.step` does, through all the members."""
        return step(optimizer_of(self), grads, params, state, options)


def chain(*transforms: optax.GradientTransformation) -> Chain:
    """Like `optax.chain`, with `step`. If it ends in an fnopt optimizer, that steps in one pass.

    `grad_scale` and `found_inf` hold for the whole chain: the first member gets unscaled
    gradients, and an overflow changes no member's state.

    Example:
        >>> import fnopt, optax
        >>> tx = chain(optax.clip(1.0), fnopt.adamw(0.1, weight_decay=0))
        >>> params, state = tx.step({"w": 5.0}, {"w": 1.0}, tx.init({"w": 1.0}))
        >>> round(float(state[-1].exp_avg["w"]), 4)
        0.1
    """
    if not (members := list(map(optimizer_of, transforms))):
        raise TypeError("chain needs at least one transformation.")
    ours = [i for i, member in enumerate(members) if not isinstance(member, Optax)]
    at = max(ours, default=len(members) - 1)
    return transformation_of(Chained(transforms[:at], members[at], transforms[at + 1 :]))


def partition(
    transforms: Mapping[Pattern | tuple[Pattern, ...], optax.GradientTransformation],
    *,
    rest: optax.GradientTransformation | None = None,
    max_grad_norm: Scalar | None = None,
) -> Transform[tuple]:
    """Gives each parameter to one of several optimizers. The state is a tuple of theirs.

    Args:
        transforms: For a pattern or a tuple of them, an optimizer of fnopt or optax. A
            parameter that two keys match is an error.
        rest: The last member, for the parameters that no key matches. Without it, those
            are an error.
        max_grad_norm: Clip by one norm over the gradients of all members.

    Example:
        >>> import fnopt
        >>> tx = partition({"w": fnopt.sgd(1.0)}, rest=fnopt.sgd(2.0), max_grad_norm=1.0)
        >>> params = {"w": 1.0, "b": 2.0}
        >>> params, state = tx.step({"w": 3.0, "b": 4.0}, params, tx.init(params))
        >>> {name: round(float(value), 4) for name, value in params.items()}
        {'b': 0.4, 'w': 0.4}
    """
    if not isinstance(transforms, Mapping) or not (transforms or rest):
        raise TypeError(f"partition takes a dict from patterns to optimizers, not {transforms!r}.")
    keys = tuple(key if isinstance(key, tuple) else (key,) for key in transforms)
    for key in keys:
        if not key or not all(isinstance(pattern, str) or callable(pattern) for pattern in key):
            raise TypeError(f"A key of partition is a pattern or a tuple of them, not {key!r}.")
    members = tuple(map(optimizer_of, [*transforms.values(), *([] if rest is None else [rest])]))
    if any(isinstance(member, Partition) for member in members):
        raise TypeError("A member cannot be a partition itself. List its members in this one.")
    norm = optional_number("max_grad_norm", max_grad_norm)
    return transformation_of(Partition(tuple(Group(*key) for key in keys), members, norm))


def from_state_dict(
    saved: Values | list[Values],
    params: PyTree,
    *,
    names: Names | list[Names] = None,
    count: int | list[int | None] | None = None,
    strict: bool = True,
    **overrides: Any,
) -> tuple[Transform, PyTree]:
    """Returns the optimizer that wrote a state dict, and its state.

    The algorithm, groups, hyperparameters, moments and counts are the saved ones. A
    parameter that no saved group lists is frozen, as it was in PyTorch.

    It refuses where the run would not go on as it was saved: a schedule that is missing or gives
    another rate, a saved setting that `groups=` changes, or a tied weight under two names.

    Args:
        saved: A state dict of fnopt or of PyTorch. A list of them gives a `partition`.
        params: The parameters that it belongs to.
        names: The parameter's name for each saved key: a mapping, or a list in the
            order of the saved groups. Integer keys need this or `param_names`.
            For a list of state dicts, it is a list of these.
        count: The number of steps taken, at which schedules go on. PyTorch saves none
            for SGD and Muon.
        strict: If false, accept those differences.
        **overrides: Arguments of the rule's function, which replace the saved value
            in every group. A state dict has only a schedule's current value, so
            pass `lr=schedule` to continue one. `groups=` replaces the saved groups,
            and the first of those then supplies the defaults. With several members,
            each override but `max_grad_norm` is a list with one value or `None` for each.

    Example:
        >>> import fnopt, jax.numpy as jnp
        >>> params = {"w": jnp.ones(2)}
        >>> tx = fnopt.adamax(0.5)
        >>> from_state_dict(tx.state_dict(tx.init(params)), params, eps=1e-6)[0]
        adamax(lr=0.5, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, maximize=False)
    """
    optimizer, state = _resume.rebuild(saved, params, names, count, overrides, strict)
    return transformation_of(optimizer), state


def optimizer_of(tx: optax.GradientTransformation) -> Optimizer:
    """The inside of one of fnopt's transformations, or a wrapper around any other."""
    if isinstance(tx, _Shell):
        return tx[1].optimizer
    if not is_transformation(tx):
        hint = " If it is a factory, call it." if callable(tx) else ""
        raise TypeError(
            f"An optax transformation has `init` and `update`, but {tx!r} has not.{hint}"
        )
    return Optax(tx)


def transformation_of(optimizer: Optimizer) -> optax.GradientTransformation:
    """The inverse of `optimizer_of`."""
    if isinstance(optimizer, Optax):
        return optimizer.source
    shell = Chain if isinstance(optimizer, Chained) else Transform
    return shell(_Init(optimizer), _Update(optimizer))


def _call_of(optimizer: Optimizer) -> partial:
    """The call of a public function that makes this optimizer: its `repr` and its pickle."""
    match optimizer:
        case RuleOptimizer(rule):
            return partial(getattr(fnopt, rule.name), **optimizer.arguments())
        case Chained(before, core, after):
            return partial(chain, *before, transformation_of(core), *after)
        case Partition(keys, members, max_grad_norm):
            txs = list(map(transformation_of, members))
            patterns = (key.patterns if key.patterns[1:] else key.patterns[0] for key in keys)
            rest = {"rest": txs[-1]} if len(txs) > len(keys) else {}
            norm = {} if max_grad_norm is None else {"max_grad_norm": max_grad_norm}
            return partial(partition, dict(zip(patterns, txs, strict=False)), **rest, **norm)
    raise TypeError(f"No function of fnopt makes a {type(optimizer).__name__}.")
