"""Real models of transformers go through maps that change values, and `compare` checks them."""

import functools
import json

import jax
import numpy as np
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from fnopt import interop  # noqa: E402
from tests.interop import ports  # noqa: E402
from tests.interop.ports import TOKENS  # noqa: E402
from tests.sharding.transformer import QUICK_COMPILE  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::(peft|transformers|accelerate|torch)"),
]
KINDS = ["llama", "gemma2", "mixtral"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_weights(kind):
        model, folder = ports.torch_model(kind), tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        return model, interop.read(folder)

    return model_and_weights


def load(kind, weights, dtype="float32", **rules):
    like = ports.abstract_params(kind)
    mapping = interop.ParamMap(weights, like, **ports.rules(kind) | rules)
    return jax.tree.map(lambda x: x.astype(dtype), mapping.params_from_torch(weights, like))


def compare(kind, model, params, fault=None):
    function = jax.jit(functools.partial(ports.logits, kind, params, fault=fault))
    return interop.compare(model, function, TOKENS[:2])


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_port_has_the_same_logits_and_raises_no_alarm(kind, saved):
    model, weights = saved(kind)
    params, expected = load(kind, weights), model(torch.tensor(TOKENS[:2])).logits.detach()
    found = ports.logits(kind, params, TOKENS[:2])[..., : ports.VOCABULARY]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    result = compare(kind, model, params)
    assert (result.first, result.error < 1e-5) == (None, True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_run_goes_on_with_the_same_losses(kind, tmp_path):
    batches, losses = [], []

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append(inputs["input_ids"].numpy())
            losses.append(loss := super().compute_loss(model, inputs, *args, **kwargs))
            return loss

    settings = {"max_steps": 15, "save_steps": 5, "per_device_train_batch_size": 2}
    settings |= {"learning_rate": 3e-3, "weight_decay": 0.1, "report_to": "none", "use_cpu": True}
    data = [{"input_ids": x, "labels": x} for x in torch.tensor(TOKENS)]
    arguments = transformers.TrainingArguments(str(tmp_path), **settings)
    Recording(ports.torch_model(kind), arguments, train_dataset=data).train()

    run, like = interop.read_run(tmp_path / "checkpoint-5"), ports.abstract_params(kind)
    mapping = interop.ParamMap(run.weights, like, **ports.rules(kind))
    params, tx, state = run.resume(like, mapping=mapping)

    @functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(functools.partial(ports.loss, kind))(params, tokens)
        return *tx.step(grads, params, state), value

    for tokens, expected in zip(batches[5:], losses[5:], strict=True):
        params, state, value = step(params, state, tokens)
        assert float(value) == pytest.approx(expected.item(), abs=1e-5)


def swap(a, b):
    return lambda name: name.replace(a, "#").replace(b, a).replace("#", b)


def transpose(name):
    return lambda weights: weights | {name: weights[name].T}


def renamed(a, b):
    return lambda weights: {swap(a, b)(name): x for name, x in weights.items()}


def without(kind, pattern):
    return {"values": {p: x for p, x in ports.rules(kind)["values"].items() if p != pattern}}


def fused(*parts):
    rules = {"*.qkv.weight": [f"*.{part}_proj.weight" for part in parts]}
    return {"fuse": ports.rules("llama")["fuse"] | rules}


# A fault is in the model's code, in the map's rules, or in which tensor a map takes.
FAULTS = [
    ("llama", "rotary base", "layers.1.self_attn"),
    ("llama", "epsilon", "layers.1.input_layernorm"),
    ("llama", "activation", "layers.1.mlp"),
    ("llama", "mask", "layers.1.self_attn"),
    ("llama", "head order", "layers.1.self_attn"),
    ("gemma2", "attention scale", "layers.1.self_attn"),
    ("gemma2", "activation", "layers.1.mlp"),
    ("gemma2", "embedding scale", "embed_tokens"),
    ("mixtral", "router", "layers.1.mlp"),
    ("llama", without("llama", "*.[qk]_proj.weight"), "layers.0.self_attn"),
    ("gemma2", without("gemma2", "*norm.weight"), "layers.0.input_layernorm"),
    ("llama", fused("k", "q", "v"), "layers.0.self_attn"),
    ("llama", fused("q", "v", "k"), "layers.0.self_attn"),
    ("llama", transpose("model.layers.2.self_attn.o_proj.weight"), "layers.2.self_attn.o_proj"),
    ("gemma2", transpose("model.layers.1.self_attn.q_proj.weight"), "layers.1.self_attn.q_proj"),
    ("llama", renamed("2.mlp.gate_proj", "2.mlp.up_proj"), "layers.2.mlp"),
    ("llama", renamed("layers.1.", "layers.2."), "layers.1.input_layernorm"),
    ("llama", renamed("lm_head", "model.embed_tokens"), "embed_tokens"),
    ("gemma2", renamed("2.pre_feedforward", "2.post_feedforward"), "layers.2.pre_feedforward"),
    (
        "mixtral",
        renamed("2.block_sparse_moe.experts.0", "2.block_sparse_moe.experts.3"),
        "layers.2.mlp",
    ),
]


@pytest.mark.parametrize(("kind", "fault", "place"), FAULTS)
def test_a_planted_fault_is_located(kind, fault, place, saved):
    model, weights = saved(kind)
    weights = fault(weights) if callable(fault) else weights
    params = load(kind, weights, **fault if isinstance(fault, dict) else {})
    result = compare(kind, model, params, fault if isinstance(fault, str) else None)
    assert result.first.startswith(f"model.{place}"), result


@pytest.mark.parametrize("torch_dtype", [torch.float32, torch.bfloat16])
def test_a_port_in_bfloat16(torch_dtype, saved):
    model, weights = ports.torch_model("llama").to(torch_dtype), saved("llama")[1]
    result = compare("llama", model, load("llama", weights, "bfloat16"))
    assert (result.first, result.error > 1e-4) == (None, True)
    wrong = load("llama", transpose("model.layers.1.self_attn.o_proj.weight")(weights), "bfloat16")
    assert compare("llama", model, wrong).first == "model.layers.1.self_attn.o_proj"


def test_peft_loads_an_adapter_that_was_made_in_jax(saved, tmp_path):
    peft, weights = pytest.importorskip("peft"), saved("llama")[1]
    params, rng, adapter = load("llama", weights), np.random.default_rng(0), {}
    for module in ("attn.qkv", "attn.o_proj", "mlp.gate_up"):
        kernel = params["layers"][f"{module}.kernel"]
        a = 0.1 * rng.standard_normal((*kernel.shape[:2], 2), "f4")
        b = rng.standard_normal((len(kernel), 2, kernel[0, 0].size), "f4")
        adapter[module] = {"lora_a": a, "lora_b": b}
        params["layers"][f"{module}.kernel"] += (a @ b).reshape(kernel.shape)

    tensors = interop.ParamMap(weights, params, **ports.rules("llama")).lora_to_torch(
        {"layers": adapter}
    )
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"]
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    interop.write(tmp_path, tensors, "safetensors")
    tuned = peft.PeftModel.from_pretrained(ports.torch_model("llama"), tmp_path).eval()
    assert compare("llama", tuned, params).error < 1e-5
