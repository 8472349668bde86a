"""Real runs of Trainer, PEFT and Lightning take 10 steps there, 10 here and 10 more there.

Importing those is slow, so only `make test-slow` collects this file.
"""

import argparse
import collections
import functools
import json
import os
import re
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
torch, transformers, peft, lightning = map(
    pytest.importorskip, ("torch", "transformers", "peft", "lightning")
)

from fnopt import interop  # noqa: E402
from fnopt.cli import main  # noqa: E402
from fnopt.interop.mapping._links import as_lazy  # noqa: E402
from fnopt.interop.runs import _transformers, open_runs  # noqa: E402
from fnopt.interop.runs._record import Source  # noqa: E402
from fnopt.interop.runs._schedules import TRAINER, rate_schedules  # noqa: E402
from tests.interop import decoder, large_runs, llama  # noqa: E402
from tests.interop.helpers import as_numpy, assert_same  # noqa: E402
from tests.interop.large_runs import make  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::(lightning|peft|transformers|accelerate|torch)"),
]

TOKENS = torch.from_numpy(np.random.default_rng(0).integers(4, size=(28, 8)).cumsum(-1))
AUTO = (jax.sharding.AxisType.Auto,)


def assert_close(losses, reference):
    assert len(losses) == 10
    np.testing.assert_allclose(losses, reference, rtol=0, atol=1e-5)


def train(loss, params, tx, state, batches):
    return decoder.train(jax.jit(jax.value_and_grad(loss)), params, tx, state, batches)


def names_in(run):
    return [group["params"] for optimizer in run._run.optimizers for group in optimizer.groups]


def new_llama(layers, seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def with_trainer(model, folder, resume=None, optimizer=None, **arguments):
    """Trains to step 30, and returns the batch and the loss of each step that it took."""
    batches, losses = collections.defaultdict(list), collections.Counter()

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches[self.state.global_step].append(inputs["input_ids"].numpy())
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            losses[self.state.global_step] += loss.item()
            return loss

    defaults = {"max_steps": 30, "save_steps": 10, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 3e-3, "weight_decay": 0.1, "warmup_steps": 4}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    settings = transformers.TrainingArguments(str(folder), **defaults | quiet | arguments)
    data = [{"input_ids": x, "labels": x} for x in TOKENS]
    trainer = Recording(model, settings, train_dataset=data, optimizers=(optimizer, None))
    trainer.train(resume and str(resume))
    return list(map(np.concatenate, batches.values())), list(losses.values())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A Llama of 2 layers, as Trainer's defaults leave it."""
    folder = tmp_path_factory.mktemp("trainer")
    return folder, *with_trainer(new_llama(2), folder)


def test_a_llama_goes_to_a_stacked_fused_and_sharded_twin_and_back(tmp_path):
    arguments = {"gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine"}
    batches, reference = with_trainer(model := new_llama(12), tmp_path, **arguments)
    # Trainer shards only a large model by itself.
    folder, config = tmp_path / "checkpoint-10", model.config
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(
        tmp_path / "shards", max_shard_size="30KB"
    )
    (folder / "model.safetensors").unlink()
    shutil.copytree(tmp_path / "shards", folder, dirs_exist_ok=True)

    run = interop.read_run(folder)
    like = llama.abstract_params(config, jax.make_mesh((8,), ("x",), AUTO))
    mapping = llama.param_map(run.weights, like)
    params, tx, state = run.resume(like, mapping=mapping)
    assert state.exp_avg["layers"]["mlp"]["gate_up"]["kernel"].sharding.spec[2] == "x"
    loss = functools.partial(llama.loss, config)
    params, state, losses = train(loss, params, tx, state, batches[10:20])
    assert_close(losses, reference[10:20])

    run.write(back := tmp_path / "back", params, tx, state, mapping=mapping)
    assert sorted(p.name for p in back.iterdir()) == sorted(p.name for p in folder.iterdir())
    _, losses = with_trainer(new_llama(12, seed=1), tmp_path / "later", back, **arguments)
    assert_close(losses, reference[20:])


def test_trainer_with_pytorchs_names_and_layouts(trained, tmp_path):
    folder, batches, reference = trained
    run = interop.read_run(folder / "checkpoint-10")
    params, tx, state = run.resume()
    assert (run.step, state.count, "lm_head.weight" in params) == (10, 10, False)
    loss = functools.partial(decoder.loss, heads=4)
    params, state, losses = train(loss, params, tx, state, batches[10:20])
    assert_close(losses, reference[10:20])
    run.write(tmp_path / "back", params, tx, state)
    assert_close(with_trainer(new_llama(2, seed=1), tmp_path, tmp_path / "back")[1], reference[20:])
    ours, theirs = (p / "scheduler.pt" for p in (tmp_path / "back", folder / "checkpoint-20"))
    expected = torch.load(theirs)
    assert torch.load(ours) == expected | {"_last_lr": pytest.approx(expected["_last_lr"])}


def test_every_source_of_the_order_agrees(trained, monkeypatch, capsys):
    folder = trained[0] / "checkpoint-10"
    with torch.device("meta"):
        model = new_llama(2)
    names = [name for name, _ in model.named_parameters()]
    groups = [[n for n in names if "norm" not in n], [n for n in names if "norm" in n]]
    assert names_in(interop.read_run(folder)) == groups
    monkeypatch.setitem(sys.modules, "transformers", None)
    for source in ({"model": model}, {"names": groups}, {"names": groups[0] + groups[1]}):
        assert names_in(interop.read_run(folder, **source)) == groups
    with pytest.raises(ValueError, match="cannot be built.*Pass model=.*or names="):
        interop.read_run(folder)
    with pytest.raises(ValueError, match="names= may be out of order"):
        interop.read_run(folder, names=names)
    assert main(["inspect", str(folder)]) == 0
    assert "Schedule: linear(base=0.003, warmup=4, total=30)" in capsys.readouterr().out


def test_a_config_cannot_bring_its_own_code(trained, tmp_path):
    folder = shutil.copytree(trained[0] / "checkpoint-10", tmp_path / "run")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="cannot be built"):
        interop.read_run(folder)
    assert not (tmp_path / "ran").exists()


