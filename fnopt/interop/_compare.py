"""Finds where a JAX port first computes something else than its PyTorch original.

The PyTorch model runs with a hook on each module, and the JAX function one operation at a time.
A module matches if some JAX array has the values of its output, in any order. A module that
does not match is blamed only if its output reaches the result without passing through one that
does. So a projection that only one side fuses, or a scale that JAX applies later, is no fault.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fnopt._common.tables import Table, Tabular
from fnopt._common.tiling import Shape
from fnopt._common.transfers import to_host

# The relative errors that rounding can explain, with float32 and with 16-bit floats.
_TOLERANCE, _TOLERANCE_16_BIT = 1e-4, 4e-2
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """What `compare` returns. Print it for a table.

    Attributes:
        first: The name of the first PyTorch submodule whose output the JAX function never
            produces, `"(output)"` if only the results differ, or `None` if they agree.
        error: The norm of the results' difference, relative to the norm of PyTorch's.
    """

    first: str | None
    error: float
    _table: Table

    def _tables(self) -> list[Table]:
        return [self._table]


def compare(
    torch_module: Any, jax_function: Callable, *inputs: Any, tolerance: float | None = None
) -> Comparison:
    """Runs both models on the same inputs, and finds the first place where they differ.

    Give it a small batch, and weights that are trained or random: a fault cannot show in
    a bias that is zero. Only this function of fnopt needs PyTorch.

    Args:
        torch_module: A `torch.nn.Module` in evaluation mode. Its result is the first
            floating-point tensor that it returns.
        jax_function: Any function or callable module. It may be jitted, scanned or
            rematerialized. It must return that result, perhaps padded or transposed.
        *inputs: Arrays of NumPy, JAX or PyTorch, which both get.
        tolerance: The largest relative error that counts as a match. By default 1e-4, or
            4e-2 if either model has 16-bit floats.
    """
    import torch

    if not isinstance(torch_module, torch.nn.Module):
        raise TypeError(f"The PyTorch module comes first, not a {type(torch_module).__name__}.")
    if training := [name for name, module in torch_module.named_modules() if module.training]:
        raise ValueError(
            f"{training[0] or 'The PyTorch model'} is in training mode, where dropout and batch "
            "statistics change the result. Call .eval() on the model first."
        )
    inputs = jax.tree.map(lambda x: to_host(x) if hasattr(x, "shape") else x, inputs)
    outputs, last, expected = _run_torch(torch_module, inputs)
    itemsizes = {x.itemsize for x in torch_module.parameters() if x.is_floating_point()}
    traced = _trace(jax_function, inputs)
    error = _final_error(expected, _evaluate(traced, [], lambda x: itemsizes.add(x.dtype.itemsize)))
    if tolerance is None:
        tolerance = _TOLERANCE_16_BIT if min(itemsizes, default=4) < 4 else _TOLERANCE
    caption = f"The results differ by {error:.1e}, with a tolerance of {tolerance:.0e}."
    if error <= tolerance:
        return Comparison(None, error, Table(f"{caption} The models agree.", (), []))

    # The search sorts every array, so only a port that differs gets this second run.
    fingerprints = [x for output in outputs for parts in output.fingerprints for x in parts]
    _evaluate(traced, [], partial(_look_for, fingerprints))
    first = _first_fault(outputs, last, tolerance)
    matched = [x for x in outputs[:first] if x.error() <= tolerance]
    rows = [("last match", x.name, f"{x.error():.1e}", "") for x in matched[-1:]]
    if first is None:
        rows.append(("first mismatch", "(output)", f"{error:.1e}", ""))
    else:
        name = outputs[first].name
        params = torch_module.get_submodule(name).named_parameters(name)
        names = ", ".join(f"{key} {tuple(x.shape)}" for key, x in itertools.islice(params, 8))
        rows.append(("first mismatch", name, f"{outputs[first].error():.1e}", names))
    return Comparison(
        rows[-1][1], error, Table(caption, ("", "module", "error", "parameters"), rows)
    )


class _Fingerprint:
    """A sample of an array's values, and how close any JAX array has come to it."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.in_order, self.sorted = array.shape, *_samples(array)
        self.in_order_error = self.sorted_error = np.inf


