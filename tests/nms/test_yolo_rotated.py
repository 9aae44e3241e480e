"""`non_max_suppression(rotated=True)` by hand, against its definition and against Ultralytics."""

import inspect
from math import inf, nan

import pytest
import torch

from tests.support.routes import compiled_only, reference
from tests.support.ultralytics_utils import ultralytics_utils
from tritonops import probiou
from tritonops._cases.nms.yolo import oriented_head
from tritonops.compat.ultralytics import non_max_suppression


def one_class(boxes):
    """With falling scores."""
    scores = torch.linspace(0.9, 0.5, len(boxes), dtype=boxes.dtype)[:, None]
    return torch.cat([boxes[:, :4], scores, boxes[:, 4:]], 1).T[None]


def kept(route, boxes, threshold, **options):
    options = {"nc": 1, "rotated": True, "return_idxs": True, "max_det": len(boxes)} | options
    return route(non_max_suppression, one_class(boxes), 0.25, threshold, **options)[1][0].tolist()


def by_definition(boxes, threshold):
    return (~(reference(probiou, boxes, boxes) > threshold).triu(1).any(0)).nonzero()[:, 0].tolist()


def squares(*places):
    return torch.tensor([[x, 0.0, 12, 12, 0] for x in places])


def test_dropped_boxes_still_suppress(route):
    assert kept(route, squares(0, 3, 6), 0.5) == [0]
    assert kept(route, squares(0, 6), 0.5) == [0, 1]


def test_an_iou_equal_to_the_threshold_keeps_the_box(route):
    boxes = squares(0, 3)
    iou = reference(probiou, boxes, boxes)[0, 1]
    assert kept(route, boxes, iou.item()) == [0, 1]
    assert kept(route, boxes, iou.nextafter(torch.zeros(())).item()) == [0]


@pytest.mark.parametrize("poison", [nan, inf])
def test_a_box_that_is_not_finite_overlaps_nothing(route, poison):
    boxes = squares(0, 0, 0, 0, 0)
    boxes[0, 0], boxes[2, 2], boxes[3, 4] = poison, poison, poison
    assert kept(route, boxes, 0.5) == [0, 1, 2, 3]


def test_classes_stay_apart_at_any_coordinates(route):
    """Shifting the second class by `max_wh` would put the last box on the first."""
    rows = torch.tensor([[7680, 7680, 9, 4, 0.875, 0, 1], [7680, 7680, 9, 4, 0, 0.75, 1], [0, 0, 9, 4, 0, 0.5, 1]])
    (result,) = route(non_max_suppression, rows.T[None], nc=2, rotated=True)
    assert result.tolist() == [[7680, 7680, 9, 4, 0.875, 0, 1], [7680, 7680, 9, 4, 0.75, 1, 1], [0, 0, 9, 4, 0.5, 1, 1]]
    assert len(route(non_max_suppression, rows.T[None], nc=2, rotated=True, agnostic=True)[0]) == 2


def test_the_angle_needs_a_channel():
    with pytest.raises(ValueError, match=r"nc must .* angle"):
        non_max_suppression(one_class(squares(0, 3)), rotated=True)


@pytest.mark.parametrize("threshold", [0, 0.01, 0.5, 0.9])
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_the_distance_test_changes_no_verdict(route, threshold, scale):
    """Equal boxes along their length, where the bound is tight, with growing gaps. Tiny ones overlap further."""
    boxes = torch.tensor([0, 0, 40.0, 3, 0]).repeat(70, 1)
    boxes[:, 0] = torch.logspace(-0.5, 3.5, 70).cumsum(0)
    boxes *= scale
    expected = by_definition(boxes, threshold)
    assert 1 < len(expected) < 69
    assert kept(route, boxes, threshold) == expected


@pytest.mark.parametrize("limit", [2, 9, 30])
def test_several_windows_and_shares(kernel, monkeypatch, limit):
    monkeypatch.setattr("tritonops.kernels.nms._fast_nms.FIRST_WINDOW", 5)
    monkeypatch.setattr("tritonops.kernels.nms._fast_nms.ROWS_PER_SHARE", 50)
    boxes = oriented_head(1, 97, 1)["prediction"][0, [0, 1, 2, 3, 5]].T
    assert kept(kernel, boxes, 0.6, max_det=limit) == by_definition(boxes, 0.6)[:limit]


@compiled_only
def test_thousands_of_boxes_equal_the_definition(route):
    boxes = oriented_head(1, 2200, 1)["prediction"][0, [0, 1, 2, 3, 5]].T
    expected = by_definition(boxes, 0.7)
    assert expected[-2] > 2048
    assert kept(route, boxes, 0.7, max_det=len(expected) - 1) == expected[:-1]


@pytest.mark.parametrize(
    "options", [{}, {"agnostic": True, "classes": [0, 2]}, {"multi_label": True, "max_nms": 60, "max_det": 20}], ids=str
)
def test_equals_ultralytics(route, options):
    theirs = ultralytics_utils("nms").non_max_suppression
    arguments = oriented_head(2, 40, 3, 2, return_idxs=True, **options)
    torch.testing.assert_close(route(non_max_suppression, **arguments), theirs(**arguments), rtol=0, atol=0)


def test_takes_ultralytics_parameters_in_their_order():
    theirs = ultralytics_utils("nms").non_max_suppression
    ours, expected = (inspect.signature(function).parameters for function in (non_max_suppression, theirs))
    assert list(ours) == list(expected)
    assert [name for name in ours if ours[name].default != expected[name].default] == ["max_time_img", "max_wh"]
