"""Finds the weight that each entry of a saved optimizer belongs to.

PyTorch's optimizers usually number their parameters. Where no names are recorded or given, the
order is taken from the model, and then tested against the saved values.
"""

import itertools
import math
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from fnopt._common.lazy import LazyArray, equal
from fnopt._common.names import listing, natural_order
from fnopt._common.tiling import Chunk, Shape, tile_shape
from fnopt.interop.formats import is_array
from fnopt.interop.mapping import bare
from fnopt.interop.mapping._links import Link, as_lazy, build_param
from fnopt.interop.runs import _record, _transformers
from fnopt.interop.runs._record import SavedOptimizer, SavedRun, StateDict
from fnopt.optim.state_dict import names_by_key

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]] | Mapping[int, str]
# For each group, the shape of each parameter's state, or `None` where it has no state.
Shapes: TypeAlias = list[list[Shape | None]]

_REMEDY = (
    "Pass model=, the torch module with `requires_grad` as in the run (the meta device will do), "
    "or names=, in the order in which the optimizer got the parameters."
)
_BATCH_NORM_BUFFERS = "running_mean", "running_var"
_EMBEDDINGS = re.compile(r"embed|wte|shared|head|output|decoder")
_SAMPLED_ELEMENTS = 2**14  # How much of each tensor is read to find the candidates for a tie.
_MOST_ASSIGNMENTS_TRIED = 10**6
# How much of the data the test of an order reads.
_CHANNELS, _LORA_CHANNELS, _MOST_PAIRS = 64, 8, 128
# Evidence is the logarithm of a likelihood ratio. Chance gives this much about once in 20,000.
_CONCLUSIVE = 10


class NamedRun(NamedTuple):
    """A run whose optimizers have been matched with its weights."""

    saved: SavedRun
    optimizers: list[SavedOptimizer]  # Those of `saved`, keyed by the weights' names.
    ties: dict[str, str]  # For each further name of a tied weight, the name that is trained.
    order: str  # Where the order came from.
    # For each key of each saved optimizer, its weights by name, with their links to the model's
    # parameter. There is one weight, unless transformers divides the parameter when it saves it.
    parts: list[dict[Any, dict[str, Link]]]

    def with_saved_keys(self, index: int, named: StateDict) -> StateDict:
        """Returns a state dict of `optimizers[index]` with the keys of the saved optimizer."""
        state = {}
        for key, parts in self.parts[index].items():
            entries = {link: named["state"].get(name, {}) for name, link in parts.items()}
            if all(entries.values()):
                state[key] = dict(next(iter(entries.values())))
                for slot in (slot for slot, x in state[key].items() if np.ndim(x)):
                    moments = {x: as_lazy(slot, e[slot], x.torch_shape) for x, e in entries.items()}
                    state[key][slot] = build_param(moments)
        groups = zip(self.saved.optimizers[index].groups, named["param_groups"], strict=True)
        merged = [
            old | {k: new[k] for k in old if k in new and k != "params"} for old, new in groups
        ]
        return {"state": state, "param_groups": merged}


def match(runs: list[SavedRun], names: Names | None, model: Any) -> NamedRun:
    """Matches the optimizers with the weights. Of several adapters, it takes the trained one."""
    fitting, errors = [], []
    for run in runs:
        try:
            fitting.append(_match(run, names, model))
        except ValueError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    if len(fitting) == 1:
        return fitting[0]
    support = [sum(np.trace(table) for table in _evidence_tables(run)) for run in fitting]
    second, best = sorted(support)[-2:]
    if best < 2 * second + _CONCLUSIVE:
        raise ValueError(
            f"It has the adapters {listing(run.saved.adapter for run in fitting)}, and does not "
            "show which of them was trained. Pass adapter=."
        )
    return fitting[support.index(best)]


