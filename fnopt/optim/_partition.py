"""Several optimizers as one, each with its own parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnopt._common.names import PyTree, flatten, listing, map_named
from fnopt._common.tables import Table
from fnopt._common.transfers import is_offloaded
from fnopt.optim._inputs import as_arrays, grads_by_name, match_active, unboxed
from fnopt.optim._optimizer import Optimizer, check_type, skip_param
from fnopt.optim._rule_optimizer import no_step
from fnopt.optim.groups import Group, Leaves, NameSet, assign, describe
from fnopt.optim.hyperparameters import Scalar, Values
from fnopt.optim.options import STATIC, StepOptions, clip_factor, joint_norm
from fnopt.optim.state_dict import JOINT_NORM, SavedState, StateDict


def per_member(what: str, values: object, members: int) -> list:
    """Returns `values` if it is a list with one value for each member."""
    if not isinstance(values, list) or len(values) != members:
        raise ValueError(
            f"There are {members} members, so {what} must be a list with one value for each, or "
            f"None to leave it alone. It is {values!r}."
        )
    return values


def keep_leaves(tree: PyTree, names: Leaves) -> PyTree:
    """`tree` with the leaves of `names`, and `None` in place of all others."""
    return map_named(lambda name, _: names.get(name), tree)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partition(Optimizer):
    """A member sees the whole tree, with `None` in place of the others' parameters."""

    # The patterns of each member. If there is one more member, it takes all other parameters. If
    # there is one more key, it is a frozen group of the parameters that have no member.
    keys: tuple[Group, ...] = field(metadata=STATIC)
    members: tuple[Optimizer, ...]
    max_grad_norm: Scalar | None = None

    @property
    def takes_extras(self) -> bool:
        return any(member.takes_extras for member in self.members)

    def params_by_member(self, params: Leaves, *, whole: bool = True) -> list[dict]:
        """The parameters of each member."""
        shares: list[dict] = [{} for _ in range(len(self.keys) + 1)]
        member_of = assign(self.keys, params, whole=whole, noun="members")
        for name in filter(member_of.__contains__, params):
            shares[member_of[name]][name] = params[name]
        if len(shares) > len(self.members) and shares[-1]:
            raise ValueError(
                f"No pattern of the partition matches {listing(shares[-1])}. Pass rest=, an "
                "optimizer for all other parameters."
            )
        return shares[: len(self.members)]

    def _views(self, params: PyTree) -> Iterator[tuple[Optimizer, PyTree]]:
        """Each member with its view of `params`."""
        views = (keep_leaves(params, share) for share in self.params_by_member(flatten(params)))
        return zip(self.members, views, strict=True)

    def _inputs(
        self, grads: PyTree, params: PyTree, options: StepOptions
    ) -> Iterator[tuple[Optimizer, PyTree, PyTree, StepOptions]]:
        """Each member with its gradients, parameters and options."""
        given, flags = grads_by_name(grads, params), match_active(options.active, params)
        for member, view in self._views(params):
            active = {name: flags[name] for name in flatten(view) if name in flags}
            yield member, keep_leaves(view, given), view, replace(options, active=active or None)

    def with_hyperparams(self, hyperparams: Values | None) -> "Partition":
        """A list has a value for each member, and any other value is for all of them."""
        size = len(self.members)
        if not isinstance(hyperparams, Mapping):
            return replace(
                self, members=tuple(m.with_hyperparams(hyperparams) for m in self.members)
            )
        lists = {
            key: per_member(f"{key} in hyperparams", x, size) if isinstance(x, list) else [x] * size
            for key, x in hyperparams.items()
        }
        members = (
            member.with_hyperparams({k: x[i] for k, x in lists.items() if x[i] is not None} or None)
            for i, member in enumerate(self.members)
        )
        return replace(self, members=tuple(members))

    def init(self, params: PyTree) -> tuple:
        return tuple(member.init(view) for member, view in self._views(params))

    def check_state(self, state: PyTree, call: str) -> None:
        size = len(self.members)
        check_type(state, type(state) is tuple and len(state) == size, f"tuple of {size}", call)
        for member, part in zip(self.members, state, strict=True):
            member.check_state(part, call)

    def norm(self, grads: PyTree, params: PyTree, options: StepOptions) -> list:
        return [member.norm(*inputs) for member, *inputs in self._inputs(grads, params, options)]

    def active_flags(self, params: PyTree, options: StepOptions) -> Leaves:
        members = self._inputs(params, params, options)
        return {n: x for m, _, *inputs in members for n, x in m.active_flags(*inputs).items()}

    def rates(self, params: PyTree, state: PyTree) -> Array:
        rates = (m.rates(view, state[i]) for i, (m, view) in enumerate(self._views(params)))
        return jnp.concatenate([jnp.zeros(0), *rates])

    def apply(
        self,
        grads: PyTree,
        params: PyTree,
        state: PyTree,
        options: StepOptions,
        norm: list | None,
        as_updates: bool,
    ) -> tuple[PyTree, tuple]:
        grads, params = as_arrays(grads), as_arrays(params)
        if self.max_grad_norm is not None:
            norm = self.norm(grads, params, options) if norm is None else norm
            # To a member, the clipping is one more loss scale.
            factor = clip_factor(joint_norm(norm), self.max_grad_norm)
            options = replace(options, grad_scale=options.scale(factor.dtype) / factor)
            norm = jax.tree.map(lambda x: x * factor, norm)
        results: dict[str, Array] = {}
        states: list[PyTree] = []
        inputs = self._inputs(grads, params, options)
        for i, (member, its_grads, view, its_options) in enumerate(inputs):
            part, its_norm = state[i], None if norm is None else norm[i]
            if any(map(_is_fetched_by_xla, jax.tree.leaves(part))):
                # One member at a time, or each would have a wave of moments on the device.
                part, states = lax.optimization_barrier((part, states))
            stepped, part = member.apply(its_grads, view, part, its_options, its_norm, as_updates)
            results |= flatten(stepped)
            states.append(part)

        def result(name: str, param: Array) -> Array:
            if name in results:
                return results[name]
            return no_step(None, param) if as_updates else param

        return map_named(result, params), tuple(states)

    def step_param(
        self, name: str, grad: PyTree, param: PyTree, state: tuple, options: StepOptions
    ) -> tuple[PyTree, ...]:
        if self.max_grad_norm is not None:
            raise ValueError("step_param cannot clip: max_grad_norm needs all gradients at once.")
        for i, share in enumerate(self.params_by_member({name: unboxed(name, param)}, whole=False)):
            if share:
                param, new, *metrics = self.members[i].step_param(
                    name, grad, param, state[i], options
                )
                return param, (*state[:i], new, *state[i + 1 :]), *metrics
        return skip_param(param, state, options)

    def map_parts(
        self, function: Callable[[Optimizer, Leaves], Optimizer], params: Leaves
    ) -> "Partition":
        """The result has names for keys, so that no predicate sees the parameters again."""
        shares = self.params_by_member(params)
        members = (m.map_parts(function, x) for m, x in zip(self.members, shares, strict=True))
        return Partition(keys_for(shares, params), tuple(members), self.max_grad_norm)

    def tables(self) -> list[Table]:
        labels = [*(describe(key.patterns) for key in self.keys), "The rest"]
        norm = "" if self.max_grad_norm is None else f", joint max_grad_norm={self.max_grad_norm}"
        return [
            table._replace(caption=f"{label}: {table.caption}{norm}")
            for label, member in zip(labels, self.members, strict=False)
            for table in member.tables()
        ]

    def dump(self, state: tuple, params: PyTree) -> StateDict:
        views = [(m, None) for m in self.members] if params is None else self._views(params)
        norm = {} if self.max_grad_norm is None else {JOINT_NORM: self.max_grad_norm}
        entries: dict[str, Values] = {}
        groups = []
        for i, (member, view) in enumerate(views):
            saved = member.dump(state[i], view)
            entries |= saved["state"]
            groups += [{**group, "member": i, **norm} for group in saved["param_groups"]]
        return {"state": entries, "param_groups": groups}

    def restore(self, saved: SavedState, params: PyTree) -> tuple:
        return tuple(m.restore(saved.part(flatten(x)), x) for m, x in self._views(params))


def _is_fetched_by_xla(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and is_offloaded(leaf)


def keys_for(shares: Sequence[Collection[str]], params: Leaves) -> tuple[Group, ...]:
    """The keys of a partition whose members have these names. It freezes all other parameters."""
    others = NameSet(set(params).difference(*shares))
    return *(Group(NameSet(share)) for share in shares), Group(others, frozen=True)
