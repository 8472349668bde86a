"""`ParamMap`, which links a PyTorch model's tensors to a JAX model's parameters.

`_rules` turns its arguments into the links of `_links`. The weights go along those links here, and
the optimizer's state in `_optimizer`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnopt._common.errors import naming
from fnopt._common.lazy import LazyArray, blocks, equal
from fnopt._common.names import PyTree, flatten, listing, map_named, matches, name_difference
from fnopt._common.tiling import Chunk, Shape, slices, tile_shape, tiles, whole
from fnopt._common.transfers import to_device_like, to_host, verify_loaded
from fnopt.interop.formats._dcp import flatten_optimizer, is_flattened, nest_optimizer
from fnopt.interop.mapping import _hints, _links, _optimizer, _rules
from fnopt.interop.mapping._links import Link, Offset, Scale, Split
from fnopt.interop.mapping._rules import Layouts, Parts, Piece, Rename, Stack, Values, bare
from fnopt.optim.state_dict import Names, names_by_key


class ParamMap:
    """Pairs a PyTorch model's tensors with a JAX model's parameters, for weights and moments.

    A tensor is renamed, changed by `values`, put in its layout, fused or split, and stacked, in
    that order. It then goes to the parameter of the same name. Failing that, `x.weight` goes to
    `x.kernel`, `x.embedding` or `x.scale`. Wrappers such as `module.` and `_orig_mod.` are no
    part of a name: leave them out of the arguments too.

    Args:
        weights: The PyTorch model's state dict. Only its names and shapes are kept.
        params: The JAX model's parameters, real or abstract.
        rename: Rules such as `{"h.*": "h_*"}`, each applied in turn to PyTorch's names, or
            a function from the old name to the new.
        values: For a pattern of PyTorch's names, an `Offset`, `Scale`, `Reorder` or `Pad`, or
            a list of them. Every pattern that matches applies, in order.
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
        untied: Patterns for matrices that are separate weights although their values are
            equal. Other equal matrices are refused, as a tie that the JAX model has lost.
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
        values: Values | None = None,
        layouts: Layouts | None = None,
        fuse: Parts | None = None,
        split: Parts | None = None,
        stack: Stack | None = None,
        tied: Mapping[str, str] | None = None,
        untied: str | Iterable[str] = (),
        ignore: str | Iterable[str] = (),
    ) -> None:
        tensors, leaves, tied = _by_bare_name(weights), flatten(params), tied or {}
        # A file may hold a tied weight under either of its names, or under both.
        tensors |= {b: tensors[a] for a, b in tied.items() if a in tensors and b not in tensors}
        if absent := set(tied.values()) - (tensors.keys() - tied.keys()):
            raise ValueError(f"tied= leads to {listing(absent)}: not among the other weights.")
        sources = [name for name in tensors if name not in tied]
        pieces = _rules.pieces_of(sources, rename or {}, fuse or {}, split or {}, stack or {})
        shapes = {name: np.shape(leaf) for name, leaf in leaves.items()}
        full_name = {bare(name): name for name in leaves}
        matched: dict[str, list[Piece]] = {}
        for piece in pieces:
            if found := _rules.counterpart(piece.name, full_name):
                matched.setdefault(full_name[found], []).append(piece)
        links = _rules.links_of(matched, tensors, shapes, layouts or {}, values or {})

        self._links = links | {alias: links[name] for alias, name in tied.items() if name in links}
        self._names = [name for name in weights if bare(name) in self._links]
        self.unmatched_torch = tuple(name for name in weights if bare(name) not in self._links)
        self.unmatched_jax = tuple(name for name in leaves if name not in matched)
        self._untied = sorted(links.keys() - _not_matching(untied, links))
        in_torch = {n: np.shape(tensors[n]) for n in _not_matching(ignore, self.unmatched_torch)}
        in_jax = {n: shapes[full_name[n]] for n in _not_matching(ignore, self.unmatched_jax)}
        if in_torch or in_jax:
            loose = [piece for piece in pieces if piece.tensor in in_torch]
            raise _hints.unmatched_error(in_torch, in_jax, loose, self._links, bool(layouts))

    def params_from_torch(self, weights: Mapping[str, Any], like: PyTree) -> PyTree:
        """Returns `like` with the values of `weights`, in its own dtypes and shardings.

        Unmatched parameters stay as they are, so they must be real arrays. A cast that changes
        a saved value is refused. Each process reads only what its own shards need.
        """
        tensors = _by_bare_name(weights)
        expected = map(bare, self._names)
        found = tensors.keys() - map(bare, self.unmatched_torch)
        if difference := name_difference(expected=expected, found=found):
            raise ValueError(f"These are not the weights that the map was made for: {difference}.")
        params = self._flattened(like)
        abstract = {name for name, x in params.items() if isinstance(x, jax.ShapeDtypeStruct)}
        if empty := abstract.intersection(self.unmatched_jax):
            raise ValueError(
                f"No tensor fills {listing(empty)}, and `like` has no values for them. Give it "
                "real arrays there, for example with sharding.fill, or leave them out of it."
            )
        # Tied tensors have the same links, and the first of them stands for all.
        first_name: dict[tuple[Link, ...], str] = {}
        sources: dict[str, LazyArray] = {}
        for name in map(bare, self._names):
            parts = self._links[name]
            tensor = _links.as_lazy(repr(name), tensors[name], parts[0].torch_shape)
            if not equal(sources.setdefault(first_name.setdefault(parts, name), tensor), tensor):
                raise ValueError(f"{name!r} differs from the weight that tied= ties it to.")
        self._check_no_lost_tie(sources)
        by_param = _links.by_param({name: self._links[name] for name in sources})
        for name, links in by_param.items():
            with naming(repr(name)):
                old = params[name]
                if old.shape != (shape := next(iter(links)).jax_shape):
                    raise ValueError(f"Its shape is {old.shape}, but the map was made for {shape}.")
                cast = {x: _cast_exactly(sources[key], old.dtype) for x, key in links.items()}
                params[name] = to_device_like(_links.build_param(cast), old)
        verify_loaded(sources.values(), map(params.__getitem__, by_param))
        return map_named(lambda name, _: params[name], like)

    def params_to_torch(
        self, params: PyTree, *, dtype: DTypeLike | None = None
    ) -> dict[str, np.ndarray]:
        """Returns a state dict for the PyTorch model, except for its unmatched tensors.

        With `dtype`, floats are rounded to that type, after all of the map's operations.
        """
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, but it is {dtype!r}.")
        links = {name: self._links[bare(name)] for name in self._names}
        return _links.build_tensors(self._flattened(params), links, dtype=dtype)

    def lora_to_torch(self, adapter: PyTree) -> dict[str, np.ndarray]:
        """Returns the state dict that PEFT loads, for a LoRA adapter that was trained in JAX.

        The map is that of the base model. The adapter is unstacked, unfused and reordered as
        the kernels that it adds to are.

        Args:
            adapter: A tree with a `lora_a` of shape `(inputs, rank)` and a `lora_b` of shape
                `(rank, outputs)` in each adapted module, after any stacked axes. This is what
                `nnx.state(model, nnx.LoRAParam)` returns.
        """
        leaves, tensors = flatten(adapter), {}
        stems = [name.removesuffix("lora_a") for name in leaves if name.endswith("lora_a")]
        expected = [f"{stem}lora_{half}" for stem in stems or [""] for half in "ab"]
        if difference := name_difference(expected=expected, found=leaves):
            raise ValueError(f"An adapter has only pairs of lora_a and lora_b: {difference}.")
        by_param = _links.by_param(self._links)
        for stem in stems:
            a, b = (to_host(leaves[f"{stem}lora_{half}"]) for half in "ab")
            for link, tensor in by_param[_adapted_kernel(stem, by_param)].items():
                module = f"base_model.model.{tensor.removesuffix('.weight')}"
                halves = _lora_of_tensor(link, a, b)
                tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = halves
        return tensors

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
        if is_flattened(saved):
            saved = nest_optimizer(saved)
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
        if is_flattened(like):
            nested = self.optimizer_to_torch(state_dict, nest_optimizer(like), names=names)
            return flatten_optimizer(nested)
        name_of = names_by_key(like, names)
        links = _optimizer.links_by_key(name_of, self._links, self.unmatched_torch)
        return _optimizer.to_torch(state_dict, like, links)

    def __repr__(self) -> str:
        lines = [f"{name!r}{link}" for name in self._names for link in self._links[bare(name)]]
        lines += [f"{name!r} -> unmatched" for name in self.unmatched_torch]
        lines += [f"unmatched -> {name!r}" for name in self.unmatched_jax]
        return "\n  ".join(["ParamMap(", *lines]) + "\n)"

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain data, so that a pickle names no private class."""
        links = {name: list(map(_links.pickled, parts)) for name, parts in self._links.items()}
        names = {"names": self._names, "untied": self._untied}
        return {"links": links, "unmatched": (self.unmatched_torch, self.unmatched_jax), **names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._links = {n: tuple(_links.unpickled(*x) for x in p) for n, p in state["links"].items()}
        self._names, self._untied = state["names"], state.get("untied", [])
        self.unmatched_torch, self.unmatched_jax = state["unmatched"]

    def _flattened(self, params: PyTree) -> dict[str, Any]:
        leaves = flatten(params)
        found = leaves.keys() - self.unmatched_jax
        if difference := name_difference(expected=_links.by_param(self._links), found=found):
            raise ValueError(f"These are not the params that the map was made for: {difference}.")
        return leaves

    def _check_no_lost_tie(self, tensors: Mapping[str, LazyArray]) -> None:
        """A file may not mark a tie, but trained matrices are never equal by chance."""
        first_with: dict[object, str] = {}
        for name, tensor in tensors.items():
            if len(tensor.shape) < 2 or not tensor.nbytes:
                continue
            sample = tensor.read(next(blocks(tensor.shape, 256)))
            twin = first_with.setdefault((tensor.shape, sample.tobytes()), name)
            is_one_param = self._links[twin][0].param == self._links[name][0].param
            is_constant = (sample == sample.flat[0]).all()  # As in matrices that start at zero.
            if is_one_param or is_constant or {name, twin} <= {*self._untied}:
                continue
            if equal(tensors[twin], tensor):
                raise ValueError(
                    f"{twin!r} and {name!r} are equal, as tied weights are, but would train apart "
                    f"in JAX. Give the JAX model one parameter, and pass tied={{{name!r}: "
                    f"{twin!r}}} to ParamMap. If they are separate, pass untied={[twin, name]}."
                )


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


def _not_matching(patterns: str | Iterable[str], names: Iterable[str]) -> list[str]:
    """Returns the names that no pattern matches, without the wrappers' prefixes."""
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    return [name for name in map(bare, names) if not any(matches(p, name, None) for p in patterns)]


