"""What works in Ultralytics without the patch works with it, and bad input still raises."""

import copy

import PIL.Image
import pytest
import torch

import tritonops
from tests.support.fresh_process import run_python
from tests.support.ultralytics_models import (
    CLASSES,
    RT_DETR,
    assert_same_step,
    batch,
    build,
    outputs,
    patched,
    step,
    ultralytics,
)
from tests.support.ultralytics_sandbox import sandboxed  # noqa: F401

tal, loss, nms = ultralytics.utils.tal, ultralytics.utils.loss, ultralytics.utils.nms


def operators_of_same_step(criterion, name, objects=(3, 0, 2)):
    expected = step(criterion, outputs(name), batch(name, objects))
    with patched() as ran:
        assert_same_step(step(criterion, outputs(name), batch(name, objects)), expected)
    return set(ran)


def test_importing_it_left_the_process_alone():
    assert torch.save is torch.serialization.save
    assert PIL.Image.open.__module__ == "PIL.Image"


def test_tritonops_does_not_import_it():
    result = run_python("-c", "import sys, tritonops; assert 'ultralytics' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_undo_restores_everything():
    def state():
        classes = [value for module in (tal, loss) for value in vars(module).values() if isinstance(value, type)]
        return [dict(vars(owner)) for owner in (tal, loss, nms, ultralytics.nn.modules.transformer, *classes)]

    before = state()
    with tritonops.patch_ultralytics():
        assert state() != before
    assert state() == before


class Squared(tal.TaskAlignedAssigner):
    def iou_calculation(self, gt_bboxes, pd_bboxes):
        return super().iou_calculation(gt_bboxes, pd_bboxes) ** 2


class ReadsItsSizes(tal.TaskAlignedAssigner):
    def forward(self, *args):
        self.bs = None
        results = super().forward(*args)
        assert self.bs == len(args[0])
        return results


@pytest.mark.parametrize("kind", [Squared, ReadsItsSizes])
def test_a_users_assigner_runs(kind):
    criterion = build("yolov8n").criterion
    criterion.assigner = kind(10, CLASSES, 0.5)
    assert operators_of_same_step(criterion, "yolov8n") == {"dense_box_loss", "dense_box_loss_backward"}


def test_a_users_iou_runs(monkeypatch):
    original = loss.bbox_iou
    monkeypatch.setattr(loss, "bbox_iou", lambda *args, **kwargs: original(*args, xywh=False, GIoU=True))
    with pytest.warns(UserWarning, match=r"left these parts .*\.BboxLoss\.forward"):
        assert operators_of_same_step(build("yolov8n").criterion, "yolov8n") == {"task_aligned_assign"}


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-obb"])
def test_a_users_box_loss_changes_our_terms_in_place(name):
    criterion = build(name).criterion

    def rescale(_module, _arguments, terms):
        overlap, distance = terms
        squared = overlap.square()  # which autograd keeps `overlap` for
        distance *= 2
        return squared, distance

    criterion.bbox_loss.register_forward_hook(rescale)
    assert "dense_box_loss" in operators_of_same_step(criterion, name)


def test_a_users_class_loss_runs_beside_our_operators():
    criterion = build("yolov8n").criterion
    criterion.bce = torch.nn.MSELoss(reduction="none")
    assert {"task_aligned_assign", "dense_box_loss"} <= operators_of_same_step(criterion, "yolov8n")


def test_a_users_oriented_box_loss_never_sees_an_empty_batch():
    criterion = build("yolov8n-obb").criterion
    criterion.bbox_loss = lambda *_: pytest.fail("called without foreground")
    assert not operators_of_same_step(criterion, "yolov8n-obb", (0, 0, 0))


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n-obb"])
def test_second_derivatives(name):
    criterion = build(name).criterion

    def curvature():
        predictions = copy.deepcopy(outputs(name))
        boxes = predictions.get("one2many", predictions)["boxes"].requires_grad_()
        (slope,) = torch.autograd.grad(criterion(predictions, batch(name))[0].sum(), boxes, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), boxes)[0]

    expected = curvature()
    with patched() as ran:
        assert (curvature() - expected).norm() < 1e-4 * expected.norm()
    assert ran["dense_box_loss"]


@pytest.mark.parametrize("key", ["cls", "batch_idx"])
def test_an_index_past_the_end_raises(key):
    targets = batch("yolov8n")
    targets[key] = torch.full_like(targets[key], 3)
    with patched(), pytest.raises(IndexError, match=r"3"):
        build("yolov8n").criterion(outputs("yolov8n"), targets)


def test_a_negative_batch_idx_is_left_to_ultralytics():
    criterion, targets = build("yolov8n").criterion, batch("yolov8n") | {"batch_idx": torch.full((5,), -1.0)}
    expected = step(criterion, outputs("yolov8n"), targets)
    with patched(), pytest.warns(UserWarning, match="batch_idx must be from 0 to 2, got -1"):
        assert_same_step(step(criterion, outputs("yolov8n"), targets), expected)


def test_upright_targets_for_an_oriented_model_get_ultralytics_advice():
    with patched(), pytest.raises(TypeError, match="OBB"):
        build("yolov8n-obb").criterion(outputs("yolov8n-obb"), batch("yolov8n", (3, 0, 1)))


def test_a_matcher_with_a_hook_is_called():
    criterion, targets, calls = build(RT_DETR).criterion, batch(RT_DETR), []
    targets |= {"cls": targets["cls"].long().flatten(), "gt_groups": [3, 0, 2]}
    criterion.matcher.register_forward_hook(lambda *_: calls.append(1))
    with patched() as ran:
        criterion((torch.rand(2, 3, 5, 4), torch.randn(2, 3, 5, CLASSES)), targets)
    assert len(calls) == ran["hungarian_match"] == 2


@pytest.mark.slow
def test_a_compiled_criterion():
    criterion = build("yolov8n-seg").criterion
    expected = step(criterion, outputs("yolov8n-seg"), batch("yolov8n-seg"))
    with patched() as ran:
        compiled = torch.compile(lambda *args: criterion(*args), backend="eager")
        assert_same_step(step(compiled, outputs("yolov8n-seg"), batch("yolov8n-seg")), expected)
    assert ran["task_aligned_assign"] == 1


def test_detections_keep_their_gradient():
    prediction = torch.rand(1, 7, 20, requires_grad=True)
    with patched() as ran:
        assert nms.non_max_suppression(prediction)[0].requires_grad
        assert not ran
        with torch.no_grad():
            nms.non_max_suppression(prediction)
        assert ran
