"""`verify` and `TRITONOPS_VERIFY`."""

import pickle
import random
import threading
from unittest import mock

import pytest
import torch

import tritonops
from tests.support.faults import nudged, spoiled_kernel
from tests.support.fresh_process import run_python
from tests.support.table import entries
from tritonops._cases.evaluation import evaluate
from tritonops._cases.inputs import chain, clustered_boxes
from tritonops._core import bridge, wrapper
from tritonops._core.tensors import moved
from tritonops.diagnostics.verify import mismatch_file, verification

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:tritonops")


@pytest.fixture
def boxes(kernel, tmp_path, monkeypatch):
    """Boxes on the kernel's device, with its route selected and mismatches going to a fresh folder."""
    monkeypatch.chdir(tmp_path)
    with tritonops.backend("triton"):
        yield clustered_boxes(6).to(kernel.device)


def test_checks_forward_and_backward_and_returns_the_kernels_result(boxes, tmp_path):
    with tritonops.verify() as seen, spoiled_kernel("box_overlap", nudged((0, 0), 2**-22)):
        iou = tritonops.box_iou(boxes.requires_grad_(), boxes[:4].detach())
        iou.sum().backward()
    assert iou[0, 0] == 1 + 2**-22
    assert seen.checked == seen.calls == {"box_overlap": 1, "box_overlap_backward": 1}
    assert repr(seen) == "tritonops.verify: 2 of 2 kernel calls checked, 0 differed from the reference"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@entries(lambda entry: entry.has_kernel)
@pytest.mark.parametrize("loss_scale", [1e-6, torch.inf])
def test_no_false_alarm(boxes, entry, loss_scale):
    with tritonops.verify() as seen:
        evaluate(entry, moved(entry.samples[0].make(), boxes.device), upstream_layout=lambda t: t * loss_scale)
    assert seen.checked == seen.calls != {}


def test_mismatch_names_the_operator_the_element_and_both_values(boxes, tmp_path):
    message = r"box_overlap on \S+ differs from the reference: output 0 .* first at \[2, 2\]: 1.25, expected 1.0"
    with (
        pytest.raises(tritonops.MismatchError, match=message) as caught,
        tritonops.verify() as seen,
        spoiled_kernel("box_overlap", nudged((2, 2))),
    ):
        tritonops.box_iou(boxes, boxes)
    assert list((tmp_path / "tritonops-mismatches").iterdir()) == seen.files == [caught.value.path]
    assert f"python -m tritonops replay {caught.value.path}" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).path == caught.value.path
    assert not wrapper.interceptors


def test_a_wrong_gradient_is_caught_however_small_the_loss(boxes):
    with tritonops.verify(), spoiled_kernel("box_overlap_backward", lambda gradient: 1.5 * gradient):
        loss = 1e-9 * tritonops.box_iou(boxes.requires_grad_(), boxes.detach() + 1).sum()
        with pytest.raises(tritonops.MismatchError, match="box_overlap_backward"):
            loss.backward()


def test_a_wrong_half_gradient_is_caught_though_it_is_far_below_the_upstream(boxes):
    large = (boxes + boxes.new_tensor([0, 0, 300, 300])).bfloat16()
    with tritonops.verify(), spoiled_kernel("box_loss_backward", torch.zeros_like):
        loss = tritonops.generalized_box_iou_loss(large.clone().requires_grad_(), large + 40, "sum")
        with pytest.raises(tritonops.MismatchError, match="box_loss_backward"):
            loss.backward()


def test_a_call_whose_kernel_raises_is_saved_too(boxes):
    with (
        pytest.warns(RuntimeWarning, match="failed with ZeroDivisionError\nRun it again"),
        pytest.raises(ZeroDivisionError),
        tritonops.verify() as seen,
        spoiled_kernel("box_overlap", lambda _: 1 / 0),
    ):
        tritonops.box_iou(boxes, boxes)
    assert torch.equal(mismatch_file.load(seen.files[0]).call.args[0], boxes.cpu())


def test_only_the_part_of_a_storage_that_a_tensor_spans_is_copied():
    view = torch.arange(1000.0)[501:521:2]
    copy = moved(view, "cpu", copy=True)
    assert (copy.tolist(), copy.stride(), copy.storage_offset()) == (view.tolist(), (2,), 501 % 16)
    assert copy.untyped_storage().nbytes() == 4 * (5 + 19)


