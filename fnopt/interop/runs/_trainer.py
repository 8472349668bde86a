"""Reads and writes a checkpoint of Hugging Face's Trainer, with a whole model or PEFT adapters."""

import functools
import glob
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fnopt._common.errors import decoding
from fnopt._common.names import listing
from fnopt.interop import formats
from fnopt.interop.formats import FORMATS, Placeholder, open_part, read_json
from fnopt.interop.formats._torch import revise
from fnopt.interop.runs import _deepspeed, _loop, _record, _schedules
from fnopt.interop.runs._record import Missing, SavedRun, Source, StateDict, Writer
from fnopt.interop.runs._schedules import TRAINER, Clock, Schedule, Scheduler, UnknownScheduleError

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
_SHARDED_STATE = "latest", "global_step*", "zero_to_*", "*_fsdp*", *_TRAINING_STATE


def checkpoints_in(folder: Path, pattern: str = "checkpoint-*") -> list[Path]:
    """Returns the checkpoints in an `output_dir`, with the latest last."""
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))


def _is_checkpoint(folder: Path) -> bool:
    """Tells a checkpoint from an `output_dir`, which may also have a trainer_state.json."""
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
    if (folder / _OPTIMIZER).exists():
        runs = _unsharded(folder, progress["global_step"], arguments)
    elif not (runs := _deepspeed.read(source) or _loop.read_fsdp(source)):
        raise ValueError(f"It has no {_OPTIMIZER}, as with `save_only_model`. Use `interop.read`.")
    return [_with_trainer_state(run, folder, progress, arguments) for run in runs]


def _unsharded(folder: Path, step: int, arguments: StateDict) -> list[SavedRun]:
    saved = open_part(folder / _OPTIMIZER)
    is_adamw = "adamw" in arguments.get("optim", "") and _is_trainers(saved, arguments)
    optimizer = _record.parse_optimizer(saved, decoupled=True if is_adamw else None)
    # PEFT saves the adapter "default" in the folder itself, and each other one in a subfolder.
    places = [folder, *sorted(path.parent for path in folder.glob(f"*/{_ADAPTER_CONFIG}"))]
    runs = []
    for file in filter(None, map(_weights_file, places)):
        adapter = "default" if file.parent == folder else file.parent.name
        run = SavedRun("", step, open_part(file), [optimizer], "", config_folder=file.parent)
        if not file.name.startswith("adapter"):
            return [run]
        runs.append(run._replace(adapter=adapter))
    if not runs:
        raise ValueError(f"It has no weights: none of {listing(_WEIGHTS)}.")
    return runs


def _is_trainers(saved: StateDict, arguments: StateDict) -> bool:
    """Whether Trainer's arguments would give this optimizer. Only then does `optim` name it."""
    groups = saved["param_groups"]
    # The rate is a tensor in torchao's optimizers, which Trainer makes only for a low-bit `optim`.
    if formats.is_array(groups[0]["lr"]) and "bit" not in arguments["optim"]:
        return False
    adam = list(map(arguments.get, ("adam_beta1", "adam_beta2", "adam_epsilon")))
    found = [[g.get("weight_decay"), *g.get("betas", ()), g.get("eps")] for g in groups]
    return found == [[arguments.get("weight_decay"), *adam], [0, *adam]]


def _weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)


def _with_trainer_state(
    run: SavedRun, folder: Path, progress: StateDict, arguments: StateDict
) -> SavedRun:
    """Adds what Trainer's own files record to a run's weights and optimizer."""
    step, is_deepspeed = progress["global_step"], run.framework == "DeepSpeed"
    may_skip_steps = arguments.get("fp16") or (folder / "scaler.pt").exists()
    if run.step > step or (0 < run.step < step and not may_skip_steps):
        raise ValueError(f"Its optimizer is from step {run.step}, but {_STATE} is from {step}.")
    has_lora = any(".lora_" in name for name in run.weights)
    if run.adapter or (run.framework and (has_lora or (folder / _ADAPTER_CONFIG).exists())):
        run = _as_adapter(run, run.config_folder or folder)
    if "max_grad_norm" in arguments and not is_deepspeed:  # DeepSpeed clips by its own config.
        norm = arguments["max_grad_norm"]
        run = run._replace(settings={"max_grad_norm": norm if norm and norm > 0 else None})

    # Trainer's own optimizer has two groups. DeepSpeed drops an adapter's second, which is empty.
    [optimizer] = run.optimizers
    is_custom = len(optimizer.groups) != 2 - bool(run.adapter and is_deepspeed)
    writer: Writer | str = _writer(folder, run, progress)
    if is_deepspeed and (optimizer.schedulers or is_custom):
        writer = "Trainer cannot load the optimizer or the scheduler of DeepSpeed's config"
    if (folder / _SCHEDULER).exists():
        state = _record.with_numbers(open_part(folder / _SCHEDULER))
        formula = functools.partial(_schedule, state, arguments, progress["max_steps"])
        # The scheduler is behind by the steps that a loss scaler skipped.
        clock = Clock(_schedules.position(state) - step)
        scheduler = Scheduler(state, clock, formula if "lr_lambdas" in state else None)
        questions = _schedule_questions(
            state, arguments, progress, is_custom=is_custom and not is_deepspeed
        )
        optimizers = [optimizer._replace(schedulers=[scheduler])]
        run = run._replace(optimizers=optimizers, missing=[*run.missing, *questions])
    tools = " and ".join(filter(None, (run.framework, run.adapter and "PEFT")))
    framework = f"Trainer with {tools}" if tools else "Trainer"
    return run._replace(framework=framework, step=step, writer=writer)


