"""Sharded and quantized runs, which the real tools saved."""

import functools
import json
import random
import re
import resource
import subprocess
import sys
import tracemalloc
import zlib

import jax
import numpy as np
import pytest

from fnopt import interop
from fnopt._common.tiling import Chunk, slices, whole
from fnopt.cli import main
from fnopt.interop import formats
from fnopt.interop.formats import _files, _torch
from fnopt.interop.runs import _quantized, open_runs
from fnopt.interop.runs._record import Source
from tests.helpers import make_mesh
from tests.interop import decoder, large_runs
from tests.interop.helpers import assert_same, flip_a_bit, record_reads
from tests.interop.large_runs import FSDP
from tests.interop.saved_runs import GROUPS, WEIGHTS, optimizer

LOOP = {"max_grad_norm": None}
# For each run, how it is described and what its files lack.
RUNS = {
    "zero0": ("Trainer with DeepSpeed", {}),
    "zero0-bf16": ("Trainer with DeepSpeed", {}),
    "zero0-fused": ("Trainer with DeepSpeed", {}),
    "zero1": ("Trainer with DeepSpeed", {}),
    "zero2-bf16": ("Trainer with DeepSpeed", {}),
    "zero2-fused": ("Trainer with DeepSpeed", {}),
    "zero2-bnb": ("Trainer with DeepSpeed", {}),
    "zero3": ("Trainer with DeepSpeed", {}),
    "zero3-lora": ("Trainer with DeepSpeed and PEFT", {}),
    "fsdp-sharded": ("Trainer with FSDP", FSDP),
    "fsdp-full": ("Trainer with FSDP", {}),
    "fsdp-lora": ("Trainer with FSDP and PEFT", FSDP),
    "lightning-sharded": ("Lightning", LOOP),
    "loop-dcp": ("PyTorch", LOOP),
    "bnb-8bit": ("Trainer", {}),
    "torchao-8bit": ("Trainer", {}),
    "torchao-4bit": ("Trainer", {}),
}
QUANTIZED = "bnb-8bit", "torchao-8bit", "torchao-4bit", "zero2-bnb"
BFLOAT16 = "zero0-bf16", "zero0-fused", "zero2-bf16"


@pytest.fixture
def unpack(tmp_path):
    return lambda name: large_runs.unpack(name, tmp_path / name)


def read(name, path):
    """An unsharded run gets `names=`, so that no test here needs transformers."""
    layer = [*(f"self_attn.{p}_proj" for p in "qkvo"), *(f"mlp.{p}_proj" for p in ("gate", "up"))]
    layer += ["mlp.down_proj", "input_layernorm", "post_attention_layernorm"]
    modules = "embed_tokens", *(f"layers.0.{module}" for module in layer), "norm"
    names = [f"model.{module}.weight" for module in modules]
    return interop.read_run(path, names=names if name.endswith("bit") else None)


def seen(expected, kind):
    prefix = f"{kind}."
    found = {k.removeprefix(prefix): x for k, x in expected.items() if k.startswith(prefix)}
    return {name.replace(".default", ""): x for name, x in sorted(found.items())}


@functools.partial(jax.jit, static_argnames="heads")
@jax.value_and_grad
def value_and_grad(params, tokens, base, heads):
    names = (re.sub(r"^(llama|base_model\.model)\.", "", name) for name in params)
    return decoder.loss(base | dict(zip(names, params.values(), strict=True)), tokens, heads=heads)


def ten_more_losses(name, expected, resumed):
    options = {"base": seen(expected, "base"), "heads": 1 if name == "zero1" else 2}
    step = functools.partial(value_and_grad, **options)
    return np.array(decoder.train(step, *resumed, expected["tokens"][10:].astype("i4"))[2])


def test_every_archive_is_tested():
    names = {path.name.removesuffix(".tar.xz") for path in large_runs.HERE.glob("*.tar.xz")}
    assert names == {*RUNS, "bnb-lion", "bnb-lamb", "unquantized"}


