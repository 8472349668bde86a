import io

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
