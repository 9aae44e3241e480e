"""Thousands of float32 terms of one sign, and fractions of large positions, against a float64 run."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tritonops
from tests.support.routes import compiled_only, reference
from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms


def both_passes(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    gradients = torch.autograd.grad(out, leaves, torch.full_like(out, 100.1), allow_unused=True)
    return out.detach(), *(gradient for gradient in gradients if gradient is not None)


def assert_accurate(route, function, *tensors):
    expected = reference(both_passes, function, *(tensor.double() for tensor in tensors))
    assert_same(route(both_passes, function, *tensors), expected)


@compiled_only
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("fmt", "partners"), [("xyxy", 70_000), ("cxcywhr", 20_000)])
def test_box_with_many_partners(route, monkeypatch, fmt, partners, transposed):
    # As in a large matrix, whose rows alone fill the device.
    monkeypatch.setattr("tritonops.kernels.boxes._matrices.PROGRAMS_PER_PROCESSOR", 1)
    monkeypatch.setattr("tritonops.kernels.boxes._matrices.tuning", lambda: SimpleNamespace(processors=1))
    numbers = 4 if fmt == "xyxy" else 5
    few = torch.tensor([[1.1, 1.2, 4.3, 5.4, 10], [0.7, 1.9, 5.3, 4.1, 20]])[:, :numbers]
    many = torch.tensor([2.0, 2.3, 6.1, 6.7, 30])[:numbers].repeat(partners, 1)
    assert_accurate(route, partial(tritonops.box_iou, fmt=fmt), *((many, few) if transposed else (few, many)))


@compiled_only
def test_summed_losses(route):
    logits, boxes = torch.full((500_000,), 0.1), torch.tensor([1.1, 1.2, 4.3, 5.4]).repeat(100_000, 1)
    assert_accurate(route, partial(tritonops.sigmoid_focal_loss, reduction="sum"), logits, logits)
    assert_accurate(route, partial(tritonops.generalized_box_iou_loss, reduction="sum"), boxes, boxes[:1] + 0.7)


@compiled_only
@pytest.mark.parametrize(
    ("cells", "pixels"),
    [((28, 28), (800, 1344)), ((1, 1), (800, 1344)), ((1, 1), (30_000, 2)), ((2, 1001), (3, 1344))],
    ids=str,
)
def test_mask_over_a_whole_image(route, cells, pixels):
    masks = torch.rand(1, 1, *cells, generator=generator())
    box = torch.tensor([[0.0, 0, pixels[1] - 1, pixels[0] - 1]])
    assert_accurate(route, lambda masks, box: tritonops.paste_masks(masks, box, pixels, 0), masks, box)


def convolve(features, offset, weight, bias, mask):
    return tritonops.deform_conv2d(features, offset, weight, bias, mask=mask)


def convolution(features, offset):
    weight = torch.full((2, features.shape[1], 1, 1), 0.1)
    return features, offset, weight, weight[:, 0, 0, 0], torch.full_like(offset[:, :1], 0.7)


@compiled_only
def test_convolution_with_every_sample_in_one_square(route):
    cells = torch.stack(torch.meshgrid(torch.arange(100.0), torch.arange(168.0), indexing="ij"))[None]
    features = torch.full((1, 2, 100, 168), 0.1) + cells
    assert_accurate(route, convolve, *convolution(features, 3.3125 - cells))


@compiled_only
def test_convolution_far_from_the_origin(route):
    features, offset = torch.randn(2, 1, 2, 2, 5000, generator=generator())
    offset[:, 1] += torch.arange(4999.0, -5000, -2)
    assert_accurate(route, convolve, *convolution(features, offset))


@pytest.mark.parametrize("channels", [2, pytest.param(20_011, marks=compiled_only)])
def test_convolution_of_a_nearly_flat_map(route, channels):
    features = 100.1 + 0.01 * torch.randn(1, channels, 4, 4, generator=generator())
    inwards = torch.tensor([1.0, 1, -1, -1])
    offset = torch.stack(torch.meshgrid(inwards, inwards, indexing="ij")) * torch.rand(
        1, 2, 4, 4, generator=generator()
    )
    assert_accurate(route, convolve, *convolution(features, offset))


@compiled_only
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("points", "channels"), [(20_000, 2), (1, 100_000)])
def test_attention_with_many_points_or_channels(route, points, channels, deterministic):
    def attend(value, locations, weights):
        return tritonops.ms_deform_attn(value, [(2, 2)], [0], locations, weights)

    value = torch.tensor([0.1, 0.2, 0.4, 0.9]).view(1, 4, 1, 1).repeat(1, 1, 1, channels)
    weights = torch.full((1, 1, 1, 1, points), 0.1)
    with deterministic_algorithms(deterministic):
        assert_accurate(route, attend, value, torch.full((*weights.shape, 2), 0.43), weights)


@compiled_only
def test_attention_from_many_offsets(route):
    def attend(value, references, offsets, logits):
        return tritonops.ms_deform_attn_from_offsets(value, [(2, 2)], [0], references, offsets, logits)

    value, logits = torch.tensor([0.1, 0.2, 0.4, 0.9]).view(1, 4, 1, 1), torch.full((1, 1, 1, 1, 40_000), 0.1)
    logits[..., 0] = 0.7
    assert_accurate(route, attend, value, torch.full((1, 1, 1, 4), 0.43), torch.full((*logits.shape, 2), 0.3), logits)


@compiled_only
def test_isolevel_that_moves_every_vertex(route):
    volume = torch.tensor([0.1, 0.9]).view(1, 2, 1, 1).repeat(1, 1, 100, 100)
    volume[0, :, 0, 0] = torch.tensor([0, 1.1])
    assert_accurate(route, lambda volume: tritonops.marching_cubes(volume)[0][0], volume)
