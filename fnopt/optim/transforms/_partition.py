"""Several optimizers as one, each with its own parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnopt._common.errors import warn
from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.patterns import Pattern
from fnopt._common.tables import Table
from fnopt._common.transfers import is_offloaded
from fnopt.optim.rules import Scalar, Values
from fnopt.optim.state_dict import JOINT_NORM, ParamGroup, Saved, StateDict
from fnopt.optim.step import (
    Exactly,
    Leaves,
    Options,
    as_arrays,
    clipping,
    grads_by_name,
    joint,
    label,
    match_active,
    no_step,
    owners,
    scalar,
    unboxed,
)
from fnopt.optim.transforms._optimizer import Optimizer, Stepper, check_tuple

_STATIC = {"static": True}


def one_each(what: str, values: object, members: int) -> list:
    """Returns `values` if it is a list with one value for each member."""
    if not isinstance(values, list) or len(values) != members:
        raise ValueError(
            f"There are {members} members, so {what} must be a list with one value for each, or "
            f"None to leave it alone. It is {values!r}."
        )
    return values


def _is_fetched_by_xla(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and is_offloaded(leaf)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partition(Optimizer):
    """With `Stepper`s for members, it is a `Stepper`.

    A member sees the whole tree, with `None` in place of the others' parameters.
    """

    # The patterns of each member. A member after those takes the rest.
    keys: tuple[tuple[Pattern, ...], ...] = field(metadata=_STATIC)
    members: tuple
    max_grad_norm: Scalar | None = None
    # For a NamedOptimizer's param groups: the place of each among those of all members.
    # The parameters that no member has are then frozen.
    order: tuple[int, ...] | None = field(default=None, metadata=_STATIC)

    @property
    def takes_extras(self) -> bool:
        return any(member.takes_extras for member in self.members)

    def _member_of(self, params: Leaves, *, whole: bool = True) -> dict[str, int]:
        found = owners(self.keys, params, "members", lambda i: label(self.keys[i]), whole=whole)
        if len(self.members) > len(self.keys):
            return {name: found.get(name, len(self.keys)) for name in params}
        if self.order is None and (unmatched := params.keys() - found.keys()):
            raise ValueError(
                f"No pattern of the partition matches {listing(unmatched)}. Pass rest=, an "
                "optimizer for all other parameters."
            )
        return found

    def _trees(self, params: PyTree) -> Iterator[PyTree]:
        """Each member's view of `params`."""
        member_of = self._member_of(flatten(params))
        for i in range(len(self.members)):
            yield map_named(lambda name, x, i=i: x if member_of.get(name) == i else None, params)  # type: ignore[misc]

    def _leaves(self, params: Leaves) -> list[Leaves]:
        member_of = self._member_of(params)
        return [
            {name: x for name, x in params.items() if member_of.get(name) == i}
            for i in range(len(self.members))
        ]

    def _inputs(
        self, grads: PyTree, params: PyTree, options: Options
    ) -> Iterator[tuple[PyTree, PyTree, Options]]:
        """Each member's gradients, parameters and options."""
        given, flags = grads_by_name(grads, params), match_active(options.active, params)
        for own in self._trees(params):
            active = {name: flags[name] for name in flatten(own) if name in flags}
            yield (
                map_named(lambda name, _: given.get(name), own),
                own,
                replace(options, active=active or None, norm=None),
            )

    def init(self, params: PyTree) -> tuple:
        return tuple(m.init(own) for m, own in zip(self.members, self._trees(params), strict=True))

    def check_state(self, state: PyTree, call: str) -> None:
        check_tuple(state, len(self.members), call)
        for member, own in zip(self.members, state, strict=True):
            member.check_state(own, call)

    def _shares(self, hyperparams: Values | None) -> list[Values | None]:
        """Each member's `hyperparams`. A list has a value for each, and any other is for all."""
        size = len(self.members)
        if not isinstance(hyperparams, Mapping):
            return [hyperparams] * size
        lists = {
            key: one_each(f"{key} in hyperparams", x, size) if isinstance(x, list) else [x] * size
            for key, x in hyperparams.items()
        }
        return [
            {k: x[i] for k, x in lists.items() if x[i] is not None} or None for i in range(size)
        ]

    def stepper(self, hyperparams: Values | None = None) -> Stepper:
        shares = zip(self.members, self._shares(hyperparams), strict=True)
        return replace(self, members=tuple(member.stepper(own) for member, own in shares))

    def norm(self, grads: PyTree, params: PyTree, options: Options) -> list:
        inputs = zip(self.members, self._inputs(grads, params, options), strict=True)
        return [member.norm(*own) for member, own in inputs]

    def used(self, params: PyTree, options: Options) -> Leaves:
        inputs = zip(self.members, self._inputs(params, params, options), strict=True)
        return {n: x for member, (_, *own) in inputs for n, x in member.used(*own).items()}

    def rates(self, params: PyTree, state: PyTree) -> Array:
        rates = (
            m.rates(*own) for m, *own in zip(self.members, self._trees(params), state, strict=True)
        )
        vector = jnp.concatenate([jnp.zeros(0), *rates])
        return vector if self.order is None else vector[np.array(self.order, int)]

    def step(
        self, grads: PyTree, params: PyTree, state: PyTree, options: Options
    ) -> tuple[PyTree, tuple]:
        grads, params, norms = as_arrays(grads), as_arrays(params), options.norm
        if self.max_grad_norm is not None:
            norms = self.norm(grads, params, options) if norms is None else norms
            # To a member, the clipping is one more loss scale.
            factor = clipping(joint(norms), self.max_grad_norm)
            scale = 1 if options.grad_scale is None else scalar("grad_scale", options.grad_scale)
            options = replace(options, grad_scale=jnp.asarray(scale, factor.dtype) / factor)
            norms = jax.tree.map(lambda norm: norm * factor, norms)
        results: dict[str, Array] = {}
        states: list[PyTree] = []
        for i, (own_grads, own, own_options) in enumerate(self._inputs(grads, params, options)):
            own_options = replace(own_options, norm=None if norms is None else norms[i])
            own_state = state[i]
            if any(map(_is_fetched_by_xla, jax.tree.leaves(own_state))):
                # One member at a time, or each would have a wave of moments on the device.
                own_state, states = lax.optimization_barrier((own_state, states))
            own, own_state = self.members[i].step(own_grads, own, own_state, own_options)
            results |= flatten(own)
            states.append(own_state)

        def result(name: str, param: Array) -> Array:
            if name in results:
                return results[name]
            return no_step(None, param) if options.emits_updates else param

        return map_named(result, params), tuple(states)

    def step_param(
        self,
        name: str,
        grad: PyTree,
        param: PyTree,
        state: tuple,
        hyperparams: Values | None,
        options: Options,
    ) -> tuple[PyTree, ...]:
        if self.max_grad_norm is not None:
            raise ValueError("step_param cannot clip: max_grad_norm needs all gradients at once.")
        i = self._member_of({name: unboxed(name, param)}, whole=False).get(name)
        if i is None:
            return param, state, *options.report_of_nothing()
        own = self._shares(hyperparams)[i]
        param, new, *metrics = self.members[i].step_param(name, grad, param, state[i], own, options)
        return param, (*state[:i], new, *state[i + 1 :]), *metrics

    def tables(self) -> list[Table]:
        labels = [*map(label, self.keys), "The rest"]
        clipped = (
            "" if self.max_grad_norm is None else f", joint max_grad_norm={self.max_grad_norm}"
        )
        return [
            table._replace(caption=f"{key}: {table.caption}{clipped}")
            for key, member in zip(labels, self.members, strict=False)
            for table in member.tables()
        ]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        trees = [None] * len(self.members) if params is None else self._trees(params)
        clipped = {} if self.max_grad_norm is None else {JOINT_NORM: self.max_grad_norm}
        entries: dict[str, Values] = {}
        groups = []
        for i, (member, *own) in enumerate(zip(self.members, state, trees, strict=True)):
            saved = member.dump(*own)
            entries |= saved["state"]
            groups += [{**group, "member": i, **clipped} for group in saved["param_groups"]]
        groups = groups if self.order is None else [groups[i] for i in self.order]
        return {"state": entries, "param_groups": groups}

    def restore(self, saved: Saved, params: PyTree) -> tuple:
        if frozen := saved.entries.keys() - self._member_of(flatten(params)).keys():
            warn(f"The saved state of {listing(frozen)} is dropped: not trained here.")
        pairs = zip(self.members, self._trees(params), strict=True)
        return tuple(member.restore(saved.part(flatten(own)), own) for member, own in pairs)

    def changed_settings(self, saved: Saved, params: Leaves) -> list[str]:
        pairs = zip(self.members, self._leaves(params), strict=True)
        changes = [text for m, own in pairs for text in m.changed_settings(saved.part(own), own)]
        if (norm := saved.joint_norm()) not in (None, self.max_grad_norm):
            changes += [f"max_grad_norm is {self.max_grad_norm}, but was saved as {norm}"]
        return changes

    @property
    def has_groups(self) -> bool:
        return any(member.has_groups for member in self.members)

    def param_groups(self, params: Leaves) -> list[ParamGroup]:
        return [
            group | {"member": i}
            for i, own in enumerate(self._leaves(params))
            for group in self.members[i].param_groups(own)
        ]

    def _member_with(self, group: ParamGroup, member_of: Mapping[str, int]) -> int:
        examples = {member_of[name]: name for name in group["params"] if name in member_of}
        if len(examples) > 1:
            raise ValueError(
                f"A param group has {listing(examples.values())}, which belong to different "
                "members of the partition. Give each member groups of its own."
            )
        return next(iter(examples), min(group.get("member", 0), len(self.members) - 1))

    def completed(self, group: ParamGroup, params: Leaves) -> ParamGroup:
        i = self._member_with(group, self._member_of(params))
        return self.members[i].completed(group, params) | {"member": i}

    def regrouped(self, groups: list[ParamGroup], params: Leaves) -> "Partition":
        leaves = self._leaves(params)
        member_of = {name: i for i, own in enumerate(leaves) for name in own}
        owners = [self._member_with(group, member_of) for group in groups]
        members = (
            member.regrouped([g for g, k in zip(groups, owners, strict=True) if k == i], leaves[i])
            for i, member in enumerate(self.members)
        )
        order = np.argsort(np.argsort(owners, kind="stable")).tolist()
        keys = tuple((Exactly(own),) for own in leaves)
        return Partition(keys, tuple(members), self.max_grad_norm, tuple(order))

    def adopting(self, saved: Saved, params: Leaves) -> tuple[Optimizer, list[ParamGroup]]:
        pairs = zip(self.members, self._leaves(params), strict=True)
        members, groups = zip(*(m.adopting(saved.part(own), own) for m, own in pairs), strict=True)
        norm = self.max_grad_norm if saved.joint_norm() is None else saved.joint_norm()
        return replace(self, members=members, max_grad_norm=norm), [
            g for own in groups for g in own
        ]