@pytest.mark.parametrize("name", RUNS)
def test_the_bits_are_the_tools_own(name, unpack, capsys):
    path, expected = unpack(name)
    run, (framework, overrides) = read(name, path), RUNS[name]
    params, _, state = run.resume(**overrides)
    trained = seen(expected, "exp_avg") or params
    weights = {
        k: x for k, x in seen(expected, "weight").items() if "lora" not in name or k in trained
    }
    assert_same({k: np.asarray(x) for k, x in sorted(params.items())}, weights)
    for slot in ("exp_avg", "exp_avg_sq") * (name != "zero2-bnb"):
        found = {k: np.asarray(x) for k, x in getattr(state, slot).items() if x is not None}
        assert_same(found, seen(expected, slot))
    taken = 11 if name.startswith("zero0-") else 10  # These start with a step on zero gradients.
    assert (run.step, state.count, state.steps.tolist()) == (10, 10, [taken] * len(trained))
    assert main(["inspect", str(path)]) == 0
    assert f"{framework} run at step 10\nOptimizer: AdamW" in capsys.readouterr().out


@pytest.mark.parametrize("name", [n for n in RUNS if n not in (*QUANTIZED, *BFLOAT16)])
@pytest.mark.slow
def test_ten_more_steps_give_the_unbroken_runs_losses(name, unpack):
    path, expected = unpack(name)
    losses = ten_more_losses(name, expected, read(name, path).resume(**RUNS[name][1]))
    np.testing.assert_allclose(losses, expected["losses"][10:], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.slow
def test_a_quantized_run_goes_on_within_its_own_noise(name, unpack):
    (path, expected), (_, unquantized) = unpack(name), unpack("unquantized")
    resumed = read(name, path).resume()
    ours, theirs = (
        np.abs(losses - expected["losses"][10:]).max()
        for losses in (ten_more_losses(name, expected, resumed), unquantized["losses"][10:])
    )
    assert ours <= theirs


@pytest.mark.parametrize("name", ["bnb-8bit", "torchao-4bit"])
def test_eight_bit_moments_are_within_half_a_code_of_the_tools_own(name, unpack):
    """An octave has 4 codes for the second moment, and 16 for the first."""
    path, expected = unpack(name)
    _, tx, state = read(name, path).resume(state_dtype="int8")
    first, second = seen(expected, "exp_avg"), seen(expected, "exp_avg_sq")
    entries = tx.state_dict(state)["state"]
    assert entries.keys() == first.keys()
    for key, entry in entries.items():
        np.testing.assert_allclose(entry["exp_avg_sq"], second[key], rtol=1 / 8, atol=2**-54)
        # The first moment's codes are in units of about `root`, and evenly spaced near zero.
        exact, root, coded = first[key], np.sqrt(second[key]), np.asarray(entry["exp_avg"])
        is_near = np.abs(coded - exact) <= (np.abs(exact) + root / 4) / 32
        # They end where Adam's own moments do. Four-bit noise takes a few values past that.
        is_clipped = (7 * root < np.abs(coded)) & (np.abs(coded) < np.abs(exact))
        assert (is_near | (is_clipped & (coded * exact > 0) & ("4bit" in name))).all()


@pytest.mark.slow
def test_a_quantized_run_can_keep_eight_bit_moments(unpack):
    """fnopt's code is coarser than the tools', so the run leaves the tool's own noise."""
    path, expected = unpack("bnb-8bit")
    params, tx, state = read("bnb-8bit", path).resume(state_dtype="int8")
    assert {x.dtype.name for x in state.exp_avg.values()} == {"int8"}
    kept, lost = (
        np.abs(ten_more_losses("", expected, (params, tx, x)) - expected["losses"][10:]).max()
        for x in (state, tx.init(params)._replace(count=state.count))
    )
    assert kept < lost / 10


def test_deepspeeds_cosine_schedule(unpack):
    path, _ = unpack("zero2-bf16")
    _, tx, state = (run := interop.read_run(path)).resume()
    assert "base=0.003) at (count-1)\n" in repr(run)
    # The scheduler lags a step, and its warmup over 4 steps is logarithmic.
    for count, ratio in {2: 0.5, 12: 1e-4 + (1 - 1e-4) / 2, 30: 1e-4}.items():
        [group] = tx.state_dict(state._replace(count=np.int32(count)))["param_groups"]
        assert group["lr"] == pytest.approx(3e-3 * ratio, rel=1e-5)


def test_reading_imports_only_what_it_needs(unpack):
    script = """if True:
        import sys
        from fnopt import interop
        from fnopt.interop.runs import describe
        weights, *runs = sys.argv[1:]
        assert describe(weights) == describe("foo://b/run.ckpt") == []
        assert interop.read(weights) and interop.read(runs[-1])
        assert not {"optax", "flax", "orbax", "fnopt.optim"} & sys.modules.keys()
        for path in runs:
            interop.read_run(path).weights
        tools = {"torch", "safetensors", "transformers", "deepspeed", "bitsandbytes"}
        assert not tools & sys.modules.keys()
    """
    paths = [unpack(name)[0] for name in ("zero2-bnb", "zero3-lora", "fsdp-full", "loop-dcp")]
    weights = paths[0].with_name("expected.safetensors")
    subprocess.run([sys.executable, "-c", script, weights, *paths], check=True)


@pytest.mark.parametrize("name", ["zero1", "zero3", "zero2-bnb", "bnb-8bit", "torchao-4bit"])
def test_any_chunk_of_a_moment_can_be_read(name, unpack, monkeypatch):
    monkeypatch.setattr(_quantized, "_TILE_ELEMENTS", 1000)
    [run], rng = open_runs(Source(unpack(name)[0])), random.Random(0)
    for entry in run.optimizers[0].state.values():
        values = np.asarray(lazy := entry["exp_avg"])
        for _ in range(3):
            offsets = tuple(map(rng.randrange, lazy.shape))
            sizes = tuple(rng.randint(1, n - i) for n, i in zip(lazy.shape, offsets, strict=True))
            chunk = Chunk(offsets, sizes)
            assert_same(lazy.read(chunk), values[slices(chunk, whole(lazy.shape))].copy())


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_any_shapes_and_ranks(tmp_path, stage):
    rng = random.Random(stage)
    for ranks in (1, 2, 5, 11):
        shapes = {f"w{i}": tuple(rng.choices([1, 2, 3, 7], k=rng.randrange(4))) for i in range(9)}
        masters = large_runs.write_zero(tmp_path / str(ranks), shapes, ranks, stage)
        weights = interop.read_run(tmp_path / str(ranks)).weights
        assert_same({name: np.asarray(x) for name, x in weights.items()}, masters)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("spec", [("x", None), (None, "x")])
def test_a_shard_of_a_zero_run_reads_only_its_share(tmp_path, monkeypatch, stage, spec):
    shapes = {"a": (64, 8192), "b": (128, 4096)}
    masters = large_runs.write_zero(tmp_path, shapes, 3, stage)
    run, sharding = interop.read_run(tmp_path), jax.NamedSharding(make_mesh(x=4), jax.P(*spec))
    like = {name: jax.ShapeDtypeStruct(s, "f4", sharding=sharding) for name, s in shapes.items()}
    run.resume(like, lr=0.1)  # So that neither what JAX compiles nor the checksums are counted.
    sizes = record_reads(monkeypatch)
    tracemalloc.start()
    params, _, state = run.resume(like, lr=0.1)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(sizes) < 1.05 * 3 * sum(x.nbytes for x in masters.values())
    assert peak - held < 2 * masters["a"].nbytes
    for tree in (params, state.exp_avg_sq):
        assert_same({name: np.asarray(x) for name, x in tree.items()}, masters)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_flipped_bit_in_a_zero_buffer_is_found(tmp_path, stage):
    # Padding ends the last rank's buffer, so no parameter reads that buffer to its end.
    masters = large_runs.write_zero(tmp_path, {"c": (3,), "a": (5, 7), "b": (9,)}, 3, stage)
    flip_a_bit(next(tmp_path.glob("*/zero_pp_rank_2_*_optim_states.pt")), masters["b"][-1])
    with pytest.raises(ValueError, match="rank_2.*fails its checksum"):
        interop.read_run(tmp_path).resume(lr=0.1)
    with pytest.raises(ValueError, match="rank_2.*fails its checksum"):
        np.asarray(interop.read_run(tmp_path).weights["b"])
    if stage == 2:  # The damage is in the last rank's part of "b", and "c" is in the first's.
        assert_same(np.asarray(interop.read_run(tmp_path).weights["c"]), masters["c"])


def test_a_buffer_is_verified_once_and_a_block_at_a_time(tmp_path, monkeypatch):
    masters = large_runs.write_zero(tmp_path, {"a": (64, 33), "b": (99,), "c": (7,)}, 2, 3)
    weights, sizes = interop.read_run(tmp_path).weights, record_reads(monkeypatch)
    monkeypatch.setattr(_files, "_BLOCK_BYTES", 512)
    for name in reversed(masters):
        np.asarray(weights[name])
    assert max(sizes) <= 512
    assert sum(sizes) < 2.01 * sum(x.nbytes for x in masters.values())


@pytest.mark.parametrize("name", ["bnb-8bit", "torchao-4bit"])
def test_a_flipped_bit_in_a_quantized_moment_is_found(name, unpack, monkeypatch):
    monkeypatch.setattr(_quantized, "_TILE_ELEMENTS", 1000)  # Tiles that share their scales.
    path, _ = unpack(name)
    entry = formats.open_tree(path / "optimizer.pt")["state"][5]
    if name == "bnb-8bit":
        scales = entry["__bnb_optimizer_quant_state__"]["absmax1"]
    else:
        scales = entry["exp_avg"].args[-1]["scale"]
    flip_a_bit(path / "optimizer.pt", np.asarray(scales))
    with pytest.raises(ValueError, match="fails its checksum"):
        read(name, path).resume()


@pytest.mark.slow
def test_512_ranks_need_few_open_files_and_linear_reads(tmp_path, monkeypatch):
    shapes, reads = {"a": (100, 37), "b": (2000,)}, []
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    for ranks in (128, 512):
        masters = large_runs.write_zero(tmp_path / str(ranks), shapes, ranks, 3)
        with monkeypatch.context() as patch:
            sizes = record_reads(patch)
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
            try:
                params = interop.read_run(tmp_path / str(ranks)).resume(lr=0.1)[0]
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, before)
        assert_same({name: np.asarray(x) for name, x in params.items()}, masters)
        reads.append(len(sizes))
    assert reads[1] < 4.2 * reads[0]