def test_nms_mismatch_names_the_pair(boxes):
    with (
        pytest.raises(tritonops.MismatchError, match=r"keeps box 1, which box 0 suppresses: their IoU is 0\.6"),
        tritonops.verify(),
        spoiled_kernel("nms", lambda kept: kept // 2),
    ):
        tritonops.nms(*moved(chain(4), boxes.device), 0.5)


def test_the_saved_inputs_are_from_before_the_kernel_ran(boxes):
    before = boxes.cpu().clone()
    trample = spoiled_kernel("box_overlap", lambda iou: iou + boxes.zero_().sum() + 1)
    with pytest.raises(tritonops.MismatchError) as caught, tritonops.verify(), trample:
        tritonops.box_iou(boxes, boxes)
    assert torch.equal(mismatch_file.load(caught.value.path).call.args[0], before)


def test_warning_goes_on_and_saves_once(boxes, tmp_path):
    with (
        pytest.warns(RuntimeWarning, match="box_overlap") as warned,
        tritonops.verify(on_mismatch="warn", directory=tmp_path / "a/b") as seen,
        spoiled_kernel("box_overlap", nudged((2, 2))),
    ):
        results = [tritonops.box_iou(boxes, boxes)[2, 2].item() for _ in range(3)]
    assert results == [1.25] * 3
    assert sum("differs" in str(warning.message) for warning in warned) == seen.mismatches["box_overlap"] == 3
    assert len(list((tmp_path / "a/b").iterdir())) == 1


def test_a_failed_save_leaves_no_file_and_still_reports(boxes, tmp_path):
    with (
        mock.patch("os.fsync", side_effect=OSError("No space left on device")),
        pytest.raises(tritonops.MismatchError, match=r"(?s)differs.*could not be saved: No space") as caught,
        tritonops.verify(directory=tmp_path),
        spoiled_kernel("box_overlap", nudged((2, 2))),
    ):
        tritonops.box_iou(boxes, boxes)
    assert caught.value.path is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rate", "least", "most"), [(0, 0, 0), (1e-9, 1, 1), (0.25, 30, 70), (1, 200, 200)])
def test_sampling(boxes, rate, least, most):
    operator = wrapper.OPERATORS["degenerate_boxes"]
    states = random.getstate(), torch.get_rng_state().tolist()
    with (
        mock.patch.object(operator, "on_kernel", operator.on_reference),
        mock.patch.object(verification, "_random", random.Random(0)),
        tritonops.verify(rate) as seen,
    ):
        for _ in range(200):
            tritonops.degenerate_boxes(boxes)
    assert seen.calls.total() == 200
    assert least <= seen.checked.total() <= most
    assert states == (random.getstate(), torch.get_rng_state().tolist())


def test_the_innermost_block_decides_and_outside_nothing_is_checked(boxes):
    with tritonops.verify() as outer:
        tritonops.degenerate_boxes(boxes)
        with tritonops.verify(0):
            tritonops.degenerate_boxes(boxes)
    with mock.patch.object(bridge, "to_numpy", side_effect=AssertionError("the reference ran")):
        tritonops.degenerate_boxes(boxes)
    assert outer.calls == {"degenerate_boxes": 1}


def test_reaches_other_threads_compiled_code_and_inference_mode(boxes):
    torch.compiler.reset()
    compiled = torch.compile(tritonops.box_iou, fullgraph=True, backend="aot_eager")
    loss = compiled(boxes.clone().requires_grad_(), boxes).sum()
    with tritonops.verify() as seen:
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
        compiled(boxes.clone().requires_grad_(), boxes)
        with torch.inference_mode():
            tritonops.box_iou(boxes + 1, boxes)
    assert seen.checked == {"box_overlap": 2, "box_overlap_backward": 1}


@pytest.mark.parametrize("pool", [tritonops.roi_align, tritonops.roi_pool, tritonops.ps_roi_align])
@pytest.mark.parametrize(
    ("roi", "fault"), [([2, 0, 0, 3, 3], "is past the batch of 2"), ([0, 0, torch.inf, 3, 3], "is not finite")]
)
def test_a_roi_that_gives_nan_is_named(boxes, pool, roi, fault):
    rois = boxes.new_tensor([[1, 0, 0, 3, 3], [-1, torch.nan, 0, 0, 0], roi])
    with pytest.warns(RuntimeWarning, match=rf"RoI 2, .* {fault} and gives NaN \(1 such of 3\)"), tritonops.verify():
        pooled = pool(boxes.new_ones(2, 1, 4, 4), rois, 1)
    assert pooled.isnan().flatten().tolist() == [False, False, True]


def test_says_when_nothing_was_verified():
    with pytest.warns(RuntimeWarning, match="nothing was verified") as warned, tritonops.verify():
        tritonops.nms(*chain(3), 0.5)
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rate", 1.5, ValueError),
        ("rate", "1", TypeError),
        ("on_mismatch", "ignore", ValueError),
        ("directory", None, TypeError),
    ],
)
def test_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=name), tritonops.verify(**{name: value}):
        pass


def test_environment_variables(tmp_path):
    program = (
        "import torch, tritonops; from tests.support.faults import *\n"
        "with spoiled_kernel('degenerate_boxes', torch.logical_not):\n"
        "    [tritonops.degenerate_boxes(torch.ones(1, 4)) for _ in range(3)]"
    )
    variables = {"TRITONOPS_VERIFY_ON_MISMATCH": "warn", "TRITONOPS_VERIFY_DIRECTORY": str(tmp_path)}
    variables |= {"TRITONOPS_VERIFY": "1e-9", "TRITONOPS_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    done = run_python("-c", program, **variables)
    assert done.returncode == 0, done.stderr
    assert "first at [0]: False, expected True" in done.stderr
    assert done.stderr.endswith("tritonops.verify: 1 of 3 kernel calls checked, 1 differed from the reference\n")
    assert len(list(tmp_path.glob("degenerate_boxes-*.npz"))) == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"TRITONOPS_VERIFY": "yes"},
        {"TRITONOPS_VERIFY": "2"},
        {"TRITONOPS_VERIFY": "1", "TRITONOPS_VERIFY_ON_MISMATCH": "log"},
    ],
)
def test_bad_environment_variable_is_named(variables):
    with mock.patch.dict("os.environ", variables), pytest.raises(ValueError, match=f"{list(variables)[-1]} must be"):
        verification.verify_from_environment()
