"""An optimizer state by name, checked against its parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, NoReturn, TypeVar

import jax.numpy as jnp
import optax
from jax import Array

from fnopt._common.names import PyTree, flatten, index, map_named, name_difference
from fnopt.optim.backends import LEAVES_PER_CALL
from fnopt.optim.rules import Moments, State
from fnopt.optim.step._groups import Leaves
from fnopt.optim.step._settings import Structure

S = TypeVar("S", bound=State)

_SMALL = 1 << 16


class FlatState(NamedTuple):
    """A state by name. Each key of `moments` lists the parameters that share its buffers."""

    count: Array  # type: ignore[assignment]
    steps: Array
    moments: dict[tuple[str, ...], Moments]

    @classmethod
    def of(
        cls,
        structure: Structure,
        state: State,
        group_of: Mapping[str, int],
        params: Leaves,
        *,
        whole: bool,
    ) -> "FlatState":
        """The state of the parameters in `group_of`, if `init` could have made it."""
        found = moments_by_name(state)
        expected = structure.counted(group_of)
        if whole and (difference := name_difference(expected=expected, found=found)):
            raise ValueError(f"The state was made for other parameters or groups: {difference}.")
        found = {name: found.get(name, {}) for name in group_of}
        for name, group in group_of.items():
            shape = jnp.shape(params[name])
            dtypes = structure.moment_dtypes(group, name, params[name])
            if difference := name_difference(expected=dtypes, found=found[name]):
                other = structure.rule.slot_option
                raise ValueError(
                    f"The state of {name!r} was made with another {other}: {difference}."
                )
            for slot, moment in found[name].items():
                if (moment.shape, moment.dtype) != (shape, dtypes[slot]):
                    raise ValueError(
                        f"{slot} of {name!r} is {moment.dtype}{list(moment.shape)}, but this "
                        f"parameter and state_dtype call for {dtypes[slot]}{list(shape)}. "
                        "To convert a state, pass it through state_dict and load_state_dict."
                    )
        return cls(state.count, state.steps, {(n,): tuple(found[n].values()) for n in group_of})

    def packed(self, params: Leaves) -> "FlatState":
        """Stacks the moments of alike small parameters on one CPU device, where the kernel runs.

        JAX's cost for each buffer exceeds their arithmetic.
        """
        alike = defaultdict(list)
        packed: dict[tuple[str, ...], Moments] = {}
        for (name,), moments in self.moments.items():
            param = params[name]
            if (
                moments
                and param.size <= _SMALL
                and [d.platform for d in param.sharding.device_set] == ["cpu"]
            ):
                alike[param.shape, param.dtype, len(moments)].append(name)
            else:
                packed[name,] = moments
        for names in alike.values():
            for start in range(0, len(names), LEAVES_PER_CALL):
                members = tuple(names[start : start + LEAVES_PER_CALL])
                slots = zip(*(self.moments[name,] for name in members), strict=True)
                packed[members] = tuple(jnp.stack(k) if len(members) > 1 else k[0] for k in slots)
        return self._replace(moments=packed)

    def unpacked(self) -> "FlatState":
        """Gives each parameter moments of its own again."""
        unpacked: dict[tuple[str, ...], Moments] = {}
        for members, moments in self.moments.items():
            each = zip(*moments, strict=True) if len(members) > 1 else [moments]
            unpacked.update({(name,): own for name, own in zip(members, each, strict=True)})
        return self._replace(moments=unpacked)

    def into(self, like: S) -> S:
        """Returns `like` with these counters, and those moments that are here and not packed."""

        def slot(k: int, field: str) -> PyTree:
            own = {name: moments[k] for (name,), moments in self.moments.items() if moments[k:]}
            return map_named(own.get, getattr(like, field))

        slots = (slot(*pair) for pair in enumerate(like._fields[2:]))
        return type(like)(self.count, self.steps, *slots)  # type: ignore[call-arg]


def moments_by_name(state: State) -> dict[str, dict[str, Array]]:
    """Returns each parameter's moments by slot, in the order of `state.steps`."""
    slots = {slot: flatten(getattr(state, slot)) for slot in state._fields[2:]}
    names = sorted(slots[state._fields[2]])
    if jnp.shape(state.steps) != (max(1, len(names)),):
        raise ValueError(
            f"The state has moments for {len(names)} parameters, but its `steps` has shape "
            f"{jnp.shape(state.steps)}."
        )
    return {name: {s: flat[name] for s, flat in slots.items() if name in flat} for name in names}


def mirrored(state: State) -> Leaves:
    """For each trained parameter, a leaf of its shape for a group's predicate to look at."""
    leaves = index(getattr(state, state._fields[2]), lambda x: isinstance(x, optax.EmptyState))
    return {n: _Absent() if isinstance(x, tuple) else x for n, (_, x) in leaves.items()}


class _Absent:
    def __getattr__(self, attribute: str) -> NoReturn:
        raise ValueError(
            f"A group's predicate looks at `{attribute}`, and this state has no moment to show it. "
            "Call state_dict(state, params)."
        )