def _match(run: SavedRun, names: Names | None, model: Any) -> NamedRun:
    """Takes the order from the first source that has one. `read_run` lists them."""
    groups = [group for optimizer in run.optimizers for group in optimizer.groups]
    shapes = [
        [_state_shape(optimizer.state.get(key, {})) for key in group["params"]]
        for optimizer in run.optimizers
        for group in optimizer.groups
    ]
    recorded: list[Any] = [group.get("param_names", group["params"]) for group in groups]
    has_names = all(isinstance(name, str) for name in _flat(recorded))
    given = None if names is None else _by_group(names, shapes)
    origin, build_error = "state_dict" if model is None else "model=", ""
    # Names need no model, unless transformers converts them between the model and its file.
    listed, in_file = recorded if has_names else given, {_plain_name(n, run) for n in run.weights}
    names_fit = listed and all(_plain_name(name, run) in in_file for name in _flat(listed))
    if model is None and run.config_folder and not names_fit:
        try:
            model = _transformers.build(run.config_folder, run.adapter)
            origin = "the model of config.json"
        except Exception as error:  # Whatever a model's code raises, the remedy is the same.
            build_error = f"{type(error).__name__}: {error!s:.300}"
    if has_names:
        try:
            return _named(run, recorded, model, "the names in the file", "")
        except ValueError:  # They may be the names within a submodule.
            if names is None and model is None:
                raise
    if given:
        return _named(run, given, model, "names=", "names= may be out of order.")
    if not build_error:
        assumed = _in_model_order(run, model, shapes)
    elif run.adapter and (found := _in_adapter_order(run)):
        assumed, origin = _by_group(dict(enumerate(found)), shapes), "the adapter's own files"
    else:
        raise ValueError(
            "The optimizer only numbers its parameters, and the model cannot be built from its "
            f"config ({build_error}). {_REMEDY}"
        )
    named = _named(run, assumed, model, origin, _REMEDY)
    if sum(map(_evidence_against, _evidence_tables(named))) > _CONCLUSIVE:
        raise ValueError(
            "The optimizer only numbers its parameters, and its moments show that they are not "
            "in the model's order. Pass names=, in the order in which the optimizer got them."
        )
    return named


def _state_shape(entry: StateDict) -> Shape | None:
    return next((shape for x in entry.values() if (shape := tuple(np.shape(x)))), None)


def _by_group(names: Names, shapes: Shapes) -> list[list[str]]:
    """Checks any form of `names=`, and divides it into the optimizer's groups."""
    sizes, given = list(map(len, shapes)), names
    names = list(names.values()) if isinstance(names, Mapping) else names
    flat = [name for item in names for name in ([item] if isinstance(item, str) else item)]
    nested = [len(item) for item in names if not isinstance(item, str)]
    if isinstance(names, str) or not all(isinstance(name, str) for name in flat):
        raise TypeError("names= takes a list of names, or one such list for each group.")
    if nested and list(filter(None, nested)) != list(filter(None, sizes)):
        raise ValueError(f"names= has groups of {nested} names, but the optimizer's have {sizes}.")
    ids = iter(range(sum(sizes)))
    numbered = [{"params": [next(ids) for _ in range(size)]} for size in sizes]
    by_number = given if isinstance(given, Mapping) else flat
    name_of = names_by_key({"state": {}, "param_groups": numbered}, by_number)
    return [[name_of[key] for key in group["params"]] for group in numbered]


def _in_model_order(run: SavedRun, model: Any, shapes: Shapes) -> list[list[str]]:
    """Returns Trainer's own groups if they fit, or else the only groups that keep the order."""
    if model is None:
        ties = _record.shared_arrays(run.weights)
        order = {
            name: x.shape
            for name, x in run.weights.items()
            if name not in ties and not name.endswith(_BATCH_NORM_BUFFERS)
            if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)
        }
    else:
        params = dict(model.named_parameters())
        # An adapter's file has the true shapes of a vocabulary that was resized.
        saved = {_plain_name(n, run): x for n, x in run.weights.items() if run.adapter}
        order = {n: tuple(saved.get(_plain_name(n, run), x).shape) for n, x in params.items()}
        grouped = _transformers.trainer_groups(model) if run.config_folder else []
        if list(map(len, grouped)) == list(map(len, shapes)):
            pairs = zip(_flat(grouped), _flat(shapes), strict=True)
            if all(shape in (None, order[name]) for name, shape in pairs):
                return grouped
        if sum(x.requires_grad for x in params.values()) >= sum(map(len, shapes)):
            order = {name: shape for name, shape in order.items() if params[name].requires_grad}
    if len(found := _assignments(order, shapes)) != 1:
        how = "in more than one way" if found else "in no way"
        raise ValueError(
            f"The optimizer only numbers its parameters, and they fit the model's {how}. {_REMEDY}"
        )
    return found[0]