SCHEDULES = [
    *((name, None) for name in ("constant", "constant_with_warmup", "linear", "cosine")),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {"num_cycles": 2}),
    ("cosine_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-4, "warmup_lr_rate": 0.2}),
    ("polynomial", None),
    ("polynomial", {"lr_end": 1e-4, "power": 2.0}),
    ("inverse_sqrt", None),
    ("inverse_sqrt", {"timescale": 9}),
    ("warmup_stable_decay", {"num_decay_steps": 8}),
    (
        "warmup_stable_decay",
        {
            "num_decay_steps": 8,
            "warmup_type": "cosine",
            "decay_type": "1-sqrt",
            "min_lr_ratio": 0.1,
        },
    ),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 8, "warmup_type": "1-sqrt", "decay_type": "linear"},
    ),
    ("warmup_stable_decay", {"num_decay_steps": 8, "num_stable_steps": 5}),
]


def test_trainers_schedules(trained, tmp_path):
    by_metric = {"reduce_lr_on_plateau", "greedy"}
    assert {kind.value for kind in transformers.SchedulerType} - by_metric == TRAINER.keys()
    assert dict(SCHEDULES).keys() == TRAINER.keys()
    folder = shutil.copytree(trained[0] / "checkpoint-10", tmp_path / "run")
    for (name, options), warmup in ((s, warmup) for s in SCHEDULES for warmup in (0, 0.11, 5)):
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            learning_rate=3e-3,
            lr_scheduler_type=name,
            lr_scheduler_kwargs=options,
            warmup_steps=warmup,
            report_to="none",
        )
        torch.save(arguments, folder / "training_args.bin")
        optimizer = torch.optim.SGD([torch.ones(1)], 3e-3)
        steps = arguments.get_warmup_steps(30)
        scheduler = transformers.get_scheduler(name, optimizer, steps, 30, options)
        torch.save(scheduler.state_dict() | {"last_epoch": 10}, folder / "scheduler.pt")
        [factor] = scheduler.lr_lambdas
        expected = [3e-3 * factor(t) for t in range(34)]
        [saved] = open_runs(Source(folder))[0].optimizers
        [schedule] = rate_schedules(saved.schedulers, [{"lr": expected[10]}], 10)
        rates = jax.vmap(schedule)(np.arange(34))
        np.testing.assert_allclose(rates, expected, rtol=1e-5, atol=1e-9, err_msg=str(schedule))


