"""Makes the archives in this folder with the real tools, on CPU processes.

    pip install deepspeed==0.20.4 bitsandbytes==0.51.0 torchao==0.18.0
    python tests/interop/large_runs/make.py [NAME ...]

Each run trains a tiny Llama for 20 steps. Its archive holds the checkpoint of step 10 under
`run`, and `expected.safetensors`: the batches, the 20 losses, and the tool's own view of the
weights and moments at step 10. An archive that exists is kept, unless it is named.
"""

import functools
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from itertools import chain
from pathlib import Path

import accelerate
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import fully_shard

HERE = Path(__file__).resolve().parent
SLOTS = "exp_avg", "exp_avg_sq"
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29511",
}
# These are large, or are another project's code or text.
LEFT_OUT = "rng_state*", "zero_to_*.py", "README.md"

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TOKENS = torch.randint(3, (20, 6, 8), generator=torch.Generator().manual_seed(0)).cumsum(-1)


def llama(*, width=8, large=False, frozen=False, lora=False):
    """Its sizes are no multiples of the ranks. Only the large one has tensors to quantize."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=19,
        hidden_size=32 if large else width,
        intermediate_size=136 if large else 13,
        num_hidden_layers=1 if large else 2,
        num_attention_heads=1 if width % 4 else 2,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.gate_proj.weight.requires_grad_(not frozen)
    if not lora:
        return model
    import peft

    base = {f"base.{name}": x.detach().clone() for name, x in model.named_parameters()}
    adapter = peft.LoraConfig("CAUSAL_LM", r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, adapter)
    model.base_weights = base
    return model


def loss_of(model, step, losses):
    """Each rank takes its share of the step's batch. The mean over the ranks is recorded."""
    tokens = TOKENS[step, RANK::RANKS]
    loss = model(input_ids=tokens, labels=tokens).loss
    total = loss.detach().float().clone()
    if RANKS > 1:
        dist.all_reduce(total)
    losses.append(total / RANKS)
    return loss


def view_of(model, weight, moment):
    """Every parameter, and the moments of the trained ones."""
    view = {}
    for name, param in model.named_parameters():
        view[f"weight.{name}"] = weight(param)
        for slot in SLOTS if param.requires_grad else ():
            view[f"{slot}.{name}"] = moment(param, slot)
    return {name: x.detach().clone().contiguous() for name, x in view.items()}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def plain_view(model, optimizer):
    return view_of(model, whole, lambda param, slot: whole(optimizer.state[param][slot]))


