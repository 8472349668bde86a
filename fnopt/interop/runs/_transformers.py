"""What only `transformers` knows of a model: its parameters' order, and their form in a file.

These functions import torch, and are called only for a run whose optimizer has no usable names.
"""

import importlib
import math
import re
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from fnopt._common.tiling import Shape
from fnopt.interop.formats import read_json
from fnopt.interop.formats._files import row_major
from fnopt.interop.mapping._links import Fuse, Link, Stack, Transpose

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


def build(folder: Path, adapter: str | None) -> Any:
    """Builds a checkpoint's model on the meta device, with no download and no remote code.

    An adapter's base model must be in a local folder, or have its config in the hub's cache.
    """
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    fields = read_json(folder / "adapter_config.json") if adapter else {}
    # Some models fetch a part from the hub while they are built, whatever they are told.
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with warnings.catch_warnings(action="ignore"), offline, torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(
            fields["base_model_name_or_path"] if adapter else folder,
            revision=fields.get("revision"),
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


def trainer_groups(model: Any) -> list[list[str]]:
    """Returns the names in Trainer's two param groups: with weight decay, and without."""
    layer_norm = importlib.import_module("torch").nn.LayerNorm
    norms = tuple(f"{n}." for n, module in model.named_modules() if isinstance(module, layer_norm))
    groups: list[list[str]] = [[], []]
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups[bool(_NO_DECAY.search(name.lower())) or name.startswith(norms)].append(name)
    return groups


def parts_in_file(model: Any) -> dict[str, dict[str, Link]]:
    """Returns the tensors that `save_pretrained` makes of each parameter, with their links to it.

    It runs transformers' own conversion on the meta device, and keeps it from copying. Each result
    is then a view of a parameter, whose offset and strides say which part it is. A parameter that
    is converted in another way, such as by interleaving its rows, gets no parts.
    """
    if not hasattr(model, "save_pretrained"):
        return {}
    torch = importlib.import_module("torch")
    try:
        revert = importlib.import_module("transformers.core_model_loading").revert_weight_conversion
    except ImportError:  # Before transformers 5, a file has the model's own tensors.
        return {}

    class NoCopies(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
            is_copy = function in (torch.Tensor.contiguous, torch.Tensor.clone)
            return args[0] if is_copy else function(*args, **kwargs or {})

    params = {name: torch.empty(x.shape, device="meta") for name, x in model.named_parameters()}
    name_of = {id(x): name for name, x in params.items()}
    found: dict[str, dict[str, Link]] = {name: {} for name in params}
    with NoCopies():
        tensors = revert(model, params)
    for saved_name, tensor in tensors.items():
        name = name_of.get(id(tensor if tensor._base is None else tensor._base))
        if name and (link := _link(tensor, name, tuple(params[name].shape))):
            found[name][saved_name] = link
    covered = {n: sum(math.prod(x.torch_shape) for x in found[n].values()) for n in params}
    return {name: found[name] if covered[name] == x.numel() else {} for name, x in params.items()}


def _link(view: Any, name: str, shape: Shape) -> Link | None:
    """Returns the link from a view to its contiguous parameter, if the view is a box within it."""
    offsets = tuple(map(int, np.unravel_index(view.storage_offset(), shape)))
    sizes: dict[int, int] = {}  # By the parameter's axis, in the order of the view's.
    for size, stride in zip(view.shape, view.stride(), strict=True):
        free = (i for i, x in enumerate(row_major(shape)) if x == stride and i not in sizes)
        if (axis := next((i for i in free if offsets[i] + size <= shape[i]), None)) is None:
            return None
        sizes[axis] = size
    link = Link(name, tuple(view.shape), shape, (Transpose(tuple(np.argsort([*sizes]).tolist())),))
    for i, (start, total) in enumerate(zip(offsets, shape, strict=True)):
        link = link.then(Fuse(i, start, sizes[i], total) if i in sizes else Stack(i, start, total))
    return link
