"""Reads and writes a checkpoint of Hugging Face's Trainer, with a whole model or PEFT adapters."""

import dataclasses
import functools
import json
import math
import shutil
from pathlib import Path
from typing import Any

from fnopt._common.errors import decoding
from fnopt._common.names import listing
from fnopt._storage import Kind
from fnopt.interop.formats import FORMATS, Placeholder, open_tree, read_json, revise
from fnopt.interop.runs._record import (
    Missing,
    SavedOptimizer,
    SavedRun,
    Source,
    StateDict,
    Writer,
    parse_optimizer,
    updated_optimizer,
    with_numbers,
)
from fnopt.interop.runs._schedules import (
    TRAINER,
    Clock,
    Schedule,
    Scheduler,
    UnknownScheduleError,
    argument_names,
    position,
)

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_OPTIMIZER, _SCHEDULER, _ADAPTER_CONFIG = "optimizer.pt", "scheduler.pt", "adapter_config.json"
# In the order in which Trainer looks for them.
_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
_TRAINING_STATE = "*model*.safetensors*", "*model*.bin*", "optimizer*", "scheduler.*"
_KIND = Kind("Trainer checkpoint", True, lambda taken: _is_checkpoint(taken.path))


def checkpoints_in(folder: Path) -> list[Path]:
    """Returns the checkpoints in an `output_dir`, with the latest last."""
    return sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))


def _is_checkpoint(folder: Path) -> bool:
    """An `output_dir` has a state too, after `Trainer.save_state`, and must never be replaced."""
    is_whole = all((folder / name).is_file() for name in (_STATE, _OPTIMIZER))
    return is_whole and not checkpoints_in(folder)


def read(source: Source) -> list[SavedRun]:
    """Parses a folder such as `checkpoint-500`. It returns a run for each adapter."""
    folder = source.path
    if not (folder / _STATE).is_file() or checkpoints_in(folder):
        return []
    progress, arguments = _progress(folder / _STATE), _arguments(folder / _ARGUMENTS)
    if any(folder.glob("rank*-optimizer.pt")):
        raise ValueError("It was saved with PyTorch/XLA's FSDP. Consolidate it with XLA's tools.")
    if not (folder / _OPTIMIZER).exists():
        raise ValueError(f"It has no {_OPTIMIZER}, as with `save_only_model`. Use `interop.read`.")
    is_adamw = "adamw" in arguments.get("optim", "") or None
    optimizer = parse_optimizer(open_tree(folder / _OPTIMIZER), decoupled=is_adamw)
    optimizer, missing = _with_scheduler(optimizer, folder, progress, arguments)
    settings = {}
    if "max_grad_norm" in arguments:
        settings["max_grad_norm"] = max(arguments["max_grad_norm"] or 0, 0) or None

    runs, step = [], progress["global_step"]
    for file in _weight_files(folder):
        weights, adapter = open_tree(file), None
        if file.name.startswith("adapter"):
            weights = _adapter_weights(weights, file.parent)
            adapter = "default" if file.parent == folder else file.parent.name
        save = functools.partial(_save, folder, file, optimizer)
        run = SavedRun("Trainer", step, weights, [optimizer], Writer(_KIND, save, _TRAINING_STATE))
        framework = "Trainer with PEFT" if adapter else "Trainer"
        known = {"settings": settings, "missing": missing, "config_folder": file.parent}
        runs.append(dataclasses.replace(run, framework=framework, adapter=adapter, **known))
    return runs


def _progress(path: Path) -> StateDict:
    progress = read_json(path)
    kinds = {"global_step": int, "max_steps": int, "epoch": int | float | None}
    with decoding(repr(path.name)):
        for key, kind in kinds.items():
            if not isinstance(progress.get(key), kind):  # type: ignore[arg-type]
                raise ValueError(f"Its {key!r} must be a number, but is {progress.get(key)!r:.50}.")
    return progress


def _arguments(path: Path) -> StateDict:
    """Returns the fields of the pickled `TrainingArguments`, with each enum as its value."""
    with decoding(repr(path.name)):
        fields = open_tree(path).state.items() if path.exists() else ()
    return {k: x.args[0] if isinstance(x, Placeholder) and x.args else x for k, x in fields}


def _weight_files(folder: Path) -> list[Path]:
    """PEFT saves the adapter "default" in the folder itself, and each other in a subfolder."""
    adapters = sorted(path.parent for path in folder.glob(f"*/{_ADAPTER_CONFIG}"))
    found = [
        next((place / name for name in _WEIGHTS if (place / name).exists()), None)
        for place in (folder, *adapters)
    ]
    if not any(found):
        raise ValueError(f"It has no weights: none of {listing(_WEIGHTS)}.")
    return found[:1] if found[0] and "adapter" not in found[0].name else list(filter(None, found))  # type: ignore[return-value]


def _adapter_weights(weights: StateDict, folder: Path) -> StateDict:
    is_tied = (config := folder / _ADAPTER_CONFIG).exists() and read_json(config).get(
        "ensure_weight_tying"
    )
    if is_tied and any("lora_embedding" in name for name in weights):
        raise ValueError(
            "With `ensure_weight_tying`, the LoRA matrices of its embedding and its head share "
            "their memory but have separate moments. No optimizer here can step them that way."
        )
    # After the vocabulary is resized, a module in `modules_to_save` is in the file twice.
    first = {name: name.replace(".modules_to_save.", ".") for name in weights}
    names = sorted(weights, key=lambda name: first[name] != name)
    return {name: weights.get(first[name], weights[name]) for name in names}