def _progress(path: Path) -> StateDict:
    progress = read_json(path)
    kinds = {"global_step": int, "max_steps": int, "epoch": int | float | None}
    with decoding(repr(path.name)):
        for key, kind in kinds.items():
            if not isinstance(progress.get(key), kind):
                raise ValueError(f"Its {key!r} must be a number, but is {progress.get(key)!r:.50}.")
    return progress


def _arguments(path: Path) -> StateDict:
    """Returns the fields of the pickled `TrainingArguments`, with each enum as its value."""
    with decoding(repr(path.name)):
        fields = formats.parse_tree(path).state.items() if path.exists() else ()
    return {k: x.args[0] if isinstance(x, Placeholder) and x.args else x for k, x in fields}


def _as_adapter(run: SavedRun, folder: Path) -> SavedRun:
    """Gives an adapter's weights the names that they have in PEFT's file."""
    config = read_json(folder / _ADAPTER_CONFIG) if (folder / _ADAPTER_CONFIG).exists() else {}
    if config.get("ensure_weight_tying") and any("lora_embedding" in n for n in run.weights):
        raise ValueError(
            "With `ensure_weight_tying`, the LoRA matrices of its embedding and its head share "
            "their memory but have separate moments. No optimizer here can step them that way."
        )
    # DeepSpeed saves an adapter's weights under the model's names, which include ".default".
    weights = {_record.without_adapter(name, "default"): x for name, x in run.weights.items()}
    # After the vocabulary is resized, a module in `modules_to_save` is in the file twice.
    first = {name: name.replace(".modules_to_save.", ".") for name in weights}
    names = sorted(weights, key=lambda name: first[name] != name)
    weights = {name: weights.get(first[name], weights[name]) for name in names}
    return run._replace(weights=weights, adapter=run.adapter or "default")


def _schedule_questions(
    state: StateDict, arguments: StateDict, progress: StateDict, *, is_custom: bool
) -> Iterator[Missing]:
    """Yields what the caller must settle, even if Trainer's formula gives the saved rate."""
    if "lr_lambdas" not in state or (name := arguments.get("lr_scheduler_type")) not in TRAINER:
        return
    if is_custom or not np.allclose(state["base_lrs"], arguments["learning_rate"], atol=0):
        text = (
            "The run had its own optimizer, and may have had its own scheduler. Pass "
            f"lr_lambda='trainer' if it used Trainer's {name!r}, and otherwise its function."
        )
        yield Missing(text, ("lr", "lr_lambda"))
    total = progress["max_steps"]
    if "total" in _schedules.argument_names(TRAINER[name]) and progress["global_step"] >= total:
        text = f"The schedule ended at step {total:,}. Pass lr=, or read an earlier checkpoint."
        yield Missing(text, ("lr", "lr_lambda"))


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
    taken = _schedules.argument_names(TRAINER[name])
    if unknown := options.keys() - taken:
        raise UnknownScheduleError(f"the lr_scheduler_kwargs {listing(unknown)} are not known")
    known = {"base": state["base_lrs"][group], "warmup": warmup, "total": total} | options
    return Schedule.of(name, **{key: known[key] for key in taken if key in known})


def _writer(source: Path, run: SavedRun, progress: StateDict) -> Writer:
    """Returns the writer of an ordinary checkpoint, even for a sharded or a quantized run."""
    default = source / ("adapter_model.safetensors" if run.adapter else "model.safetensors")
    file = (run.config_folder and _weights_file(run.config_folder)) or default
    file_of = dict.fromkeys(run.weights, str(file.relative_to(source)))
    file_of = read_json(file)["weight_map"] if file.suffix == ".json" else file_of
    names = [old.relative_to(source) for old in source.rglob("*") if old.is_file()]
    # Only a sharded job could load its own files, so an ordinary checkpoint must not have them.
    dropped = () if run.config_folder else _SHARDED_STATE
    kept = [str(name) for name in names if not any(map(Path(name.parts[0]).match, dropped))]

    def save(path: Path, step: int, weights: StateDict, optimizers: list[StateDict]) -> list[str]:
        shards = dict.fromkeys(file_of.values())
        for name in kept:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            # Only the content is copied, since an old file may be read-only, or a link.
            if name not in (*shards, _OPTIMIZER, _SCHEDULER, _STATE):
                shutil.copyfile(source / name, path / name)
        for shard in shards:
            write = FORMATS["safetensors" if shard.endswith(".safetensors") else "torch"]
            write({name: weights[name] for name in weights if file_of[name] == shard}, path / shard)
        groups = (optimizer := _record.numbered(optimizers[0]))["param_groups"]
        # Trainer expects the empty second group that DeepSpeed dropped, in the scheduler too.
        if lacks_empty_group := run.framework == "DeepSpeed" and len(groups) == 1:
            groups.append(groups[0] | {"params": [], "weight_decay": 0.0})
        FORMATS["torch"](optimizer, path / _OPTIMIZER)

        def advanced(state: StateDict) -> Any:
            lists = {
                k: 2 * x for k, x in state.items() if isinstance(x, list) and lacks_empty_group
            }
            return _schedules.advanced(state | lists, step - progress["global_step"], groups)

        if (source / _SCHEDULER).exists():
            revise(source / _SCHEDULER, path / _SCHEDULER, advanced)
        epoch = (progress.get("epoch") or 0) * step / max(progress["global_step"], 1)
        new = progress | {"global_step": step, "epoch": epoch}
        (path / _STATE).write_text(json.dumps(new, indent=2, sort_keys=True) + "\n")
        return []

    written = *_TRAINING_STATE, *map(glob.escape, kept)
    return Writer(formats.folder_kind("Trainer checkpoint", _is_checkpoint, written), save)
