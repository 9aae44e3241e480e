"""MXNet's RPN layer, beyond its golden files."""

from math import inf, nan

import numpy as np
import pytest
import torch

from tests.support.routes import compiled_only, reference
from tritonops import multi_proposal, proposal
from tritonops._cases.inputs import generator
from tritonops._cases.nms.proposal import maps

TWO_ANCHORS = {"scales": (0.5, 1), "ratios": (1,), "rpn_min_size": 1, "rpn_post_nms_top_n": 1, "output_score": True}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_foreground_scores_are_the_second_half(route):
    scores = torch.tensor([0.9, 0.2, 0.1, 0.8]).view(1, 4, 1, 1)
    rois, best = route(proposal, scores, torch.zeros(1, 8, 1, 1), [16, 16, 1], **TWO_ANCHORS)
    assert rois.tolist() == [[0, 0, 0, 15, 15]]
    assert_equal(best, torch.tensor([[0.8]]))


@pytest.mark.parametrize(("anchor", "y", "x", "box"), [(0, 2, 4, [68, 36, 75, 43]), (1, 1, 3, [48, 16, 63, 31])])
def test_foreground_channel_on_a_map_that_is_not_square(route, anchor, y, x, box):
    scores = torch.zeros(1, 4, 3, 5)
    scores[0, :2], scores[0, 2 + anchor, y, x] = 1, 0.5
    rois, best = route(proposal, scores, torch.zeros(1, 8, 3, 5), [48, 80, 1], **TWO_ANCHORS)
    assert (rois.tolist(), best.tolist()) == ([[0, *box]], [[0.5]])


@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, lambda rows: list(torch.tensor(rows))])
def test_forms_of_im_info(route, shape, kind):
    info = np.resize([40, 60, 1], shape).tolist()
    expected = reference(multi_proposal, **maps(2, 3, 4, im_info=torch.tensor([[40.0, 60, 1]] * 2)))
    assert_equal(route(multi_proposal, **maps(2, 3, 4, im_info=kind(info))), expected)


def test_wrong_im_info_lists_the_shapes_that_work():
    with pytest.raises(ValueError, match=r"im_info .* \(2, 3\), or \(3,\), \(1, 3\) or \(3, 1\).* got \(3, 2\)"):
        multi_proposal(**maps(2, 3, 4, im_info=torch.ones(3, 2)))


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize(("name", "channel"), [("cls_prob", 5), ("bbox_pred", 4), ("bbox_pred", 7)])
def test_a_non_finite_anchor_is_as_good_as_absent(route, name, channel, value):
    spoiled, without = (maps(1, 3, 4, rpn_pre_nms_top_n=20, rpn_post_nms_top_n=30) for _ in range(2))
    spoiled["cls_prob"][0, 5, 1, 2], without["cls_prob"][0, 5, 1, 2] = 2, -5
    spoiled[name][0, channel, 1, 2] = value
    assert_equal(route(proposal, **spoiled), reference(proposal, **without))


def test_no_finite_anchor_gives_empty_boxes(route):
    arguments = maps(2, 2, 2, rpn_post_nms_top_n=2)
    rois, scores = route(multi_proposal, **arguments | {"bbox_pred": arguments["bbox_pred"] * nan})
    assert (rois.tolist(), scores.tolist()) == ([[0] * 5] * 2 + [[1, 0, 0, 0, 0]] * 2, [[-1]] * 4)


def test_outputs_have_no_gradient():
    arguments = maps(1, 2, 2)
    arguments["cls_prob"].requires_grad_(), arguments["bbox_pred"].requires_grad_()
    assert not any(output.requires_grad for output in proposal(**arguments))


@compiled_only
@pytest.mark.parametrize("options", [{}, {"rpn_pre_nms_top_n": 12000, "rpn_post_nms_top_n": 2000}], ids=str)
def test_routes_agree_bit_for_bit_at_real_sizes(kernel, options):
    rng = generator()
    inputs = (torch.rand(2, 24, 38, 63, generator=rng), 0.3 * torch.randn(2, 48, 38, 63, generator=rng))
    options = options | {"im_info": [[600, 1000, 1.6], [500, 750, 1]], "output_score": True}
    assert_equal(kernel(multi_proposal, *inputs, **options), reference(multi_proposal, *inputs, **options))
