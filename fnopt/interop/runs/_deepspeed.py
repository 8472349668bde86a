"""Reads a checkpoint of DeepSpeed, at any stage of ZeRO.

DeepSpeed's optimizer steps flat float32 buffers, which each hold several parameters and are
divided among the ranks. Those master weights are the run's true weights, since the model's own
may be a 16-bit copy. Each parameter becomes a lazy array over the ranks' parts of its buffer.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from fnopt._common.lazy import LazyArray, checks_of
from fnopt._common.names import listing
from fnopt._common.tiling import Chunk, Shape
from fnopt.interop.formats import is_array, open_part
from fnopt.interop.formats._files import reshaped, row_major
from fnopt.interop.runs import _loop, _record, _schedules
from fnopt.interop.runs._record import SavedOptimizer, SavedRun, Source, StateDict
from fnopt.interop.runs._schedules import Clock, Schedule, Scheduler, UnknownScheduleError

_ZERO_3_MASTERS, _ZERO_2_MASTERS = "fp32_flat_groups", "single_partition_of_fp32_groups"
_COMPARED_ELEMENTS = 2**14


def read(source: Source) -> list[SavedRun]:
    """Parses a folder that has a file `latest`, or the folder that such a file names."""
    folder = source.path
    if (folder / "latest").is_file():
        folder /= Path((folder / "latest").read_text().strip()).name
    elif not any(folder.glob("*_model_states.pt")):
        return []
    stem = "zero_pp_rank_0_mp_rank_00" if any(folder.glob("zero_*_model_*")) else "mp_rank_00"
    saved = open_part(folder / f"{stem}_model_states.pt")
    _refuse_model_parallelism(folder, saved)
    config, step = saved["ds_config"], saved["global_steps"]
    kind = config.get("optimizer", {}).get("type", "Adam")
    if kind.lower() not in ("adam", "adamw", "sgd"):
        raise ValueError(f"Its optimizer is DeepSpeed's {kind}, which fnopt cannot continue.")

    ranks = [saved["optimizer"]] if saved["optimizer"] else _rank_states(folder)
    optimizers = [_optimizer(state, config) for state in ranks]
    counts = [max(optimizer.steps(), default=0) for optimizer in optimizers]
    for rank, count in enumerate(counts):
        # Some versions and stages take one step at the start, to create the optimizer's state.
        if count != counts[0] or (count and count + saved["skipped_steps"] - step not in (0, 1)):
            raise ValueError(f"The file of rank {rank} is from step {count}, and not from {step}.")
    weights, optimizer = saved["module"], optimizers[0]
    # At stage 0 in float32, the state is PyTorch's own, and the model's weights are the masters.
    if "param_groups" not in ranks[0]:
        masters, optimizer = _by_parameter(saved, ranks, optimizers)
        weights = _weights(folder, saved, masters, len(ranks))

    states = [saved["lr_scheduler"]] if saved.get("lr_scheduler") else []
    if states and "last_batch_iteration" in states[0]:
        clock = Clock(states[0]["last_batch_iteration"] - step)
        scheduler = Scheduler(states.pop(), clock, functools.partial(_schedule, config))
        optimizer = optimizer._replace(schedulers=[scheduler])
    run = _loop.run_of("DeepSpeed", source, weights, optimizer, states, step)
    # DeepSpeed's default clipping has changed between versions, so it is never assumed.
    norm = ranks[0].get("clip_grad", config.get("gradient_clipping"))
    return [run if norm is None else run._replace(settings={"max_grad_norm": norm or None})]


def _refuse_model_parallelism(folder: Path, saved: StateDict) -> None:
    degrees = saved.get("checkpoint_parallel_dimensions") or {}
    kinds = {
        "expert": any(folder.glob("*expert*")) or any(folder.glob("expp_*")),
        "pipeline": degrees.get("pp_degree", 1) > 1 or any(folder.glob("layer_*")),
        "tensor": degrees.get("tp_degree", 1) > 1 or saved["mp_world_size"] > 1,
    }
    if kind := next(filter(kinds.get, kinds), None):
        raise ValueError(f"It was saved with {kind} parallelism, which is not supported.")


def _rank_states(folder: Path) -> list[StateDict]:
    prefix = "bf16_" if any(folder.glob("bf16_zero_*")) else ""

    def of_rank(rank: int) -> StateDict:
        path = folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        if not path.exists():
            raise ValueError(f"The optimizer's file of rank {rank} is missing: {path.name}.")
        return open_part(path)["optimizer_state_dict"]

    first = of_rank(0)
    return [first, *map(of_rank, range(1, np.max(first["partition_count"])))]


def _optimizer(state: StateDict, config: StateDict) -> SavedOptimizer:
    """Returns one rank's optimizer, whose parameters are that rank's parts of the buffers."""
    saved = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or state
    if not isinstance(saved, dict):
        raise ValueError("It was saved with `elastic_checkpoint`, which is not supported.")
    groups, decoupled = saved["param_groups"], None
    # FusedAdam and CPUAdam add these keys to a group, whose `step` they never update. FusedLamb's
    # groups also have "max_grad_norm". They are left as they are, and so refused.
    added = "bias_correction", "step"
    if all(g.get("bias_correction") and "max_grad_norm" not in g for g in groups):
        groups = [{"amsgrad": False} | {k: g[k] for k in g if k not in added} for g in groups]
    if given := config.get("optimizer"):
        is_adamw = given["type"].lower() == "adamw"
        decoupled = is_adamw or given.get("params", {}).get("adam_w_mode", True)
    return _record.parse_optimizer(saved | {"param_groups": groups}, decoupled=decoupled)


def _by_parameter(
    saved: StateDict, ranks: list[StateDict], optimizers: list[SavedOptimizer]
) -> tuple[StateDict, SavedOptimizer]:
    """Cuts the buffers into parameters. Returns the master weights, and the optimizer by name."""
    first, optimizer = ranks[0], optimizers[0]
    is_zero_3 = _ZERO_3_MASTERS in first
    keys = _ZERO_3_MASTERS, _ZERO_2_MASTERS, "fp32_groups_flat", "fp32_groups"
    buffers = [jax.tree.leaves(next(rank[k] for k in keys if k in rank)) for rank in ranks]
    contents = saved["param_shapes"] or _contents_by_value(buffers[0], saved["module"])
    ids = [key for group in optimizer.groups for key in group["params"]]
    paddings = first.get("param_alignment_paddings") or [[0] * len(x) for x in contents]
    masters: StateDict = {}
    state: StateDict = {}
    for i, (key, shapes) in enumerate(zip(ids, contents, strict=True)):
        entry, parts, offset = optimizer.state.get(key, {}), [x[i] for x in buffers], 0
        slots = {s: [x.state[key][s] for x in optimizers] for s in entry if s != "step"}
        # The masters are saved without the padding that makes all the ranks' parts equally long.
        length = math.prod(parts[0].shape) + first.get("group_paddings", [0] * len(ids))[i]
        for (name, shape), padding in zip(shapes.items(), paddings[i], strict=True):
            # ZeRO 3 divides each parameter among the ranks, and the others the whole buffer.
            share = -(-math.prod(shape) // len(ranks)) if is_zero_3 else math.prod(shape)
            place = (0, share, offset) if is_zero_3 else (offset, length, 0)
            masters[name] = _parameter(parts, shape, *place)
            moments = {slot: _parameter(x, shape, *place) for slot, x in slots.items()}
            state |= {name: entry | moments} if entry else {}
            offset += share + padding
    # `round_robin_gradients` shuffles a buffer, so each group is put back in the model's order.
    names_in, groups = dict(zip(ids, contents, strict=True)), []
    for group in optimizer.groups:
        names = {name for key in group["params"] for name in names_in[key]}
        groups.append(group | {"params": [name for name in saved["module"] if name in names]})
    return masters, optimizer._replace(groups=groups, state=state)


def _contents_by_value(buffers: list[LazyArray], module: StateDict) -> list[dict[str, Shape]]:
    """Returns the names and shapes in each buffer, which no file lists at stage 0.

    Each of the model's weights is its master rounded to 16 bits, so it is found by its values.
    """
    ties = _record.shared_arrays(module)
    unused = {x: n for n, x in module.items() if is_array(x) and x.nbytes and n not in ties}
    contents, doubtful = [], set()

    @functools.lru_cache(2 * len(module))
    def head(array: LazyArray, start: int, size: int, dtype: np.dtype) -> bytes:
        values = reshaped(array, start, (min(size, _COMPARED_ELEMENTS),))
        return np.asarray(values).astype(dtype).tobytes()

    for buffer in buffers:
        shapes, offset = {}, 0
        while left := math.prod(buffer.shape) - offset:
            tried = ((x, math.prod(x.shape), x.dtype) for x in unused if math.prod(x.shape) <= left)
            fitting = [x for x, *like in tried if head(x, 0, *like) == head(buffer, offset, *like)]
            if not fitting:
                raise ValueError("Its master weights are not those of its model.")
            shapes[unused.pop(fitting[0])] = fitting[0].shape
            offset += math.prod(fitting[0].shape)
            doubtful.update(fitting)
        contents.append(shapes)
    if equal := [name for x, name in unused.items() if x in doubtful]:
        raise ValueError(
            f"{listing(equal)} equal other weights, and either may be the trained one."
        )
    return contents


def _weights(folder: Path, saved: StateDict, masters: StateDict, ranks: int) -> StateDict:
    """Returns the model's state dict, with the masters in place of the trained weights."""
    module = saved["module"]
    if not any(folder.glob("zero_*_model_*")):
        master_of = {module[name]: x for name, x in masters.items()}  # Tied weights are one array.
        return {name: master_of.get(x, x) if is_array(x) else x for name, x in module.items()}
    # Under ZeRO 3 the model's parameters are empty, and each rank has a part of the frozen ones.
    found, shapes = dict(masters), saved.get("frozen_param_shapes") or {}
    files = [folder / f"zero_pp_rank_{i}_mp_rank_00_model_states.pt" for i in range(ranks)]
    fragments = [open_part(file)["frozen_param_fragments"] for file in files if shapes]
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // ranks)
        found[name] = _parameter([x[name] for x in fragments], shape, 0, share, 0)
    shared = saved.get("shared_params") or {}
    found |= {name: found[first] for name, first in shared.items() if first in found}
    found |= {name: module[name] for name in saved["buffer_names"] if name in module}
    return {name: found[name] for name in module if name in found}


