"""ProbIoU by hand, against exact arithmetic and against Ultralytics."""

from functools import partial
from math import nan, pi

import mpmath
import pytest
import torch

from tests.support.routes import compiled_only, reference
from tests.support.ultralytics_utils import ultralytics_utils
from tritonops import probiou
from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same


def both_passes(function, *boxes):
    leaves = [each.clone().requires_grad_() for each in boxes]
    iou = function(*leaves)
    return iou.detach(), *torch.autograd.grad(iou, leaves, seeded_upstream(iou.float()).to(iou.dtype))


def test_thin_boxes_by_hand(route):
    """The coefficient is sqrt(2 * 1000 * 500 / (1000² + 500²))."""
    boxes = torch.tensor([[0, 0, 1000, 0.01, pi / 4], [0, 0, 500, 0.01, pi / 4]])
    iou, *gradients = route(both_passes, partial(probiou, eps=0), boxes[:1], boxes)
    assert iou.tolist() == [[1, pytest.approx(1 - (1 - 0.8**0.5) ** 0.5, abs=1e-6)]]
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_far_and_empty_boxes_give_zero(route):
    box, others = torch.tensor([[0.0, 0, 4, 2, 1]]), torch.tensor([[50.0, 0, 4, 2, 0], [0, 0, 4, 0, 1], [0] * 5])
    assert not any(result.any() for result in route(both_passes, partial(probiou, eps=0), box, others))


def test_nan_reaches_only_the_pairs_that_are_used(route):
    def second_column(first, second):
        return probiou(first, second)[:, 1]

    boxes = rotated_boxes(3)
    boxes[1, 2] = nan
    assert route(probiou, boxes[:1], boxes[1:]).isnan().tolist() == [[True, False]]
    _, of_first, of_second = route(both_passes, second_column, boxes[:1], boxes[1:])
    assert of_first.isfinite().all()
    assert not of_second[0].any()


def test_partners_must_broadcast():
    with pytest.raises(ValueError, match="boxes1 and boxes2 must broadcast"):
        probiou(torch.ones(2, 5), torch.ones(3, 5), aligned=True)


def close_pairs(count, aspect, closeness):
    """Half of the second boxes are written with their sides exchanged."""
    rng = generator()
    length, angle = 1000 * (0.1 + torch.rand(count, generator=rng)), 7 * torch.rand(count, generator=rng) - 3
    first = torch.stack([*300 * torch.randn(2, count, generator=rng), length, length / aspect, angle], 1)
    noise = 0.3 * closeness * torch.randn(5, count, generator=rng)
    offset = torch.complex(noise[0], noise[1] / aspect) * torch.polar(length, angle)
    second = first + torch.stack([offset.real, offset.imag, *noise[2:4] * first.T[2:4] / 2, noise[4] / aspect], 1)
    second[::2] = second[::2, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, pi / 2])
    return first, second


@mpmath.workdps(60)
def exact(first, second):
    def covariance(box):
        cos, sin = mpmath.cos(box[4]), mpmath.sin(box[4])
        sides = mpmath.matrix([[cos, -sin], [sin, cos]]) * mpmath.diag(box[2:4])
        return sides * sides.T / 12

    one, other, offset = covariance(first), covariance(second), mpmath.matrix(first[:2]) - mpmath.matrix(second[:2])
    mean = (one + other) / 2
    distance = (offset.T * mean**-1 * offset)[0] / 8
    distance += mpmath.log(mpmath.det(mean) / mpmath.sqrt(mpmath.det(one) * mpmath.det(other))) / 2
    return float(1 - mpmath.sqrt(1 - mpmath.exp(-distance)))


@pytest.mark.parametrize("closeness", [1, 1e-3])
@pytest.mark.parametrize("aspect", [1.5, 1e3, 1e5])
def test_float32_is_accurate_for_thin_and_nearly_equal_boxes(route, aspect, closeness):
    first, second = close_pairs(64, aspect, closeness)
    expected = torch.tensor([*map(exact, first.tolist(), second.tolist())], dtype=torch.float64)
    assert expected.median() > 0.2
    assert (route(probiou, first, second, aligned=True, eps=0) - expected).abs().max() < 2e-6


@pytest.mark.parametrize("aspect", [1.5, 1e3, 1e5])
def test_gradients_of_thin_boxes_agree_with_a_float64_run(route, aspect):
    function, boxes = partial(probiou, aligned=True), close_pairs(64, aspect, 1)
    expected = reference(both_passes, function, *(each.double() for each in boxes))
    assert_same(route(both_passes, function, *boxes), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [20, pytest.param(300, marks=compiled_only)])
def test_routes_have_the_same_bits(kernel, count, dtype):
    boxes = torch.cat([rotated_boxes(count, per_object=50), *close_pairs(6, 1e4, 0.1)]).to(dtype)
    expected = reference(probiou, boxes, boxes)
    assert torch.equal(kernel(probiou, boxes, boxes), expected)
    assert torch.equal(kernel(probiou, boxes[:, None], boxes[:4], aligned=True), expected[:, :4])


@pytest.mark.parametrize(("eps", "scale"), [(1e-7, 1), (1e-7, 1e-3), (1e-3, 1e-2)])
def test_equals_ultralytics(route, eps, scale):
    metrics = ultralytics_utils("metrics")
    boxes = rotated_boxes(24, per_object=12).double() * torch.tensor([scale] * 4 + [1])
    expected = both_passes(lambda a, b: metrics.batch_probiou(a, b, eps).clamp(min=0), boxes[:9], boxes[9:])
    assert expected[0].max() > 0.5
    torch.testing.assert_close(
        route(both_passes, partial(probiou, eps=eps), boxes[:9], boxes[9:]), expected, rtol=1e-8, atol=1e-8
    )


@compiled_only
def test_box_with_many_partners(route):
    few, many = rotated_boxes(3).split([2, 1])

    def total(first, second):
        return probiou(first, second.repeat(20_000, 1)).sum(1)

    expected = reference(both_passes, total, few.double(), many.double())
    assert_same(route(both_passes, total, few, many)[:2], expected[:2])
