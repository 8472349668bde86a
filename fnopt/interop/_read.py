"""`read`."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fnopt._common.errors import naming
from fnopt._common.names import listing
from fnopt._common.patterns import Pattern
from fnopt._storage import PathLike
from fnopt.interop._files import map_file
from fnopt.interop._formats import open_tree
from fnopt.interop._pickle import Placeholder
from fnopt.interop._stored import Stored, Strided
from fnopt.interop._trees import map_leaves, select


def read(path: PathLike, *, keys: Pattern | Iterable[Pattern] | None = None) -> Any:
    """Reads a PyTorch checkpoint as plain containers of NumPy arrays, without torch.

    No code from the file is run. An object of an unknown class becomes a placeholder
    with its `name`, `args` and `state`, and causes a warning.

    The tensors of a `torch.save` or safetensors file are mapped, and read when they are
    first touched. Changing one never changes the file, but the file must not be
    rewritten in place while they are in use.

    Args:
        path: A `torch.save` file, a DCP folder, a safetensors file, an index of
            shards, or a folder with one such index or safetensors file.
        keys: Names, prefixes or patterns to read. The result keeps its nesting.

    Raises:
        ValueError: If the checkpoint is damaged or past a limit, or a key matches nothing.
        OSError: If one of its files is missing or cannot be read.
    """
    tree = open_tree(path)
    if keys is not None:
        with naming(f"Cannot read {path}"):
            tree = select(tree, keys)
    mapped = functools.cache(map_file)
    unknown = set()

    @functools.cache  # Tied weights come back as one array.
    def load(array: Stored) -> np.ndarray:
        if isinstance(array, Strided) and not array.pending:
            return array.view(mapped(array.span.path))
        return np.asarray(array)

    def visit(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Placeholder):
            unknown.add(leaf.name)
            return Placeholder(leaf.name, *map_leaves(visit, (leaf.args, leaf.state, leaf.items)))
        return load(leaf) if isinstance(leaf, Stored) else leaf

    result = map_leaves(visit, tree)
    # `visit` refers to itself, so these would keep the file open until the next collection.
    load.cache_clear()
    mapped.cache_clear()
    if unknown:
        warnings.warn(
            f"{path} refers to {listing(unknown)}. Each is a placeholder, since no code is run.",
            stacklevel=2,
        )
    return result
