"""`compare`, and how it explains and draws a difference."""

import functools
import re
import sys
import threading
import types
from unittest import mock

import matplotlib
import pytest
import torch
import torchvision

import tritonops
from tests.support.faults import nudged, spoiled_kernel
from tests.support.fresh_process import run_python
from tests.support.table import entries
from tritonops._cases.inputs import chain, clustered_boxes, generator
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.compare import comparison, runs
from tritonops.diagnostics.launches import recorded_launches

matplotlib.use("Agg")


@pytest.fixture
def no_peer():
    """Spares the tests that don't need torchvision the start of its process."""
    with mock.patch.object(runs, "on_torchvision", return_value=None):
        yield


@pytest.fixture
def no_kernel(no_peer):
    with mock.patch.object(comparison, "find_runner", return_value=None):
        yield


def titles(figure):
    figure.canvas.draw()
    matplotlib.pyplot.close(figure)
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def pooling():
    return torch.randn(1, 2, 6, 6, generator=generator()), torch.tensor([[0, 0.5, 1, 4, 5]]), 2


def test_kernel_reference_and_torchvision_with_gradients(kernel):
    features, rois, size = pooling()
    with recorded_launches() as launches, torch.inference_mode():
        result = tritonops.compare(tritonops.roi_align, features, rois, size, aligned=True)
    assert launches
    assert result
    assert result.differences == {"kernel": [], "torchvision": []}
    assert_same(result.outputs["kernel"], torchvision.ops.roi_align(features, rois, size, aligned=True))
    assert [list(gradients) for gradients in result.gradients.values()] == [["input"]] * 3
    assert (features.requires_grad, features.grad) == (False, None)
    assert repr(result).startswith("roi_align: the kernel agrees with the reference\n")
    assert re.search(r"gradient of input +float32 \[1, 2, 6, 6\] +(identical|agrees)", repr(result))
    assert "<td" in result._repr_html_()


def test_torchvisions_own_code_runs_even_when_it_is_patched(kernel):
    boxes, scores = torch.tensor([[-11.0, -11, -1, -1]] * 2), torch.tensor([2.0, 1])
    with tritonops.patch_torchvision():
        result = tritonops.compare(tritonops.batched_nms, boxes, scores, torch.tensor([0, 1]), 0.5)
    assert result
    assert result.differences["torchvision"][-1].endswith("(in another class, box 0 has IoU 1.0)")
    assert repr(result).startswith("batched_nms: the kernel agrees with the reference; torchvision differs\n")


def test_an_error_in_torchvision_is_only_a_note(kernel):
    """Its focal loss subtracts the targets from 1, which torch refuses for booleans on every device."""
    result = tritonops.compare(tritonops.sigmoid_focal_loss, torch.zeros(2), torch.tensor([True, False]))
    assert result
    assert re.search(r"torchvision gave no result: \w+Error: Subtraction", repr(result))


def test_on_a_machine_as_it_comes():
    """No TRITON_INTERPRET, and torchvision imported first: without a GPU the kernel runs in a second process."""
    done = run_python(
        "-c",
        "import torch, torchvision, tritonops\n"
        "boxes = torch.tensor([[0.0, 0, 4, 4], [1, 1, 5, 5]])\n"
        "print(tritonops.compare(tritonops.box_iou, boxes, boxes.t().contiguous().t()))",
    )
    assert done.stdout.startswith("box_iou: the kernel agrees with the reference\n"), done.stdout + done.stderr
    assert "gradient of boxes2" in done.stdout


def test_without_triton_it_is_not_true(no_kernel):
    result = tritonops.compare(tritonops.nms, *chain(3), 0.5)
    assert not result
    assert result.outputs["reference"].tolist() == [0, 2]
    assert "kernel gave no result: Triton isn't installed" in repr(result)


def test_a_wrong_gradient_of_a_mean_loss(kernel, no_peer):
    def loss(a, b):
        return 1e-9 * tritonops.box_iou(a, b).mean()

    boxes = clustered_boxes(5)
    with spoiled_kernel("box_overlap_backward", lambda gradient: 2 * gradient):
        result = tritonops.compare(loss, boxes.clone().requires_grad_(), boxes + 1)
    assert not result
    assert [text.split(" differs")[0] for text in result.differences["kernel"]] == ["gradient of a"]


def test_a_wrong_output_in_text_html_and_plot(kernel, no_peer):
    with spoiled_kernel("roi_align", nudged((0, 1, 1, 0))):
        result = tritonops.compare(tritonops.roi_align, *pooling()).against(lambda *_: torch.ones(3), "<odd>")
    assert not result
    assert "kernel: output differs in 1 of 8 elements; first at [0, 1, 1, 0]" in repr(result)
    assert result.differences["<odd>"] == ["output has shape [3], expected [1, 2, 2, 2]"]
    assert "&lt;odd&gt;" in result._repr_html_()
    assert "<odd>" not in result._repr_html_()
    first_row = ["reference\noutput[0, 1]", "kernel DIFFERS\nabsolute error", "<odd>\nhas shape [3]"]
    assert titles(result.plot())[:3] == first_row


