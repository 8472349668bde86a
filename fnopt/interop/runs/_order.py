"""Finds the weight that each entry of a saved optimizer belongs to.

PyTorch's optimizers usually number their parameters. Where no names are recorded or given, the
order is taken from the model, and then tested against the saved values.
"""

import contextlib
import dataclasses
import importlib
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from fnopt._common.lazy import LazyArray
from fnopt._common.names import listing
from fnopt._common.tiling import Chunk, Shape
from fnopt.interop.formats import is_array, read_json
from fnopt.interop.mapping import bare
from fnopt.interop.runs._record import SavedOptimizer, SavedRun, StateDict
from fnopt.optim.state_dict import names_by_key

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]] | Mapping[int, str]
# For each group, the shape of each parameter's state, or `None` where it has no state.
Shapes: TypeAlias = list[list[Shape | None]]

_REMEDY = (
    "Pass model=, the torch module with `requires_grad` as in the run (the meta device will do), "
    "or names=, in the order in which the optimizer got the parameters."
)
_STATISTICS = "running_mean", "running_var"
_EMBEDDINGS = re.compile(r"embed|wte|shared|head|output|decoder")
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

    def with_saved_keys(self, index: int, named: StateDict) -> StateDict:
        """Returns a state dict of `optimizers[index]` with the keys of the saved optimizer."""
        saved = self.saved.optimizers[index]
        keys, names = (
            _flat(g["params"] for g in x.groups) for x in (saved, self.optimizers[index])
        )
        pairs = zip(keys, names, strict=True)
        groups = zip(named["param_groups"], saved.groups, strict=True)
        return {
            "state": {key: named["state"][name] for key, name in pairs if name in named["state"]},
            "param_groups": [new | {"params": old["params"]} for new, old in groups],
        }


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
    groups = [group for optimizer in run.optimizers for group in optimizer.groups]
    shapes = [
        [_state_shape(optimizer.state.get(key, {})) for key in group["params"]]
        for optimizer in run.optimizers
        for group in optimizer.groups
    ]
    recorded = [group.get("param_names", group["params"]) for group in groups]
    if all(isinstance(name, str) for name in _flat(recorded)):
        try:
            return _named(run, recorded, model, "the names in the file", "")
        except ValueError:  # They may be the names within a submodule.
            if names is None and model is None:
                raise
    if names is not None:
        return _named(run, _by_group(names, shapes), model, "names=", "names= may be out of order.")
    order = "state_dict" if model is None else "model="
    if model is None and run.config_folder:
        try:
            model, order = _build(run.config_folder, run.adapter), "the model of config.json"
        except Exception as error:  # Whatever a model's code raises, the remedy is the same.
            raise ValueError(
                "The optimizer only numbers its parameters, and the model cannot be built from "
                f"its config ({type(error).__name__}: {error!s:.300}). {_REMEDY}"
            ) from error
    named = _named(run, _in_model_order(run, model, shapes), model, order, _REMEDY)
    if sum(map(_evidence_against, _evidence_tables(named))) > _CONCLUSIVE:
        raise ValueError(
            "The optimizer only numbers its parameters, and its moments show that they are not "
            "in the model's order. Pass names=, in the order in which the optimizer got them."
        )
    return named


def _state_shape(entry: StateDict) -> Shape | None:
    return next((shape for x in entry.values() if (shape := tuple(np.shape(x)))), None)