def _adapted_kernel(stem: str, by_param: Mapping[str, Mapping[Link, str]]) -> str:
    """Returns the one matrix in the innermost module around an adapter that has any."""
    matrices = [name for name, links in by_param.items() if len(next(iter(links)).torch_shape) == 2]
    scope = stem.split(".")
    for depth in reversed(range(len(scope))):
        if found := [name for name in matrices if name.split(".")[:depth] == scope[:depth]]:
            break
    if len(found) != 1:
        raise ValueError(f"'{stem}lora_a' must lie beside one kernel, not [{listing(found)}].")
    return found[0]


def _lora_of_tensor(link: Link, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns PEFT's two matrices for one tensor, given those of the kernel that holds it."""
    (inputs, rank), outputs = a.shape[-2:], b.shape[-1]
    a, b = a.reshape(-1, inputs, rank), b.reshape(-1, rank, outputs)
    changed = any(isinstance(step, Split | Offset | Scale) for step in link.operations)
    if changed or len(a) * inputs * outputs != math.prod(link.jax_shape):
        raise ValueError(
            f"PEFT cannot hold the adapter of {link.param!r} {link.jax_shape}. It must multiply "
            "to that shape, and the map must not split, offset or scale the tensor."
        )

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        grid = np.ix_(*(start + np.arange(size) for start, size in zip(*chunk, strict=True)))
        out[...] = np.ravel_multi_index(grid, link.jax_shape)

    # Taking the kernel's flat indices through the link shows where each row and column came from.
    tensor = link.to_torch(LazyArray(link.jax_shape, np.dtype(np.int64), fill))
    rows, columns = link.torch_shape
    edges = [tensor.read(Chunk((0, 0), sizes)).ravel() for sizes in ((rows, 1), (1, columns))]
    # Of the tensor's first column and first row, one stays within a single input of the kernel.
    along_outputs, along_inputs = sorted(edges, key=lambda edge: np.ptp(edge // outputs))
    layer = along_inputs[0] // (inputs * outputs)
    halves = a[layer, along_inputs // outputs % inputs].T, b[layer][:, along_outputs % outputs].T
    return np.ascontiguousarray(halves[0]), np.ascontiguousarray(halves[1])


def _cast_exactly(value: LazyArray, dtype: DTypeLike) -> LazyArray:
    """Returns `value` in another dtype. Reading it fails if the cast changes a number."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    refusal = f"It is {dtype}, which cannot hold the saved {value.dtype}. Cast one of them first."

    def cast(chunk: Chunk, out: np.ndarray) -> None:
        saved = value.read(chunk)
        for block in blocks(chunk.sizes):
            index = slices(block, whole(chunk.sizes))
            with np.errstate(all="ignore"):
                out[index] = saved[index]
                if not np.array_equal(out[index].astype(value.dtype), saved[index], True):
                    raise ValueError(refusal)

    return value if value.dtype == dtype else LazyArray(value.shape, dtype, cast)