def with_trainer(model, look, resume=None, **arguments):
    losses, view = [], dict(getattr(model, "base_weights", {}))

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, *_, **__):
            self.model_accepts_loss_kwargs = False
            return loss_of(model, self.state.global_step, losses)

        def _save_checkpoint(self, *args, **kwargs):
            if self.state.global_step == 10:
                super()._save_checkpoint(*args, **kwargs)
                view.update(look(self.model, self.optimizer))

    settings = {"max_steps": 20, "save_steps": 10, "warmup_steps": 4, "learning_rate": 3e-3}
    settings |= {"weight_decay": 0.1, "per_device_train_batch_size": 1, "optim": "adamw_torch"}
    settings |= {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    settings = transformers.TrainingArguments("out", **settings | arguments)
    data = [{"input_ids": TOKENS[0, 0]}] * 60
    Trainer(model, settings, train_dataset=data).train(resume)
    return "out/checkpoint-10", view, losses


def zero(stage, *, bf16=False, own=None, optim="adamw_torch", **model):
    import deepspeed
    from deepspeed import utils

    deepspeed.comm.torch.build_shm_op = lambda: None
    accelerate.PartialState._prepare_backend = lambda *_, **__: (
        "gloo",
        accelerate.DistributedType.MULTI_CPU,
    )
    deepspeed.init_distributed("gloo")

    def weight(param):
        if param.requires_grad and (stage or bf16):
            return utils.safe_get_full_fp32_param(param)
        with deepspeed.zero.GatheredParameters([param]):
            return param.detach().clone()

    def look(model, optimizer):
        if optim != "adamw_torch":  # DeepSpeed has no view of a quantized state.
            return {f"weight.{name}": weight(x) for name, x in model.named_parameters()}
        if stage in (1, 2):  # By itself, it links only the first group's moments to their views.
            optimizer.optimizer._relink_hp_params_optimizer_state()
        if stage:
            return view_of(model, weight, utils.safe_get_full_optimizer_state)
        if own:
            wrapper = optimizer.optimizer
            [params], [flat] = wrapper.fp16_groups, wrapper.fp32_groups_flat

            def parts(vector):
                pieces = vector.split([param.numel() for param in params])
                return {param: x.view_as(param) for param, x in zip(params, pieces, strict=True)}

            entry = wrapper.optimizer.state[flat]
            return view_of(model, parts(flat).get, lambda param, slot: parts(entry[slot])[param])
        while not isinstance(optimizer, torch.optim.AdamW):
            wrapper, optimizer = optimizer, optimizer.optimizer
        if not bf16:
            return plain_view(model, optimizer)
        pairs = zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True)
        master = dict(pairs)
        return view_of(model, master.get, lambda param, slot: optimizer.state[master[param]][slot])

    config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    config |= {"gradient_clipping": "auto", "bf16": {"enabled": bf16}, **(own or {})}
    config["zero_optimization"] = {"stage": stage, "sub_group_size": 150}
    config["zero_optimization"] |= {"parameter_alignment": True} if stage == 1 else {}
    config["zero_optimization"] |= {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    return with_trainer(llama(**model), look, deepspeed=config, bf16=bf16, optim=optim)


def own_parts(scheduler, **params):
    """DeepSpeed's own FusedAdam, and one of its schedulers."""
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}
    params |= {"warmup_num_steps": "auto", "total_num_steps": "auto"}
    return {"optimizer": optimizer, "scheduler": {"type": scheduler, "params": params}}


def fsdp(kind, **model):
    start = accelerate.state.AcceleratorState.__init__

    def forced(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):  # Accelerate wants a GPU for it.
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    accelerate.state.AcceleratorState.__init__ = forced
    config = {"version": 2, "state_dict_type": f"{kind}_STATE_DICT"}
    return with_trainer(llama(**model), plain_view, fsdp=True, fsdp_config=config)


def bitsandbytes(optim, *, large=True):
    from bitsandbytes.functional import dequantize_blockwise

    def look(model, optimizer):
        def moment(param, slot):
            entry, i = optimizer.state[param], SLOTS.index(slot) + 1
            if (codes := entry[f"state{i}"]).dtype != torch.uint8:
                return codes
            scales, table = entry[f"absmax{i}"], entry[f"qmap{i}"]
            return dequantize_blockwise(codes, absmax=scales, code=table, blocksize=256)

        return view_of(model, whole, moment) if large else {}

    return with_trainer(llama(large=large), look, optim=optim)


def bitsandbytes_lamb():
    import bitsandbytes as bnb

    transformers.Trainer.get_optimizer_cls_and_kwargs = lambda *_: (bnb.optim.LAMB, {"lr": 3e-3})
    return bitsandbytes("adamw_torch", large=False)


def torchao(optim):
    def look(model, optimizer):
        def moment(param, slot):
            value = optimizer.state[param][slot]
            return value.dequantize() if hasattr(value, "codes") else value

        return view_of(model, whole, moment)

    return with_trainer(llama(large=True), look, optim=optim)


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def adamw(model):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 1e-2}]
    optimizer = torch.optim.AdamW(groups, 3e-3)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)


def own_loop(**options):
    """As torchtitan saves: the weights at the top, and the optimizer flattened."""
    model, losses = sharded(llama()), []
    optimizer, scheduler = adamw(model)
    for step in range(20):
        if step == 10:
            flat = dsd.StateDictOptions(flatten_optimizer_state_dict=True)
            weights, saved = dsd.get_state_dict(model, optimizer, options=flat)
            rest = {"optimizer": saved, "lr_scheduler": scheduler.state_dict(), "step": step}
            dcp.save(weights | rest, checkpoint_id="out", **options)
            view = plain_view(model, optimizer)
        optimizer.zero_grad()
        loss_of(model, step, losses).backward()
        optimizer.step()
        scheduler.step()
    return "out", view, losses


