"""The demo, end to end."""

import pytest
import torch
import torchvision
from PIL import Image

from examples.demo import detections
from tests.support.fresh_process import run_python

HAS_GPU = torch.cuda.is_available() or torch.xpu.is_available()

FAULTY_KERNEL = """
from tritonops.diagnostics.runner import Runner

Runner.launch = lambda self, call, deterministic: {}
sys.modules["torchvision"] = None
"""


def run_demo(picture, *arguments, prelude):
    program = f"import runpy, sys\n{prelude}\nrunpy.run_module('examples.demo', run_name='__main__')"
    return run_python("-c", program, "--output", picture, *arguments)


def kept_by_torchvision(iou_threshold):
    found = detections.load()
    classes = [found.labels == label for label in found.labels.unique()]
    return sum(len(torchvision.ops.nms(found.boxes[mask], found.scores[mask], iou_threshold)) for mask in classes)


def test_kernel_and_reference_agree_without_torchvision(tmp_path):
    picture = tmp_path / "new folder/demo.jpg"
    result = run_demo(picture, prelude="sys.modules['torchvision'] = None")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "batched_nms: the kernel agrees with the reference" in result.stdout
    assert f"kept {kept_by_torchvision(0.3)} " in result.stdout
    assert ("interpreter" in result.stdout) != HAS_GPU
    with Image.open(picture) as image:
        assert image.width > 2 * image.height


@pytest.mark.parametrize(
    ("answer", "report"),
    [
        ("call.on_reference()[1:]", f"kernel: it drops box {int(detections.load().scores.argmax())} "),
        ("1 / 0", "failed with ZeroDivisionError"),
    ],
    ids=["differs", "raises"],
)
def test_a_faulty_kernel_fails_the_demo(tmp_path, answer, report):
    result = run_demo(tmp_path / "demo.jpg", prelude=FAULTY_KERNEL.format(answer))
    assert result.returncode == 1
    assert report in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("system", "status"), [("Linux", 1), ("Darwin", int(HAS_GPU))])
def test_without_triton_it_says_that_nothing_was_compared(tmp_path, system, status):
    prelude = "sys.modules['triton'] = sys.modules['torchvision'] = None\n"
    prelude += f"import platform, torch; platform.system = lambda: {system!r}"
    result = run_demo(tmp_path / "demo.jpg", "--iou-threshold=0.6", prelude=prelude)
    assert result.returncode == status, result.stderr
    assert f"kept {kept_by_torchvision(0.6)} " in result.stdout
    assert "Triton isn't installed" in result.stdout
    assert "agree" not in result.stdout
    assert (tmp_path / "demo.jpg").exists()


def test_the_stored_file_survives_loading_and_saving(tmp_path):
    detections.save(detections.load(), tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == detections.DETECTIONS_FILE.read_text()


def test_another_format_version_is_refused(tmp_path):
    (tmp_path / "future.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format_version 1, got 2"):
        detections.load(tmp_path / "future.json")
