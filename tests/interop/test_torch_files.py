"""Files that PyTorch and safetensors really wrote, and their loaders on what fnopt writes."""

import argparse
import collections
import dataclasses
import json
import pathlib
import random
import zipfile

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import safetensors.torch as safetensors  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint import state_dict as dsd  # noqa: E402

import fnopt  # noqa: E402
from fnopt import interop  # noqa: E402
from fnopt._common.tiling import Chunk  # noqa: E402
from fnopt.interop import formats  # noqa: E402
from fnopt.interop.formats import _files, _safetensors  # noqa: E402
from tests.interop import fuzz  # noqa: E402
from tests.interop.helpers import as_numpy, assert_same, sample  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:ComplexHalf support"
)


def save_legacy(tree, path):
    torch.save(tree, path, _use_new_zipfile_serialization=False)


SAVERS = {
    "torch": torch.save,
    "legacy": save_legacy,
    "dcp": lambda tree, path: dcp.save(tree, checkpoint_id=path),
    "safetensors": safetensors.save_file,
}


@dataclasses.dataclass
class Config:
    width: int
    table: object
    parent: object = None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def every_dtype(format):
    rng, tensors = np.random.default_rng(0), {}
    for name in _safetensors.CODES if format == "safetensors" else _files.DTYPES:
        dtype = getattr(torch, name)
        bits = rng.integers(2 if name == "bool" else 64, size=(2, 3 * dtype.itemsize), dtype="u1")
        tensors[name] = torch.from_numpy(bits).view(dtype)
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}


def by_name(tree):
    return dict(sorted(tree.items()))


@pytest.mark.parametrize("format", SAVERS)
def test_reads_every_dtype(path, format):
    SAVERS[format](tensors := every_dtype(format), path)
    assert_same(by_name(interop.read(path)), by_name(as_numpy(tensors)))


@pytest.mark.parametrize("format", ["torch", "dcp", "safetensors"])
def test_pytorch_loads_every_dtype(path, format):
    tensors = every_dtype(format)
    interop.write(path, as_numpy(tensors), format)
    if format == "dcp":
        loaded = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
        dcp.load(loaded, checkpoint_id=path)
    else:
        loaded = torch.load(path, mmap=True) if format == "torch" else safetensors.load_file(path)
    assert_same(by_name(as_numpy(loaded)), by_name(as_numpy(tensors)))


def test_pytorch_loads_plain_values_and_shares_tied_arrays(path):
    tree = sample() | {"z": 1j, "inf": float("inf"), 3: b"\xff"}
    tree["tied"] = tree["model"]["fc.weight"]
    interop.write(path, tree)
    loaded = torch.load(path, weights_only=True)
    assert_same(as_numpy(loaded), tree)
    assert loaded["tied"].data_ptr() == loaded["model"]["fc.weight"].data_ptr()


def test_dcp_with_safetensors_chunks_is_refused_for_that_reason(path):
    safetensors_chunks = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(path, serialization_format=safetensors_chunks)
    dcp.save({"w": torch.ones(3), "b": torch.ones(2), "step": 1}, storage_writer=writer)
    with pytest.raises(ValueError, match=r"saved with `SerializationFormat\.SAFETENSORS"):
        interop.read(path)


def test_dcp_loads_a_nested_tree(path):
    interop.write(path, sample(), "dcp")
    template = {"history": [{"loss": torch.tensor(0.0).double()}], "settings": {"betas": None}}
    dcp.load(template, checkpoint_id=path)
    assert template == {"history": [{"loss": 0.5}], "settings": {"betas": (0.9, 0.999)}}


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_packed_dtypes_are_read_as_bytes(path, format):
    bits = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    SAVERS[format]({"w": bits.view(torch.float4_e2m1fn_x2)}, path)
    with pytest.warns(UserWarning, match="read as uint8"):
        assert_same(interop.read(path), {"w": bits.numpy()})


@pytest.mark.parametrize("format", ["torch", "legacy", "dcp"])
def test_random_views(path, format, monkeypatch):
    monkeypatch.setattr(_files, "_BLOCK_BYTES", 64)
    rng, base = random.Random(0), torch.randn(4, 5, 6, dtype=torch.complex64)
    views = {"expanded": base[0, :1].expand(7, 6), "windows": base.flatten().unfold(0, 9, 2)}
    for i in range(40):
        box = tuple(slice(rng.randrange(3), rng.randrange(1, 7), rng.choice([1, 2])) for _ in "xyz")
        view = (base if i % 4 == 0 else base[box]).permute(rng.sample(range(3), 3))
        views[str(i)] = view.conj() if i % 3 == 0 else view._neg_view() if i % 5 == 0 else view
    SAVERS[format](views, path)
    assert_same(interop.read(path), as_numpy(views))