def test_a_lora_adapter(tmp_path):
    new_llama(2).save_pretrained(tmp_path / "base")

    def adapted(seed):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        targets = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["model.norm"]}
        return peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, lora_alpha=4, **targets))

    batches, reference = with_trainer(model := adapted(0), tmp_path)
    run, base = interop.read_run(tmp_path / "checkpoint-10"), interop.read(tmp_path / "base")
    base = jax.tree.map(jnp.array, base)

    def loss(adapter, tokens):
        own = {name.removeprefix("base_model.model."): x for name, x in adapter.items()}
        return decoder.loss(base | own, tokens, heads=4)

    params, tx, state = run.resume()
    assert params.keys() == interop.read(tmp_path / "checkpoint-10").keys()
    params, state, losses = train(loss, params, tx, state, batches[10:20])
    assert_close(losses, reference[10:20])
    run.write(tmp_path / "back", params, tx, state)
    assert_close(with_trainer(adapted(1), tmp_path / "later", tmp_path / "back")[1], reference[20:])

    shutil.rmtree(tmp_path / "base")
    names = [name for name, x in model.named_parameters() if x.requires_grad]
    for source in ({}, {"model": model}, {"names": names}):
        assert names_in(interop.read_run(tmp_path / "back", **source)) == names_in(run)


def lora(**options):
    return peft.LoraConfig(
        "CAUSAL_LM", **{"r": 4, "target_modules": ["q_proj", "o_proj"]} | options
    )


@pytest.fixture
def base(tmp_path):
    """Returns a function that loads one saved Llama anew."""
    new_llama(2).save_pretrained(tmp_path / "base")
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "base")


def trained_names(model):
    return [name for name, x in model.named_parameters() if x.requires_grad]


@pytest.mark.parametrize("trained", ["default", "policy"])
def test_the_trained_one_of_two_adapters(base, tmp_path, trained):
    model = peft.get_peft_model(base(), lora(init_lora_weights=False))
    model.add_adapter("policy", lora(init_lora_weights=False))
    model.set_adapter(trained)
    with_trainer(model, tmp_path, max_steps=12)
    folder, place = tmp_path / "checkpoint-10", "" if trained == "default" else "policy"
    expected = interop.read(folder / place)
    for source in ({}, {"model": model}, {"names": trained_names(model)}, {"adapter": trained}):
        run = interop.read_run(folder, **source)
        assert_same({name: np.asarray(x) for name, x in run.weights.items()}, expected)
    params, tx, state = run.resume()
    run.write(tmp_path / "back", jax.tree.map(jnp.zeros_like, params), tx, state)
    for adapter in ("", "policy"):
        weights = interop.read(tmp_path / "back" / adapter).values()
        assert any(x.any() for x in weights) == (adapter != place)

    shutil.copy(folder / place / "adapter_model.safetensors", folder / ("" if place else "policy"))
    with pytest.raises(ValueError, match="adapters 'default', 'policy'.*Pass adapter="):
        interop.read_run(folder)