def _by_group(names: Names, shapes: Shapes) -> list[list[str]]:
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
        ties = _shared_arrays(run.weights)
        order = {
            name: x.shape
            for name, x in run.weights.items()
            if name not in ties and not name.endswith(_STATISTICS)
            if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)
        }
    else:
        params = dict(model.named_parameters())
        # An adapter's file has the true shapes of a vocabulary that was resized.
        saved = {_plain_name(n, run.adapter): x for n, x in run.weights.items() if run.adapter}
        order = {
            n: tuple(saved.get(_plain_name(n, run.adapter), x).shape) for n, x in params.items()
        }
        grouped = _trainer_groups(model) if run.config_folder else []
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
    ties = _shared_arrays(run.weights)
    in_file = {_plain_name(name, run.adapter): ties.get(name, name) for name in run.weights}
    if model is not None:  # A safetensors file has a tied weight under any one of its names.
        params = model.named_parameters(remove_duplicate=False)
        ids = {_plain_name(name, run.adapter): id(param) for name, param in params}
        by_id = {ids[name]: saved for name, saved in in_file.items() if name in ids}
        in_file = {name: by_id[i] for name, i in ids.items() if i in by_id} | in_file
    found = {name: in_file.get(_plain_name(name, run.adapter), "") for name in _flat(groups)}
    if unknown := [name for name, saved in found.items() if not saved]:
        raise ValueError(
            f"The optimizer has {listing(unknown, 5)}, which the weights lack. They are "
            f"{listing(run.weights, 5)}. Pass names= as the weights are named."
        )
    optimizers, remaining = [], iter(groups)
    for optimizer in run.optimizers:
        state, named_groups = {}, []
        for group, names in zip(optimizer.groups, remaining, strict=False):
            for key, name in zip(group["params"], names, strict=True):
                entry, shape = optimizer.state.get(key, {}), np.shape(run.weights[found[name]])
                if (other := _state_shape(entry)) not in (None, shape):
                    raise ValueError(f"{name!r} is {shape}, but its state would be {other}. {hint}")
                state |= {found[name]: entry} if entry else {}
            settings = {key: value for key, value in group.items() if key != "param_names"}
            named_groups.append(settings | {"params": [found[name] for name in names]})
        optimizers.append(dataclasses.replace(optimizer, groups=named_groups, state=state))
    return NamedRun(run, optimizers, ties | _copied_embeddings(run, optimizers, ties), order)


def _plain_name(name: str, adapter: str | None) -> str:
    """Removes what wrappers add to a name, and what PEFT adds to it in the model or the file."""
    tag = re.escape(adapter or "default")
    added = rf"^base_model\.model\.|(?<=_vector)\.{tag}\.weight$|(\.modules_to_save)?\.{tag}\b"
    return re.sub(added, "", bare(name))


def _shared_arrays(weights: StateDict) -> dict[str, str]:
    """Maps each further name of an array that is stored once to its first name."""
    first: dict[LazyArray, str] = {}
    arrays = {name: x for name, x in weights.items() if isinstance(x, LazyArray) and x.nbytes}
    return {name: first[x] for name, x in arrays.items() if first.setdefault(x, name) != name}


def _copied_embeddings(
    run: SavedRun, optimizers: list[SavedOptimizer], known: Mapping[str, str]
) -> dict[str, str]:
    """Finds the ties that DCP and PEFT save as two copies, of which the optimizer has one.

    Rows that training has moved can equal those of another matrix only if the two are tied.
    """
    moments, ties = _first_moments(optimizers), {}
    listed = set(_flat(group["params"] for x in optimizers for group in x.groups))
    tables = {n: x for n, x in run.weights.items() if np.ndim(x) == 2 and _EMBEDDINGS.search(n)}
    for copy in sorted(tables.keys() - listed - known.keys()):
        for name in (n for n in tables if n in moments and tables[n].shape == tables[copy].shape):
            rows, copied, moment = (_rows(x) for x in (tables[name], tables[copy], moments[name]))
            if moment.any() and np.array_equal(rows, copied):
                ties[copy] = name
    return ties


def _first_moments(optimizers: list[SavedOptimizer]) -> dict[str, LazyArray]:
    entries = ((x.rule.slots[0], *item) for x in optimizers for item in x.state.items())
    return {name: entry[slot] for slot, name, entry in entries if is_array(entry.get(slot))}


def _rows(matrix: LazyArray, number: int = _CHANNELS, *, transposed: bool = False) -> np.ndarray:
    """Reads the first rows of a matrix, or those of its transpose."""
    rows, columns = matrix.shape
    sizes = (rows, min(number, columns)) if transposed else (min(number, rows), columns)
    block = matrix.read(Chunk((0, 0), sizes)).astype(np.float32)
    return block.T if transposed else block


