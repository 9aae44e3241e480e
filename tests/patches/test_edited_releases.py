"""Copies of the installed Ultralytics, edited as a later release might be."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.fresh_process import ROOT, run_python
from tests.support.ultralytics_models import ultralytics

SCRIPT = """
import json, warnings, torch, tritonops
from tests.support import ultralytics_models as models

criterion, nms = models.build("yolov8n").criterion, models.ultralytics.utils.nms
prediction = torch.rand(1, 7, 30)

def results():
    batches = [(3, 0, 2)] * 7 + [(9, 1, 1)] * 3
    steps = [criterion(models.outputs("yolov8n"), models.batch("yolov8n", objects))[0] for objects in batches]
    return steps, [nms.non_max_suppression(prediction, **{options}) for _ in batches]

expected = results()
with warnings.catch_warnings(record=True) as told, tritonops.patch_ultralytics() as patch:
    warnings.simplefilter("always")
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-6)
print(json.dumps([patch.served, [str(warning.message) for warning in told]]))
"""


def on_a_copy(folder, edits, options):
    package = Path(ultralytics.__file__).parent
    shutil.copytree(package, folder / "ultralytics", ignore=shutil.ignore_patterns("__pycache__", "assets"))
    for file, before, after in edits:
        path = folder / "ultralytics/utils" / file
        assert before in path.read_text(encoding="utf-8")
        path.write_text(path.read_text(encoding="utf-8").replace(before, after, 1), encoding="utf-8")
    done = run_python("-c", SCRIPT.format(options=options), PYTHONPATH=f"{folder}:{ROOT}:{ROOT / 'reference'}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


# Each edit is anchored on a few characters of the release that the tests pin.
NEW_ARGUMENT = [
    ("nms.py", "return_idxs: bool = False,", "return_idxs: bool = False, boost=0,"),
    ("nms.py", "    bs = ", "    prediction = prediction + boost\n    bs = "),
]


@pytest.mark.slow
def test_harmless_edits_are_still_served(tmp_path):
    edits = [("tal.py", "self.bs = ", "self.bs = 0 + "), ("loss.py", "(1.0 - iou)", "(-iou + 1)"), *NEW_ARGUMENT]
    served, told = on_a_copy(tmp_path, edits, {})
    assert (served, told) == (dict.fromkeys(("anchors", "assigner", "box_loss", "criterion", "nms"), 10), [])


@pytest.mark.slow
def test_each_real_change_ends_with_the_librarys_results_and_one_warning(tmp_path):
    later = ("tal.py", "self.bs = ", "pd_scores = pd_scores ** (1 + (gt_bboxes.shape[1] > 8))\n        self.bs = ")
    served, told = on_a_copy(
        tmp_path, [("loss.py", "(1.0 - iou)", "(1.01 - iou)"), later, *NEW_ARGUMENT], {"boost": 0.1}
    )
    assert served == {"anchors": 10, "criterion": 10, "assigner": 7}
    formula, batch, argument = told
    assert "BboxLoss.forward differs from ultralytics 8.4.190, and its results on our probes" in formula
    assert "after 3 calls that we had served since the last check" in batch
    assert "it uses boost" in argument