def edit(file, change):
    _torch.revise(file, file.with_name("edited"), change)
    file.with_name("edited").replace(file)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("zero1", "*/zero_pp_rank_2_*", "file of rank 2 is missing"),
        ("zero2-bf16", "*/bf16_zero_pp_rank_1_*", "file of rank 1 is missing"),
        ("zero3", "*/zero_pp_rank_1_*_model_states.pt", "zero_pp_rank_1_mp_rank_00_model_states"),
        ("fsdp-sharded", "optimizer_0/__2_0.distcp", "'__2_0.distcp': No such file"),
        ("loop-dcp", "__0.metadata", "__0.metadata: No such file"),
        ("loop-dcp", "__1.metadata", "in the files of 1 ranks: It has a gap"),
    ],
)
def test_a_missing_rank_is_named(name, file, cause, unpack):
    path, _ = unpack(name)
    next(path.glob(file)).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=cause) as error:
        interop.read_run(path)
    assert str(error.value).count("Cannot read") == 1


def test_a_file_from_another_step_is_named(unpack):
    def later(old):
        state = old["optimizer_state_dict"]["base_optimizer_state"]
        state = state | {"state": {0: state["state"][0] | {"step": 20}}}
        return {
            "optimizer_state_dict": old["optimizer_state_dict"] | {"base_optimizer_state": state}
        }

    path, _ = unpack("zero2-fused")
    edit(next(path.glob("*/zero_pp_rank_1_*")), later)
    with pytest.raises(ValueError, match="rank 1 is from step 20, and not from 10"):
        interop.read_run(path)
    for name in ("zero3", "fsdp-sharded"):
        file = unpack(name)[0] / "trainer_state.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"global_step": 15}))
        with pytest.raises(ValueError, match="from step 10, but trainer_state.json is from 15"):
            interop.read_run(file.parent)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("fsdp-sharded", "optimizer_0/__1_0.distcp", r"steps \[5, 10\], so a rank's file"),
        ("loop-dcp", "__1_0.distcp", "from different steps: 10.0, 5.0"),
    ],
)
def test_a_dcp_rank_from_another_step_is_named(name, file, cause, unpack):
    path, _ = unpack(name)
    data = (path / file).read_bytes()
    for old, new in zip(*(scalar_with_checksum(step) for step in (10, 5)), strict=True):
        data = data.replace(old, new)
    (path / file).write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        interop.read_run(path).resume(**RUNS[name][1])


