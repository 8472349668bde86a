"""`ParamMap`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fnopt._common.names import PyTree, flatten, listing, map_named, name_difference
from fnopt._common.patterns import matches
from fnopt._common.tiling import Chunk, Shape
from fnopt.interop.formats import flattened
from fnopt.interop.mapping import _optimizer, _pairing, _weights
from fnopt.interop.mapping._hints import advice
from fnopt.interop.mapping._links import Link
from fnopt.interop.mapping._pairing import Layouts, Parts, Piece, Rename, Stack, bare
from fnopt.interop.mapping._wording import rows
from fnopt.optim.state_dict import Names, names_by_key


class ParamMap:
    """Pairs a PyTorch model's tensors with a JAX model's parameters, for weights and moments.

    A tensor is renamed, put in its layout, fused or split, and stacked, in that order. It
    then goes to the parameter of the same name. Failing that, `x.weight` goes to `x.kernel`,
    `x.embedding` or `x.scale`. Wrappers such as `module.` and `_orig_mod.` are no part of
    a name: leave them out of the arguments too.

    Args:
        weights: The PyTorch model's state dict. Only its names and shapes are kept.
        params: The JAX model's parameters, real or abstract.
        rename: Rules such as `{"h.*": "h_*"}`, each applied in turn to PyTorch's names, or
            a function from the old name to the new.
        layouts: For a pattern of PyTorch's names, `"linear"`, `"conv"`, `"same"` or an
            order of axes. The first match counts. Or a function `f(name, tensor)` that
            returns one, or `None`. Give a layout for each `weight` matrix that maps to a
            `kernel`. Embeddings need none.
        fuse: For a new name, the renamed tensors that it joins along their last axis, as in
            `{"*.kv.weight": ["*.k.weight", "*.v.weight"]}`. `(parts, axis)` gives another.
        split: The reverse: for a renamed tensor, its parts. `params` has their sizes.
        stack: Rules such as `{"layers.{i}.*": "layers.*"}`, which make each index a new
            leading axis. `(name, axis)` gives another.
        tied: For a tensor that is a second name of another, that other one.
        ignore: Patterns for the names, on either side, that may stay unmatched.

    Attributes:
        unmatched_torch: The tensors that have no parameter.
        unmatched_jax: The parameters that have no tensor.

    Raises:
        ValueError: If a name is unmatched and not ignored, or a layout is missing or
            does not fit.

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
        rename: Rename | None = None,
        layouts: Layouts | None = None,
        fuse: Parts | None = None,
        split: Parts | None = None,
        stack: Stack | None = None,
        tied: Mapping[str, str] | None = None,
        ignore: str | Iterable[str] = (),
    ) -> None:
        tensors, leaves, tied = _by_bare_name(weights), flatten(params), tied or {}
        # A file may hold a tied weight under either of its names, or under both.
        tensors |= {b: tensors[a] for a, b in tied.items() if a in tensors and b not in tensors}
        if absent := set(tied.values()) - (tensors.keys() - tied.keys()):
            raise ValueError(f"tied= leads to {listing(absent)}: not among the other weights.")
        own_names = [name for name in tensors if name not in tied]
        pieces = _pairing.pieces_of(own_names, rename or {}, fuse or {}, split or {}, stack or {})
        shapes = {name: np.shape(leaf) for name, leaf in leaves.items()}
        spelled = {bare(name): name for name in leaves}
        matched: dict[str, list[Piece]] = {}
        for piece in pieces:
            if found := _pairing.counterpart(piece.name, spelled):
                matched.setdefault(spelled[found], []).append(piece)
        links = _pairing.links_of(matched, tensors, shapes, layouts or {})

        self._links = links | {alias: links[name] for alias, name in tied.items() if name in links}
        self._names = [name for name in weights if bare(name) in self._links]
        self.unmatched_torch = tuple(name for name in weights if bare(name) not in self._links)
        self.unmatched_jax = tuple(name for name in leaves if name not in matched)
        self._check_unmatched(ignore, pieces, tensors, shapes, has_layouts=bool(layouts))

    def params_from_torch(self, weights: Mapping[str, Any], like: PyTree) -> PyTree:
        """Returns `like` with the values of `weights`, in its own dtypes and shardings.

        Unmatched parameters stay as they are. A cast that changes a value is refused. Each
        process reads only what its own shards need.
        """
        tensors = _by_bare_name(weights)
        expected = map(bare, self._names)
        found = tensors.keys() - map(bare, self.unmatched_torch)
        if difference := name_difference(expected=expected, found=found):
            raise ValueError(f"These are not the weights that the map was made for: {difference}.")
        self._check_params(like)
        links = {bare(name): own for name, own in self._pairs().items()}
        return map_named(_weights.params_of(tensors, links, flatten(like)).get, like)

    def params_to_torch(self, params: PyTree) -> dict[str, np.ndarray]:
        """Returns a state dict for the PyTorch model, less its unmatched tensors."""
        self._check_params(params)
        return _weights.tensors_of(flatten(params), self._pairs())

    def optimizer_from_torch(
        self, saved: Mapping[str, Any], *, names: Names = None
    ) -> dict[str, Any]:
        """Returns a PyTorch optimizer's state dict, ready for `fnopt.from_state_dict`.

        A slot that is fused, split or stacked is put together only as it is read, shard by
        shard. `np.asarray` gives all of it.

        Args:
            saved: The state dict.
            names: PyTorch's names for integer keys, if it has no `param_names`: a
                mapping, or a list in the order of its groups.
        """
        if flattened.is_flattened(saved):
            saved = flattened.nest(saved)
        name_of = names_by_key(saved, names)
        links = _optimizer.links_by_key(name_of, self._links, self.unmatched_torch)
        try:
            return _optimizer.from_torch(saved, links, name_of)
        except ValueError as error:
            if names is None:
                raise
            raise ValueError(f"{error} names= may be out of order.") from None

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
        name_of = names_by_key(like, names)
        links = _optimizer.links_by_key(name_of, self._links, self.unmatched_torch)
        return _optimizer.to_torch(state_dict, like, links)

    def __repr__(self) -> str:
        lines = [_line(name, x) for name, own in self._pairs().items() for x in own]
        lines += [f"{name!r} -> unmatched" for name in self.unmatched_torch]
        lines += [f"unmatched -> {name!r}" for name in self.unmatched_jax]
        return "\n  ".join(["ParamMap(", *lines]) + "\n)"

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle names nothing private."""
        return {
            "links": {tensor: list(map(tuple, own)) for tensor, own in self._links.items()},
            "names": self._names,
            "unmatched": (self.unmatched_torch, self.unmatched_jax),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._links = {name: tuple(Link(*x) for x in own) for name, own in state["links"].items()}
        self._names, (self.unmatched_torch, self.unmatched_jax) = state["names"], state["unmatched"]

    def _pairs(self) -> dict[str, tuple[Link, ...]]:
        return {name: self._links[bare(name)] for name in self._names}

    def _check_unmatched(
        self,
        ignore: str | Iterable[str],
        pieces: list[Piece],
        tensors: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        *,
        has_layouts: bool,
    ) -> None:
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)
        ours, theirs = (
            [name for name in names if not any(matches(p, bare(name), None) for p in patterns)]
            for names in (self.unmatched_torch, self.unmatched_jax)
        )
        if not ours and not theirs:
            return
        left = {bare(name): name for name in ours}
        loose = [piece for piece in pieces if piece.tensor in left]
        hints = [
            *advice(
                [(piece.name, np.shape(tensors[piece.tensor])) for piece in loose],
                {bare(name): shapes[name] for name in theirs},
                {
                    name: x.torch_shape
                    for name, (x, *_) in self._links.items()
                    if x.name.endswith("embedding")
                },
                stacked=any(piece.indices for piece in loose),
            )
        ] or ["Pass rename=, fuse=, split=, stack=, tied= or ignore=."]
        if ours and not has_layouts and any(name.endswith("kernel") for name in theirs):
            hints.append("Each kernel also needs its layout in layouts=.")
        lines = [" ".join(["Some names are unmatched.", *hints])]
        if ours:
            now = {left[p.tensor]: f" -> {p.name!r}" for p in loose if p.name != p.tensor}
            found = {name: np.shape(tensors[bare(name)]) for name in ours}
            lines += ["Unmatched in PyTorch:", *rows(found, now)]
        if theirs:
            lines += ["Unmatched in JAX:", *rows({name: shapes[name] for name in theirs}, {})]
        raise ValueError("\n".join(lines))

    def _check_params(self, params: PyTree) -> None:
        expected = {x.name for own in self._links.values() for x in own}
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


def _line(tensor: str, link: Link) -> str:
    def index(chunk: Chunk, shape: Shape, stacked: Iterable[int] = ()) -> str:
        axes = zip(*chunk, shape, strict=True)
        parts = [":" if size == full else f"{i}:{i + size}" for i, size, full in axes]
        for axis in stacked:
            parts[axis] = str(chunk.offsets[axis])
        return f"[{', '.join(parts)}]"

    stacked = [axis for axis, _, _ in link.stack]
    source = index(link.boxes()[0], link.torch_shape) if link.split else ""
    target = index(link.placed, link.joined_shape, stacked) if link.fuse or stacked else ""
    reshaped = f", reshaped to {link.jax_shape}" if link.jax_shape != link.joined_shape else ""
    return f"{tensor!r}{source} -> {link.name!r}{target}, axes {link.axes}{reshaped}"
