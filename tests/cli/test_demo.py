import re
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from fnopt import checkpoint
from fnopt.cli import _demo, main

TEXT = "Ünïcode, [bold]markup[/bold] and an \x1b[31m escape.\n" + topics["types"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def demo(*args):
    return main(["demo", *map(str, args)])


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(text, tmp_path, capsys, monkeypatch):
    assert demo(text, "--steps", 12, "--dir", tmp_path / "unbroken") == 0
    unbroken = capsys.readouterr().out
    assert "8 x cpu" in unbroken
    first, last = map(float, re.findall(r"held out (\S+)", unbroken))
    assert last < first - 1
    assert re.findall(r"gradient norm \d+\.\d+  lr (\S+)", unbroken) == ["6.00e-05", "7.20e-04"]

    def windows(data, count, step, windows=_demo.windows):
        if number := {5: signal.SIGTERM, 8: signal.SIGINT}.get(step):
            signal.raise_signal(number)
        return windows(data, count, step)

    monkeypatch.setattr(_demo, "windows", windows)
    codes = [demo(text, "--steps", 12, "--dir", tmp_path / "resumed") for _ in range(3)]
    resumed = capsys.readouterr().out
    assert codes == [130, 130, 0]
    assert re.findall(r"Stopped. Step (\d+) is saved", resumed) == ["5", "8"]
    assert re.findall(r"Resuming from step (\d+)", resumed) == ["5", "8"]
    assert resumed.rpartition("A sample")[2] == unbroken.rpartition("A sample")[2]
    assert main(["diff", str(tmp_path / "unbroken/12"), str(tmp_path / "resumed/12")]) == 0

    assert demo(text, "--steps", 3, "--dir", tmp_path / "resumed") == 0
    assert "at step 12 already" in capsys.readouterr().out
    assert demo("--dir", tmp_path / "resumed") == 2
    assert "another text" in capsys.readouterr().err
    assert checkpoint.Manager(tmp_path / "resumed").latest_step() == 12


@pytest.mark.slow
def test_one_device_steps_in_the_kernel(tmp_path):
    command = [sys.executable, "-m", "fnopt", "demo", "--steps", "2"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "steps in the C++ kernel" in output
    assert len(list(tmp_path.glob("fnopt-demo/*/2"))) == 1


def test_a_bad_folder_is_named_and_left_alone(text, tmp_path, capsys):
    assert demo("--dir", text) == 2
    assert "text.txt is a file" in capsys.readouterr().err
    checkpoint.Manager(tmp_path / "other").save(7, {"epoch": 1})
    assert demo("--dir", tmp_path / "other") == 2
    assert "not the demo's" in capsys.readouterr().err
    assert checkpoint.load(tmp_path / "other/7") == {"epoch": 1}


def test_a_file_from_windows_is_the_same_text(text, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert _demo.read_text(tmp_path / "windows.txt").tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"short", "has 5 bytes"),
        (b"\xff\x00" * 1000, "not UTF-8"),
        ("text".encode("utf-16-le") * 1000, "not UTF-8"),
        (None, "larger than 1 GiB"),
    ],
    ids=["short", "binary", "utf-16", "huge"],
)
def test_a_bad_file_is_named_and_nothing_is_made(content, cause, text, tmp_path, capsys):
    with text.open("wb") as file:
        file.write(content) if content else file.truncate(2**30 + 1)
    assert demo(text, "--dir", tmp_path / "run") == 2
    assert re.search(f"text.txt.*{cause}", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()