@pytest.mark.parametrize(
    ("protocol", "zipped"), [(1, False), (1, True), (2, True), (4, True), (5, True)]
)
def test_a_checkpoint_as_users_save_it(path, protocol, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    marked = torch.ones(2)
    marked.note = "attribute"
    same = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        "numpy": [np.float64(0.5), np.int32(3), np.bool_(True), np.str_("a"), np.eye(2, 3).T],
        "ml_dtypes": np.ones(2, "bfloat16"),
        "args": argparse.Namespace(lr=0.1, tags={"a"}, sizes=frozenset([1])),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "marked": marked,
        "counts": collections.defaultdict(int, a=1),
        "others": [b"", b"\xff", 1j, 2**70],
    }
    simplified = [
        (pathlib.PureWindowsPath(r"C:\runs\a"), r"C:\runs\a"),
        (pathlib.Path("runs/a"), "runs/a"),
        (torch.device("cuda", 1), "cuda:1"),
        (torch.bfloat16, "torch.bfloat16"),
        (torch.Size([2, 3]), (2, 3)),
        (torch.__version__, str(torch.__version__)),
        (collections.deque([1, 2], 5), [1, 2]),
        (np.arange(3, dtype=">i4"), np.arange(3, dtype="<i4")),
    ]
    tree = [same, [saved for saved, _ in simplified]]
    torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(interop.read(path), [as_numpy(same), [found for _, found in simplified]])


def test_protocol_0_is_refused_by_name(path):
    torch.save({"step": 1}, path, pickle_protocol=0, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=f"{path}: .*protocol 0"):
        interop.read(path)