@pytest.mark.parametrize("case", ["resized", "tied"])
def test_a_module_that_peft_saves_twice(base, tmp_path, case):
    model = base(tie_word_embeddings=case == "tied")
    if case == "resized":
        model.resize_token_embeddings(40)
    settings = lora(modules_to_save=["embed_tokens"], ensure_weight_tying=case == "tied")
    with_trainer(peft.get_peft_model(model, settings), tmp_path, max_steps=12)
    run, name = interop.read_run(tmp_path / "checkpoint-10"), "base_model.model.model.embed_tokens"
    twin = "base_model.model.lm_head" if case == "tied" else f"{name}.modules_to_save"
    params, tx, state = run.resume()
    assert f"{twin}.weight" not in params
    params, state = tx.step(params, params, state)
    run.write(tmp_path / "back", params, tx, state)
    for module in (name, twin):
        back = interop.read(tmp_path / "back")[f"{module}.weight"]
        np.testing.assert_array_equal(back, params[f"{name}.weight"])


def test_lora_on_tied_embeddings_is_refused(base, tmp_path):
    settings = lora(target_modules=["embed_tokens"], ensure_weight_tying=True)
    with_trainer(peft.get_peft_model(base(), settings), tmp_path, max_steps=10)
    with pytest.raises(ValueError, match="ensure_weight_tying"):
        interop.read_run(tmp_path / "checkpoint-10")


