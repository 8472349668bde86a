"""Reading and writing where torch is not needed: selection, bad input and atomicity."""

import collections
import errno
import json
import os
import pickle
import random
import types
import zipfile
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt import interop
from fnopt._common.tiling import Chunk
from fnopt._storage import _disk
from fnopt.interop import formats
from fnopt.interop.formats import _dcp, _files, _pickle, _torch, _trees
from fnopt.interop.formats._pickle import PERSISTENT_ID, Placeholder
from tests.interop.helpers import assert_same, sample

FORMATS = ["torch", "dcp", "safetensors"]
ONES = {"w": np.ones(2, np.float32)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def write_zip(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/data/0", bytes(16))


def write_safetensors(path, **entries):
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))


def random_tree(rng, depth=0):
    kind = rng.randrange(4) if 0 < depth < 4 else depth // 2
    if kind == 0:
        return {
            f"k{i}": random_tree(rng, depth + 1) for i in rng.sample(range(9), rng.randint(1, 4))
        }
    if kind == 1:
        return [random_tree(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 2:
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        dtype = rng.choice(["bool", "int64", "uint32", "bfloat16", "complex64"])
        return np.arange(np.prod(shape)).reshape(shape).astype(dtype).T
    return rng.choice([None, True, -(2**40), 0.1, "a b", b"\0", (1, ("x",)), ()])


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_random_trees_round_trip(path, format, monkeypatch):
    monkeypatch.setattr(_files, "_BLOCK_BYTES", 16)
    for seed in range(30):
        tree = random_tree(random.Random(seed))
        interop.write(path, tree, format, overwrite=True)
        assert_same(interop.read(path), tree)


def test_any_pytree_is_written_by_its_names(path):
    class Pair(NamedTuple):
        first: object
        second: object

    boxed = nn.Partitioned(jnp.ones(2), ("x",))
    interop.write(path, Pair({"w": boxed}, np.float32(0.5)))
    assert_same(interop.read(path), {"first": ONES, "second": 0.5})
    interop.write(path, Pair([boxed], None), "safetensors", overwrite=True)
    assert_same(interop.read(path), {"first.0": ONES["w"]})


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_arrays_are_aligned_and_private(path, format, mmap):
    tree = {"odd": np.ones(3, np.int8), "w": np.arange(2, dtype=">f8")}
    interop.write(path, tree, format)
    found = interop.read(path, mmap=mmap)["w"]
    assert found.flags.aligned
    found += 1
    assert interop.read(path)["w"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ("model.fc", ["model.fc.bias", "model.fc.weight"]),
        (["*.bias", "settings.betas"], ["model.fc.bias", "settings.betas.0", "settings.betas.1"]),
        ("history.1", ["history.1.loss"]),
        (lambda name, leaf: getattr(leaf, "shape", ()) == (3, 4), ["model.fc.weight"]),
    ],
)
@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_keys_select(path, format, keys, names):
    interop.write(path, sample(), format)
    assert list(fnopt.tree.flatten(interop.read(path, keys=keys))) == names


def test_a_key_that_matches_nothing(path):
    interop.write(path, sample())
    with pytest.raises(ValueError, match=r"matches the keys \['mod'\]. It has 'history', 'model'"):
        interop.read(path, keys=["model", "mod"])


def test_a_file_larger_than_memory(path):
    size = 2**39  # A hole, which takes no room on disk.
    write_safetensors(
        path,
        w={"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        rest={"dtype": "U8", "shape": [size], "data_offsets": [16, 16 + size]},
    )
    os.truncate(path, path.stat().st_size + size)
    assert interop.read(path, keys="w")["w"].tolist() == [0] * 4
    assert interop.read(path, mmap=True)["rest"][-1] == 0
    path.unlink()


def test_a_folder_from_a_model_hub(tmp_path):
    interop.write(tmp_path / "adapter_model.bin", {"adapter": 1})
    assert interop.read(tmp_path) == {"adapter": 1}
    interop.write(tmp_path / "pytorch_model.bin", {"older": 1})
    assert interop.read(tmp_path) == {"older": 1}
    interop.write(tmp_path / "blobs" / "0", ONES, "safetensors")
    (tmp_path / "model.safetensors").symlink_to("blobs/0")
    (tmp_path / "._model.safetensors").write_bytes(b"from macOS")
    assert_same(interop.read(tmp_path), ONES)
    interop.write(tmp_path / "ema.safetensors", ONES, "safetensors")
    with pytest.raises(ValueError, match="'ema.safetensors', 'model.safetensors'. Name one"):
        interop.read(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "neither from torch.save nor safetensors"),
        (b"\xff" * 7 + b"\x7f{}", "truncated"),
    ],
)
def test_files_that_are_no_checkpoint(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read {path}: .*{cause}"):
        interop.read(path)


def test_paths_that_are_no_checkpoint(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"Cannot read {path}: No such file"):
        interop.read(path)
    with pytest.raises(ValueError, match="no .metadata"):
        interop.read(tmp_path)
    interop.write(path, ONES, "dcp")
    with pytest.raises(ValueError, match="Name its folder"):
        interop.read(path / "__0_0.distcp")


@pytest.mark.parametrize("format", FORMATS)
def test_every_truncation_is_refused(path, format):
    interop.write(path, ONES, format)
    for file in list(path.glob("*")) or [path]:
        data = file.read_bytes()
        for size in range(len(data) - 1, 0, -3):
            file.write_bytes(data[:size])
            with pytest.raises(ValueError, match=str(path)):
                interop.read(path)
        file.write_bytes(data)


@pytest.mark.parametrize("name", ["../w", "/w", r"..\w", r"C:\w", "a/../../w"])
def test_a_path_that_leaves_the_folder(path, name):
    interop.write(path, ONES, "dcp")
    metadata = path / ".metadata"
    old, new = (pickle.dumps(text, 2)[2:-1] for text in ("__0_0.distcp", name))
    metadata.write_bytes(metadata.read_bytes().replace(old, new))
    (path / "index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    for entry in (path, path / "index.json"):
        with pytest.raises(ValueError, match="leaves the checkpoint's folder"):
            interop.read(entry)


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (1, (4,), (1,), "bytes 4 to 20 are needed, and there are 16"),
        (0, (2, 2), (3, 1), "bytes 0 to 20 are needed"),
        (3, (2,), (-1,), "not a whole number in range"),
        (0, (2**40,), (0,), "past the 1 GiB limit"),
        (0, (0, 2**62), (1, 1), "no array has the shape"),
    ],
)
def test_a_view_beyond_its_storage(path, offset, shape, strides, cause):
    storage = Placeholder(PERSISTENT_ID, ("storage", Placeholder("torch.FloatStorage"), "0"))
    tensor = Placeholder("torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides))
    write_zip(path, _pickle.dumps(tensor))
    with pytest.raises(ValueError, match=cause):
        interop.read(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_offsets": [12, 20]}, "'b': It is truncated"),
        ({"data_offsets": [4, 12]}, "overlap"),
        ({"shape": [3]}, r"float32\[3\] is not 8 bytes"),
        ({"dtype": "F6_E2M3"}, "'F6_E2M3' is not supported"),
    ],
)
def test_a_wrong_safetensors_header(path, change, cause):
    a = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    write_safetensors(path, a=a, b=a | {"data_offsets": [8, 16]} | change)
    with pytest.raises(ValueError, match=cause):
        interop.read(path)


