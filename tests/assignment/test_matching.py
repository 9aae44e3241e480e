"""`match_boxes` against torchvision's `Matcher`."""

from math import inf, nan

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher

from tests.support.routes import compiled_only
from tritonops import match_boxes, max_iou_assign
from tritonops._cases.assignment.matching import scene
from tritonops._cases.inputs import clustered_boxes


def by_torchvision(gt_boxes, anchors, **settings):
    return Matcher(**settings)(torchvision.ops.box_iou(gt_boxes, anchors))


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 140), st.booleans(), st.integers(0, 99), st.sampled_from([0, 0.2, 0.3, 0.5]))
def test_equals_torchvision(route, truths, anchors, low_quality, seed, low):
    arguments = scene(truths, anchors, low_quality, seed, low_threshold=low)
    assert torch.equal(route(match_boxes, **arguments), by_torchvision(**arguments))


@compiled_only
def test_equals_torchvision_at_real_sizes(route):
    arguments = scene(0, 0) | {"gt_boxes": clustered_boxes(37, 1), "anchors": clustered_boxes(268_569)}
    assert torch.equal(route(match_boxes, **arguments), by_torchvision(**arguments))


ANCHORS = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 4, 1], [20, 20, 24, 21], [50, 50, 51, 51]])
TRUTHS = torch.tensor([[0.0, 0, 4, 4], [20, 20, 24, 24]])


def test_by_hand(route):
    assert route(match_boxes, TRUTHS, ANCHORS, 0.75, 0.5).tolist() == [0, -2, -1, -1, -1]
    assert route(match_boxes, TRUTHS, ANCHORS, 0.5, 0.25, True).tolist() == [0, 0, -2, 1, -1]
    assert route(match_boxes, TRUTHS[:0], ANCHORS, 0, 0, True, launches=False).tolist() == [-1] * 5


@pytest.mark.parametrize("odd", [[nan, 0, 4, 4], [0, 0, inf, 4], [-inf, -inf, inf, inf]])
def test_non_finite_boxes_take_no_part(route, odd):
    truths, anchors = (torch.cat([torch.tensor([odd]), boxes]) for boxes in (TRUTHS, ANCHORS))
    assert route(match_boxes, truths, anchors, 0.5, 0.25, True).tolist() == [-1, 1, 1, -2, 2, -1]
    assert route(match_boxes, truths[:1], anchors, 0, 0, True).tolist() == [-1] * 6


def test_max_iou_assign_takes_a_range_for_background_and_no_truth_of_any_shape(route):
    truth = torch.tensor([[0.0, 0, 8, 1]])
    anchors = torch.tensor([[0.0, 0, width, 1] for width in (1, 2, 3, 4, 6)])  # IoUs in eighths
    assert route(max_iou_assign, truth, anchors, 0.7, (0.25, 0.5)).gt_inds.tolist() == [-1, 0, 0, -1, 1]
    assert route(max_iou_assign, torch.tensor([]), anchors, 0.7, (0.25, 0.5)).gt_inds.tolist() == [0] * 5
