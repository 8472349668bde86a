"""`ParamMap`."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from fnopt._common.errors import naming
from fnopt._common.names import PyTree, flatten, listing, map_named, name_difference
from fnopt._common.patterns import matches, select
from fnopt._common.tiling import Shape
from fnopt._common.transfers import to_device_like
from fnopt.interop.formats import flattened
from fnopt.interop.mapping import _optimizer
from fnopt.interop.mapping._links import Layout, Link, bare, counterpart, link, renamed
from fnopt.optim.state_dict import Names


class ParamMap:
    """Pairs a PyTorch model's tensors with a JAX model's parameters, for weights and moments.

    A tensor goes to the parameter of the same name. Failing that, `x.weight` goes to
    `x.kernel`, `x.embedding` or `x.scale`. Wrappers such as `module.` and `_orig_mod.`
    are no part of a name: leave them out of the arguments too.

    Args:
        weights: The PyTorch model's state dict. Only its names and shapes are kept.
        params: The JAX model's parameters, real or abstract.
        rename: Rules such as `{"h.*": "h_*"}`, each applied in turn to PyTorch's names.
        layouts: For a pattern of PyTorch's names, `"linear"`, `"conv"`, `"same"` or an
            order of axes. The first match counts. Every matrix whose last name changes
            needs one, unless it becomes an `embedding`.
        tied: For a tensor that is a second name of another, that other one.
        ignore: Patterns for the names, on either side, that may stay unmatched.

    Attributes:
        unmatched_torch: The tensors that have no parameter.
        unmatched_jax: The parameters that have no tensor.

    Raises:
        ValueError: With every name that is unmatched and not ignored, or on a missing
            or unfitting layout.

    Example:
        >>> weights = {"module.fc.weight": np.ones((3, 2)), "module.mask": np.ones(3)}
        >>> params = {"fc": {"kernel": np.zeros((2, 3))}}
        >>> ParamMap(weights, params, layouts={"fc.weight": "linear"}, ignore=["mask"])
        ParamMap(
          'module.fc.weight' -> 'fc.kernel', axes (1, 0)
          'module.mask' -> unmatched
        )
    """

    __module__ = "fnopt.interop"  # Where a pickle looks for it.

    def __init__(
        self,
        weights: Mapping[str, Any],
        params: PyTree,
        *,
        rename: Mapping[str, str] | None = None,
        layouts: Mapping[str, Layout] | None = None,
        tied: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
    ) -> None:
        tensors, leaves, tied = _by_bare_name(weights), flatten(params), tied or {}
        # A file may hold a tied weight under either of its names, or under both.
        tensors |= {b: tensors[a] for a, b in tied.items() if a in tensors and b not in tensors}
        if absent := set(tied.values()) - (tensors.keys() - tied.keys()):
            raise ValueError(f"tied= leads to {listing(absent)}: not among the other weights.")
        if idle := [pattern for pattern in layouts or {} if not select(pattern, tensors)]:
            raise ValueError(f"In layouts=, {listing(idle)} match none of {listing(tensors)}.")
        spelled = {bare(name): name for name in leaves}
        links = {}
        for tensor, wanted in renamed([n for n in tensors if n not in tied], rename or {}).items():
            if found := counterpart(wanted, spelled):
                shape, name = _shape(tensor, tensors[tensor]), spelled[found]
                links[tensor] = link(tensor, shape, name, np.shape(leaves[name]), layouts or {})
        uses = Counter(x.name for x in links.values())
        if shared := [tensor for tensor, x in links.items() if uses[x.name] > 1]:
            raise ValueError(f"{listing(shared)} share parameters. If they are one, pass tied=.")

        self._links = links | {alias: links[name] for alias, name in tied.items() if name in links}
        self._names = [name for name in weights if bare(name) in self._links]
        self.unmatched_torch = tuple(name for name in weights if bare(name) not in self._links)
        self.unmatched_jax = tuple(name for name in leaves if name not in uses)
        self._check_unmatched([ignore] if isinstance(ignore, str) else list(ignore))

    def params_from_torch(self, weights: Mapping[str, Any], like: PyTree) -> PyTree:
        """Returns `like` with the values of `weights`, in its own dtypes and shardings.

        Unmatched parameters stay as they are. A cast that changes a value is refused.
        """
        tensors = _by_bare_name(weights)
        expected = map(bare, self._names)
        found = tensors.keys() - map(bare, self.unmatched_torch)
        if difference := name_difference(expected=expected, found=found):
            raise ValueError(f"These are not the weights that the map was made for: {difference}.")
        values: dict[str, np.ndarray] = {}
        for name, x in self._pairs():
            value = x.from_torch(repr(name), tensors[bare(name)])
            first = values.setdefault(x.name, value)
            if first is not value and not np.array_equal(first, value, equal_nan=True):
                raise ValueError(f"{name!r} differs from the weight that tied= ties it to.")
        self._check_params(like)
        _warn_of_ties(values)
        return map_named(lambda n, old: _placed(n, values[n], old) if n in values else old, like)

    def params_to_torch(self, params: PyTree) -> dict[str, np.ndarray]:
        """Returns a state dict for the PyTorch model, less its unmatched tensors."""
        self._check_params(params)
        leaves = flatten(params)
        # In one order on every process, since they gather each array together.
        links = dict.fromkeys(self._links.values())
        values = {x: x.to_torch(repr(x.name), leaves[x.name]) for x in links}
        return {name: values[x] for name, x in self._pairs()}

    def optimizer_from_torch(
        self, saved: Mapping[str, Any], *, names: Names = None
    ) -> dict[str, Any]:
        """Returns a PyTorch optimizer's state dict, ready for `fnopt.from_state_dict`.

        Args:
            saved: The state dict.
            names: PyTorch's names for integer keys, if it has no `param_names`: a
                mapping, or a list in the order of its groups.
        """
        if flattened.is_flattened(saved):
            saved = flattened.nest(saved)
        return _optimizer.from_torch(saved, self._links_of(saved, names), names)

    def optimizer_to_torch(
        self, state_dict: Mapping[str, Any], like: Mapping[str, Any], *, names: Names = None
    ) -> dict[str, Any]:
        """Returns fnopt's state dict with the keys, groups and order of a PyTorch optimizer.

        Args:
            state_dict: What `tx.state_dict(state)` returned.
            like: Any state dict of that optimizer, even a fresh one. PyTorch pairs saved
                state with parameters by position, and only this shows the positions. If it
                is flattened, so is the result.
            names: As in `optimizer_from_torch`, for `like`.
        """
        if flattened.is_flattened(like):
            nested = self.optimizer_to_torch(state_dict, flattened.nest(like), names=names)
            return flattened.flatten(nested)
        return _optimizer.to_torch(state_dict, like, self._links_of(like, names))

    def __repr__(self) -> str:
        lines = [f"{name!r} -> {x.name!r}, axes {x.axes}" for name, x in self._pairs()]
        lines += [f"{name!r} -> unmatched" for name in self.unmatched_torch]
        lines += [f"unmatched -> {name!r}" for name in self.unmatched_jax]
        return "\n  ".join(["ParamMap(", *lines]) + "\n)"

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle names nothing private."""
        return {
            "links": {tensor: [tuple(x)] for tensor, x in self._links.items()},
            "names": self._names,
            "unmatched": (self.unmatched_torch, self.unmatched_jax),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._links = {tensor: Link(*x) for tensor, [x] in state["links"].items()}
        self._names, (self.unmatched_torch, self.unmatched_jax) = state["names"], state["unmatched"]

    def _pairs(self) -> list[tuple[str, Link]]:
        return [(name, self._links[bare(name)]) for name in self._names]

    def _links_of(self, saved: Mapping[str, Any], names: Names) -> dict[Any, Link]:
        return _optimizer.links_by_key(saved, names, self._links, self.unmatched_torch)

    def _check_unmatched(self, ignore: list[str]) -> None:
        problems = []
        for side, names in (("PyTorch", self.unmatched_torch), ("JAX", self.unmatched_jax)):
            if left := [n for n in names if not any(matches(p, bare(n), None) for p in ignore)]:
                problems.append(f"Unmatched in {side}: {listing(left, len(left))}.")
        if problems:
            raise ValueError(" ".join([*problems, "Pass rename=, tied= or ignore=."]))

    def _check_params(self, params: PyTree) -> None:
        expected = {x.name for x in self._links.values()}
        found = flatten(params).keys() - self.unmatched_jax
        if difference := name_difference(expected=expected, found=found):
            raise ValueError(f"These are not the params that the map was made for: {difference}.")


__test__ = {"ParamMap": ParamMap.__doc__}  # doctest skips a class of another module.


def _by_bare_name(weights: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(weights, Mapping):
        raise ValueError(f"Expected a model's state dict, but this is a {type(weights).__name__}.")
    # Only a module's extra state may be a dict.
    if nested := [
        n
        for n, x in weights.items()
        if not isinstance(n, str) or (isinstance(x, Mapping) and not n.endswith("_extra_state"))
    ]:
        raise ValueError(f"Expected a model's state dict, but {listing(nested)} are not tensors.")
    tensors = {bare(name): value for name, value in weights.items()}
    if len(tensors) < len(weights):
        twice = [name for name, times in Counter(map(bare, weights)).items() if times > 1]
        raise ValueError(f"Without the wrappers' prefixes, {listing(twice)} appear twice.")
    return tensors


def _shape(name: str, tensor: Any) -> Shape:
    if not hasattr(tensor, "shape"):
        raise ValueError(f"{name!r} is {tensor!r:.200}, not a dense tensor.")
    return tuple(tensor.shape)


def _placed(name: str, value: np.ndarray, like: Any) -> jax.Array:
    """A copy, so that the file behind `value` may change and the result may be donated."""
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    with np.errstate(all="ignore"):
        exact = value.dtype == dtype or np.array_equal(
            value.astype(dtype).astype(value.dtype), value, equal_nan=True
        )
    if value.shape != like.shape or not exact:
        raise ValueError(
            f"{name!r} is {dtype}{list(like.shape)}, which cannot hold the saved "
            f"{value.dtype}{list(value.shape)}. Cast one of them first."
        )
    with naming(repr(name)):
        return to_device_like(value, like)


def _warn_of_ties(values: Mapping[str, np.ndarray]) -> None:
    """No format marks a tie for sure, but trained matrices are not equal by chance."""
    seen: dict[bytes, str] = {}
    for name, value in values.items():
        # In memory order, so that a transpose makes no difference.
        flat = value.ravel("K") if value.ndim > 1 else value.flat[:0]
        if (flat[:256] != flat[:1]).any():
            twin = seen.setdefault(flat[:256].tobytes(), name)
            if twin != name and np.array_equal(flat, values[twin].ravel("K")):
                warnings.warn(
                    f"{twin!r} and {name!r} get equal values. If PyTorch ties them, give the JAX "
                    "model one parameter and pass tied=, or they will train apart.",
                    stacklevel=3,
                )
