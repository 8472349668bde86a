"""The kinds of leaf that can be stored.

A leaf is a Python value, an array, or an object that gives and takes its state.
"""

import collections
import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fnopt._common.names import PyTree, index, name_of, walk
from fnopt._common.paths import is_empty, is_storable_key
from fnopt._common.transfers import to_host
from fnopt.checkpoint.entries import is_storable

T = TypeVar("T")

_PROTOCOLS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


def is_value(leaf: Any) -> bool:
    """Whether `leaf` is a Python value. A subclass is none: it would come back as its base."""
    return type(leaf) in (bool, int, float, complex, str, bytes) or is_empty(leaf)


def plain_value(leaf: Any) -> Any:
    """Turns an empty container of any class into a built-in one."""
    if leaf is None or not is_empty(leaf):
        return leaf
    return {} if isinstance(leaf, Mapping) else [] if isinstance(leaf, list) else ()


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array of numbers or keys, or the description of one.

    Anything with `shape`, a NumPy `dtype` and `__array__` counts, so that an array
    can stay on disk until its turn to be written.
    """
    dtype = getattr(leaf, "dtype", None)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return is_key(leaf) or is_storable(dtype)
    is_numpy = isinstance(dtype, np.dtype) and hasattr(leaf, "__array__")
    return is_numpy and is_storable(dtype) and not isinstance(leaf, np.ma.MaskedArray)


def is_key(array: Any) -> bool:
    """Whether `array` holds typed PRNG keys."""
    dtype = array.dtype
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_data(keys: Any) -> tuple[Any, str]:
    """The integers behind PRNG keys, real or abstract, and their implementation's name."""
    impl = jax.random.key_impl(keys) if isinstance(keys, jax.Array) else _abstract_impl(keys)
    if not isinstance(impl, str):
        raise ValueError(f"keys of the custom implementation {impl} cannot be stored.")
    if isinstance(keys, jax.Array):
        return jax.random.key_data(keys), impl
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(keys.shape, keys.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=keys.sharding), impl


def why_unstorable(leaf: Any) -> str | None:
    """Ends a sentence about a leaf that is not a Python value, unless it is a storable array."""
    if isinstance(leaf, jax.core.Tracer):
        return "is being traced. Save outside `jit` and other transformations"
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return "has been deleted, perhaps by donation. Save what the last step returned"
    if getattr(getattr(getattr(leaf, "sharding", None), "spec", None), "unreduced", None):
        return "is unreduced, so each device holds only a summand. Sum it with `jax.reshard`"
    if is_array(leaf):
        return None
    dtype = f" of {leaf.dtype}" if hasattr(leaf, "dtype") else ""
    remedy = "Use a JAX or NumPy array of numbers, a number, a string or bytes"
    if dataclasses.is_dataclass(leaf):
        remedy = "Save `dataclasses.asdict` of it, or use `jax.tree_util.register_dataclass`"
    return f"is a {type(leaf).__name__}{dtype}, which cannot be stored. {remedy}"


def _abstract_impl(keys: jax.ShapeDtypeStruct) -> Any:
    found = []
    scalar = jax.ShapeDtypeStruct((), keys.dtype)
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), scalar)
    return found[0]


@jax.tree_util.register_pytree_with_keys_class
class PerProcess(Generic[T]):
    """Marks a part of a tree of which each process has its own, such as a key or a data iterator.

    It is saved as a dict by process number, and each process loads its own value back.

    Example:
        >>> from fnopt.checkpoint import SavePlanner
        >>> list(SavePlanner().metadata({"seed": PerProcess(7)}))
        ['seed.0']
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerProcess({self.value!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, T]], None]:
        return [(jax.tree_util.DictKey(jax.process_index()), self.value)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        return cls(*children)


def per_process_prefixes(tree: PyTree) -> tuple[str, ...]:
    """How the names within each `PerProcess` start, up to the process number."""

    def is_marked(node: Any) -> bool:
        return isinstance(node, PerProcess)

    if not any(map(is_marked, jax.tree.leaves(tree, is_marked))):
        return ()  # It spares most trees the slower walk below.
    return tuple(
        name and f"{name}." for name, (_, x) in index(tree, is_marked).items() if is_marked(x)
    )


class TorchArray(np.ndarray):
    """The values of a tensor in an object's state, which has to get a tensor back."""