def _with_scheduler(
    optimizer: SavedOptimizer, folder: Path, progress: StateDict, arguments: StateDict
) -> tuple[SavedOptimizer, list[Missing]]:
    """Adds Trainer's scheduler, and returns the reasons to doubt that its formula holds."""
    if not (folder / _SCHEDULER).exists():
        return optimizer, []
    state = with_numbers(open_tree(folder / _SCHEDULER))
    step, total = progress["global_step"], progress["max_steps"]
    formula = functools.partial(_schedule, state, arguments, total)
    # The scheduler is behind by the steps that a loss scaler skipped.
    clock = Clock(position(state) - step)
    scheduler = Scheduler(state, clock, formula if "lr_lambdas" in state else None)
    missing = []
    if scheduler.formula and (name := arguments.get("lr_scheduler_type")) in TRAINER:
        # Trainer's own optimizer has two groups, with the same rate.
        same = [
            math.isclose(x, arguments["learning_rate"], rel_tol=1e-6) for x in state["base_lrs"]
        ]
        if same != [True, True]:
            text = (
                "The run had its own optimizer, and may have had its own scheduler. Pass "
                f"lr_lambda='trainer' if it used Trainer's {name!r}, and otherwise its function."
            )
            missing.append(Missing(text, ("lr", "lr_lambda")))
        if "total" in argument_names(TRAINER[name]) and step >= total:
            text = f"The schedule ended at step {total:,}. Pass lr=, or read an earlier checkpoint."
            missing.append(Missing(text, ("lr", "lr_lambda")))
    return dataclasses.replace(optimizer, schedulers=[scheduler]), missing


def _schedule(state: StateDict, arguments: StateDict, total: int, group: int) -> Schedule:
    """Builds the schedule that `lr_scheduler_type` stands for. Its `LambdaLR` saves no function."""
    if (name := arguments.get("lr_scheduler_type")) not in TRAINER:
        raise UnknownScheduleError(f"{name!r} is not known" if name else f"{_ARGUMENTS} is absent")
    # Trainer's constant rate is a plain function, which is saved as `None`. The rest are partials.
    if state["lr_lambdas"][0] != (None if name == "constant" else {}):
        raise UnknownScheduleError(f"its LambdaLR is not Trainer's {name!r}, and saves no function")
    # A share of all steps is `warmup_ratio` before transformers 5, and `warmup_steps` since.
    steps = arguments.get("warmup_steps") or 0
    share = steps or arguments.get("warmup_ratio") or 0
    warmup = int(steps) if steps >= 1 else math.ceil(total * share)
    given: Any = None if name.startswith("constant") else arguments.get("lr_scheduler_kwargs")
    options = {key: value for key, value in (given or {}).items() if value is not None}
    if name == "polynomial":
        options["min_lr"] = options.pop("lr_end", 1e-7)
    if "min_lr" in options:
        options["min_lr_rate"] = options.pop("min_lr") / arguments["learning_rate"]
    taken = argument_names(TRAINER[name])
    if unknown := options.keys() - taken:
        raise UnknownScheduleError(f"the lr_scheduler_kwargs {listing(unknown)} are not known")
    known = {"base": state["base_lrs"][group], "warmup": warmup, "total": total} | options
    return Schedule.of(name, **{key: known[key] for key in taken if key in known})


def _save(
    source: Path,
    weights_file: Path,
    saved: SavedOptimizer,
    path: Path,
    step: int,
    weights: StateDict,
    optimizers: list[StateDict],
) -> list[str]:
    [optimizer], file_of = optimizers, dict.fromkeys(weights, str(weights_file.relative_to(source)))
    if weights_file.suffix == ".json":
        file_of = read_json(weights_file)["weight_map"]
    shards = dict.fromkeys(file_of.values())
    # Only the content is copied, since the old files may be read-only, or links into a cache.
    for old in sorted(filter(Path.is_file, source.rglob("*"))):
        (new := path / old.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if str(old.relative_to(source)) not in (*shards, _OPTIMIZER, _SCHEDULER, _STATE):
            shutil.copyfile(old, new)
    for shard in shards:
        save = FORMATS["safetensors" if shard.endswith(".safetensors") else "torch"]
        save({name: weights[name] for name in weights if file_of[name] == shard}, path / shard)
    revise(source / _OPTIMIZER, path / _OPTIMIZER, lambda old: updated_optimizer(old, optimizer))
    for scheduler in saved.schedulers:
        advance = functools.partial(
            scheduler.advanced, count=step, groups=optimizer["param_groups"]
        )
        revise(source / _SCHEDULER, path / _SCHEDULER, advance)
    progress = _progress(source / _STATE)
    epoch = (progress.get("epoch") or 0) * step / max(progress["global_step"], 1)
    text = json.dumps(progress | {"global_step": step, "epoch": epoch}, indent=2, sort_keys=True)
    (path / _STATE).write_text(text + "\n")
    return []