def test_tensors_saved_on_cuda(path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save({"w": torch.ones(2)}, path)
    assert b"cuda:3" in path.read_bytes()
    assert_same(interop.read(path), {"w": np.ones(2, np.float32)})


def test_a_file_without_checksums(path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(torch.ones(2), path)
    assert_same(interop.read(path), np.ones(2, np.float32))


def test_unknown_objects_are_placeholders(path):
    config = Config(8, torch.ones(2))
    config.parent = config
    torch.save({"config": config, "sparse": torch.eye(2).to_sparse(), "step": 3}, path)
    with pytest.warns(UserWarning, match="test_torch_files.Config.*_rebuild_sparse_tensor"):
        found = interop.read(path)["config"]
    assert found.name == f"{__name__}.Config"
    assert found.state["width"] == 8
    assert_same(found.state["table"], np.ones(2, np.float32))
    assert interop.read(path, keys="step") == {"step": 3}


def test_no_code_is_run(path, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touch(), path)
    with pytest.warns(UserWarning, match="io.open"):
        interop.read(path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("format", ["torch", "dcp"])
@pytest.mark.parametrize("named", [True, False])
def test_an_optimizer_resumes_directly_where_names_agree(path, format, named):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adamax(model.named_parameters() if named else model.parameters(), 0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    SAVERS[format]({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    saved = interop.read(path)
    names = None if named else ["weight", "bias"]
    tx, state = fnopt.from_state_dict(saved["optimizer"], saved["model"], names=names)
    assert tx == fnopt.adamax(0.1)
    np.testing.assert_array_equal(state.exp_inf["weight"], optimizer.state[model.weight]["exp_inf"])


def test_a_flattened_optimizer_goes_back_flattened(path):
    model, options = torch.nn.Linear(2, 3), dsd.StateDictOptions(flatten_optimizer_state_dict=True)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    optimizer = torch.optim.AdamW(groups)
    weights, like = dsd.get_state_dict(model, optimizer, options=options)
    params = as_numpy(weights)
    mapping = interop.ParamMap(weights, params)
    tx, state = fnopt.from_state_dict(mapping.optimizer_from_torch(like), params, eps=0.25)
    _, state = tx.step(params, params, state)
    interop.write(path, {"optim": mapping.optimizer_to_torch(tx.state_dict(state), like)}, "dcp")

    dcp.load(loaded := {"optim": like}, checkpoint_id=path)
    dsd.set_optimizer_state_dict(model, optimizer, loaded["optim"], options=options)
    assert [(g["lr"], g["eps"]) for g in optimizer.param_groups] == [(1e-3, 0.25), (0.5, 0.25)]
    np.testing.assert_array_equal(optimizer.state[model.bias]["exp_avg"], state.exp_avg["bias"])


def test_sparse_adam_does_not_take_adamax_state():
    model = torch.nn.Linear(2, 3)
    params, tx = as_numpy(model.state_dict()), fnopt.adamax()
    like = torch.optim.SparseAdam(model.named_parameters()).state_dict()
    with pytest.raises(ValueError, match="another algorithm"):
        interop.ParamMap(params, params).optimizer_to_torch(tx.state_dict(tx.init(params)), like)


def test_live_torch_state_dicts_map_too():
    model = torch.nn.Linear(2, 3).bfloat16()
    params = {"kernel": np.zeros((2, 3), "bfloat16"), "bias": np.zeros(3, "bfloat16")}
    mapping = interop.ParamMap(model.state_dict(), params, layouts={"weight": "linear"})
    params = mapping.params_from_torch(model.state_dict(), params)
    assert_same(mapping.params_to_torch(params), as_numpy(model.state_dict()))


@pytest.mark.parametrize(("format", "suffix"), [("safetensors",) * 2, ("torch", "bin")])
def test_shards_with_an_index(tmp_path, format, suffix):
    tensors = {"a": torch.ones(2), "b.c": torch.zeros(3)}
    shards = {name: f"model-{i}.{suffix}" for i, name in enumerate(tensors)}
    for name, shard in shards.items():
        SAVERS[format]({name: tensors[name]}, tmp_path / shard)
    index = tmp_path / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": shards}, indent=2), "utf-8-sig", newline="\r\n")
    for path in (tmp_path, index):
        assert_same(interop.read(path), as_numpy(tensors))


def test_a_recompressed_zip_is_refused(path, tmp_path):
    torch.save(torch.ones(2), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="is compressed"):
        interop.read(path)


@pytest.mark.parametrize("format", SAVERS)
@pytest.mark.slow
def test_mutated_files(path, format):
    tree = {"w": torch.ones(3, 2).T.contiguous(), "u": torch.ones(2, dtype=torch.uint16)}
    if format != "safetensors":
        tree["more"] = [{"view": tree["w"][1:].T}, argparse.Namespace(x=np.eye(2), y={np.int8(1)})]
    SAVERS[format](tree, path)
    fuzz.check_mutations(path, 300)


@pytest.mark.parametrize("format", ["torch", "legacy", "safetensors"])
def test_the_arrays_outlive_a_rewrite_of_their_file(path, format):
    SAVERS[format]({"w": torch.arange(9000.0)}, path)
    arrays, lazy = interop.read(path), formats.open_tree(path)
    torch.save({"w": torch.from_numpy(arrays["w"]), "step": 1}, path)
    assert_same(interop.read(path)["w"], np.arange(9000, dtype="f4"))
    assert_same(arrays["w"], np.arange(9000, dtype="f4"))
    with pytest.raises(ValueError, match="has changed since it was opened"):
        np.asarray(lazy["w"])


@pytest.mark.parametrize("format", ["torch", "dcp"])
@pytest.mark.parametrize("flipped", [np.float32(1234).tobytes(), b"a setting"])
def test_a_flipped_bit_is_found(path, format, flipped, monkeypatch):
    monkeypatch.setattr(_files, "_BLOCK_BYTES", 256)
    SAVERS[format]({"w": torch.arange(2000.0).reshape(40, 50).T, "note": "a setting"}, path)
    file = path if format == "torch" else path / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(flipped) + 3] ^= 1
    file.write_bytes(data)
    for read in (interop.read, lambda path: np.asarray(formats.open_tree(path)["w"])):
        with pytest.raises(ValueError, match=f"{path}.*fails its checksum"):
            read(path)


def test_a_flipped_bit_is_found_when_the_shards_are_read_in_turn(path):
    torch.save(torch.arange(2000.0), path)
    path.write_bytes(path.read_bytes().replace(np.float32(77).tobytes(), bytes(4)))
    lazy = formats.open_tree(path)
    lazy.read(Chunk((0,), (1000,)))
    with pytest.raises(ValueError, match="fails its checksum"):
        lazy.read(Chunk((1000,), (1000,)))