def test_a_dcp_tensor_with_a_gap(path, monkeypatch):
    def first_half(name, value, describe=_dcp._describe):
        entry, index = describe(name, value)
        entry.state["chunks"][0].state["sizes"] = (1,)
        return entry, index

    monkeypatch.setattr(_dcp, "_describe", first_half)
    path.mkdir()
    _dcp.save(ONES, path)
    with pytest.raises(ValueError, match=r"'w': It has a gap: no chunk covers \[1:2\]"):
        interop.read(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda *_: {"transform_descriptors": ["stream.zstd/1"]}, "encoded with.*zstd"),
        (lambda first, size: {"offset": 0, "length": size}, "its items overlap"),
        (lambda first, size: first, "A chunk is not the tensor that .metadata lists"),
    ],
)
def test_a_dcp_item_in_a_wrong_place(path, monkeypatch, change, cause):
    places = []

    def misplaced(cls, record=_dcp._record, **fields):
        if "relative_path" in fields:
            places.append(fields)
            fields = fields | change(places[0], fields["offset"] + fields["length"])
        return record(cls, **fields)

    monkeypatch.setattr(_dcp, "_record", misplaced)
    path.mkdir()
    _dcp.save(ONES | {"v": np.ones(2, "f8")}, path)
    with pytest.raises(ValueError, match=cause):
        interop.read(path)


