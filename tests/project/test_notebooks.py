"""Every notebook runs, and is stored with current outputs. Its code is plain Python, so this needs no Jupyter."""

import json

import pytest

from notebooks import refresh
from tests.support.fresh_process import run_python

PATHS = sorted(refresh.FOLDER.glob("*.ipynb"))

RUN_ALL = """
import runpy, sys
import matplotlib.pyplot as plt
for script in sys.argv[1:]:
    runpy.run_path(script)
    assert [plt.figure(number).canvas.draw() for number in plt.get_fignums()], script
    plt.close("all")
print("figures drawn")
"""


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_all_run(tmp_path):
    """In one process, so that they share its imports and its interpreter."""
    scripts = [tmp_path / f"{path.stem}.py" for path in PATHS]
    for path, script in zip(PATHS, scripts, strict=True):
        script.write_text("\n".join("".join(cell["source"]) for cell in refresh.code_cells(read(path))), "utf-8")
    result = run_python("-c", RUN_ALL, *scripts, cwd=refresh.FOLDER, MPLBACKEND="Agg")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("figures drawn\n")


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_is_stored_with_current_outputs_and_a_picture(path):
    assert refresh.objection(read(path)) is None
    assert '"image/' in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("part", "addition", "message"),
    [
        ("source", "\nprint(1)", "make notebooks"),
        ("outputs", {"name": "stdout", "text": ["saved in /home/ann/runs/1"]}, "a path"),
        ("outputs", {"name": "stderr", "text": ["careful"]}, "a warning"),
        ("outputs", {"data": {"image/png": "A" * refresh.MAX_BYTES}}, "the limit"),
    ],
    ids=["edited", "path", "warning", "large"],
)
def test_what_is_not_fit_to_commit(part, addition, message):
    notebook = read(PATHS[0])
    refresh.code_cells(notebook)[0][part].append(addition)
    assert message in refresh.objection(notebook)
