import io
import subprocess
import sys

import pytest

import fnopt
from fnopt.cli import main


def test_version_reports_the_devices_and_the_kernel(capsys):
    assert main(["--version"]) == 0
    version, devices, kernel = capsys.readouterr().out.splitlines()
    assert version.startswith(f"fnopt {fnopt.__version__}")
    assert devices == "Devices: 8 x cpu"
    assert kernel.startswith("CPU kernel: in use")


def test_a_command_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "a command is required" in capsys.readouterr().err


def test_an_error_cannot_steer_the_terminal(capsys):
    assert main(["inspect", "absent\x1b[2J"]) == 2
    assert "absent\\x1b[2J" in capsys.readouterr().err


def test_output_survives_a_narrow_encoding(tmp_path, monkeypatch):
    fnopt.checkpoint.save(tmp_path / "run", {"重み": 1})
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["inspect", str(tmp_path / "run")]) == 0
    stdout.seek(0)
    assert "\\u91cd" in stdout.read()


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    fnopt.checkpoint.save(tmp_path / "run", list(range(5000)))
    command = f"{sys.executable} -m fnopt inspect {tmp_path / 'run'} | head -1"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (f"{tmp_path / 'run'}\n", "")
