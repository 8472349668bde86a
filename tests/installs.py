"""Installs fnopt in each way that a user might, and runs it outside the checkout.

`make test-packaging` runs this file, which pytest does not collect otherwise. Environments are
made with uv, which links the dependencies from its cache. The git URL gives the last commit.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = sys.executable, "-m", "uv"


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def install_and_run(source, folder, **environment):
    run(*UV, "venv", "--python", sys.executable, folder / "env")
    install = *UV, "pip", "install", "--python", folder / "env", "--reinstall-package", "fnopt"
    run(*install, source, cwd=folder, env=os.environ | environment)
    fnopt = folder / "env/bin/fnopt"
    return run(fnopt, "--version", cwd=folder) + run(fnopt, "demo", "--steps", 2, cwd=folder)


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_the_demo_runs_through_the_kernel(route, built, tmp_path):
    output = install_and_run(built.get(route, f"git+{ROOT.as_uri()}"), tmp_path)
    assert "CPU kernel: in use" in output
    assert "steps in the C++ kernel" in output


def test_without_a_compiler_it_runs_in_xla(built, tmp_path):
    # A copy, since uv would reuse the wheel that it built from the same path.
    sdist = tmp_path / built["sdist"].name
    sdist.write_bytes(built["sdist"].read_bytes())
    output = install_and_run(sdist, tmp_path, CC="no-compiler", CXX="no-compiler")
    assert "CPU kernel: not usable" in output
    assert "steps in XLA" in output


def test_the_wheel_is_typed_and_holds_only_fnopt(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = wheel.namelist()
    assert "fnopt/py.typed" in names
    assert all(name.startswith(("fnopt/", "fnopt-")) for name in names)
