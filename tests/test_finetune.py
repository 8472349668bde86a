"""Runs examples/finetune.py on DistilGPT2, which must be in Hugging Face's cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::(peft|transformers|torch)")]
SCRIPT = Path(__file__).parents[1] / "examples" / "finetune.py"
# Five examples of different lengths, so that the batches of four differ from step to step.
TEXT = "\n\n".join(
    "The quick zorble flimmed over the lazy grunk" + "!?"[n % 2] * n for n in range(5)
)


@pytest.fixture(scope="module")
def pretrained():
    for package in ("grain", "peft", "flax.nnx"):
        pytest.importorskip(package, exc_type=ImportError)
    from huggingface_hub import try_to_load_from_cache

    if not (weights := try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")):
        pytest.skip("distilbert/distilgpt2 has not been downloaded.")
    return Path(weights).parent


@pytest.fixture
def narrow(pretrained, tmp_path):
    """A random GPT-2 with the same tokenizer, whose steps and checkpoints cost next to nothing."""
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "narrow")
    transformers.AutoTokenizer.from_pretrained(pretrained).save_pretrained(tmp_path / "narrow")
    return tmp_path / "narrow"


def finetune(pretrained, folder, *options, kill=False):
    """Returns the output. With `kill`, the run is killed once it has a checkpoint."""
    (text := folder.with_name("text.txt")).write_text(TEXT)
    small = ["--rows", "1", "--length", "16", "--model", pretrained, "--dir", folder]
    with subprocess.Popen(
        [sys.executable, SCRIPT, text, *small, *options],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        output = ""
        for line in process.stdout:
            output += line
            if kill and any(step.name.isdigit() for step in folder.glob("checkpoints/*")):
                process.kill()
    assert process.returncode == (-9 if kill else 0), output
    return output


def losses(output):
    return {int(step): float(x) for step, x in re.findall(r"step +(\d+)  loss (\S+)", output)}


def loss_of(model, pretrained):
    import transformers

    sentence = "<|endoftext|>" + TEXT.partition("\n")[0]
    tokens = transformers.AutoTokenizer.from_pretrained(pretrained)(sentence, return_tensors="pt")
    return model(tokens.input_ids, labels=tokens.input_ids).loss.item()


def test_lora_survives_a_kill_and_peft_loads_it(narrow, tmp_path):
    import peft
    import transformers

    folder, options = tmp_path / "run", ["--lora", "4", "--save-every", "8", "--lr", "0.05"]
    first = finetune(narrow, folder, *options, "--steps", "999", kill=True)
    assert "The models agree" in first
    last = max(losses(first))
    second = finetune(narrow, folder, *options, "--steps", str(max(last, 24)))
    assert "Resuming from step" in second
    repeated = range(min(losses(second)), last + 1)
    assert [losses(second)[i] for i in repeated] == [losses(first)[i] for i in repeated] != []

    model = transformers.AutoModelForCausalLM.from_pretrained(narrow)
    before = loss_of(model, narrow)
    assert loss_of(peft.PeftModel.from_pretrained(model, folder / "model"), narrow) < before - 1


def test_full_tuning_exports_a_folder_for_from_pretrained(pretrained, tmp_path):
    from transformers import AutoModelForCausalLM

    output = finetune(pretrained, tmp_path / "run", "--steps", "3", "--lr", "1e-3")
    assert "The models agree" in output
    tuned, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "run/model", output_loading_info=True
    )
    assert not any(info.values())
    before = loss_of(AutoModelForCausalLM.from_pretrained(pretrained), pretrained)
    assert loss_of(tuned, tmp_path / "run/model") < before - 1