def lightning(resume=None):
    import lightning
    from lightning.pytorch import strategies

    losses, view = [], {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama = llama()

        def configure_model(self):
            if RANKS > 1:
                sharded(self.llama)

        def configure_optimizers(self):
            optimizer, scheduler = adamw(self.llama)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def training_step(self, *_):
            return loss_of(self.llama, self.global_step, losses)

        def on_train_batch_end(self, *_):
            if self.global_step == 10:
                self.trainer.save_checkpoint("out/step=10.ckpt")
                view.update(plain_view(self, self.trainer.optimizers[0]))

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    strategy = strategies.ModelParallelStrategy(RANKS, 1) if RANKS > 1 else "auto"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=RANKS, strategy=strategy, max_steps=20, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(4 * RANKS)), ckpt_path=resume)
    return "out/step=10.ckpt", view, losses


part = functools.partial
# By name, the number of ranks and what each of them runs.
RUNS = {
    "zero0": (2, part(zero, 0)),
    "zero0-bf16": (2, part(zero, 0, bf16=True)),
    "zero0-fused": (2, part(zero, 0, bf16=True, own=own_parts("WarmupCosineLR"))),
    "zero1": (3, part(zero, 1, frozen=True, width=6)),
    "zero2-bf16": (3, part(zero, 2, bf16=True, own=own_parts("WarmupCosineLR"))),
    "zero2-fused": (2, part(zero, 2, own=own_parts("WarmupDecayLR", warmup_max_lr="auto"))),
    "zero2-bnb": (2, part(zero, 2, large=True, optim="adamw_bnb_8bit")),
    "zero3": (3, part(zero, 3, frozen=True)),
    "zero3-lora": (2, part(zero, 3, lora=True)),
    "fsdp-sharded": (3, part(fsdp, "SHARDED", frozen=True)),
    "fsdp-full": (2, part(fsdp, "FULL")),
    "fsdp-lora": (2, part(fsdp, "SHARDED", lora=True)),
    "lightning-sharded": (2, lightning),
    "loop-dcp": (2, part(own_loop, use_collectives=False)),
    "bnb-8bit": (1, part(bitsandbytes, "adamw_bnb_8bit")),
    "bnb-lion": (1, part(bitsandbytes, "lion_8bit", large=False)),
    "bnb-lamb": (1, bitsandbytes_lamb),
    "torchao-8bit": (1, part(torchao, "adamw_torch_8bit")),
    "torchao-4bit": (1, part(torchao, "adamw_torch_4bit")),
    "unquantized": (1, lambda: with_trainer(llama(large=True), lambda *_: {})),
}


def be_a_rank(name):
    torch.set_num_threads(1)
    if RANKS > 1:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=RANK, world_size=RANKS)
    folder, view, losses = RUNS[name][1]()
    if RANK == 0:
        extras = {"tokens": TOKENS, "losses": torch.stack(losses)}
        safetensors.torch.save_file(view | extras, "expected.safetensors")
        if name != "unquantized":  # Only its losses are of use.
            shutil.copytree(folder, "run", ignore=shutil.ignore_patterns(*LEFT_OUT))
    if RANKS > 1:
        dist.barrier()


def make(name):
    ranks = RUNS[name][0]
    with tempfile.TemporaryDirectory() as folder:
        started = [
            subprocess.Popen(
                [sys.executable, HERE / "make.py", name],
                cwd=folder,
                env=os.environ
                | ENVIRONMENT
                | dict.fromkeys(("RANK", "LOCAL_RANK")[: 1 + (ranks > 1)], str(rank))
                | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
            )
            for rank in range(ranks)
        ]
        try:
            if any(process.wait(900) for process in started):
                raise SystemExit(f"{name} failed.")
        finally:
            for process in started:
                process.kill()
        with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
            for path in (*Path(folder).glob("run"), Path(folder, "expected.safetensors")):
                archive.add(path, path.name)


if __name__ == "__main__":
    if "RANK" in os.environ:
        be_a_rank(sys.argv[1])
    else:
        for name in sys.argv[1:] or [n for n in RUNS if not (HERE / f"{n}.tar.xz").exists()]:
            make(name)
