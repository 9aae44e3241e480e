"""`tritonops.benchmark`, on a clock that only the contenders move, so that a busy machine changes nothing."""

import re
import types
from unittest import mock

import numpy as np
import pytest
import torch

import tritonops
from tests.diagnostics.test_compare import pooling, titles
from tests.support.faults import nudged, spoiled_kernel
from tests.support.routes import RUNNER
from tritonops._cases.inputs import chain, clustered_boxes
from tritonops._cases.roi.inputs import feature_map
from tritonops.diagnostics.benchmark import engine, interactive, timing
from tritonops.diagnostics.runner import find_runner

BOXES = clustered_boxes(4), clustered_boxes(4) + 1


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A round takes 1/8 s, plus what its call adds to `now`."""

    def read():
        clock.now += 1 / 16
        return clock.now

    clock = types.SimpleNamespace(now=0, perf_counter=read)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_a_slow_function_and_a_wrong_one_are_each_reported(clock):
    def slow(a, b):
        clock.now += 3 / 8
        return tritonops.box_iou(a, b).detach()

    result = tritonops.benchmark(tritonops.box_iou, *BOXES).against(slow)
    assert result
    result = result.against(lambda a, b: tritonops.box_iou(a, b) / 2, "wrong")
    assert not result
    forward, backward = repr(result).split("backward")
    assert re.search(r"slow +agrees +500 +4\N{MULTIPLICATION SIGN} slower\n +wrong +DIFFERS +125\n", forward)
    assert re.search(r"torchvision +agrees +125 +about the same\n +slow +no gradient +-\n", backward)
    assert "wrong: output differs in" in backward
    assert forward.startswith("box_iou: the NumPy reference on a CPU")
    assert "No kernel was timed" in backward
    assert (result.ratio("slow"), result.ratio("torchvision", "backward")) == (4, 1)
    with pytest.raises(ValueError, match="wrong differs from the reference"):
        result.ratio("wrong")
    with pytest.raises(ValueError, match="slow has no backward timing: no gradient"):
        result.ratio("slow", "backward")
    assert "DIFFERS</b>" in result._repr_html_()
    figure = result.plot()
    assert titles(figure) == ["forward", "backward"]
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()][-1] == "wrong\nDIFFERS"


def test_a_sweep_keeps_the_other_arguments_and_checks_every_size(clock):
    def capped(boxes, scores, iou_threshold):
        clock.now += len(boxes) / 8
        return tritonops.nms(boxes, scores, iou_threshold)[:2]

    boxes, scores = chain(3)
    result = tritonops.benchmark(tritonops.nms, boxes, scores=scores, iou_threshold=0.5).against(capped)
    sweep = result.sweep(chain, 3 ** np.arange(3), "boxes")
    assert [line.split()[-1] for line in repr(sweep).splitlines() if line.startswith("forward")] == [
        "250",
        "500",
        "DIFFERS",
    ]
    assert [list(line.get_xdata()) for line in sweep.plot().axes[0].lines] == [[1, 3, 9], [1, 3, 9], [1, 3]]
    assert "<td" in sweep._repr_html_()
    assert [bool(each) for each in (sweep, *sweep.results.values())] == [False, True, True, False]


def test_a_sweep_outlives_a_contender_that_fails_at_one_size():
    def hungry(boxes):
        if len(boxes) > 4:
            raise torch.OutOfMemoryError("planted")
        return tritonops.degenerate_boxes(boxes)

    result = tritonops.benchmark(tritonops.degenerate_boxes, BOXES[0]).against(hungry)
    sweep = result.sweep(lambda count: (clustered_boxes(count),), [5, 3], "boxes")
    assert [bool(each) for each in sweep.results.values()] == [False, True]
    text = repr(sweep)
    assert re.search(
        r"5 +125 +-\nforward +3 +125 +125\n\nboxes = 5: hungry: raises OutOfMemoryError: planted\n\nNo k", text
    )


def test_a_function_that_changes_its_arguments_is_not_timed_on_what_it_left():
    def clearing(boxes):
        return tritonops.degenerate_boxes(boxes), boxes.zero_()

    def first(boxes):
        return clearing(boxes)[0]

    result = tritonops.benchmark(tritonops.degenerate_boxes, BOXES[0]).against(first)
    assert (result.costs["first"], result.differences["first"]) == ({}, ["changes its argument boxes"])
    assert "reference: it changes boxes, so each round" in repr(tritonops.benchmark(clearing, BOXES[0]))


def test_a_compiled_function_is_timed_backward_too():
    compiled = torch.compile(lambda boxes: (boxes[:, 2:] - boxes[:, :2]).log().sum(1).exp(), backend="aot_eager")
    assert tritonops.benchmark(tritonops.box_area, BOXES[0]).against(compiled, "mine").ratio("mine", "backward") == 1


def test_compiling_for_no_grad_doesnt_set_the_number_of_rounds(clock):
    modes = set()

    def compiling(boxes):
        clock.now += 60 * (torch.is_grad_enabled() not in modes)
        modes.add(torch.is_grad_enabled())
        return tritonops.degenerate_boxes(boxes)

    costs = tritonops.benchmark(tritonops.degenerate_boxes, BOXES[0]).against(compiling).costs
    assert costs["compiling"]["forward"]["rounds"] == costs["reference"]["forward"]["rounds"] > 1


def test_modules_and_arguments_stay_as_they_are():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, boxes):
            return super().forward(tritonops.box_iou(boxes, boxes))

    model, boxes = Model(4), BOXES[0].clone().requires_grad_()
    with torch.inference_mode():
        result = tritonops.benchmark(model, boxes).against(lambda boxes: boxes.detach().zero_(), "vandal")
    assert list(result.costs["reference"]) == ["forward", "backward"]
    assert (model.num_batches_tracked, model.weight.grad, boxes.grad) == (0, None, None)
    assert torch.equal(boxes, BOXES[0])
    assert tritonops.benchmark(tritonops.RoIPool(2, 1.0), *pooling()[:2]).ratio("torchvision", "backward") == 1


def test_torchvisions_own_rounding_is_not_held_against_it():
    rois = torch.tensor([[0, 2900.3, 0, 2990.7, 1]])
    result = tritonops.benchmark(tritonops.roi_align, feature_map(1, 1, 2, 3000), rois, (1, 70), 1, 1)
    assert result.differences["torchvision"] == []
    assert "torchvision: it agrees only when run in float64" in repr(result)


def test_torchvision_is_left_out_where_it_would_crash_fail_or_be_ours():
    features, rois, size = pooling()
    assert "may crash it" in repr(tritonops.benchmark(tritonops.roi_align, features, rois - 9, size))
    assert "Subtraction" in repr(
        tritonops.benchmark(tritonops.sigmoid_focal_loss, torch.zeros(1), torch.tensor([True]))
    )
    with tritonops.patch_torchvision():
        result = tritonops.benchmark(tritonops.box_iou, *BOXES)
    assert result.costs["torchvision"] == {}
    assert "it is patched" in repr(result)


@pytest.mark.skipif(RUNNER != "interpreter", reason="needs the interpreter")
def test_the_interpreter_is_never_timed(kernel):
    def interpreted(boxes):
        with tritonops.backend("triton"):
            return tritonops.degenerate_boxes(boxes)

    with tritonops.backend("triton"):
        result = tritonops.benchmark(tritonops.degenerate_boxes, BOXES[0]).against(interpreted)
    assert [list(costs) for costs in result.costs.values()] == [["forward"], []]
    with mock.patch.object(engine.Engine, "on_gpu", True), pytest.raises(timing.InterpreterError):
        tritonops.benchmark(tritonops.degenerate_boxes, BOXES[0])


def test_on_a_gpu_the_kernel_is_judged_too(kernel, monkeypatch):
    """Without one, only the judging and the table are real."""
    if RUNNER != "gpu":
        runner = types.SimpleNamespace(interprets=False, launch=find_runner().launch, description="")
        monkeypatch.setattr(interactive, "find_runner", lambda _: runner)
        monkeypatch.setattr(engine.Engine, "on_gpu", True)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    boxes = [tensor.to(kernel.device if RUNNER == "gpu" else "cpu") for tensor in BOXES]
    assert tritonops.benchmark(tritonops.box_iou, *boxes).differences == {"kernel": [], "torchvision": []}
    with spoiled_kernel("box_overlap", nudged((0, 0))):
        text = repr(tritonops.benchmark(tritonops.box_iou, *boxes))
    assert re.search(r"Device, µs +Peak MiB +Launches +Syncs +Against the kernel\nforward +kernel +DIFFERS", text)
    assert "the same" not in text


def test_verify_is_not_timed_with_the_kernel(kernel):
    boxes = BOXES[0].to(kernel.device)
    with tritonops.backend("triton"), tritonops.verify() as seen:
        tritonops.degenerate_boxes(boxes)
        with engine.unverified():
            tritonops.degenerate_boxes(boxes)
    assert seen.checked.total() == 1


def test_bad_arguments_are_named():
    result = tritonops.benchmark(tritonops.nms, *chain(3), 0.5)
    for error, message, call in [
        (TypeError, "op must be a function", lambda: tritonops.benchmark("sin", torch.ones(1))),
        (ValueError, "name must differ", lambda: result.against(tritonops.nms, "torchvision")),
        (ValueError, "name must be one of", lambda: result.ratio("mine")),
        (ValueError, "direction must be", lambda: result.ratio("torchvision", "both")),
        (ValueError, "sizes must be", lambda: result.sweep(chain, [0])),
        (TypeError, "make must return a tuple", lambda: result.sweep(clustered_boxes, [1])),
    ]:
        with pytest.raises(error, match=message):
            call()
