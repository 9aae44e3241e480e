"""Mask pasting against torchvision's, and masks' boxes by hand."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image

from tests.support.routes import compiled_only, reference
from tritonops import masks_to_boxes, paste_masks
from tritonops._cases.inputs import clustered_boxes, generator
from tritonops.diagnostics.agreement import assert_same


def with_gradient(function, masks, *args):
    masks = masks.clone().requires_grad_()
    pasted = function(masks, *args)
    return pasted, torch.autograd.grad(pasted, masks, torch.rand(pasted.shape, generator=generator()).to(pasted))


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(0, 2), st.tuples(st.floats(-4, 15), st.floats(-4, 15)), st.floats(5, 150))
def test_equals_torchvision(route, cells, padding, corner, side):
    masks = torch.rand(1, 1, cells, cells, generator=generator())
    arguments = (masks, torch.tensor([[*corner, corner[0] + side, corner[1] + side / 7 + 4]]), (20, 135), padding)
    assert_same(route(with_gradient, paste_masks, *arguments), with_gradient(paste_masks_in_image, *arguments))


@compiled_only
def test_real_sizes(kernel):
    arguments = (torch.rand(8, 1, 28, 28, generator=generator()), clustered_boxes(8, per_object=1), (800, 1333))
    assert_same(kernel(with_gradient, paste_masks, *arguments), with_gradient(paste_masks_in_image, *arguments))
    assert torch.equal(kernel(paste_masks, *arguments, threshold=0.5), reference(paste_masks, *arguments) > 0.5)


def test_by_hand(route):
    arguments = (torch.tensor([[[[0.0, 1]]]]), torch.tensor([[1.0, 1, 4, 1]]), (2, 6), 0)
    assert route(paste_masks, *arguments).tolist() == [[[[0] * 6, [0, 0, 0.25, 0.75, 1, 0]]]]
    assert route(paste_masks, *arguments, threshold=0.25)[0, 0, 1].tolist() == [False] * 3 + [True, True, False]


@pytest.mark.parametrize("box", [[20, 0, 30, 5], [-30, -30, -9, -9], [6, 6, 1, 1], [nan, 0, 5, 5], [0, 0, inf, 5]])
def test_boxes_that_cover_nothing(route, box):
    pasted, (gradient,) = route(with_gradient, paste_masks, torch.ones(1, 1, 4, 4), torch.tensor([box]), (8, 8))
    assert not pasted.any()
    assert not gradient.any()


def test_a_huge_box_shows_its_middle(route):
    assert route(paste_masks, torch.ones(1, 1, 4, 4), torch.tensor([[-1e9, -1e9, 1e9, 1e9]]), (3, 3)).eq(1).all()


def test_boxes_of_masks_by_hand(route):
    masks = torch.tensor([[[0, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 1, 1]], [[nan, -0.0, 0], [0, 1e-40, -0.0]]])
    assert route(masks_to_boxes, masks).tolist() == [[0, 0, 0, 0], [1, 1, 2, 1], [0, 0, 1, 1]]


@compiled_only
def test_box_of_a_tall_mask(route):
    masks = torch.zeros(2, 2100, 5, dtype=torch.bool)
    masks[0, 3, 2] = masks[0, 2099, 1] = masks[1, 1024, 4] = True
    assert route(masks_to_boxes, masks).tolist() == [[1, 3, 2, 2099], [4, 1024, 4, 1024]]
