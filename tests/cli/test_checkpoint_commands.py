import json
import re

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from fnopt import checkpoint
from fnopt.cli import _diff, main
from tests.checkpoint.helpers import data_files, flip, sharding

W = np.arange(2000, dtype=np.float32).reshape(40, 50)


@pytest.fixture
def fnopt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*argv):
        return main(argv), *capsys.readouterr()

    return run


def test_inspect(fnopt):
    w = jax.device_put(W, sharding((4,), "x"))
    checkpoint.save("a", {"model": {"layer10": w, "layer9": W[0]}, "step": 3, "tied": w})
    code, out, err = fnopt("inspect", "a")
    assert (code, err) == (0, "")
    assert out.splitlines() == [
        "a",
        "├─ model                                           8.2 kB",
        "│  ├─ layer9   float32[50]                      200 bytes",
        "│  └─ layer10  float32[40, 50] in 4 chunks         8.0 kB",
        "├─ step        3",
        "└─ tied        float32[40, 50] = model.layer10",
        "3 arrays, 1 other value, 8.2 kB",
    ]


def test_inspect_json_is_strict(fnopt):
    checkpoint.save("a", {"w": W, "step": 3, "loss": float("nan"), "raw": b"x"})
    assert json.loads(fnopt("inspect", "a", "--json")[1], parse_constant=pytest.fail) == {
        "w": {"type": "array", "shape": [40, 50], "dtype": "float32", "bytes": 8000, "chunks": 1},
        "step": {"type": "int", "value": 3},
        "loss": {"type": "float", "value": "nan"},
        "raw": {"type": "bytes", "value": "b'x'"},
    }


def test_names_are_neither_markup_nor_escapes(fnopt):
    checkpoint.save("a", {"[/red]\x1b[2J\n": W})
    checkpoint.save("b", {})
    for argv in (["inspect", "a"], ["diff", "a", "b"]):
        assert r"[/red]\x1b[2J\n" in fnopt(*argv)[1]


def test_verify(fnopt, tmp_path):
    checkpoint.save("a", {"v": W, "w": W + 1})
    assert fnopt("verify", "a") == (0, "a is intact (2 arrays, 16.0 kB).\n", "")
    flip(data_files(tmp_path / "a")[0], 0)
    (tmp_path / "a" / "_METADATA").unlink()
    code, out, _ = fnopt("verify", "a")
    assert code == 1
    assert out.splitlines()[1:] == [
        "  'v' cannot be read: its data does not match its checksum.",
        "  _METADATA is missing.",
    ]
    flip(tmp_path / "a" / "fnopt.json", 800)
    assert fnopt("verify", "a")[0] == 1


def test_a_run_is_listed_and_verified_step_by_step(fnopt, tmp_path):
    manager, run = checkpoint.Manager("run", keep=None), tmp_path / "run"
    for step, loss in [(8, 0.5), (10, float("nan")), (11, 1)]:
        manager.save(step, W, metrics={"loss": loss})
    assert fnopt("verify", "run/")[0] == 0
    with pytest.warns(UserWarning, match="saved below"):
        manager.save(9, W)
    (run / "11" / "fnopt.json").unlink()
    (run / "12" / "ocdbt.process_0").mkdir(parents=True)
    (run / "2024").mkdir()
    assert fnopt("inspect", "run")[1].splitlines() == [
        "run",
        "   8  saved  loss=0.5",
        "   9  saved",
        "  10  left behind: step 9 was saved after it  loss=nan",
        f"  11  damaged: Cannot read {run / '11'}: fnopt.json is missing.",
        "  12  unfinished",
        "4 steps",
    ]
    records = json.loads(fnopt("inspect", "run", "--json")[1], parse_constant=pytest.fail)
    assert records["8"] == {"state": "saved", "metrics": {"loss": 0.5}}
    flip(data_files(run / "8")[0], 0)
    code, out, _ = fnopt("verify", "run")
    verdicts = re.findall(r"^run/(\d+) is (\w+)", out, re.M)
    assert code == 1
    assert verdicts == [("8", "damaged"), ("9", "intact"), ("10", "intact"), ("11", "damaged")]


def test_verify_does_not_vouch_for_plain_orbax(fnopt, tmp_path):
    ocp.v1.save(tmp_path / "a", {"w": W})
    assert "no checksums" in fnopt("verify", "a")[1]


def test_progress_goes_to_a_terminal(fnopt, monkeypatch):
    checkpoint.save("a", W)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = fnopt("verify", "a")
    assert out.startswith("a is intact")
    assert "8.0/8.0 kB" in err


def test_diff_ignores_sharding_and_format(fnopt, tmp_path):
    tree = {"w": W, "nan": np.float32([np.nan]), "loss": float("nan"), "z": np.array(1j)}
    tree["opt"] = optax.EmptyState()
    checkpoint.save("a", {**tree, "w": jax.device_put(W, sharding((4, 2), "x", "y"))})
    ocp.v1.save(tmp_path / "b", tree)
    assert fnopt("diff", "a", "b") == (0, "Equal in 5 names.\n", "")


def test_diff(fnopt, monkeypatch):
    monkeypatch.setattr(_diff, "_BLOCK_ELEMENTS", 100)
    changed = W.copy()
    changed[0, 0], changed[39, 0] = 2, W[39, 0] + 0.5
    a = {"w": W, "same": W, "old": 1, "step": 1, "shape": W, "n": np.array([2**62, -(2**62)])}
    b = {
        "w": changed,
        "same": W,
        "new": 1,
        "step": 2,
        "shape": W.T,
        "n": np.array([2**62 + 1, -(2**62)]),
    }
    for name, tree in {"a": a, "b": b}.items():
        checkpoint.save(name, {**tree, "w": jax.device_put(tree["w"], sharding((8,), "x"))})
    code, out, _ = fnopt("diff", "a", "b")
    assert code == 1
    assert out.splitlines() == [
        "n: differs in 1 of 2 elements, by up to 1",
        "new: only in the second",
        "old: only in the first",
        "shape: float32[40, 50] in the first, float32[50, 40] in the second",
        "step: 1 in the first, 2 in the second",
        "w: differs in 2 of 2,000 elements, by up to 2",
        "Different in 6 of 7 names.",
    ]


@pytest.mark.parametrize("argv", [["inspect"], ["verify"], ["diff", "a"]])
@pytest.mark.parametrize("path", ["absent", "a/d"])
def test_bad_paths(fnopt, argv, path):
    checkpoint.save("a", W)
    code, out, err = fnopt(*argv, path)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"fnopt: Cannot read {path}: ")