def _in_adapter_order(run: SavedRun) -> list[str] | None:
    """Returns the optimizer's names without the base model, if the adapter's files settle them.

    The tensors of one module follow each other, and the layers are taken to be in order. Modules
    of one shape but different names, such as `q_proj` and `o_proj`, are told apart by the moments.
    """
    [optimizer], ties = run.optimizers, _record.shared_arrays(run.weights)
    modules: dict[str, list[str]] = {}
    for name in sorted(run.weights.keys() - ties.keys(), key=natural_order):
        modules.setdefault(name.partition(".lora_")[0], []).append(name)
    by_shapes: dict[tuple[Shape, ...], list[list[str]]] = {}
    for names in modules.values():
        by_shapes.setdefault(tuple(run.weights[name].shape for name in names), []).append(names)
    entries = [optimizer.state.get(key, {}) for key in _flat(g["params"] for g in optimizer.groups)]
    shapes, order = list(map(_state_shape, entries)), [""] * len(entries)
    for wanted in sorted(by_shapes, key=len, reverse=True):
        candidates, size = by_shapes[wanted], len(wanted)
        starts = [i for i in range(len(order)) if tuple(shapes[i : i + size]) == wanted]
        if len(starts) not in (0, len(candidates)):
            return None
        if starts and len({re.sub(r"\d+", "", names[0]) for names in candidates}) > 1:
            if size < 2:
                return None
            moments = [[x[optimizer.rule.slots[0]] for x in entries[i : i + 2]] for i in starts]
            table = _evidence([names[:2] for names in candidates], run.weights, moments)
            second, best = np.sort(table)[:, -2:].T
            unclear = np.sum(best - second < _noise_level(table))  # One is settled by elimination.
            if unclear > 1 or len(set(table.argmax(-1))) < len(table):
                return None
            starts = [starts[j] for j in table.argmax(-1)]
        for names, i in zip(candidates, starts, strict=False):
            order[i : i + size], shapes[i : i + size] = names, [None] * size
    return order if all(order) else None


def _assignments(order: Mapping[str, Shape], shapes: Shapes) -> list[list[list[str]]]:
    """Returns up to two ways to fill the groups with names, in order, skipping any names.

    It goes through the names once. Each partial solution is a linked list of (previous, name,
    group), and is kept under the number of names that it has put in each group.
    """
    sizes, tried = tuple(map(len, shapes)), 0
    ways: dict[tuple[int, ...], list[Any]] = {(0,) * len(sizes): [None]}
    for left, (name, shape) in zip(range(len(order) - 1, -1, -1), order.items(), strict=True):
        after = {at: list(partial) for at, partial in ways.items() if sum(sizes) - sum(at) <= left}
        for at, partial in ways.items():
            for i, group in enumerate(shapes):
                if at[i] < sizes[i] and group[at[i]] in (None, shape):
                    further = after.setdefault((*at[:i], at[i] + 1, *at[i + 1 :]), [])
                    further += [(way, name, i) for way in partial][: 2 - len(further)]
        ways, tried = after, tried + len(after) * len(sizes)
        if tried > _MOST_ASSIGNMENTS_TRIED:
            raise ValueError(f"The optimizer only numbers its parameters. {_REMEDY}")

    def unrolled(way: Any) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in shapes]
        while way:
            way, name, i = way
            groups[i].insert(0, name)
        return groups

    return list(map(unrolled, ways.get(sizes, [])))