def _evidence_tables(run: NamedRun) -> Iterator[np.ndarray]:
    """Yields the table of `_evidence` for each shape of consecutive matrices within a layer."""
    weights, moments = run.saved.weights, _first_moments(run.optimizers)
    matrices = [name for name, x in moments.items() if x.ndim == 2]
    by_shape: dict[object, list[tuple[str, str]]] = {}
    for _, names in itertools.groupby(matrices, lambda name: re.findall(r"\.\d+\.", name)):
        layer = list(names)
        while len(layer) > 1:
            second = layer.pop()
            shapes, is_lora = (weights[layer[-1]].shape, weights[second].shape), "lora_" in second
            if shapes[0][0] == shapes[1][1] and (is_lora or shapes[0][1] == shapes[1][0]):
                by_shape.setdefault((shapes, is_lora), []).append((layer.pop(), second))
    for pairs in by_shape.values():
        # Both ends are kept, since a reversed order exchanges them.
        del pairs[_MOST_PAIRS // 2 : -_MOST_PAIRS // 2]
        yield _evidence(pairs, weights, [(moments[a], moments[b]) for a, b in pairs])


def _evidence(
    pairs: Sequence[tuple[str, str]], weights: StateDict, moments: Sequence[Sequence[LazyArray]]
) -> np.ndarray:
    """Returns, at `[i, j]`, the evidence that `moments[j]` belong to the matrices `pairs[i]`.

    Where one matrix feeds another, scaling a row of the first by c and the matching column of the
    second by 1/c leaves the loss nearly unchanged. So `weight * gradient` has the same sum over
    that row as over that column, and the first moments inherit this. With another layer's
    moments, the two sums are unrelated. LoRA's matrices have nothing between them, so for them
    this holds for any row of the weights with any row of the moments.
    """
    first = pairs[0][0]
    is_lora = "lora_" in first
    is_conv1d = "c_fc" in first and not is_lora and np.less(*weights[first].shape)  # As in GPT-2.

    def channels(a: LazyArray, b: LazyArray) -> tuple[np.ndarray, np.ndarray]:
        number = _LORA_CHANNELS if is_lora else _CHANNELS
        return _rows(a, number, transposed=is_conv1d), _rows(b, number, transposed=not is_conv1d)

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
    luck = 2 * math.log(len(table)) + 1  # The best of many tries gets this much by chance.
    return float(np.maximum(best - given - luck, 0)[best > 4 * given].sum())


def _flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


# Trainer gives no weight decay to these names, nor to what is in an `nn.LayerNorm`.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_PEFT_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def _build(folder: Path, adapter: str | None) -> Any:
    """Builds a checkpoint's model on the meta device, with no download and no remote code."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    fields = read_json(folder / "adapter_config.json") if adapter else {}
    with warnings.catch_warnings(action="ignore"), _offline(), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(
            fields["base_model_name_or_path"] if adapter else folder,
            local_files_only=True,
            trust_remote_code=False,
            attn_implementation="eager",
        )
        name = (fields.get("auto_mapping") or {}).get("base_model_class")
        name = name or _PEFT_TASKS.get(fields.get("task_type", "")) or config.architectures[0]
        if issubclass(cls := getattr(transformers, name), transformers.PreTrainedModel):
            model = cls(config)
        else:
            model = cls.from_config(config, trust_remote_code=False)
        if not adapter:
            return model
        peft = importlib.import_module("peft")
        settings = peft.PeftConfig.from_pretrained(str(folder), local_files_only=True)
        # The other ways to initialize an adapter read the base model's values.
        settings.inference_mode, settings.init_lora_weights = False, True
        return peft.get_peft_model(model, settings, adapter)


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some models fetch a part from the hub while they are built, whatever they are told."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _trainer_groups(model: Any) -> list[list[str]]:
    """Returns the names in Trainer's two param groups: with weight decay, and without."""
    layer_norm = importlib.import_module("torch").nn.LayerNorm
    norms = tuple(f"{n}." for n, module in model.named_modules() if isinstance(module, layer_norm))
    groups: list[list[str]] = [[], []]
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups[bool(_NO_DECAY.search(name.lower())) or name.startswith(norms)].append(name)
    return groups
