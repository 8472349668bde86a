import argparse
import itertools
import json
import pickle
import tracemalloc
import zipfile
from http import HTTPStatus
from pathlib import Path

import jax
import numpy as np
import pytest

from fnopt import checkpoint, interop
from fnopt.cli import main
from tests.interop.helpers import assert_same, sample

FORMATS = ["fnopt", "torch", "dcp", "safetensors"]
WEIGHTS = sample()["model"] | {"empty": np.zeros((0, 2)), "scalar": np.array(1.0)}


class Config:
    def __init__(self):
        self.width = 8


@pytest.fixture
def fnopt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return lambda *argv: (main(argv), *capsys.readouterr())


def save(path, tree, format):
    checkpoint.save(path, tree) if format == "fnopt" else interop.write(path, tree, format)


def load(path, format):
    """With sorted keys, as only some formats keep their order."""
    tree = checkpoint.load(path) if format == "fnopt" else interop.read(path)
    return jax.tree.map(lambda leaf: leaf, tree)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FORMATS, 2)))
def test_between_any_two_formats(fnopt, source, target):
    tree = WEIGHTS if "safetensors" in (source, target) else sample()
    save("a", tree, source)
    code, out, err = fnopt("convert", "a", "b", "--format", target)
    assert (code, err) == (0, "")
    assert out.startswith(f"Wrote b as {target} (5 arrays, ")
    assert_same(load("b", target), jax.tree.map(lambda leaf: leaf, tree))
    assert fnopt("diff", "a", "b")[0] == 0


@pytest.mark.parametrize(
    ("name", "format"), [("b.pt", "torch"), ("b.safetensors", "safetensors"), ("b", "fnopt")]
)
def test_the_suffix_chooses_the_format_and_keys_select(fnopt, name, format):
    interop.write("a", sample(), "dcp")
    assert f"as {format} (2 arrays, 54 bytes)" in fnopt("convert", "a", name, "--keys", "*.fc.*")[1]


@pytest.mark.parametrize("format", FORMATS[1:])
def test_inspect_and_diff_open_every_format(fnopt, format):
    interop.write("a", WEIGHTS, format)
    checkpoint.save("b", WEIGHTS | {"scalar": np.array(3.0)})
    record = json.loads(fnopt("inspect", "a", "--json")[1])["fc.bias"]
    assert (record["dtype"], record["shape"]) == ("bfloat16", [3])
    code, out, _ = fnopt("diff", "a", "b")
    assert (code, out.splitlines()[0]) == (1, "scalar: differs in 1 of 1 element, by up to 2")


def test_objects_become_dicts(fnopt):
    tree = {"args": argparse.Namespace(lr=np.float64(0.1)), "config": Config(), "t": np.dtype("f4")}
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(tree, 2))
    code, _, err = fnopt("convert", "a.pt", "b")
    assert (code, err) == (
        0,
        f"fnopt: objects of '{__name__}.Config' become dicts of their fields.\n",
    )
    config = {"class": f"{__name__}.Config", "state": {"width": 8}}
    assert checkpoint.load("b") == {"args": {"lr": 0.1}, "config": config, "t": "float32"}
    assert fnopt("diff", "a.pt", "b")[0] == 0


def test_objects_as_keys_stay_apart(fnopt):
    tree = {"enum": dict.fromkeys([HTTPStatus.OK, HTTPStatus.GONE], 1), "same": {Config(): 1}}
    tree["same"][Config()] = 2
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(tree, 2))
    assert "a.pt: Several keys of one dict" in fnopt("convert", "a.pt", "b.pt")[2]
    assert fnopt("convert", "a.pt", "b.pt", "--keys", "enum")[0] == 0
    assert len(interop.read("b.pt")["enum"]) == 2


def test_keys_of_mixed_types(fnopt):
    interop.write("a.pt", {"scores": {0: 0.5, "mean": 0.25}})
    assert fnopt("convert", "a.pt", "b")[0] == fnopt("diff", "a.pt", "b")[0] == 0
    assert checkpoint.load("b") == {"scores": {"0": 0.5, "mean": 0.25}}


def test_tied_weights_stay_one_array(fnopt):
    w = np.ones(4)
    interop.write("a.pt", {"head": w, "table": w})
    assert fnopt("convert", "a.pt", "b")[0] == fnopt("convert", "b", "c.pt")[0] == 0
    assert checkpoint.metadata("b")["table"].same_as == "head"
    assert np.shares_memory(*interop.read("c.pt").values())


@pytest.mark.parametrize("name", ["b", "b.pt"])
def test_overwrite(fnopt, name):
    interop.write("a.pt", sample())
    assert fnopt("convert", "a.pt", name, "--keys", "model")[0] == 0
    code, _, err = fnopt("convert", "a.pt", name)
    assert code == 2
    assert f"{name} exists. --overwrite" in err
    assert fnopt("diff", "a.pt", name)[0] == 1
    assert fnopt("convert", "a.pt", name, "--overwrite")[0] == 0
    assert fnopt("diff", "a.pt", name)[0] == 0


@pytest.mark.parametrize("target", FORMATS)
def test_damage_that_shows_midway_leaves_no_output(fnopt, target):
    interop.write("a", WEIGHTS, "dcp")
    data = Path("a/__0_0.distcp")
    data.write_bytes(data.read_bytes()[:-30] + bytes(30))
    code, out, err = fnopt("convert", "a", "b", "--format", target)
    assert (code, out) == (2, "")
    assert "'scalar' from" in err
    assert "__0_0.distcp: It is truncated or damaged" in err
    assert list(Path().iterdir()) == [Path("a")]


def test_refusals(fnopt):
    checkpoint.save("a", sample())
    assert "pass --format" in fnopt("convert", "a", "b")[2]
    assert "cannot hold 'settings.betas.0'" in fnopt("convert", "a", "b.safetensors")[2]
    assert "Cannot read missing.pt" in fnopt("convert", "missing.pt", "b")[2]
    assert list(Path().iterdir()) == [Path("a")]


@pytest.mark.parametrize(("source", "target"), list(itertools.pairwise([*FORMATS, "fnopt"])))
def test_only_one_array_is_in_memory(fnopt, source, target):
    rows = np.ones((16, 2**21), np.float32)
    save("a", {str(i): row for i, row in enumerate(rows)}, source)
    tracemalloc.start()
    code, *_ = fnopt("convert", "a", "b", "--format", target)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert code == 0
    assert peak < rows.nbytes / 3


@pytest.mark.parametrize("format", FORMATS)
def test_a_flipped_bit_in_part_of_a_storage_stops_the_conversion(fnopt, format):
    torch = pytest.importorskip("torch")
    values = torch.arange(6000.0).reshape(60, 100)
    torch.save({"w": values[20:40]}, "in.pt")
    data = bytearray(Path("in.pt").read_bytes())
    data[data.index(values[30].numpy().tobytes())] ^= 1
    Path("in.pt").write_bytes(data)
    assert main(["convert", "in.pt", "out", "--format", format]) == 2
    assert not Path("out").exists()