def _named(run: SavedRun, groups: list[list[str]], model: Any, order: str, hint: str) -> NamedRun:
    """Keys the optimizers by the weights' names, given the model's names for each group."""
    ties = _record.shared_arrays(run.weights)
    in_file = {_plain_name(name, run): ties.get(name, name) for name in run.weights}
    params = () if model is None else model.named_parameters(remove_duplicate=False)
    ids = {_plain_name(name, run): id(param) for name, param in params}
    # A safetensors file has a tied weight under any one of its names.
    by_id = {ids[name]: saved for name, saved in in_file.items() if name in ids}
    in_file = {name: by_id[i] for name, i in ids.items() if i in by_id} | in_file
    converted = _transformers.parts_in_file(model) if run.config_folder and not run.adapter else {}

    def parts_of(name: str) -> dict[str, Link]:
        if converted.get(name) == {}:
            raise ValueError(f"transformers converts {name!r} in a way that fnopt cannot follow.")
        if (parts := converted.get(name)) and parts.keys() <= run.weights.keys():
            return parts
        if saved := in_file.get(_plain_name(name, run)):
            shape = np.shape(run.weights[saved])
            return {saved: Link(name, shape, shape, ())}
        raise ValueError(
            f"The optimizer has {name!r}, which the weights lack. They are "
            f"{listing(run.weights, 5)}. Pass names= as the weights are named."
        )

    optimizers, all_parts, remaining = [], [], iter(groups)
    for optimizer in run.optimizers:
        state: StateDict = {}
        named_groups, parts = [], {}
        for group, names in zip(optimizer.groups, remaining, strict=False):
            for key, name in zip(group["params"], names, strict=True):
                entry, parts[key] = optimizer.state.get(key, {}), parts_of(name)
                for saved, link in parts[key].items() if entry else ():
                    state[saved] = _state_of_part(entry, link, hint)
            settings = {key: value for key, value in group.items() if key != "param_names"}
            listed = _flat(parts[key] for key in group["params"])
            named_groups.append(settings | {"params": listed})
        optimizers.append(optimizer._replace(groups=named_groups, state=state))
        all_parts.append(parts)
    ties |= _copied_ties(run, optimizers, ties, ids)
    return NamedRun(run, optimizers, ties, order, all_parts)


def _state_of_part(entry: StateDict, link: Link, hint: str) -> StateDict:
    """Returns one weight's part of the state of the model's parameter."""
    if (shape := _state_shape(entry)) not in (None, link.jax_shape):
        raise ValueError(
            f"{link.param!r} is {link.jax_shape}, but its state would be {shape}. {hint}"
        )
    return {field: link.to_torch(x) if np.ndim(x) else x for field, x in entry.items()}


def _plain_name(name: str, run: SavedRun) -> str:
    """Removes what PyTorch's wrappers and PEFT add to a name, in the model or in the file."""
    name = _record.without_adapter(bare(name), run.adapter or "default")
    return name.removeprefix("base_model.model.")


def _copied_ties(
    run: SavedRun, optimizers: list[SavedOptimizer], known: Collection[str], ids: Mapping[str, int]
) -> dict[str, str]:
    """Finds the ties that were saved as two copies, of which the optimizer has one.

    `ids` has the identity of each parameter of the model, and decides if there is a model.
    """
    listed = set(_flat(group["params"] for x in optimizers for group in x.groups))
    arrays = {n: x for n, x in run.weights.items() if isinstance(x, LazyArray) and x.nbytes}
    # PEFT keeps the original of each module that it trains a copy of.
    others = [n for n in arrays if not (n in listed or n in known or ".original_module." in n)]
    id_of = {name: ids.get(_plain_name(name, run)) for name in arrays}
    trained = {id_of[name]: name for name in arrays if name in listed and id_of[name]}
    twins = _moved_twins(arrays, [name for name in others if not id_of[name]], optimizers)
    ties = {}
    for copy in others:
        name = trained.get(id_of[copy]) or twins.get(copy)
        if not name or not equal(arrays[name], arrays[copy]):
            continue
        if id_of[copy] or _is_tie(run, copy, name, listed):
            ties[copy] = name
    return ties


