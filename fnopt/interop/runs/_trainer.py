"""A checkpoint folder of Hugging Face's Trainer, with a whole model or a PEFT adapter."""

import contextlib
import functools
import importlib
import json
import math
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fnopt._common.errors import decoding
from fnopt._common.names import listing
from fnopt._storage import Kind
from fnopt.interop.formats import FORMATS, Placeholder, open_tree, read_json, revise
from fnopt.interop.runs._formulas import TRAINER, Schedule
from fnopt.interop.runs._saved import SavedRun, StateDict, optimizer_in
from fnopt.interop.runs._schedulers import Clock, Scheduler, UntoldError, parameters, position

STATE = "trainer_state.json"
_OPTIMIZER, _SCHEDULER, _ARGUMENTS = "optimizer.pt", "scheduler.pt", "training_args.bin"
# In the order in which Trainer looks for them.
_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
_OTHER_LAYOUTS = {
    "global_step*": "DeepSpeed, which divides the optimizer's state among its ranks",
    "*_fsdp*": "FSDP. Open its files with `interop.read`, and use a `ParamMap`",
    "rank*-optimizer.pt": "PyTorch/XLA's FSDP, which saves an optimizer for each rank",
}
# Trainer gives no decay to these names, nor to what is in an `nn.LayerNorm`.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_PEFT_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def checkpoints_in(folder: Path) -> list[Path]:
    """Those of an `output_dir`, with the latest last."""
    return sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))


def _is_checkpoint(folder: Path) -> bool:
    """An `output_dir` has a state too, after `Trainer.save_state`, and must never be replaced."""
    is_whole = all((folder / name).is_file() for name in (STATE, _OPTIMIZER))
    return is_whole and not checkpoints_in(folder)