def _parameter(
    parts: Sequence[LazyArray], shape: Shape, first: int, share: int, offset: int
) -> LazyArray:
    """Returns a parameter whose element `i` is element `first + i` of a sequence in `parts`.

    Each part holds `share` elements of that sequence, from its own element `offset` on.
    """

    def fill(chunk: Chunk, out: np.ndarray) -> None:
        last = [start + size - 1 for start, size in zip(*chunk, strict=True)]
        low, high = (first + int(np.dot(x, row_major(shape))) for x in (chunk.offsets, last))
        for rank in range(low // share, high // share + 1):
            start = max(rank * share - first, 0)
            for box in _boxes(shape, start, min((rank + 1) * share - first, math.prod(shape))):
                stored = reshaped(parts[rank], offset + (first + start) % share, box.sizes)
                stored.fill_overlap(box.offsets, chunk, out)
                start += math.prod(box.sizes)

    holders = parts[first // share : -(-(first + math.prod(shape)) // share)] if share else ()
    return LazyArray(shape, parts[0].dtype, fill, checks_of(holders))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Chunk]:
    """Yields, in order, the boxes that make up the elements `start:stop` of a flattened array."""
    while start < stop:
        offsets, sizes = tuple(map(int, np.unravel_index(start, shape))), [1] * len(shape)
        for axis in reversed(range(len(shape))):
            sizes[axis] = min(shape[axis] - offsets[axis], (stop - start) // math.prod(sizes))
            if sizes[axis] < shape[axis]:
                break
        yield Chunk(offsets, tuple(sizes))
        start += math.prod(sizes)


def _schedule(config: StateDict, group: int) -> Schedule:
    """Builds one of DeepSpeed's own schedules, whose settings are only in its config."""
    given = config.get("scheduler", {})
    if (name := given.get("type")) not in _schedules.DEEPSPEED:
        raise UnknownScheduleError(f"DeepSpeed's scheduler {name or 'of the loop'} is not known")
    options = {k: x[group] if np.ndim(x) else x for k, x in given["params"].items()}
    options.pop("last_batch_iteration", None)
    if name == "WarmupCosineLR" or (name == "WarmupLR" and options.get("warmup_max_lr") is None):
        base = config["optimizer"]["params"]["lr"]
        options["base" if name == "WarmupCosineLR" else "warmup_max_lr"] = base
    return Schedule.of(name, **options)
