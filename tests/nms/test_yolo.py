"""Ultralytics' `non_max_suppression`, by hand and against its definition."""

from math import inf, nan

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.routes import compiled_only, reference
from tritonops._cases.inputs import clustered_boxes, generator
from tritonops._cases.nms.yolo import head
from tritonops.compat.ultralytics import non_max_suppression
from tritonops.kernels.nms._passing_order import passing_order

# Rows are anchors: centre, size, two class scores and one extra channel. The first two boxes have IoU 0.8.
PREDICTION = torch.tensor([[5, 5, 10, 10, 1, 0.5, 7], [5, 4, 10, 8, 0.25, 0.75, 8], [50, 50, 2, 4, 0.375, 0, 9]]).T[
    None
]
FIRST, SECOND, THIRD = [0, 0, 10, 10, 1, 0, 7], [0, 0, 10, 8, 0.75, 1, 8], [49, 48, 51, 52, 0.375, 0, 9]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [FIRST, SECOND, THIRD]),
        ({"agnostic": True}, [FIRST, THIRD]),
        ({"conf_thres": 0.375}, [FIRST, SECOND]),
        ({"classes": 1}, [SECOND]),
        ({"classes": torch.tensor([0, 5])}, [FIRST, THIRD]),
        ({"classes": []}, []),
        ({"multi_label": True, "iou_thres": 0.8}, [FIRST, SECOND, [0, 0, 10, 10, 0.5, 1, 7], THIRD]),
        ({"max_det": 1}, [FIRST]),
        ({"max_nms": 2, "agnostic": True}, [FIRST]),
        ({"max_time_img": 0.0, "max_wh": 0, "max_det": 10**12}, [FIRST, SECOND, THIRD]),
    ],
    ids=str,
)
def test_by_hand(route, options, expected):
    (rows,) = route(non_max_suppression, (PREDICTION, None), nc=2, **options)
    assert rows.shape[1] == 7
    assert rows.tolist() == expected


def test_a_nan_score_leaves_the_other_classes_alone(route):
    prediction = PREDICTION.clone()
    prediction[0, 4, 1] = nan
    rows, anchors = route(non_max_suppression, prediction, nc=2, return_idxs=True)
    assert (rows[0].tolist(), anchors[0].tolist()) == ([FIRST, SECOND, THIRD], [0, 1, 2])


def test_no_images(route):
    assert route(non_max_suppression, PREDICTION[:0], launches=False) == []


def by_definition(image, nc, multi_label, agnostic, classes, max_nms, max_det):
    rows = []
    for cx, cy, w, h, *rest in image.T.tolist():
        for label in range(nc) if multi_label else [rest.index(max(rest[:nc]))]:
            if rest[label] > 0.25 and (classes is None or label in classes):
                rows.append([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2, rest[label], label, *rest[nc:]])
    kept = []
    for row in sorted(rows, key=lambda row: -row[4])[:max_nms]:
        rivals = torch.tensor([other[:4] for other in kept if agnostic or other[5] == row[5]]).view(-1, 4)
        if not (torchvision.ops.box_iou(torch.tensor([row[:4]]), rivals) > 0.45).any():
            kept.append(row)
    return kept[:max_det]


@settings(max_examples=12)
@given(
    st.fixed_dictionaries(
        {
            "nc": st.integers(1, 4),
            "multi_label": st.booleans(),
            "agnostic": st.booleans(),
            "classes": st.none() | st.lists(st.integers(0, 3)),
            "max_nms": st.integers(1, 100),
            "max_det": st.integers(1, 60),
        }
    )
)
def test_equals_the_definition(route, options):
    prediction = head(2, 25, options["nc"], 2)["prediction"]
    result = route(non_max_suppression, prediction, **options)
    assert [rows.tolist() for rows in result] == [by_definition(image, **options) for image in prediction]


@compiled_only
@pytest.mark.parametrize("options", [{}, {"multi_label": True, "conf_thres": 0.001, "iou_thres": 0.7}], ids=str)
def test_routes_agree_at_real_sizes(kernel, options):
    boxes = torchvision.ops.box_convert(clustered_boxes(2 * 8400, per_object=500), "xyxy", "cxcywh").view(2, 8400, 4)
    prediction = torch.cat([boxes.mT, (2 * torch.randn(2, 80, 8400, generator=generator()) - 8).sigmoid()], 1)
    result, expected = (route(non_max_suppression, prediction, **options) for route in (kernel, reference))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_an_end_to_end_head_is_only_filtered(route):
    rows = torch.zeros(2, 300, 6)
    rows[0, [0, 5, 7, 9]] = torch.tensor([[100, 120, 220, 260, score, label] for score, label in END_TO_END])
    detections, indices = route(non_max_suppression, rows, return_idxs=True, launches=False)
    assert [image.tolist() for image in indices] == [[0, 5, 9], []]
    assert torch.equal(detections[0], rows[0, [0, 5, 9]])
    assert detections[1].shape == (0, 6)
    chosen = route(non_max_suppression, rows.half(), classes=[3], max_det=1, launches=False)[0]
    assert (chosen.tolist(), chosen.dtype) == ([[100, 120, 220, 260, 0.5, 3]], torch.float32)


END_TO_END = [(0.9, 1), (0.5, 3), (0.25, 3), (0.95, 3)]


def test_end_to_end_rows_with_extra_numbers_and_arguments_by_position():
    rows = torch.tensor([[[1.0, 2, 3, 4, 0.1, 0, 7], [1, 2, 3, 4, 0.8, 0, 9]]])
    detections, indices = non_max_suppression(
        rows, 0.25, 0.45, None, False, False, 300, 0, 0.05, 30000, 7680, *[True] * 3
    )
    assert (detections[0].tolist(), indices[0].tolist()) == (rows[0, 1:].tolist(), [1])


def test_none_switches_a_setting_off(route):
    """Three boxes that are apart, of one class."""
    prediction = torch.tensor([[[5.0, 25, 45], [5, 5, 5], [4, 4, 4], [4, 4, 4], [0.7, 0.9, 0.8]]])
    unset = dict.fromkeys(("agnostic", "multi_label", "max_det", "nc", "rotated", "end2end"))
    assert route(non_max_suppression, prediction, **unset, return_idxs=True)[1][0].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("lists", "count", "share"),
    [(2, 70, 0.5), (1, 33, 0), *(pytest.param(*row, marks=compiled_only) for row in [(2, 4097, 1), (33, 2100, 0.05)])],
)
def test_passing_scores_are_ordered_as_by_a_stable_sort(kernel, lists, count, share):
    rng = generator()
    scores = torch.randint(1, 40, (lists, count), generator=rng) / 4  # with ties in every block of rivals
    scores[torch.rand(lists, count, generator=rng) >= share] = -inf
    with kernel.active() as launches:
        order = passing_order(scores.to(kernel.device), 0.2)
    assert [launch.kernel.name.split(":")[1] for launch in launches] == ["_passing_order_kernel"]
    assert torch.equal(order.cpu(), scores.sort(descending=True, stable=True).indices)