class TrainerRun(SavedRun):
    kind = Kind("Trainer checkpoint", True, lambda taken: _is_checkpoint(taken.path))

    def __init__(self, folder: Path) -> None:
        for pattern, layout in _OTHER_LAYOUTS.items():
            if not (folder / _OPTIMIZER).exists() and any(folder.glob(pattern)):
                raise ValueError(f"It was saved with {layout}.")
        if not (folder / _OPTIMIZER).exists():
            raise ValueError(
                f"It has no {_OPTIMIZER}, as with `save_only_model`. Use `interop.read`."
            )
        if not (found := [name for name in _WEIGHTS if (folder / name).exists()]):
            raise ValueError(f"It has no weights: none of {listing(_WEIGHTS)}.")
        self.source, self._weights_file = folder, folder / found[0]
        self.framework = "Trainer with PEFT" if found[0].startswith("adapter") else "Trainer"
        self._state = read_json(folder / STATE)
        with decoding(repr(STATE)):
            self.step, self._total = int(self._state["global_step"]), int(self._state["max_steps"])
        self.weights, self.optimizers = (
            open_tree(self._weights_file),
            [open_tree(folder / _OPTIMIZER)],
        )
        self._arguments = _arguments(folder / _ARGUMENTS)
        if re.search("[48]bit", optim := self._arguments.get("optim", "")):
            raise ValueError(f"Its optimizer is {optim}, whose state is quantized.")
        self.settings = {"decoupled_weight_decay": True} if optim.startswith("adamw") else {}
        if "max_grad_norm" in self._arguments:
            self.settings["max_grad_norm"] = max(self._arguments["max_grad_norm"] or 0, 0) or None
        if (folder / _SCHEDULER).exists():
            state = open_tree(folder / _SCHEDULER)
            # It is behind by the steps that a loss scaler skipped.
            clock = Clock(position(state) - self.step)
            self.schedulers = [[Scheduler(state, clock, self._schedule)]]
            self._lambdas = state.get("lr_lambdas")
            # Trainer's own optimizer has two groups, at one rate.
            rates = state.get("base_lrs", [])
            if self._lambdas and rates != [self._arguments.get("learning_rate")] * 2:
                self.doubts_of_rates = (
                    "whether the run brought its own scheduler, as it did its own optimizer "
                    "(lr_scheduler_type is used, unless you pass lr=)",
                )
            formula = TRAINER.get(self._arguments.get("lr_scheduler_type", ""))
            has_end = self._lambdas and formula and "total" in parameters(formula)
            if has_end and self.step >= self._total:
                self.doubts_of_rates += (
                    f"how the rate goes on, since its schedule ended at step {self._total:,} "
                    "(pass lr=, or read an earlier checkpoint)",
                )
        else:
            self.schedulers = [[]]

    def _schedule(self, base: float) -> Schedule:
        arguments = self._arguments
        if (name := arguments.get("lr_scheduler_type")) not in TRAINER:
            raise UntoldError(f"{name!r} is not known" if name else f"there is no {_ARGUMENTS}")
        # Only a constant rate has a plain function, which leaves `None`. The rest leave a dict.
        if self._lambdas[0] != (None if name == "constant" else {}):
            raise UntoldError(f"its LambdaLR is not Trainer's {name!r}, and saves no function")
        # A share of all steps is `warmup_ratio` before transformers 5, and `warmup_steps` since.
        steps = arguments.get("warmup_steps") or 0
        share = steps or arguments.get("warmup_ratio") or 0
        warmup = int(steps) if steps >= 1 else math.ceil(self._total * share)
        options = {
            k: x for k, x in (arguments.get("lr_scheduler_kwargs") or {}).items() if x is not None
        }
        if name == "polynomial":
            options["min_lr"] = options.pop("lr_end", 1e-7)
        if "min_lr" in options:
            options["min_lr_rate"] = options.pop("min_lr") / arguments["learning_rate"]
        options = {} if name.startswith("constant") else options
        taken = parameters(TRAINER[name])
        if unknown := options.keys() - taken:
            raise UntoldError(f"the lr_scheduler_kwargs {listing(unknown)} are not known")
        known = {"base": base, "warmup": warmup, "total": self._total} | options
        return Schedule.of(name, **{key: known[key] for key in taken if key in known})

    def build_model(self) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"), _offline():
                return (
                    _with_adapter(self.source) if "PEFT" in self.framework else _model(self.source)
                )
        except Exception as error:  # Whatever a model's code raises, the remedy is the same.
            cause = f"{type(error).__name__}: {error}"
            return f"the model cannot be built from its config ({cause:.300})."

    def grouped(self, model: Any) -> list[list[str]]:
        layer_norm = importlib.import_module("torch").nn.LayerNorm
        norms = tuple(
            f"{n}." for n, module in model.named_modules() if isinstance(module, layer_norm)
        )
        groups: list[list[str]] = [[], []]
        for name, param in model.named_parameters():
            if param.requires_grad:
                groups[bool(_NO_DECAY.search(name.lower())) or name.startswith(norms)].append(name)
        return groups

    def save(self, path: Path, step: int, weights: StateDict, optimizers: list[StateDict]) -> None:
        file_of = dict.fromkeys(weights, self._weights_file.name)
        if self._weights_file.suffix == ".json":
            file_of = read_json(self._weights_file)["weight_map"]
        shards = dict.fromkeys(file_of.values())
        fresh = {*shards, _OPTIMIZER, _SCHEDULER, STATE}
        # By content, since the old files may be read-only, or links into a hub's cache.
        for old in sorted(self.source.rglob("*")):
            if old.is_file() and str(name := old.relative_to(self.source)) not in fresh:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, path / name)
        for shard in shards:
            save = FORMATS["safetensors" if shard.endswith(".safetensors") else "torch"]
            save({name: weights[name] for name in weights if file_of[name] == shard}, path / shard)

        [optimizer], [schedulers] = optimizers, self.schedulers
        revise(
            self.source / _OPTIMIZER, path / _OPTIMIZER, lambda old: optimizer_in(old, optimizer)
        )
        if schedulers:
            move = functools.partial(schedulers[0].moved, count=step, saved=optimizer)
            revise(self.source / _SCHEDULER, path / _SCHEDULER, move)
        epoch = (self._state.get("epoch") or 0) * step / max(self.step, 1)
        state = self._state | {"global_step": step, "epoch": epoch}
        (path / STATE).write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")


def _arguments(path: Path) -> Mapping[str, Any]:
    """The fields of the pickled `TrainingArguments`, with each enum as its value."""
    if not path.exists():
        return {}
    with decoding(repr(path.name)):
        fields = open_tree(path).state.items()
    return {k: x.args[0] if isinstance(x, Placeholder) and x.args else x for k, x in fields}


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some models fetch a part from the hub while they are built, whatever they are told."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _model(folder: Path, class_name: str | None = None) -> Any:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    config = transformers.AutoConfig.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, attn_implementation="eager"
    )
    cls = getattr(transformers, class_name or config.architectures[0])
    with torch.device("meta"):
        if issubclass(cls, transformers.PreTrainedModel):
            return cls(config)
        return cls.from_config(config, trust_remote_code=False)


def _with_adapter(folder: Path) -> Any:
    fields = read_json(folder / "adapter_config.json")
    if not (base := fields.get("base_model_name_or_path")) or not Path(base).is_dir():
        raise ValueError(f"Its base model, {base!r}, is no local folder.")
    torch, peft = map(importlib.import_module, ("torch", "peft"))
    known = (fields.get("auto_mapping") or {}).get("base_model_class")
    model = _model(Path(base), known or _PEFT_TASKS.get(fields.get("task_type")))
    config = peft.PeftConfig.from_pretrained(str(folder), local_files_only=True)
    # Other ways to initialize read the base model's values.
    config.inference_mode, config.init_lora_weights = False, True
    with torch.device("meta"):
        return peft.get_peft_model(model, config)
