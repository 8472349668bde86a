"""Runs the notebooks. `make test-slow` runs this file, which pytest does not collect otherwise."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_and_are_saved_with_their_plots(path, tmp_path):
    def plots(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    saved = nbformat.read(path, as_version=4)
    expected = plots(saved)
    assert plots(nbclient.execute(saved, cwd=str(tmp_path), timeout=300)) == expected > 0