def _moved_twins(
    arrays: Mapping[str, LazyArray], others: list[str], optimizers: list[SavedOptimizer]
) -> dict[str, str]:
    """Maps each of `others` to a tensor that training has moved, and that ends as it does."""
    moments, shapes = _first_moments(optimizers), {arrays[name].shape for name in others}
    groups = [group for optimizer in optimizers for group in optimizer.groups]
    plain_sgd = _flat(group["params"] for group in groups if group.get("momentum") == 0)
    moved = {}
    for name in [*moments, *plain_sgd]:
        if name in arrays and arrays[name].shape in shapes:
            values = _last_values(arrays[name])
            has_moved = name not in moments or _last_values(moments[name]).any()
            if has_moved and (values != values.flat[0]).any():
                moved[arrays[name].shape, values.tobytes()] = name
    shapes = {shape for shape, _ in moved}
    alike = {copy: arrays[copy] for copy in others if arrays[copy].shape in shapes}
    found = {copy: moved.get((x.shape, _last_values(x).tobytes())) for copy, x in alike.items()}
    return {copy: name for copy, name in found.items() if name}


def _is_tie(run: SavedRun, copy: str, name: str, trained: set[str]) -> bool:
    """Whether an untrained tensor equals a trained one by a tie, or as a target network does."""
    if _in_copied_network(copy, name, run.weights, trained):
        if run.marks_ties:
            return False
    # A file that can mark ties still has two copies of an embedding that FSDP has gathered.
    elif not run.marks_ties or run.adapter or _EMBEDDINGS.search(f"{copy} {name}"):
        return True
    raise ValueError(
        f"{copy!r} equals {name!r}, and the files do not show whether they are tied or one is "
        "a copy. Pass model=, the torch module (the meta device will do)."
    )


def _last_values(array: LazyArray) -> np.ndarray:
    sizes = tile_shape(array.shape, _SAMPLED_ELEMENTS, (0,) * array.ndim)
    return array.read(Chunk(tuple(map(operator.sub, array.shape, sizes)), sizes))


def _in_copied_network(copy: str, name: str, weights: StateDict, trained: set[str]) -> bool:
    """Whether `copy` is in an untrained module that has the same tensors as one around `name`."""

    def modules_around(name: str) -> list[str]:
        return [name[: dot.end()] for dot in re.finditer(r"\.", name)]

    def tensors(module: str, names: Iterable[str]) -> set[str]:
        return {x.removeprefix(module) for x in names if x.startswith(module)}

    untrained = [tensors(x, weights) for x in modules_around(copy) if not tensors(x, trained)]
    originals = (tensors(module, weights) for module in modules_around(name))
    return any(len(original) > 1 and original in untrained for original in originals)


def _first_moments(optimizers: list[SavedOptimizer]) -> dict[str, LazyArray]:
    entries = ((x.rule.slots[0], *item) for x in optimizers for item in x.state.items())
    return {name: entry[slot] for slot, name, entry in entries if is_array(entry.get(slot))}


def _last_rows(matrix: LazyArray, number: int, *, transposed: bool = False) -> np.ndarray:
    """Reads the last rows of a matrix, or those of its transpose."""
    rows, columns = matrix.shape
    sizes = (rows, min(number, columns)) if transposed else (min(number, rows), columns)
    block = matrix.read(Chunk((rows - sizes[0], columns - sizes[1]), sizes)).astype(np.float32)
    return block.T if transposed else block


def _is_conv1d(name: str, shape: Shape) -> bool:
    """GPT-2 stores these matrices as (inputs, outputs)."""
    return name.endswith(("c_fc.weight", "c_attn.weight")) and shape[0] < shape[1]


