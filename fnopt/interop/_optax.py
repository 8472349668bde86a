"""Converts between the states of optax's Adam family and fnopt's."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnopt._common.names import PyTree, flatten, index, listing, map_named, name_difference
from fnopt._common.optimizer_state import is_optax_adam, optax_parts
from fnopt._common.transfers import to_device_like, to_host
from fnopt.optim import AdamaxState, AdamState, AdamWState
from fnopt.optim.encoding import compute_dtype, values_of
from fnopt.optim.state import on_device_of, zero_counts


def from_optax(
    opt_state: optax.OptState, params: PyTree, *, algorithm: Literal["adam", "adamw", "adamax"]
) -> AdamState | AdamWState | AdamaxState:
    """Returns the state with which fnopt continues `optax.adam`, `adamw` or `adamax`.

    A state holds no hyperparameters, so give fnopt the same ones, and mind that the
    defaults differ. A parameter that optax masks has no moments: freeze it.

    Args:
        opt_state: Optax's state. It may be within a chain, `inject_hyperparams` or a
            `partition`, as long as the rest keeps no more than a count.
        params: The parameters that it belongs to.
        algorithm: The optax function that made the state. The result is for fnopt's function
            of the same name. The state does not show it: LAMB, RAdam and others have the same
            type of state, and fnopt cannot continue those.

    Raises:
        ValueError: If part of the state has no exact counterpart.

    Example:
        >>> params = {"w": jnp.ones(2)}
        >>> from_optax(optax.adamw(1e-3).init(params), params, algorithm="adamw").exp_avg
        {'w': Array([0., 0.], dtype=float32)}
    """
    if algorithm not in ("adam", "adamw", "adamax"):
        raise ValueError(f"fnopt continues only 'adam', 'adamw' and 'adamax', not {algorithm!r}.")
    adams, counts = _adams_and_counts(opt_state)
    leaves = flatten(params)
    owner = {name: adam for adam in adams for name in flatten(adam.mu)}
    if unknown := owner.keys() - leaves.keys():
        raise ValueError(f"The state has moments for {listing(unknown)}, which `params` lacks.")
    positions = {int(count) for count in counts.values()} or {max(int(a.count) for a in adams)}
    if len(positions) > 1:
        raise ValueError(f"The counts {listing(counts)} differ, and fnopt has one for schedules.")

    def moments(trees: list[PyTree]) -> PyTree:
        saved = {name: value for tree in trees for name, value in flatten(tree).items()}

        def moment(name: str, param: jax.Array) -> jax.Array | None:
            if name not in saved:
                return None
            with on_device_of(param):
                like = jnp.zeros_like(param, compute_dtype(param.dtype))
            return _exact_copy(name, saved[name], like)

        return map_named(moment, params)

    step_counts = np.array([int(owner[name].count) for name in sorted(owner)] or [0], np.int32)
    count, steps = (
        _exact_copy("count", value, zero_counts(params, value.shape))
        for value in (np.int32(positions.pop()), step_counts)
    )
    first, second = moments([adam.mu for adam in adams]), moments([adam.nu for adam in adams])
    if algorithm == "adamax":
        return AdamaxState(count, steps, first, second)
    return (AdamState if algorithm == "adam" else AdamWState)(count, steps, first, second, None)


def to_optax(state: AdamWState | AdamState | AdamaxState, like: optax.OptState) -> optax.OptState:
    """Returns `like` with the moments and counts of `state`.

    Args:
        state: The state of `fnopt.adamw`, `adam` or `adamax`.
        like: What `init` returns for the optax optimizer with the same algorithm.

    Raises:
        ValueError: If optax cannot hold the state exactly: AMSGrad, complex parameters,
            parameters at different steps, or moments that its dtypes would round.
    """
    if not isinstance(state, AdamWState | AdamState | AdamaxState):
        raise TypeError(
            f"`state` must be fnopt's, of adamw, adam or adamax, but is a {type(state).__name__}."
        )
    if flatten(getattr(state, "max_exp_avg_sq", None)):
        raise ValueError("Optax's AMSGrad takes its maximum after bias correction, fnopt's before.")
    adams, counts = _adams_and_counts(like)
    first, second = flatten(state[2]), flatten(state[3])
    wanted = [name for adam in adams for name in flatten(adam.mu)]
    if difference := name_difference(expected=wanted, found=first):
        raise ValueError(f"The state does not have the moments of `like`: {difference}.")
    for name in first:
        first[name], second[name] = values_of((first[name], second[name]))
    step_of = dict(zip(sorted(first), to_host(state.steps).tolist(), strict=False))

    def fill(name: str, node: PyTree) -> PyTree:
        if not is_optax_adam(node):
            return _exact_copy(name, state.count, node) if name in counts else node
        steps = {step_of[name] for name in flatten(node.mu)} or {int(state.count)}
        if len(steps) > 1:
            raise ValueError(f"The parameters are at steps {sorted(steps)}. Optax has one count.")
        return optax.ScaleByAdamState(
            # NNX keeps even a count in a box.
            jax.tree.map(lambda old: _exact_copy(name, np.int32(min(steps)), old), node.count),
            map_named(lambda name, old: _exact_copy(name, first[name], old), node.mu),
            map_named(lambda name, old: _exact_copy(name, second[name], old), node.nu),
        )

    nodes = [fill(name, node) for name, (_, node) in index(like, is_optax_adam).items()]
    return jax.tree.unflatten(jax.tree.structure(like, is_optax_adam), nodes)


def _adams_and_counts(
    opt_state: optax.OptState,
) -> tuple[list[optax.ScaleByAdamState], dict[str, jax.Array]]:
    """Returns Adam's states and the schedules' counts within an optax state. Refuses any other."""
    adams, counts, others = optax_parts(opt_state)
    if others or not adams:
        raise ValueError(
            "Only the states of optax's adam, adamw and adamax have an exact counterpart, "
            f"but this one has {listing(others, 4) or 'no moments'}. If it is theirs and came "
            "from a checkpoint, load it with the result of `init` as the template."
        )
    names = [name for adam in adams for name in flatten(adam.mu)]
    if len(set(names)) < len(names):
        raise ValueError("The optax state has two sets of moments for one parameter.")
    return adams, counts


def _exact_copy(name: str, value: jax.Array | np.ndarray | np.int32, like: jax.Array) -> jax.Array:
    """Returns a copy of `value` with the dtype and placement of `like`."""
    if jnp.iscomplexobj(value) or jnp.iscomplexobj(like):
        raise ValueError(f"{name!r} is complex. Optax keeps one second moment for it, fnopt two.")
    xp, copy = jnp if isinstance(value, jax.Array) else np, value.astype(like.dtype)
    if copy.shape != like.shape or not xp.array_equal(copy.astype(value.dtype), value, True):
        raise ValueError(
            f"The state of {name!r} is {value.dtype}{list(value.shape)}, "
            f"which {like.dtype}{list(like.shape)} cannot hold exactly."
        )
    return to_device_like(copy, like)