def test_modules_get_gradients_and_a_peer(kernel):
    module = tritonops.DeformConv2d(1, 1, 1)
    result = tritonops.compare(module, torch.ones(1, 1, 2, 2), torch.full((1, 2, 2, 2), 0.25))
    assert result.differences == {"kernel": [], "torchvision": []}
    assert list(result.gradients["kernel"]) == ["input", "offset", "weight", "bias"]
    assert module.weight.grad is None
    features, rois, size = pooling()
    pooler = tritonops.MultiScaleRoIAlign(["0"], size, 1)
    result = tritonops.compare(pooler, {"0": features}, [rois[:, 1:]], [(6, 6)])
    assert result.differences == {"kernel": [], "torchvision": []}
    assert list(result.gradients["torchvision"]) == ["x['0']"]


def test_a_partial_is_its_function_and_a_stranger_gets_a_note(no_kernel):
    features, rois, size = pooling()
    pool = functools.partial(tritonops.roi_align, output_size=size)
    assert list(tritonops.compare(pool, features, rois).gradients["reference"]) == ["input"]
    assert "gradients were not compared" in repr(tritonops.compare(lambda *args: pool(*args), features, rois))


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, lambda t: t.sum().item(), lambda t: types.SimpleNamespace(t=t)])
def test_a_wrong_kernel_shows_whatever_the_function_returns(kernel, wrap):
    with spoiled_kernel("box_overlap", nudged((0, 0))):
        result = tritonops.compare(lambda boxes: wrap(tritonops.box_iou(boxes, boxes)), BOXES)
    assert not result
    assert "differs in 1 of" in result.differences["kernel"][0]


def test_another_column_may_answer_in_numpy(no_kernel):
    result = tritonops.compare(tritonops.nms, BOXES, SCORES, 0.5)
    assert result.against(lambda *_: torch.tensor([0, 2, 3]).int().numpy(), "it").differences == {"it": []}


def test_the_kernel_is_not_blamed_for_the_rest_of_a_model(kernel):
    class Model(torch.nn.Sequential):
        def forward(self, boxes):
            iou = tritonops.box_iou(boxes, boxes)
            return super().forward(iou), 1e6 * (iou - iou.round())

    model = Model(torch.nn.Dropout(), torch.nn.BatchNorm1d(5))
    with spoiled_kernel("box_overlap", nudged((0, 0), 2**-22)):
        result = tritonops.compare(model, BOXES[:, [0, 0, 2, 2]])
    assert result
    assert re.search(r"output\[0\] .* (identical|agrees).*\noutput\[1\] .* drifts", repr(result))
    assert model[1].num_batches_tracked == 0


def test_a_kernel_that_raises_leaves_the_reference(kernel, no_peer):
    with spoiled_kernel("nms", lambda _: 1 / 0):
        result = tritonops.compare(tritonops.nms, *chain(3), 0.5)
    assert not result
    assert result.outputs["reference"].tolist() == [0, 2]
    assert "kernel gave no result: nms failed with ZeroDivisionError" in repr(result)


def test_other_threads_keep_their_route(kernel):
    def elsewhere():
        with tritonops.backend("triton"):
            tritonops.degenerate_boxes(BOXES.to(kernel.device))

    def function(boxes):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return tritonops.box_iou(boxes, boxes)

    with recorded_launches() as launches:
        assert tritonops.compare(function, BOXES)
    assert len(launches) == 3  # the other thread's in both runs, and ours in one


@entries()
def test_every_function_can_be_compared_and_plotted(no_kernel, entry):
    result = tritonops.compare(entry.function, **entry.samples[0].make()).against(entry.function, "again")
    assert result.differences == {"again": []}
    given = {name for name in entry.differentiable if entry.samples[0].make().get(name) is not None}
    assert {name.partition("[")[0] for name in result.gradients["again"]} == given
    if result.outputs["again"] is not None:
        with mock.patch("matplotlib.figure.Figure.draw"):
            assert titles(result.plot())[1].startswith("again")


BOXES = torch.tensor([[0.0, 0, 8, 8], [0, 0, 8, 6], [0, 0, 8, 4], [20, 20, 24, 24], [20, 20, 24, 24]])
SCORES = torch.tensor([0.75, 0.5, 0.25, 0.125, 0.125])  # at 0.5, the answer is [0, 2, 3]