def scalar_with_checksum(value):
    return (data := np.float32(value).tobytes()), zlib.crc32(data).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mp_world_size": 2}, "tensor parallelism"),
        ({"checkpoint_parallel_dimensions": {"pp_degree": 2}}, "pipeline parallelism"),
        ({"ds_config": {"optimizer": {"type": "Lamb"}}}, "DeepSpeed's Lamb"),
    ],
)
def test_what_deepspeed_did_and_fnopt_cannot(change, cause, unpack):
    path, _ = unpack("zero1")
    edit(next(path.glob("*/mp_rank_00_*")), lambda old: old | change)
    with pytest.raises(ValueError, match=cause):
        interop.read_run(path)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("zero1", "global_step10/expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
        ("fsdp-full", "pytorch_model_fsdp_rank0.bin", "a file for each rank"),
    ],
)
def test_a_layout_that_only_its_file_names_show(name, file, cause, unpack):
    ((path := unpack(name)[0]) / file).touch()
    with pytest.raises(ValueError, match=cause):
        interop.read_run(path)


@pytest.mark.parametrize(("name", "cause"), [("bnb-lion", "Lion"), ("bnb-lamb", "LAMB")])
def test_other_optimizers_of_bitsandbytes_are_named(name, cause, unpack):
    with pytest.raises(ValueError, match=f"bitsandbytes' {cause}"):
        interop.read_run(unpack(name)[0])