def test_an_adapter_that_transformers_added(base, tmp_path):
    (model := base()).add_adapter(lora(use_dora=True))
    with_trainer(model, tmp_path, max_steps=12)
    run = interop.read_run(tmp_path / "checkpoint-10", model=model)
    assert names_in(run) == names_in(interop.read_run(tmp_path / "checkpoint-10"))
    assert run.resume()[2].count == 10


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_an_order_is_tested_against_the_moments(tmp_path, order, adapted):
    new_llama(3).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, lora()) if adapted else model
    names = [
        re.sub(r"(?<=layers\.)\d", lambda found: str(order[int(found[0])]), name)
        for name in trained_names(model)
    ]
    optimizer = torch.optim.AdamW(map(model.get_parameter, names), 3e-3)
    with_trainer(model, tmp_path, optimizer=optimizer, max_steps=10)
    if order == (0, 1, 2):
        interop.read_run(tmp_path / "checkpoint-10")
    else:
        with pytest.raises(ValueError, match="moments show that they are not.*Pass names="):
            interop.read_run(tmp_path / "checkpoint-10")
    interop.read_run(tmp_path / "checkpoint-10", names=names)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_whose_base_model_is_on_the_hub(base, tmp_path, monkeypatch, dora):
    """Its modules have equal shapes, so only the moments or the base's config tell them apart."""
    model = peft.get_peft_model(base(), lora(r=8, target_modules="all-linear", use_dora=dora))
    with_trainer(model, tmp_path, max_steps=10)
    folder, cached = tmp_path / "checkpoint-10", tmp_path / "cache" / "models--some--llama"
    expected = names_in(interop.read_run(folder))
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "some/llama"
    (folder / "adapter_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    run = interop.read_run(folder)
    assert (names_in(run), repr(run).endswith("the adapter's own files")) == (expected, True)

    saved = torch.load(folder / "optimizer.pt")
    for entry in saved["state"].values():
        entry["exp_avg"].zero_()
    torch.save(saved, folder / "optimizer.pt")
    with pytest.raises(ValueError, match="(?s)cannot be built.*Pass model="):
        interop.read_run(folder)
    shutil.copytree(tmp_path / "base", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    assert names_in(interop.read_run(folder)) == expected


def new_mixtral(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_local_experts": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    same = {"tie_word_embeddings": True, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **same))


def test_a_mixture_of_experts_there_and_back(tmp_path):
    batches, reference = with_trainer(new_mixtral(), tmp_path)
    run = interop.read_run(tmp_path / "checkpoint-10")
    params, tx, state = run.resume()
    loss = functools.partial(decoder.loss, heads=4)
    params, state, losses = train(loss, params, tx, state, batches[10:20])
    assert_close(losses, reference[10:20])
    run.write(tmp_path / "back", params, tx, state)
    for name in ("model.safetensors", "optimizer.pt"):
        ours, theirs = (interop.read(tmp_path / p / name) for p in ("back", "checkpoint-20"))
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4),
            *(x.get("state", x) for x in (ours, theirs)),
        )


@pytest.mark.parametrize(
    "kind",
    ["ViTForImageClassification", "GPTNeoXForCausalLM", "Qwen3MoeForCausalLM", "GPT2LMHeadModel"],
)
def test_a_model_that_transformers_converts(tmp_path, kind):
    """Each first moment is set to its parameter, so it must come out as the file's weight."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "image_size": 4, "patch_size": 2}
    sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    cls = getattr(transformers, kind)
    model = cls(cls.config_class(**sizes))
    settings = transformers.TrainingArguments(str(tmp_path), report_to="none", use_cpu=True)
    optimizer = (trainer := transformers.Trainer(model, settings)).create_optimizer()
    for param in model.parameters():
        torch.nn.init.normal_(param)
        moments = dict.fromkeys(("exp_avg", "exp_avg_sq"), param.detach().clone())
        optimizer.state[param] = moments | {"step": torch.tensor(1.0)}
    trainer.save_model()
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 1, "max_steps": 9}')
    name_of = {param: name for name, param in model.named_parameters()}
    names = [name_of[param] for group in optimizer.param_groups for param in group["params"]]
    for source in ({}, {"model": model}, {"names": names}):
        params, _, state = interop.read_run(tmp_path, **source).resume()
        assert params.keys() == interop.read(tmp_path).keys()
        jax.tree.map(np.testing.assert_array_equal, state.exp_avg, params)


def test_a_transposed_part_of_a_parameter():
    param = torch.arange(48.0).reshape(2, 4, 6)
    for view in (param[1, :, 3:].T, param.permute(1, 2, 0)):
        link = _transformers._link(view, "param", (2, 4, 6))
        found = link.to_torch(as_lazy("param", param, (2, 4, 6)))
        np.testing.assert_array_equal(np.asarray(found), view)


def test_a_conversion_that_reorders_rows_is_refused(trained):
    from transformers import core_model_loading as loading

    interleaved = loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.Interleave(0)])
    (model := new_llama(2))._weight_conversions = [interleaved]
    with pytest.raises(ValueError, match="converts '.*q_proj.weight' in a way"):
        interop.read_run(trained[0] / "checkpoint-10", model=model)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zero1", {"frozen": True, "width": 6}),
        ("zero3-lora", {"lora": True}),
        ("fsdp-sharded", {"frozen": True}),
        ("fsdp-lora", {"lora": True}),
        ("torchao-8bit", {"large": True}),
        ("bnb-8bit", {"large": True}),
    ],
)
def test_a_large_run_goes_back_to_an_ordinary_trainer(tmp_path, monkeypatch, name, options):
    path, expected = large_runs.unpack(name, tmp_path)
    run = interop.read_run(path)
    run.write(tmp_path / "back", *run.resume(**large_runs.FSDP if "fsdp" in name else {}))
    monkeypatch.chdir(tmp_path)
    *_, losses = make.with_trainer(make.llama(**options), None, resume="back")
    tolerance = 1e-3 if "bit" in name else 1e-5  # Its moments are no longer quantized.
    np.testing.assert_allclose(losses, expected["losses"][10:], rtol=0, atol=tolerance)


def test_a_sharded_lightning_run_goes_back_as_one_file(tmp_path, monkeypatch):
    path, expected = large_runs.unpack("lightning-sharded", tmp_path)
    run = interop.read_run(path)
    run.write(tmp_path / "back.ckpt", *run.resume(max_grad_norm=None))
    monkeypatch.chdir(tmp_path)
    *_, losses = make.lightning(resume="back.ckpt")
    np.testing.assert_allclose(losses, expected["losses"][10:], rtol=0, atol=1e-5)


def test_from_pretrained_loads_shards(tmp_path):
    model = new_llama(2)
    model.config.save_pretrained(tmp_path)
    interop.write(tmp_path, as_numpy(model.state_dict()), "safetensors", max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(as_numpy(dict(loaded.state_dict())), as_numpy(dict(model.state_dict())))


ROWS = np.random.default_rng(0).standard_normal((14, 8, 4), np.float32)  # An epoch's batches.
lr = torch.optim.lr_scheduler


def per_step(net):
    weights, biases = ([p for p in net.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights}, {"params": biases, "lr": 0.03, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1)
    parts = [lr.LinearLR(optimizer, 0.1, 1, 13), lr.MultiStepLR(optimizer, [3, 11], 0.5)]
    scheduler = lr.SequentialLR(optimizer, parts, [13])
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def per_epoch(net):
    optimizer = torch.optim.AdamW(net.parameters(), 0.03)
    return [optimizer], [lr.CosineAnnealingLR(optimizer, 6)]


def per_step_and_epoch(net):
    optimizer = torch.optim.Adamax(net.parameters(), 0.03)
    warmup = {"scheduler": lr.LinearLR(optimizer, 0.1, 1, 25), "interval": "step"}
    return [optimizer], [warmup, lr.ExponentialLR(optimizer, 0.7)]


def one_cycle(net):
    optimizer = torch.optim.AdamW(net.parameters())
    return [optimizer], [{"scheduler": lr.OneCycleLR(optimizer, 0.05, 31), "interval": "step"}]


def cyclic(net):
    optimizer = torch.optim.SGD(net.parameters())
    return [optimizer], [{"scheduler": lr.CyclicLR(optimizer, 0.01, 0.1, 4), "interval": "step"}]


def two_optimizers(net):
    matrices, others = ([p for p in net.parameters() if p.ndim == n] for n in (2, 1))
    first, second = torch.optim.SGD(matrices, 0.1, momentum=0.9), torch.optim.Adam(others, 0.03)
    return [first, second], [lr.StepLR(first, 8, 0.5)]


class Regression(lightning.LightningModule):
    def __init__(self, optimize):
        super().__init__()
        self.save_hyperparameters({"options": argparse.Namespace(dtype=torch.half, kind=int)})
        layers = (
            torch.nn.Linear(4, 8),
            torch.nn.Tanh(),
            torch.nn.Linear(8, 8),
            torch.nn.Linear(8, 2),
        )
        self.net, self.optimize = torch.nn.Sequential(*layers), optimize
        self.losses = collections.defaultdict(list)

    def training_step(self, x, _):
        loss = (self.net(x) - x[:, :2] * x[:, 2:]).square().mean()
        self.losses[self.global_step].append(loss.item())
        return loss

    def configure_optimizers(self):
        return self.optimize(self.net)


class Manual(Regression):
    def __init__(self, optimize):
        super().__init__(optimize)
        self.automatic_optimization = False

    def training_step(self, x, index):
        self.zero_grad()
        self.manual_backward(super().training_step(x, index))
        for stepping in (*self.optimizers(), self.lr_schedulers()):
            stepping.step()


def regression_loss(params, x):
    def linear(i, x):
        return x @ params[f"net.{i}.weight"].T + params[f"net.{i}.bias"][None]

    return jnp.mean((linear(3, linear(2, jnp.tanh(linear(0, x)))) - x[:, :2] * x[:, 2:]) ** 2)


class Resumable:
    """Lightning restarts a loader within an epoch, so this one goes by the count of batches."""

    def __init__(self, module, length):
        self.module, self.length = module, length

    def __len__(self):
        return self.length

    def __iter__(self):
        while True:
            progress = self.module.trainer.fit_loop.epoch_loop.batch_progress
            yield torch.from_numpy(ROWS[progress.current.completed])


def with_lightning(module, folder, batches, resume=None, callbacks=(), **arguments):
    every_10 = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=10, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[every_10, *callbacks], **quiet, **arguments
    )
    trainer.fit(module, Resumable(module, batches), ckpt_path=resume, weights_only=False)
    return [np.mean(losses) for losses in module.losses.values()], trainer


@pytest.mark.parametrize(
    ("optimize", "batches", "accumulated", "end"),
    [
        (per_step, 7, 1, {"max_steps": 30}),
        (one_cycle, 7, 1, {"max_steps": 30}),
        (cyclic, 7, 1, {"max_steps": 30}),
        (per_epoch, 10, 2, {"max_epochs": 6}),
        (per_epoch, 4, 1, {"max_steps": 30}),
        (per_step_and_epoch, 12, 2, {"max_epochs": 5}),
    ],
)
def test_lightning(tmp_path, optimize, batches, accumulated, end):
    arguments = {"accumulate_grad_batches": accumulated, "gradient_clip_val": 0.5, **end}
    torch.manual_seed(0)
    reference, unbroken = with_lightning(Regression(optimize), tmp_path, batches, **arguments)

    length = {"steps_per_epoch": batches // accumulated} if accumulated > 1 else {}
    run = interop.read_run(tmp_path / "step=10.ckpt", **length)
    with pytest.raises(ValueError, match=r"ckpt: The clipping is not saved[^\n]*$"):
        run.resume()
    params, tx, state = run.resume(max_grad_norm=0.5)
    epoch = ROWS[:batches].reshape(batches // accumulated, -1, 4)
    steps = [epoch[step % len(epoch)] for step in range(10, 20)]
    params, state, losses = train(regression_loss, params, tx, state, steps)
    assert_close(losses, reference[10:20])

    run.write(back := tmp_path / "back.ckpt", params, tx, state)
    assert interop.read_run(back, **length).resume(max_grad_norm=0.5)[1] == tx
    module = Regression(optimize)
    assert torch.load(back, weights_only=False)["hyper_parameters"] == dict(module.hparams)
    losses, trainer = with_lightning(module, tmp_path / "later", batches, back, **arguments)
    assert_close(losses, reference[20:])
    assert (trainer.global_step, trainer.current_epoch) == (30, unbroken.current_epoch)


def test_lightning_with_two_optimizers(tmp_path):
    torch.manual_seed(0)
    reference, _ = with_lightning(Manual(two_optimizers), tmp_path, 5, max_epochs=6)
    run = interop.read_run(tmp_path / "step=20.ckpt")
    params, tx, state = run.resume(max_grad_norm=None)
    params, state, losses = train(regression_loss, params, tx, state, [*ROWS[:5]] * 2)
    assert_close(losses, reference[10:20])
    run.write(back := tmp_path / "back.ckpt", params, tx, state)
    losses, trainer = with_lightning(Manual(two_optimizers), tmp_path / "b", 5, back, max_epochs=6)
    assert_close(losses, reference[20:])
    assert trainer.global_step == 60


@pytest.mark.parametrize("step", [10, 20])
def test_lightning_with_an_accumulation_that_changes(tmp_path, step):
    changing = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 2, 2: 1})
    with_lightning(Regression(per_epoch), tmp_path, 10, callbacks=[changing], max_steps=30)
    with pytest.raises(ValueError, match="pass steps_per_epoch= to read_run"):
        interop.read_run(tmp_path / f"step={step}.ckpt").resume(max_grad_norm=None)
    run = interop.read_run(tmp_path / f"step={step}.ckpt", steps_per_epoch=10)
    _, tx, state = run.resume(max_grad_norm=None)
    [ours] = tx.state_dict(state._replace(count=np.int32(30)))["param_groups"]
    [theirs] = interop.read(tmp_path / "step=30.ckpt", keys="optimizer_states")["optimizer_states"]
    assert ours["lr"] == pytest.approx(theirs["param_groups"][0]["lr"])


def test_lightning_with_a_callback_that_adds_groups(tmp_path):
    module = Regression(lambda net: torch.optim.AdamW(net[2:].parameters(), 0.01))
    module.backbone = module.net[0]
    finetuning = lightning.pytorch.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=3)
    with_lightning(module, tmp_path, 5, callbacks=[finetuning], max_steps=10)
    run = interop.read_run(tmp_path / "step=10.ckpt")
    with pytest.raises(ValueError, match="BackboneFinetuning changes.*Pass lr= or groups="):
        run.resume(max_grad_norm=None)
    with pytest.raises(ValueError, match="cannot go back, since the callback BackboneFinetuning"):
        run.write(tmp_path / "back.ckpt", *run.resume(max_grad_norm=None, lr=0.01))
