"""Every notebook runs from top to bottom. Its code cells are plain Python, so this needs no Jupyter."""

import json

import pytest

from tests.support.fresh_process import ROOT, run_python

notebooks = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)

DRAW_ALL = """
import matplotlib.pyplot as plt
assert [plt.figure(number).canvas.draw() for number in plt.get_fignums()]
print("figures drawn")
"""


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@notebooks
@pytest.mark.slow
def test_runs(path):
    program = "\n".join([*("".join(cell["source"]) for cell in code_cells(path)), DRAW_ALL])
    result = run_python("-c", program, cwd=path.parent, MPLBACKEND="Agg")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("figures drawn\n")


@notebooks
def test_is_stored_without_outputs(path):
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells(path))