def _evidence_tables(run: NamedRun) -> Iterator[np.ndarray]:
    """Yields the table of `_evidence` for each shape of consecutive matrices within a layer."""
    weights, moments = run.saved.weights, _first_moments(run.optimizers)
    matrices = [name for name, x in moments.items() if x.ndim == 2]
    by_shape: dict[object, list[tuple[str, str]]] = {}
    for _, names in itertools.groupby(matrices, lambda name: re.findall(r"\.\d+\.", name)):
        layer = list(names)
        while len(layer) > 1:
            second, first = layer.pop(), layer[-1]
            a, b, is_lora = weights[first].shape, weights[second].shape, "lora_" in first
            # LoRA's A and B share their rank, as GPT-2's pairs share a size in the same place. In
            # any other pair, the second matrix maps back to the size of the first one's input.
            if a[0] == b[1] if is_lora or _is_conv1d(first, a) else a[1] == b[0]:
                by_shape.setdefault((a, b, is_lora), []).append((layer.pop(), second))
    for pairs in by_shape.values():
        # Both ends are kept, since a reversed order exchanges them.
        del pairs[_MOST_PAIRS // 2 : -_MOST_PAIRS // 2]
        yield _evidence(pairs, weights, [(moments[a], moments[b]) for a, b in pairs])


def _evidence(
    pairs: Sequence[Sequence[str]], weights: StateDict, moments: Sequence[Sequence[LazyArray]]
) -> np.ndarray:
    """Returns, at `[i, j]`, the evidence that `moments[j]` belong to the matrices `pairs[i]`.

    Where one matrix feeds another, scaling a row of the first by c and the matching column of the
    second by 1/c leaves the loss nearly unchanged. So `weight * gradient` has the same sum over
    that row as over that column, and the first moments inherit this. With another layer's
    moments, the two sums are unrelated. LoRA's matrices have nothing between them, so for them
    this holds for any row of the weights with any row of the moments.
    """
    first, second = pairs[0]
    is_lora, is_conv1d = "lora_" in first, _is_conv1d(first, weights[first].shape)
    inner = weights[first].shape[is_conv1d], weights[second].shape[not is_conv1d]
    number = min(_LORA_CHANNELS if is_lora else _CHANNELS, *inner)

    def channels(a: LazyArray, b: LazyArray) -> tuple[np.ndarray, np.ndarray]:
        # A fused matrix ends with the part that feeds the next one: the values, or `up_proj`.
        rows = _last_rows(a, number, transposed=is_conv1d)
        return rows, _last_rows(b, number, transposed=not is_conv1d)

    moments_a, moments_b = map(np.stack, zip(*itertools.starmap(channels, moments), strict=True))
    table = []
    for a, b in (channels(weights[a], weights[b]) for a, b in pairs):
        if is_lora:
            sums = moments_a @ a.T, b @ moments_b.mT
        else:
            sums = np.einsum("jck,ck->jc", moments_a, a), np.einsum("jck,ck->jc", moments_b, b)
        table.append(_agreement(*(x.reshape(len(moments), -1) for x in sums)))
    return np.array(table)


def _agreement(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns, for each row, the evidence that `x` and `y` are positively correlated.

    Each value is replaced by its signed rank, so that a few large ones cannot agree by chance.
    """
    x, y = (np.sign(v) * np.sqrt(1 + np.abs(v).argsort().argsort()) for v in (x, y))
    with np.errstate(all="ignore"):
        norms = (x**2).sum(-1) * (y**2).sum(-1)
        cosine = np.clip((x * y).sum(-1) / np.sqrt(norms), 0, 0.995)
        samples = np.minimum(norms / ((x * y) ** 2).sum(-1), np.count_nonzero(x * y, -1))
        return np.nan_to_num(np.maximum(samples - 2, 0) / -2 * np.log1p(-(cosine**2)))


def _evidence_against(table: np.ndarray) -> float:
    """Sums up how much better some weights fit other moments than the ones that they were given."""
    given, best = np.diagonal(table), table.max(-1)
    return float(np.maximum(best - given - _noise_level(table), 0)[best > 4 * given].sum())


def _noise_level(table: np.ndarray) -> float:
    """Returns the evidence that chance seldom gives to the best of all the pairs in a table."""
    return math.log(table.size) + 1


def _flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]