def test_percentile_clipping_of_bitsandbytes_is_not_dropped(unpack):
    def clipped(old):
        return old | {"state": old["state"] | {0: old["state"][0] | {"gnorm_vec": np.ones(100)}}}

    path, _ = unpack("bnb-8bit")
    edit(path / "optimizer.pt", clipped)
    with pytest.raises(ValueError, match="its state has .*'gnorm_vec'"):
        read("bnb-8bit", path)


def test_layers_out_of_order_show_in_the_moments(unpack):
    def exchanged(old):
        state = old["optimizer"]["state"]  # The embedding, and then 7 matrices for each layer.
        moved = {i: state[(i + 6) % 14 + 1] for i in range(1, 15)}
        return old | {"optimizer": old["optimizer"] | {"state": state | moved}}

    path, _ = unpack("zero0")
    edit(next(path.glob("*/mp_rank_00_*")), exchanged)
    with pytest.raises(ValueError, match="moments show that they are not in the model's order"):
        interop.read_run(path)


def test_what_a_sharded_state_lacks_is_asked_for(unpack):
    with pytest.raises(ValueError, match="(?s)Pass max_grad_norm=.*training_args.bin is absent"):
        interop.read_run(unpack("fsdp-sharded")[0]).resume()


def test_deepspeed_without_trainer(unpack):
    path, _ = unpack("zero2-fused")
    expected = interop.read_run(path).resume()
    (path / "trainer_state.json").unlink()
    (path / "latest").rename(path / "aside")
    with pytest.raises(ValueError, match="Name one, such as 'global_step10'"):
        interop.read_run(path)
    (path / "aside").rename(path / "latest")
    for place in (path, path / "global_step10"):
        params, tx, _ = (run := interop.read_run(place)).resume()
        assert (repr(run).startswith("DeepSpeed run at step 10"), tx) == (True, expected[1])
        jax.tree.map(np.testing.assert_array_equal, params, expected[0])