@dataclass
class _Output:
    """One call of a PyTorch module."""

    name: str
    sources: frozenset[int]  # The earlier outputs that it was computed from, with none between.
    # Those of the whole array, of its halves and of its thirds, which JAX may compute apart.
    fingerprints: list[list[_Fingerprint]]

    def error(self, sorted_weight: float = 3) -> float:
        """Sorting hides part of any error, so an error of sorted values counts several times."""
        return min(
            max(min(x.in_order_error, sorted_weight * x.sorted_error) for x in parts)
            for parts in self.fingerprints
        )


def _first_fault(outputs: list[_Output], last: frozenset[int], tolerance: float) -> int | None:
    """Walks back from the result, and stops at each output that is certainly right."""
    suspects, waiting = set(), list(last)
    while waiting:
        i = waiting.pop()
        # In 16 bits, sorted values can agree by chance. They prove a match only in 32.
        is_right = outputs[i].error(sorted_weight=max(3, tolerance / _TOLERANCE)) <= tolerance
        if i not in suspects and not is_right:
            suspects.add(i)
            waiting += outputs[i].sources
    return min((i for i in suspects if not outputs[i].error() <= tolerance), default=None)


def _samples(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns some values as they lie, and some in sorted order, most of them from both ends."""
    flat = array.ravel().astype(np.float32)
    ranks = np.geomspace(1, (flat.size + 1) / 2, 64).astype(int) - 1
    places = np.random.default_rng(0).integers(flat.size, size=2048)
    return flat[places], np.sort(flat)[np.concatenate([ranks, -1 - ranks])]


def _look_for(fingerprints: Sequence[_Fingerprint], array: Any) -> None:
    """Updates the fingerprints that have the size of `array`, or its shape but for padding."""
    samples: dict[Shape, tuple[np.ndarray, np.ndarray]] = {}
    for x in fingerprints:
        shape = array.shape if math.prod(x.shape) == array.size else x.shape
        if shape == array.shape or _is_padded(array.shape, shape):
            if shape not in samples:
                samples[shape] = _samples(to_host(array)[tuple(map(slice, shape))])
            x.in_order_error = min(x.in_order_error, _error(x.in_order, samples[shape][0]))
            x.sorted_error = min(x.sorted_error, _error(x.sorted, samples[shape][1]))


def _is_padded(padded: Shape, shape: Shape) -> bool:
    extra = [a - b for a, b in zip(padded, shape, strict=False) if a != b]
    return len(padded) == len(shape) and len(extra) == 1 and extra[0] > 0


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    """The relative error. Equal infinities, as in a mask, count for nothing, and a NaN for all."""
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(np.where(expected == found, 0, expected - found))
        error = difference and difference / np.linalg.norm(expected[np.abs(expected) < 1e30])
    return np.inf if np.isnan(error) else float(error)


def _final_error(expected: np.ndarray, results: list[Any]) -> float:
    """The error of the nearest JAX result, which may be reshaped, transposed or padded."""
    candidates = []
    for result in map(to_host, filter(_is_float, results)):
        if result.size == expected.size:
            candidates.append(result.reshape(expected.shape))
        for axes in itertools.permutations(range(result.ndim)):
            if (x := result.transpose(axes)).shape == expected.shape:
                candidates.append(x)
            elif _is_padded(x.shape, expected.shape):
                candidates.append(x[tuple(map(slice, expected.shape))])
    if not candidates:
        raise ValueError(
            f"PyTorch's result has the shape {expected.shape}, but the JAX function returns "
            f"{[np.shape(x) for x in results]}. Make it return the same quantity."
        )
    return min(_error(expected, x) for x in candidates)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _run_torch(model: Any, inputs: tuple) -> tuple[list[_Output], frozenset[int], np.ndarray]:
    """Returns the modules' outputs, those that the result was computed from, and the result."""
    import torch
    from torch.utils.weak import WeakTensorKeyDictionary

    outputs: list[_Output] = []
    sources, nothing = WeakTensorKeyDictionary(), frozenset[int]()

    def tensors(tree: Any) -> Iterator[Any]:
        if isinstance(tree, torch.Tensor):
            yield tree
        elif isinstance(tree, dict | list | tuple):
            for child in tree.values() if isinstance(tree, dict) else tree:
                yield from tensors(child)

    def main_tensor(tree: Any) -> Any:
        return next((x for x in tensors(tree) if x.is_floating_point() and x.numel()), None)

    class TrackSources(torch.overrides.TorchFunctionMode):
        """Gives each new tensor the sources of all the tensors that it is computed from."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if used := nothing.union(*(sources.get(x, ()) for x in tensors((args, kwargs)))):
                changed = args[0] if func.__name__ == "__setitem__" else result
                sources.update((x, used) for x in tensors(changed))
            return result

    def record(name: str, module: Any, result: Any) -> None:
        tensor = main_tensor(result)
        # A table that depends on no weight, such as rotary angles, has many equivalent forms.
        if tensor is not None and (tensor in sources or list(module.parameters())):
            array = np.atleast_1d(to_host(tensor))
            splits = (np.split(array, n, -1) for n in (1, 2, 3) if array.shape[-1] % n == 0)
            fingerprints = [list(map(_Fingerprint, parts)) for parts in splits]
            outputs.append(_Output(name, sources.get(tensor, nothing), fingerprints))
            sources[tensor] = frozenset([len(outputs) - 1])

    def to_torch(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if _is_float(x):
            return torch.tensor(x.astype(np.float64)).to(weight)
        return torch.tensor(x.astype(np.int64) if x.dtype.kind in "iu" else x, device=weight.device)

    weight = next((x for x in model.parameters() if x.is_floating_point()), torch.zeros(()))
    with contextlib.ExitStack() as hooks, torch.no_grad(), TrackSources():
        for name, module in list(model.named_modules())[1:]:
            hook = module.register_forward_hook(lambda m, _, y, name=name: record(name, m, y))
            hooks.callback(hook.remove)
        result = main_tensor(model(*jax.tree.map(to_torch, inputs)))
    if result is None:
        raise ValueError("The PyTorch model returns no floating-point tensor.")
    return outputs, sources.get(result, nothing), to_host(result)


def _trace(function: Callable, inputs: tuple) -> Any:
    def call() -> Any:
        # An NNX module must be made again inside the trace, or its own transforms refuse it.
        copy = jax.tree.map(lambda leaf: leaf, function)
        return copy(*jax.tree.map(lambda x: jnp.array(x) if hasattr(x, "shape") else x, inputs))

    with jax.default_matmul_precision("highest"):
        return jax.make_jaxpr(call)()


def _evaluate(closed: Any, args: Sequence[Any], observe: Callable[[Any], None]) -> list[Any]:
    """Runs a jaxpr with its calls inlined and its loops unrolled, and observes each float array."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
    last_use = {x: eqn for eqn in jaxpr.eqns for x in eqn.invars if not isinstance(x, Literal)}
    last_use |= {x: None for x in jaxpr.outvars if not isinstance(x, Literal)}

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, read(eqn.invars)
        if name in _CALLS:
            results = _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands, observe)
        elif name == "cond":
            results = _evaluate(params["branches"][int(operands[0])], operands[1:], observe)
        elif name == "scan":
            results = _scan(eqn, operands, observe)
        else:
            with eqn.ctx.manager:
                results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
            results = results if eqn.primitive.multiple_results else [results]
            for result in filter(_is_float, results):
                observe(result)
        values.update(zip(eqn.outvars, results, strict=True))
        for x in eqn.invars:
            if not isinstance(x, Literal) and last_use[x] is eqn:
                values.pop(x, None)
    return read(jaxpr.outvars)


def _scan(eqn: Any, operands: list[Any], observe: Callable[[Any], None]) -> list[Any]:
    """Unrolls a scan. Its scanned arrays are those with one more axis than the body sees."""
    body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
    whole = sum(x.aval.shape == y.shape for x, y in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(x.aval.shape == y.shape for x, y in zip(eqn.outvars, body.out_avals, strict=True))
    constants, carry = operands[: whole - carried], operands[whole - carried : whole]
    rows = []
    for i in range(eqn.params["length"])[::order]:
        results = _evaluate(body, [*constants, *carry, *(x[i] for x in operands[whole:])], observe)
        carry = results[:carried]
        rows.append(results[carried:])
    return [*carry, *map(jnp.stack, zip(*rows[::order], strict=True))]