def test_a_big_endian_file_is_refused(path):
    write_zip(path, pickle.dumps(1, 2))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/byteorder", "big")
    with pytest.raises(ValueError, match="not little-endian"):
        interop.read(path)


def test_a_header_past_the_limit(path):
    path.write_bytes((10**8 + 1).to_bytes(8, "little") + b"{")
    os.truncate(path, 2 * 10**8)  # A hole, which takes no room on disk.
    with pytest.raises(ValueError, match="past the limit of 100 MB"):
        interop.read(path)


def test_pickles_past_the_limits(path, monkeypatch):
    doubled, layers = (), [[]]
    for _ in range(60):
        doubled = doubled, doubled
    for _ in range(120):
        layers.append([layers[-1]])
    for value, cause in ((doubled, "repeats values"), (layers[-1], "nested"), (layers, "nested")):
        write_zip(path, pickle.dumps(value, 2))
        with pytest.raises(ValueError, match=f"{cause} past the limit"):
            interop.read(path)
    write_zip(path, pickle.dumps(list(range(200)), 2))
    monkeypatch.setattr(_pickle, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(ValueError, match="limit of 100 instructions"):
        interop.read(path)
    monkeypatch.setattr(_torch, "MAX_PICKLE_BYTES", 100)
    with pytest.raises(ValueError, match="bytes, past the limit"):
        interop.read(path)


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_replaced_unless_asked(path, format):
    interop.write(path, ONES, format)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        interop.write(path, {"v": ONES["w"]}, format)
    assert_same(interop.read(path), ONES)
    interop.write(path, {"v": ONES["w"]}, format, overwrite=True)
    assert list(interop.read(path)) == ["v"]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("format", FORMATS)
def test_another_folder_is_never_replaced(tmp_path, format):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="Choose another path"):
        interop.write(tmp_path, ONES, format, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_write_keeps_the_old_checkpoint(path, format):
    class Failing:
        shape, dtype = (2,), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raise OSError(errno.ENOSPC, "No space left on device")

    interop.write(path, ONES, format)
    with pytest.raises(OSError, match=f"Cannot write {path}: No space"):
        interop.write(path, {"a": np.ones(9), "b": Failing()}, format, overwrite=True)
    assert_same(interop.read(path), ONES)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tree", "format", "cause"),
    [
        (ONES, "onnx", "must be one of"),
        ({"a": {"f": len}}, "torch", "'a.f' is a builtin_function"),
        ({"key": jax.random.key(0)}, "torch", "key_data"),
        ({"q": np.zeros(2, "int4")}, "torch", "'q' is int4, which PyTorch lacks"),
        ({"m": np.ma.masked_less([1.0, 2.0], 2)}, "torch", "'m' is a masked array"),
        ({"m": np.ma.masked_equal(["a", "b"], "a")}, "dcp", "'m' is a masked array"),
        ({"step": 3}, "safetensors", "cannot hold 'step'"),
        ({"a.w": ONES["w"], "a": ONES}, "safetensors", "Two leaves have the name 'a.w'"),
        ({"a.w": ONES["w"], "a": ONES}, "dcp", "Two leaves have the name 'a.w'"),
        ([ONES], "dcp", "DCP holds a dict"),
    ],
)
def test_what_a_format_cannot_hold(path, tree, format, cause):
    with pytest.raises(ValueError, match=cause):
        interop.write(path, tree, format)
    assert not any(path.parent.iterdir())


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_an_optimizer_in_fnopts_order_is_refused(path, format):
    tx = fnopt.adamw()
    with pytest.raises(ValueError, match="by position.*optimizer_to_torch"):
        interop.write(path, {"optimizers": [tx.state_dict(tx.init(ONES))]}, format)


