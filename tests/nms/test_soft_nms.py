"""Soft-NMS and MMCV's signatures, beyond their golden files."""

from math import exp, inf, nan

import numpy as np
import pytest
import torch

from tests.support.routes import compiled_only, reference
from tritonops import non_max_suppression_with_scores
from tritonops._cases.inputs import clustered_boxes, distinct_scores, labels
from tritonops.compat import mmcv

# The second box has IoU 0.5 with the first, and the third touches neither.
BOXES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2], [9, 9, 12, 12]])
SCORES = torch.tensor([1, 0.75, 0.5])


@pytest.mark.parametrize(("method", "decayed"), [("naive", 0), ("linear", 0.375), ("gaussian", 0.75 * exp(-0.5))])
def test_decay_by_hand(route, method, decayed):
    dets, indices = route(mmcv.soft_nms, BOXES, SCORES, 0.5, min_score=0, method=method)
    assert indices.tolist() == [0, 2, 1]
    assert dets[:, 4].tolist() == pytest.approx([1, 0.5, decayed], abs=1e-7)


def test_decay_never_raises_a_negative_score(route):
    indices, scores = route(non_max_suppression_with_scores, BOXES, SCORES - 2, 3, soft_nms_sigma=0.1)
    assert (indices.tolist(), scores.tolist()) == ([0, 1, 2], [-1, -1.25, -1.5])


@pytest.mark.parametrize("odd", [[5, 5, 5, 5], [nan, 0, 4, 4], [0, 0, inf, 4]])
@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_empty_and_non_finite_boxes_decay_nothing(route, odd, method):
    dets, _ = route(mmcv.soft_nms, torch.tensor([odd, odd, [0.0, 0, 4, 4]]), SCORES, method=method)
    assert dets[:, 4].tolist() == SCORES.tolist()


def test_nan_score_comes_first_in_mmcv_and_never_in_tensorflow(route):
    scores = torch.tensor([1, 0.75, nan])
    assert route(mmcv.soft_nms, BOXES, scores)[1].tolist() == [2, 0, 1]
    assert route(non_max_suppression_with_scores, BOXES, scores, 3, soft_nms_sigma=0.5)[0].tolist() == [0, 1]


@compiled_only
@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_long_runs_agree_bit_for_bit(kernel, method):
    arguments = (clustered_boxes(1500), distinct_scores(1500), 0.3, 0.5, 0.01, method)
    torch.testing.assert_close(kernel(mmcv.soft_nms, *arguments), reference(mmcv.soft_nms, *arguments), rtol=0, atol=0)


def test_offset_makes_sides_one_longer(route):
    boxes = torch.tensor([[3.0, 3, 3, 3], [3, 3, 3, 4]])  # one pixel of two
    assert route(mmcv.nms, boxes, SCORES[:2], 0.49, offset=1)[1].tolist() == [0]
    assert route(mmcv.nms, boxes, SCORES[:2], 0.5, offset=1)[1].tolist() == [0, 1]
    assert route(mmcv.nms, boxes, SCORES[:2], 0.49)[1].tolist() == [0, 1]


@pytest.mark.parametrize("function", [mmcv.nms, mmcv.soft_nms])
def test_arrays_in_give_arrays_out(function):
    dets, indices = reference(function, BOXES.numpy()[::-1], SCORES.numpy()[::-1], 0.9)
    np.testing.assert_array_equal(indices, np.array([2, 1, 0]), strict=True)
    np.testing.assert_array_equal(dets, np.column_stack([BOXES, SCORES]), strict=True)


def test_kept_detections_pass_gradients_on(route):
    boxes, scores = (tensor.clone().requires_grad_() for tensor in (BOXES, SCORES))
    with route.active():
        mmcv.nms(boxes.to(route.device), scores.to(route.device), 0.3)[0].sum().backward()
    assert boxes.grad[:, 0].tolist() == scores.grad.tolist() == [1, 0, 1]


@pytest.mark.parametrize("kind", ["nms", "soft_nms"])
def test_batched_equals_each_class_alone(route, kind):
    boxes, scores, classes = clustered_boxes(24), distinct_scores(24), labels(24, 3)
    members = [torch.where(classes == c)[0] for c in range(3)]
    alone = [reference(getattr(mmcv, kind), boxes[m], scores[m], iou_threshold=0.4) for m in members]
    dets = torch.cat([dets for dets, _ in alone])
    indices = torch.cat([m[kept] for m, (_, kept) in zip(members, alone, strict=True)])
    best = dets[:, 4].argsort(descending=True)[:8]
    config = {"type": kind, "iou_threshold": 0.4, "max_num": 8, "split_thr": 2}
    result = route(mmcv.batched_nms, boxes, scores, classes, config)
    torch.testing.assert_close(result, (dets[best], indices[best]), rtol=0, atol=0)
    assert len(config) == 4


@pytest.mark.parametrize(
    ("config", "agnostic", "expected"),
    [({}, False, [0, 1, 2]), ({}, True, [0, 2]), ({"class_agnostic": False}, True, [0, 1, 2])],
)
def test_class_agnostic(route, config, agnostic, expected):
    result = route(mmcv.batched_nms, BOXES, SCORES, torch.arange(3), {"iou_thr": 0.3} | config, agnostic)
    assert result[1].tolist() == expected


def test_no_config_only_sorts():
    dets, indices = mmcv.batched_nms(BOXES, torch.tensor([-0.0, 0.0, 1]), torch.zeros(3), None)
    assert indices.tolist() == [2, 0, 1]
    assert torch.equal(dets[:, :4], BOXES[indices])


def test_gaussian_needs_a_width():
    with pytest.raises(ValueError, match="sigma must be positive"):
        mmcv.soft_nms(BOXES, SCORES, sigma=0, method="gaussian")


@compiled_only
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize(("min_score", "max_num"), [(0.5, -1), (-inf, -1), (-inf, 50), (2, 7), (99, -1)])
def test_classes_side_by_side_give_the_order_of_one_list(kernel, method, min_score, max_num):
    values = torch.tensor([0.0, -0.0, -inf, -1, 1, 2, 3, 5] + [nan, inf] * (min_score < 99))
    classes = (labels(2500, 400, seed=1) - 200).clamp(min=0)  # one class is longer than a block
    config = {"type": "soft_nms", "method": method, "min_score": min_score, "max_num": max_num}
    arguments = (clustered_boxes(2500, per_object=100), values[labels(2500, len(values))], classes, config)
    result, expected = kernel(mmcv.batched_nms, *arguments), reference(mmcv.batched_nms, *arguments)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("sigma", "decayed"), [(1e-300, 0), (1e-50, 0), (1e300, 0.75), (inf, 0.75)])
def test_gaussian_of_any_width(route, sigma, decayed):
    dets, indices = route(mmcv.soft_nms, BOXES, SCORES, sigma=sigma, min_score=0, method="gaussian")
    assert dets[indices.argsort(), 4].tolist() == [1, decayed, 0.5]
