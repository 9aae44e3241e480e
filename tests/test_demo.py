"""The demo, end to end."""

import pytest
import torch
import torchvision
from PIL import Image

from demo import detections
from demo.__main__ import first_difference
from tests.fresh_process import run_python

HAS_GPU = torch.cuda.is_available() or torch.xpu.is_available()

KERNEL_THAT_LOSES_A_BOX = """
import tritonops
from tritonops import _backend

def faulty(*args, correct=tritonops.batched_nms):
    on_kernel = _backend.choice.name == "triton"
    with tritonops.backend("reference"):
        return correct(*args)[1 if on_kernel else 0 :]

tritonops.batched_nms = faulty
"""


def run_demo(picture, *arguments, prelude):
    program = f"import runpy, sys\n{prelude}\nrunpy.run_module('demo', run_name='__main__')"
    return run_python("-c", program, "--output", picture, *arguments)


def kept_by_torchvision(iou_threshold):
    found = detections.load()
    classes = [found.labels == label for label in found.labels.unique()]
    return sum(len(torchvision.ops.nms(found.boxes[mask], found.scores[mask], iou_threshold)) for mask in classes)


def test_kernel_and_reference_agree_without_torchvision(tmp_path):
    picture = tmp_path / "new folder/demo.jpg"
    result = run_demo(picture, prelude="sys.modules['torchvision'] = None")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = {key: text.strip() for key, text in (line.split(":", 1) for line in result.stdout.splitlines())}
    count = f"kept {kept_by_torchvision(0.3)} "
    assert lines["kernel"].startswith(count)
    assert lines["reference"].startswith(count)
    assert ("GPU" if HAS_GPU else "interpreter") in lines["kernel"]
    assert "agree" in lines
    with Image.open(picture) as image:
        assert image.width > 2 * image.height


def test_a_disagreement_is_reported(tmp_path):
    result = run_demo(tmp_path / "demo.jpg", prelude=KERNEL_THAT_LOSES_A_BOX)
    assert result.returncode == 1
    assert "DISAGREE:   at place 0" in result.stdout, result.stderr
    assert f"the reference box {int(detections.load().scores.argmax())}\n" in result.stdout


def test_without_triton_it_says_that_nothing_was_compared(tmp_path):
    result = run_demo(tmp_path / "demo.jpg", "--iou-threshold=0.6", prelude="sys.modules['triton'] = None")
    assert result.returncode == 0, result.stderr
    assert f"kept {kept_by_torchvision(0.6)} " in result.stdout
    assert "Triton isn't installed" in result.stdout
    assert "agree" not in result.stdout
    assert (tmp_path / "demo.jpg").exists()


@pytest.mark.parametrize(("kernel_keep", "place"), [([4, 7, 2], 1), ([4, 2], 2), ([4, 2, 7, 0], 3)])
def test_order_and_length_count_as_differences(kernel_keep, place):
    assert f"at place {place} " in first_difference(torch.tensor(kernel_keep), torch.tensor([4, 2, 7]))


def test_the_stored_file_survives_loading_and_saving(tmp_path):
    detections.save(detections.load(), tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == detections.DETECTIONS_FILE.read_text()


def test_another_format_version_is_refused(tmp_path):
    (tmp_path / "future.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format_version 1, got 2"):
        detections.load(tmp_path / "future.json")