def is_stateful(leaf: Any) -> bool:
    """Whether a leaf has PyTorch's or Grain's pair of methods for its state."""
    return any(hasattr(leaf, get) and hasattr(leaf, put) for get, put in _PROTOCOLS)


def _methods(stateful: Any) -> tuple[Any, Any]:
    get, put = next(pair for pair in _PROTOCOLS if all(hasattr(stateful, name) for name in pair))
    return getattr(stateful, get), getattr(stateful, put)


def with_states(tree: PyTree) -> PyTree:
    """Replaces each stateful leaf by its state."""
    return jax.tree.map(lambda x: as_tree(_methods(x)[0]()) if is_stateful(x) else x, tree)


def as_tree(state: Any) -> PyTree:
    """Turns a state's tensors into arrays, and its mappings into dicts that JAX does not sort."""
    if isinstance(state, Mapping):
        return collections.OrderedDict(
            (_checked_key(key.item() if isinstance(key, np.generic) else key), as_tree(value))
            for key, value in state.items()
        )
    if type(state) in (list, tuple):
        return type(state)(map(as_tree, state))
    for path, _ in walk(state, is_leaf=is_empty):  # A named tuple, say, may hold dicts too.
        for level in path:
            _checked_key(level.key if isinstance(level, jax.tree_util.DictKey) else None)
    is_tensor = "torch" in sys.modules and isinstance(state, sys.modules["torch"].Tensor)
    return to_host(state).view(TorchArray) if is_tensor else state


def _checked_key(key: Any) -> Any:
    """Refuses a key that the object would get back as text, and so no longer find."""
    if not is_storable_key(key):
        raise ValueError(
            f"An object's state has the key {key!r}, and a {type(key).__name__} cannot be stored "
            "as a key. Use strings or numbers as keys, or a list of pairs in place of the dict."
        )
    return key


class Restorable:
    """A stateful leaf of a template, with a copy of the state that it had before the load."""

    def __init__(self, stateful: Any) -> None:
        self.stateful, (get, self._set) = stateful, _methods(stateful)
        state = get()
        leaves = index(as_tree(state))
        self.arrays = {name: x for name, (_, x) in leaves.items() if isinstance(x, jax.Array)}
        # JAX's arrays never change, so they need no copy.
        self._before = copy.deepcopy(state, {id(x): x for x in self.arrays.values()})

    @contextlib.contextmanager
    def setting(self, loaded: PyTree) -> Iterator[None]:
        """Gives the object the loaded state, and its old one back if that or the block fails."""
        try:
            self._set(_native(loaded, self._before))
            yield
        except BaseException:
            self._set(self._before)
            raise


def _native(loaded: PyTree, before: Any) -> Any:
    """The inverse of `as_tree`. A container gets the class that it had `before`, if that fits."""
    if type(loaded) not in (collections.OrderedDict, list, tuple):
        return _native_leaf(loaded)
    children = loaded if isinstance(loaded, dict) else dict(enumerate(loaded))
    if before is not None and not isinstance(before, dict) and type(before) not in (list, tuple):
        # A named tuple or another registered class was saved by the names of its fields.
        fields, structure = jax.tree.flatten_with_path(before, lambda node: node is not before)
        by_name = {str(key): child for key, child in children.items()}
        if {name_of(path) for path, _ in fields} == by_name.keys():
            rebuilt = [_native(by_name[name_of(path)], old) for path, old in fields]
            return jax.tree.unflatten(structure, rebuilt)
    known = dict(enumerate(before)) if isinstance(before, list | tuple) else before
    known = known if isinstance(known, Mapping) else {}
    items = {key: _native(child, known.get(key)) for key, child in children.items()}
    if not isinstance(loaded, dict):
        return type(loaded)(items.values())
    if type(before) is collections.defaultdict:
        return collections.defaultdict(before.default_factory, items)
    is_special = type(before) in (collections.Counter, collections.OrderedDict)
    return type(before)(items) if is_special else items


def _native_leaf(loaded: Any) -> Any:
    if not isinstance(loaded, TorchArray):
        return loaded
    import torch

    if loaded.dtype.name == "bfloat16":  # `from_numpy` does not know it.
        return torch.from_numpy(np.asarray(loaded).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.asarray(loaded))