@pytest.mark.parametrize(
    ("name", "cause"), [("zero2-fused", "of DeepSpeed's config"), ("loop-dcp", "only the loop")]
)
def test_what_cannot_go_back_is_refused_by_name(name, cause, unpack, tmp_path):
    run = interop.read_run(unpack(name)[0])
    with pytest.raises(ValueError, match=f"cannot go back, since .*{cause}"):
        run.write(tmp_path / "back", *run.resume(**RUNS[name][1]))


def test_a_loop_of_ones_own_in_one_file(tmp_path):
    """As nanoGPT saves it: compiled, tied, and with a rate that the loop sets."""
    weights = WEIGHTS | {"head.weight": WEIGHTS[GROUPS[0][0]]}
    model = {f"_orig_mod.{name}": x for name, x in weights.items()}
    saved = {"model": model, "optimizer": optimizer(), "iter_num": 10, "best_loss": np.array(1.5)}
    interop.write(
        file := tmp_path / "ckpt.pt", saved | {"ema": dict(model), "rng": np.ones(3, "u1")}
    )
    with pytest.raises(ValueError, match="(?s)the loop may have set the rate.*max_grad_norm="):
        interop.read_run(file).resume()
    params, _, state = interop.read_run(file).resume(lr=0.1, **LOOP)
    assert (state.count, len(params)) == (10, 4)
    jax.tree.map(np.testing.assert_array_equal, state.exp_avg, params)
    interop.write(file, saved | {"other": optimizer()}, overwrite=True)
    with pytest.raises(ValueError, match="optimizers 'optimizer', 'other', and not one of each"):
        interop.read_run(file)


def test_a_loop_whose_files_do_not_count_steps(tmp_path):
    group = {"lr": 0.25, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
    sgd = {"state": {}, "param_groups": [group | {"params": [0, 1, 2, 3]}]}
    interop.write(tmp_path / "sgd.pt", {"net": WEIGHTS, "opt": sgd})
    with pytest.raises(ValueError, match="Pass count="):
        interop.read_run(tmp_path / "sgd.pt").resume(lr=0.1, **LOOP)
    assert interop.read_run(tmp_path / "sgd.pt").resume(lr=0.1, count=7, **LOOP)[2].count == 7

    halving = {"gamma": 0.5, "base_lrs": [2.0, 2.0], "last_epoch": 2}
    saved = {"net": WEIGHTS, "opt": optimizer(initial_lr=2.0), "schedule": halving}
    interop.write(tmp_path / "adam.pt", saved)
    with pytest.raises(ValueError, match="pass steps_per_epoch="):
        interop.read_run(tmp_path / "adam.pt").resume(**LOOP)
    _, tx, state = interop.read_run(tmp_path / "adam.pt", steps_per_epoch=5).resume(**LOOP)
    assert tx.state_dict(state._replace(count=np.int32(15)))["param_groups"][0]["lr"] == 0.25