@pytest.mark.parametrize(
    ("name", "format", "is_zip"),
    [("w.safetensors", None, False), ("w.pt", None, True), ("w.safetensors", "torch", True)],
)
def test_the_suffix_chooses_the_format(tmp_path, name, format, is_zip):
    interop.write(tmp_path / name, ONES, format)
    assert zipfile.is_zipfile(tmp_path / name) == is_zip
    assert_same(interop.read(tmp_path / name), ONES)


@pytest.mark.parametrize("url", ["foo://b/x.pt", Path("foo://b/x.pt")])
def test_urls_are_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for format in FORMATS:
        with pytest.raises(ValueError, match="Cannot write foo:.*is a URL"):
            interop.write(url, ONES, format)
    with pytest.raises(ValueError, match="Cannot read foo:.*is a URL"):
        interop.read(url)
    assert not any(tmp_path.iterdir())


def test_an_index_that_is_a_link(tmp_path):
    interop.write(tmp_path / "model" / "0.safetensors", ONES)
    (tmp_path / "blob").write_text(json.dumps({"weight_map": {"w": "0.safetensors"}}))
    (tmp_path / "model" / "index.json").symlink_to("../blob")
    assert_same(interop.read(tmp_path / "model" / "index.json"), ONES)


def test_an_overwrite_whose_later_renames_fail(path, monkeypatch):
    interop.write(path, ONES, "dcp")
    rename = Path.rename

    def only_away(source, target):
        if target == path:
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(_disk, "_exchange", lambda *_: False)
        patch.setattr(Path, "rename", only_away)
        with pytest.raises(OSError, match="Input/output"):
            interop.write(path, {"v": ONES["w"]}, "dcp", overwrite=True)
    assert not path.exists()
    assert_same(interop.read(path), ONES)


@pytest.mark.parametrize("format", FORMATS)
def test_the_next_write_clears_what_a_killed_one_left(path, format, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_disk, "_remove", lambda _: None)
        patch.setattr(_disk.DiskDraft, "publish", lambda _: None)
        interop.write(path, ONES, format)
    assert len(list(path.parent.iterdir())) == 1
    interop.write(path, ONES, format)
    assert list(path.parent.iterdir()) == [path]


def test_names_among_the_keys_are_not_tried_in_turn(path, monkeypatch):
    tried, matches = [], _trees.matches
    monkeypatch.setattr(_trees, "matches", lambda *args: tried.append(args) or matches(*args))
    interop.write(path, {f"layers.{i}.w": i for i in range(200)})
    found = interop.read(path, keys=[*(f"layers.{i}" for i in range(100)), "*.199.w"])
    assert list(found.values()) == [*range(100), 199]
    assert len(tried) == 200


def test_shards_with_their_index(path):
    tree = {
        name: np.full(size, size, "f4")
        for name, size in zip("abcd", (100, 150, 600, 1), strict=True)
    }
    interop.write(path, tree, max_shard_size="1KB")
    index = json.loads((path / "model.safetensors.index.json").read_text())
    names = [f"model-0000{i}-of-00003.safetensors" for i in (1, 1, 2, 3)]
    assert index == {
        "metadata": {"total_size": 3404},
        "weight_map": dict(zip(tree, names, strict=True)),
    }
    assert_same(interop.read(path), tree)


