"""Makes optimizer states, checks them against their parameters, and views them by name."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnopt._common.names import PyTree, flatten, map_named, name_difference
from fnopt.optim._groups import assign
from fnopt.optim._leaf import compute_dtype
from fnopt.optim._rule import Moments, Rule
from fnopt.optim._settings import Layout


class Progress(NamedTuple):
    """A state by name. Each key of `moments` lists the parameters that share its buffers."""

    count: Array  # type: ignore[assignment]
    steps: Array
    moments: dict[tuple[str, ...], Moments]


def init(layout: Layout, params: PyTree) -> Any:
    """Returns the state at step 0, placed as the parameters are."""
    group_of = trained(layout, flatten(params))

    def zeros(field: str) -> PyTree:
        def moment(name: str, param: Any) -> Array | None:
            if name in group_of and field in moment_names(layout, group_of[name]):
                return zeros_beside(param, moment_dtype(layout, name, param))
            return None

        return map_named(moment, params)

    used = layout.rule.moment_names(amsgrad=any(layout.amsgrad))
    fields = layout.rule.state_type._fields[2:]
    return layout.rule.state_type(
        counter(params, ()),
        # Orbax refuses an empty array.
        counter(params, (max(1, len(group_of)),)),
        *(zeros(field) if field in used else None for field in fields),
    )


def zeros_beside(param: Any, dtype: jnp.dtype) -> Array:
    """Zeros in the shape and the place of `param`, which need not be committed to it."""
    with _default_device_of(param):
        return jnp.zeros_like(param, dtype)


def _default_device_of(leaf: Any) -> contextlib.AbstractContextManager[None]:
    if isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.committed:
        return jax.default_device(*leaf.devices())
    return contextlib.nullcontext()


def counter(params: PyTree, shape: tuple[int, ...]) -> Array:
    """Zeros, replicated where `params` are. Anywhere else, the second step would trace again."""
    for leaf in (leaves := jax.tree.leaves(params)):
        if isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            sharding = leaf.sharding
            if isinstance(sharding, jax.NamedSharding):
                sharding = jax.NamedSharding(sharding.mesh, jax.P())
            return jnp.zeros(shape, jnp.int32, device=sharding)
    with _default_device_of(leaves[0] if leaves else None):
        return jnp.zeros(shape, jnp.int32)


def trained(layout: Layout, params: Mapping[str, Any]) -> dict[str, int]:
    """Returns the group of each parameter that is not frozen, having checked that it can train."""
    group_of = assign(layout.groups, params, whole=True)
    dtypes = {moment_dtype(layout, name, params[name]) for name in group_of}
    dtypes |= {jnp.result_type(params[name]) for name in group_of}
    if layout.stochastic and group_of and jnp.dtype(jnp.bfloat16) not in dtypes:
        raise ValueError(
            "rounding='stochastic' has nothing to round: no trained parameter is bfloat16, "
            "and neither is state_dtype."
        )
    return group_of


def moment_names(layout: Layout, group: int) -> tuple[str, ...]:
    return layout.rule.moment_names(amsgrad=layout.amsgrad[group])


def dtype_of(name: str, leaf: Any) -> jnp.dtype:
    """The dtype that JAX gives a leaf. Raises if it is no array or number."""
    known = isinstance(leaf, Array | jax.ShapeDtypeStruct | int | float | complex)
    if not known and not isinstance(getattr(leaf, "dtype", None), np.dtype):
        raise TypeError(
            f"{name!r} is a {type(leaf).__name__}, not a JAX or NumPy array. Convert it, filter "
            "it out (with Equinox, eqx.filter(model, eqx.is_array)), or register its class as a "
            "pytree (see jax.tree_util.register_dataclass)."
        )
    return jnp.result_type(leaf)


def moment_dtype(layout: Layout, name: str, param: Any) -> jnp.dtype:
    """The dtype of a parameter's moments. Raises if these settings cannot train it."""
    dtype = dtype_of(name, param)
    if dtype.name not in ("bfloat16", "float16", "float32", "float64", "complex64", "complex128"):
        raise ValueError(
            f"Parameter {name!r} has dtype {dtype}, but only real or complex floats of 16 bits "
            f"or more can be trained. Leave it out, or add Group({name!r}, frozen=True)."
        )
    if layout.stochastic and dtype == jnp.float16:
        raise ValueError(f"rounding='stochastic' rounds to bfloat16, but {name!r} is float16.")
    if layout.state_dtype is None:
        return compute_dtype(dtype)
    if compute_dtype(dtype) != jnp.float32:
        raise ValueError(
            f"state_dtype={layout.state_dtype!r} is for real parameters of 16 or 32 bits, "
            f"but {name!r} is {dtype}."
        )
    return jnp.dtype(layout.state_dtype)


def check_type(rule: Rule, state: Any, call: str) -> None:
    """Raises unless `state` is this rule's. `call` shows the right order of arguments."""
    if not isinstance(state, rule.state_type):
        raise TypeError(
            f"The state must be the {rule.state_type.__name__} that `init` returns, but it is a "
            f"{type(state).__name__}. Mind the order of the arguments: {call}."
        )


def moments_by_name(state: Any) -> dict[str, dict[str, Array]]:
    """Returns each parameter's moments by field, in the order of `state.steps`."""
    fields = {field: flatten(getattr(state, field)) for field in state._fields[2:]}
    names = sorted(fields["exp_avg"])
    if jnp.shape(state.steps) != (max(1, len(names)),):
        raise ValueError(
            f"The state has moments for {len(names)} parameters, but its `steps` has shape "
            f"{jnp.shape(state.steps)}."
        )
    return {name: {f: flat[name] for f, flat in fields.items() if name in flat} for name in names}


def to_progress(
    layout: Layout, state: Any, group_of: Mapping[str, int], params: Mapping[str, Array]
) -> Progress:
    """Returns `state` by name, having checked that `init` could have made it."""
    found = moments_by_name(state)
    if difference := name_difference(expected=group_of, found=found):
        raise ValueError(f"The state was made for other parameters or groups: {difference}.")
    moments = {
        (name,): checked_moments(layout, group, name, params[name], found[name])
        for name, group in group_of.items()
    }
    return Progress(state.count, state.steps, moments)  # type: ignore[arg-type]


def checked_moments(
    layout: Layout, group: int, name: str, param: Any, found: Mapping[str, Array]
) -> Moments:
    """Returns one parameter's moments in order, if they are those that it should have."""
    expected = jnp.shape(param), moment_dtype(layout, name, param)
    if difference := name_difference(expected=moment_names(layout, group), found=found):
        raise ValueError(f"The state of {name!r} was made with another amsgrad: {difference}.")
    for field, moment in found.items():
        if (moment.shape, moment.dtype) != expected:
            raise ValueError(
                f"{field} of {name!r} is {moment.dtype}{list(moment.shape)}, but this parameter "
                f"and state_dtype call for {expected[1]}{list(expected[0])}. "
                "To convert a state, pass it through state_dict and load_state_dict."
            )
    return tuple(found.values())


def from_progress(progress: Progress, like: Any) -> Any:
    """Returns `like` with the counters of `progress`, and those moments that it has."""

    def field(k: int, tree: PyTree) -> PyTree:
        moments = progress.moments
        return map_named(lambda name, old: moments[name,][k] if (name,) in moments else old, tree)

    return type(like)(progress.count, progress.steps, *(field(*kv) for kv in enumerate(like[2:])))
