"""A classic fault, written into a copy of a kernel's source, is caught by `verify`, by `check` and by this suite."""

import json
import shutil

import pytest

from tests.support.fresh_process import ROOT, run_python

# The entry whose kernel is spoiled, the operator that shows it, the file, the right code and the wrong.
FAULTS = {
    ">= for >": ("nms", "nms", "nms/_suppression", "- intersection) > threshold", "- intersection) >= threshold"),
    "shifted channel": ("proposal", "multi_proposal", "nms/proposal", "anchor + ANCHORS,", "anchor + ANCHORS - 1,"),
    "inclusive scan": (
        *("marching_cubes", "marching_cubes", "meshes/_cells"),
        *("tl.where((edge & 3) > axis, place + 1, place)", "tl.where((edge & 3) >= axis, place + 1, place)"),
    ),
    "dropped last tile": (
        *("box_iou", "box_overlap_backward", "boxes/overlap"),
        *("while start < end:", "while start + TILE_COLUMNS <= end:"),
    ),
    "wrong gradient": (
        *("sigmoid_focal_loss", "focal_loss_backward", "losses/losses"),
        *("_times(power * relative, t.entropy)", "_times(relative, t.entropy)"),
    ),
}
# All the tools share one comparator, so a decision and a gradient are enough to try on the others.
FOLLOWED_THROUGH = (">= for >", "wrong gradient")

UNDER_VERIFY = """
import sys, tritonops
from tritonops._cases.evaluation import evaluate
from tritonops._core.tensors import moved
from tritonops.diagnostics import machine
from tritonops.diagnostics.check import report as check

entry = check.ENTRIES[sys.argv[1]]
with tritonops.backend("triton"), tritonops.verify():
    for sample in entry.samples:
        evaluate(entry, moved(sample.make(), machine.best_device()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_caught(fault, tmp_path):
    entry, operator, module, right, wrong = FAULTS[fault]
    for folder in "tritonops", "reference", "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("golden", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / f"tritonops/kernels/{module}.py"
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))

    def run(*arguments, **variables):
        return run_python(*arguments, cwd=tmp_path, **variables)  # the working directory comes first on the path

    checked = run("-m", "tritonops", "check", entry, "--json", "--jobs=1")
    report = json.loads(checked.stdout)
    assert checked.returncode == 1
    assert "first at" in report["operators"][0]["failures"][0]["message"]
    if fault not in FOLLOWED_THROUGH:
        return

    verified = run("-c", UNDER_VERIFY, entry, TRITON_INTERPRET=str(int(report["runner"] == "interpreter")))
    assert f"MismatchError: {operator} on " in verified.stderr, verified.stderr
    (saved,) = (tmp_path / "tritonops-mismatches").iterdir()
    replayed = run("-m", "tritonops", "replay", saved)
    assert (replayed.returncode, "DIFFERS" in replayed.stdout) == (1, True), replayed.stderr

    tested = run("-m", "pytest", "-x", "tests/contract/test_values.py", "-k", f"test_kernel_equals_reference[{entry}-")
    assert tested.returncode == 1, tested.stdout
    assert "first at" in tested.stdout