@pytest.mark.parametrize(
    ("kept", "text"),
    [
        ([0, 1, 3], "keeps box 1, which box 0 suppresses: their IoU is 0.75, above 0.5"),
        ([0, 3], "drops box 2 (number 3 by score), though its closest rival is box 0: their IoU is 0.5, not above 0.5"),
        ([0, 2], "drops box 3 (number 4 by score), though no better box that is kept overlaps it"),
        ([], "drops box 0 (number 1 by score), though no better box that is kept overlaps it"),
        (
            [0, 2, 4],
            "drops box 3 (number 4 by score) for box 4: their IoU is 1.0, and equal scores go to the lower index",
        ),
        ([2, 0, 3], "puts box 2 before box 0: their scores are 0.25 and 0.75"),
        ([0, 0, 2], "keeps box 0 twice"),
        ([0, 2, 3, 9], "returns something at place 3 that is none of the boxes"),
    ],
)
def test_nms_differences_name_the_pair_and_the_iou(no_kernel, kept, text):
    result = tritonops.compare(tritonops.nms, BOXES, SCORES, 0.5).against(lambda *_: torch.tensor(kept).long(), "it")
    assert result.differences["it"][-1] == f"it {text}"
    figure = result.plot(torch.zeros(30, 30).numpy())
    assert " ".join(figure.axes[1].get_xlabel().split()) == f"it {text}"
    assert titles(figure)[0] == "reference: 3 of 5 kept"


def test_the_kernels_nms_difference_is_explained(kernel, no_peer):
    with spoiled_kernel("nms", lambda kept: kept[:1]):
        result = tritonops.compare(tritonops.compat.mmcv.nms, BOXES, SCORES, 0.5, offset=1)
    assert result.differences["kernel"][-1].startswith("it drops box 3")


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"score_threshold": None}, "keeps box 3, whose score 0.125 is not above 0.2"),
        ({"iou_threshold": 0.8}, "keeps box 1, which box 0 suppresses: their IoU is 0.75, above 0.5"),
    ],
)
def test_padded_nms_differences_name_the_image(no_kernel, changes, text):
    options = {"iou_threshold": 0.5, "max_output": 3, "score_threshold": 0.2}
    result = tritonops.compare(tritonops.nms_padded, BOXES.expand(2, 5, 4), SCORES.expand(2, 5), **options)
    result = result.against(lambda boxes, scores, **_: tritonops.nms_padded(boxes, scores, **options | changes), "it")
    assert result.differences["it"][-1] == f"in image 1 it {text}"


def test_combined_nms_differences_name_the_class(no_kernel):
    combined = tritonops.combined_non_max_suppression
    scores = torch.stack([0 * SCORES, SCORES], 1)[None]
    result = tritonops.compare(combined, BOXES.view(1, 5, 1, 4) / 32, scores, 5, 5, score_threshold=0)
    result = result.against(lambda *args, **options: combined(*args, iou_threshold=0.8, **options), "lax")
    reason = "box 1 of class 1, which box 0 of class 1 suppresses: their IoU is 0.75, above 0.5"
    assert result.differences["lax"][-1] == f"in image 0 it keeps {reason}"


def test_rotated_nms_differences(no_kernel):
    cross = torch.tensor([[0, 0, 4, 2, 0], [0, 0, 4, 2, torch.pi / 2]])
    result = tritonops.compare(tritonops.compat.mmcv.nms_rotated, cross, SCORES[:2], 0.3)
    result = result.against(lambda dets, scores, _: tritonops.compat.mmcv.nms_rotated(dets, scores, 0.4), "lax")
    assert result.differences["lax"][-1].startswith("it keeps box 1, which box 0 suppresses: their IoU is 0.33333")
    corners = result.plot().axes[1].collections[1].get_paths()[0].vertices[:4]
    assert corners.round(5).tolist() == [[1, -2], [1, 2], [-1, 2], [-1, -2]]


def test_bad_arguments_are_named(no_kernel):
    with pytest.raises(TypeError, match="op must be"):
        tritonops.compare("nms", *chain(3), 0.5)
    with pytest.raises(ValueError, match="iou_threshold"):
        tritonops.compare(tritonops.nms, *chain(3), 2)
    result = tritonops.compare(tritonops.nms, *chain(3), 0.5)
    with pytest.raises(ValueError, match="name must differ"):
        result.against(tritonops.nms, "reference")
    with pytest.raises(TypeError, match="function must be"):
        result.against(None)


def test_plot_without_matplotlib_names_the_extra(no_kernel, monkeypatch):
    monkeypatch.delattr("tritonops.diagnostics.compare.plots", raising=False)
    monkeypatch.delitem(sys.modules, "tritonops.diagnostics.compare.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]" in a clone'):
        tritonops.compare(tritonops.nms, *chain(3), 0.5).plot()


@pytest.mark.usefixtures("no_peer")
def test_a_comparison_is_true_only_if_every_added_function_agrees(kernel):
    result = tritonops.compare(tritonops.nms, BOXES, SCORES, 0.5)
    assert result.against(tritonops.nms, "right")
    wrong = result.against(lambda *_: torch.tensor([1]), "wrong")
    assert not wrong
    assert not wrong.against(tritonops.nms, "right")
    assert repr(wrong).startswith("nms: the kernel agrees with the reference; wrong differs")
