"""NMS of rotated boxes: by hand, against its definition and MMCV, and across the core's tiles and windows."""

import math

import numpy as np
import pytest
import torch

from tests import golden
from tests.support.polygons import exact_overlap, hard_pairs
from tests.support.routes import compiled_only, reference
from tritonops._cases.boxes.rotated_inputs import rotated_boxes, rotated_grid_boxes
from tritonops._cases.inputs import distinct_scores, labels, spoiled
from tritonops.compat.mmcv import batched_nms, box_iou_rotated, nms_rotated
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.common.tuning import overridden

# A bar, the same bar slid along itself, the bar's mirror image, and a box far away.
BARS = torch.tensor([[0, 0, 10, 1, 1], [1, 1, 10, 1, 1], [0, 0, 10, 1, -1], [50, 0, 10, 1, 1]]) * torch.tensor(
    [1, 1, 1, 1, math.pi / 4]
)
SCORES = torch.tensor([0.9, 0.8, 0.7, 0.95])


def by_definition(iou, scores, threshold, classes=None):
    hits = iou > threshold if classes is None else (iou > threshold) & (classes[:, None] == classes)
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not hits[kept, index].any():
            kept.append(index)
    return kept


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, [3, 0, 2]), ({"clockwise": False}, [3, 0, 1, 2]), ({"labels": torch.tensor([7, -1, 7, 7])}, [3, 0, 1, 2])],
)
def test_by_hand(route, options, kept):
    dets, indices = route(nms_rotated, BARS, SCORES, 0.5, **options)
    assert indices.tolist() == kept
    assert torch.equal(dets, torch.cat([BARS, SCORES[:, None]], 1)[kept])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [3, 0, 1, 2]),
        ({"class_agnostic": True}, [3, 0, 2]),
        ({"class_agnostic": True, "clockwise": False, "max_num": 3}, [3, 0, 1]),
    ],
)
def test_batched_by_hand(route, options, kept):
    config = {"type": "nms_rotated", "iou_threshold": 0.5, **options}
    dets, indices = route(batched_nms, BARS, SCORES, torch.tensor([0, 1, 0, 0]), config)
    assert (indices.tolist(), dets.shape) == (kept, (len(kept), 6))


def test_batched_without_a_config_sorts_rotated_boxes():
    dets, indices = batched_nms(BARS, SCORES, torch.zeros(4), None)
    assert (indices.tolist(), dets.shape) == ([3, 0, 1, 2], (4, 6))


@pytest.mark.parametrize(
    ("boxes", "config", "name"),
    [
        (BARS, {"type": "nms", "iou_threshold": 0.5}, "boxes"),
        (BARS[:, :4], {"type": "nms_rotated", "iou_threshold": 0.5}, "boxes"),
        (BARS, {"type": "nms_rotated"}, "iou_threshold"),
        (BARS, {"type": "nms_rotated", "iou_threshold": 0.5, "offset": 1}, "offset"),
    ],
)
def test_batched_refuses_what_does_not_fit_the_type(boxes, config, name):
    with pytest.raises(ValueError, match=name):
        batched_nms(boxes, SCORES, torch.zeros(4), config)


@golden.cases("nms_rotated", slow=lambda case: len(case.inputs["dets"]) > 2)
def test_mmcv_golden(route, case):
    dets, indices = route(nms_rotated, **case.inputs, **case.kwargs)
    if case.meta.get("quirk") == "cpu_suppresses_at_equality":  # we keep the box, as MMCV does on CUDA
        assert len(indices) == 2
        dets, indices = route(nms_rotated, **case.inputs, iou_threshold=float(np.nextafter(np.float32(0.5), 0)))
    torch.testing.assert_close((dets, indices), (case.outputs["dets"], case.outputs["keep_inds"]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("pair", [8, *(pytest.param(pair, marks=pytest.mark.slow) for pair in (4, 6, 18, 36, 38))])
def test_verdict_flips_within_one_ulp_of_the_iou(route, dtype, pair):
    boxes = torch.stack(hard_pairs(40))[:, pair].to(dtype)
    iou = reference(box_iou_rotated, boxes[:1], boxes[1:])[0, 0]
    assert 0 < iou < 1
    for threshold, kept in (iou, [0, 1]), (iou.nextafter(iou * 0), [0]):
        assert route(nms_rotated, boxes, SCORES[:2], threshold.item())[1].tolist() == kept


def test_reference_is_greedy_nms_on_exact_ious():
    boxes, scores = rotated_boxes(300), distinct_scores(300)
    iou = exact_overlap(boxes[:, None], boxes[None], "radians")
    assert (iou - 0.3).abs().min() > 1e-5
    assert reference(nms_rotated, boxes, scores, 0.3)[1].tolist() == by_definition(iou, scores, 0.3)


@compiled_only
@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("count", [2, 31, 32, 33, 64, 65, 511, 512, 513, 1100])
def test_sizes_around_block_edges(route, count, classes):
    boxes, scores = rotated_boxes(count, count), distinct_scores(count)
    categories = classes and labels(count, classes)
    expected = by_definition(reference(box_iou_rotated, boxes, boxes), scores, 0.3, categories)
    assert route(nms_rotated, boxes, scores, 0.3, categories)[1].tolist() == expected


@compiled_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0, 0.25, 1])
def test_ties_and_odd_boxes_across_windows(route, dtype, threshold):
    boxes, scores = spoiled(rotated_grid_boxes(1300, cells=60), 0.01).to(dtype), labels(1300, 9).float()
    expected = by_definition(reference(box_iou_rotated, boxes, boxes), scores, threshold)
    with overridden(nms_window_tiles=1, nms_counted_pairs=0):
        assert route(nms_rotated, boxes, scores, threshold)[1].tolist() == expected


@compiled_only
@pytest.mark.parametrize("max_num", [-1, 100])
def test_real_size(kernel, max_num):
    config = {"type": "nms_rotated", "iou_threshold": 0.1, "max_num": max_num}
    arguments = rotated_boxes(6000), distinct_scores(6000), labels(6000, 15), config
    assert_same(kernel(batched_nms, *arguments), reference(batched_nms, *arguments))