def test_shards_replace_only_the_weights_in_their_folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    interop.write(tmp_path, sample()["model"], max_shard_size=8)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        interop.write(tmp_path, ONES, max_shard_size="1.5 GiB")
    interop.write(tmp_path, ONES, max_shard_size="1.5 GiB", overwrite=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    (tmp_path / "checkpoint-10").mkdir()
    with pytest.raises(FileExistsError, match="Choose another path"):
        interop.write(tmp_path, ONES, max_shard_size=8, overwrite=True)


@pytest.mark.parametrize(
    ("size", "format"), [("5 giga", None), (0, None), (-1, None), ("5Gb", None), ("5GB", "torch")]
)
def test_a_wrong_shard_size(path, size, format):
    with pytest.raises(ValueError, match="max_shard_size"):
        interop.write(path, ONES, format, max_shard_size=size)


def test_a_revised_file_keeps_what_cannot_be_read(path, tmp_path):
    class_and_cycle = types.SimpleNamespace(kind=int, counts=collections.Counter([1]))
    class_and_cycle.parent = [class_and_cycle, collections.deque([1]), np.eye(2), Path("a")]
    write_zip(path, pickle.dumps({"kept": class_and_cycle, "step": {"now": 1, "first": 0}}, 2))
    _torch.revise(path, tmp_path / "new", lambda old: old | {"step": old["step"] | {"now": 2}})
    with zipfile.ZipFile(tmp_path / "new") as archive:
        new = pickle.loads(archive.read("archive/data.pkl"))
    assert new["step"] == {"now": 2, "first": 0}
    assert new["kept"].parent[0] is new["kept"]
    assert repr(new["kept"]) == repr(class_and_cycle)


@pytest.mark.parametrize(
    ("spec", "memory"), [(("x", "y"), "device"), ((None, "y"), "pinned_host"), (None, None)]
)
def test_any_box_of_a_sharded_array_comes_to_the_host(spec, memory):
    values, rng = np.arange(48, dtype="f4").reshape(4, 12), random.Random(0)
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    sharding = spec and jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory)

    def check(lazy):
        for sizes in [(1, 12), (3, 2), (2, 7)] * 5:
            i, j = (rng.randint(0, n - size) for n, size in zip(values.shape, sizes, strict=True))
            expected = values[i : i + sizes[0], j : j + sizes[1]]
            np.testing.assert_array_equal(lazy.read(Chunk((i, j), sizes)), expected)

    formats.on_first_process(check, jax.device_put(values, sharding))


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_what_is_written_can_be_read(path, format, monkeypatch):
    tree, written = ONES, 0
    for depth in range(1, 1200):
        tree = {"inner": tree}
        if 94 < depth < 102 or depth in (150, 1199):
            try:
                interop.write(path, tree, format, overwrite=True)
            except ValueError as error:
                assert "past the limit of 100 levels" in str(error)  # noqa: PT017
            else:
                written += 1
            interop.read(path)
    assert 0 < written < 7
    monkeypatch.setattr(_pickle, "MAX_INSTRUCTIONS", 500)
    with pytest.raises(ValueError, match="could not be read again.*500 instructions"):
        interop.write(path.with_name("long"), {"numbers": list(range(600))}, format)
    assert list(path.parent.iterdir()) == [path]


def test_overwriting_a_dcp_folder_keeps_the_users_files(path):
    interop.write(path, ONES, "dcp")
    (path / "notes").mkdir()
    for name in ("config.json", "notes/a.txt", "__1_0.distcp"):
        (path / name).write_text("old")
    interop.write(path, {"v": ONES["w"]}, "dcp", overwrite=True)
    assert (path / "config.json").read_text() == (path / "notes/a.txt").read_text() == "old"
    assert not (path / "__1_0.distcp").exists()


@pytest.mark.parametrize(
    ("config", "file"),
    [(None, "model"), ("config.json", "model"), ("adapter_config.json", "adapter_model")],
)
def test_a_folder_gets_its_models_file(tmp_path, config, file):
    if config:
        (tmp_path / config).write_text("{}")
    interop.write(tmp_path, ONES, "safetensors")
    assert {p.name for p in tmp_path.iterdir()} == {config, f"{file}.safetensors"} - {None}
    assert_same(interop.read(tmp_path), ONES)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        interop.write(tmp_path, ONES, "safetensors")
