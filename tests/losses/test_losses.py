"""The losses at their limits, by hand."""

from math import exp, inf, log, nan

import pytest
import torch

import tritonops
from tritonops import sigmoid_focal_loss

BOX_LOSSES = [tritonops.generalized_box_iou_loss, tritonops.distance_box_iou_loss, tritonops.complete_box_iou_loss]


def with_gradient(function, first, *args, **options):
    first = first.clone().requires_grad_()
    loss = function(first, *args, **options)
    return loss, torch.autograd.grad(loss.sum(), first)[0]


@pytest.mark.parametrize("size", [40, 200, 3e4, inf])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_saturated_logits_give_the_limits(route, size, gamma, dtype):
    logits, targets = torch.tensor([size, -size] * 2, dtype=dtype), torch.tensor([1, 1, 0, 0], dtype=dtype)
    loss, gradient = route(with_gradient, sigmoid_focal_loss, logits, targets, alpha=-1, gamma=gamma)
    assert loss.tolist() == pytest.approx([0, size, size, 0], abs=1e-15)
    assert gradient.tolist() == pytest.approx([0, -1, 1, 0], abs=1e-6)


def test_easy_examples_keep_their_relative_accuracy(route):
    loss, gradient = route(with_gradient, sigmoid_focal_loss, torch.tensor([-20.0, 20]), torch.tensor([0.0, 1]), -1)
    assert loss.tolist() == pytest.approx([exp(-60)] * 2, rel=2e-5, abs=0)
    assert gradient.tolist() == pytest.approx([3 * exp(-60), -3 * exp(-60)], rel=2e-5, abs=0)


def test_half_sums_neither_stall_nor_overflow(route):
    logits = torch.full((3000,), 100, dtype=torch.float16)
    assert route(sigmoid_focal_loss, logits, torch.zeros(3000, dtype=torch.bool), reduction="sum").item() == 225_000


def test_nan_logit_shows(route):
    loss, gradient = route(with_gradient, sigmoid_focal_loss, torch.tensor([nan, 0]), torch.ones(2), gamma=0)
    assert loss.tolist() == pytest.approx([nan, log(2) / 4], nan_ok=True)
    assert gradient.tolist() == pytest.approx([nan, -1 / 8], nan_ok=True)


def test_focal_mean_of_nothing_is_zero(route):
    assert route(sigmoid_focal_loss, torch.empty(0), torch.empty(0), reduction="mean", launches=False).item() == 0


@pytest.mark.parametrize(("function", "apart"), list(zip(BOX_LOSSES, [4 / 3, 1.4, 1.4], strict=True)))
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_box_losses_by_hand_with_broadcasting(route, function, apart, dtype):
    boxes = torch.tensor([[0, 0, 80, 80], [160, 0, 240, 80]], dtype=dtype)
    assert route(function, boxes, boxes[0]).tolist() == pytest.approx([0, apart], abs=1e-6)


@pytest.mark.parametrize("function", BOX_LOSSES)
def test_points_are_finite_and_nan_shows(route, function):
    boxes = torch.tensor([[3.0, 3, 3, 3], [nan, 0, 4, 4]])
    loss, gradient = route(with_gradient, function, boxes, boxes[0])
    assert loss.tolist() == pytest.approx([1, nan], nan_ok=True)
    assert gradient.isfinite().all(1).tolist() == [True, False]
