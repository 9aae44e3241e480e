"""`deform_sample`: values by hand, convolution and `grid_sample`."""

from functools import partial
from math import inf, nan

import pytest
import torch

from tests.support.gradients import with_gradients
from tests.support.routes import compiled_only
from tritonops import deform_sample
from tritonops._cases.deformable.deform_sample import sampled_layer, taps_with_grid_sample
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same

RAMP = (10 * torch.arange(5.0)[:, None] + torch.arange(5.0)).view(1, 5, 5, 1)  # 10y + x


def both_passes(*args, function=deform_sample, upstream=seeded_upstream, **options):
    return with_gradients(*args, function=partial(function, **options), wrt=(0, 1, 2), upstream=upstream)


def taps_read(route, points, shift=(0.0, 0.0), **options):
    """What each tap of the 3 x 3 window in the middle of the ramp reads: the gradient of its weight."""
    offset, weight = torch.tensor(shift).repeat(1, 1, 1, points), torch.ones(1, 1, 1, points)
    results = route(both_passes, RAMP[:, 1:, 1:], offset, weight, 3, 2, upstream=torch.ones_like, **options)
    return results[3].flatten().tolist()


def test_taps_go_down_the_columns(route):
    assert taps_read(route, 9) == [11, 21, 31, 12, 22, 32, 13, 23, 33]
    assert taps_read(route, 8, remove_center=True) == [11, 21, 31, 12, 32, 13, 23, 33]


def test_scale_applies_to_taps_and_offsets_and_x_comes_first(route):
    assert taps_read(route, 9, (0.5, 0.0), offset_scale=0.5) == [
        16.75,
        21.75,
        26.75,
        17.25,
        22.25,
        27.25,
        17.75,
        22.75,
        27.75,
    ]


def test_without_offsets_it_is_a_depthwise_convolution(route):
    input, offset, weight, *window = sampled_layer((2, 5, 7, 6), 2, (2, 3), (1, 2), (2, 1), (2, 1)).values()
    taps = torch.randn(2, 3, 2, generator=generator())  # groups, columns, rows
    actual = route(deform_sample, input, 0 * offset, taps.flatten().expand_as(weight), *window)
    filters = taps.mT.repeat_interleave(3, 0)[:, None].double()
    expected = torch.conv2d(input.permute(0, 3, 1, 2).double(), filters, None, *window[1:], 6)
    assert_same(actual, expected.permute(0, 2, 3, 1))


LAYERS = [
    (((1, 3, 4, 6), 2), {"softmax": True, "offset_scale": 1.3}),
    (((1, 6, 7, 3), 1, (2, 4), (2, 1), (0, 1), (3, 1)), {"offset_scale": 2.0}),
    (((1, 3, 5, 3), 1, (3, 5), (1, 2), (1, 2)), {"remove_center": True, "offset_scale": -0.7}),
]
LARGER_LAYERS = [(((2, 25, 42, 64), 4), {"softmax": True}), (((1, 3, 3001, 3), 1), {"offset_scale": 0.1})]


@pytest.mark.parametrize(
    ("layer", "options"), [*LAYERS, *(pytest.param(*row, marks=compiled_only) for row in LARGER_LAYERS)], ids=str
)
def test_equals_grid_sample(route, layer, options):
    input, offset, weight, *window = list(sampled_layer(*layer, **options).values())[:7]
    tensors = input, 2 * torch.randn(offset.shape, generator=generator()), weight
    expected = both_passes(*(tensor.double() for tensor in tensors), *window, function=taps_with_grid_sample, **options)
    assert_same(route(both_passes, *tensors, *window, **options), expected)


def test_slopes_on_a_centre_beside_it_and_on_the_padding(route):
    input = torch.tensor([1.0, 3, 8]).view(1, 1, 3, 1)
    offset = torch.tensor([[0, 0], [0, 0], [-1e-20, 0], [0, 0], [0, 0]]).view(1, 1, 5, 2)
    results = route(both_passes, input, offset, torch.ones(1, 1, 5, 1), 1, 1, (0, 1), upstream=torch.ones_like)
    assert results[2][0, 0, :, 0].tolist() == [1, 2, 2, -8, 0]


def test_offset_that_is_not_finite_spoils_only_its_position_and_group(route):
    input, offset, weight, *window = sampled_layer((1, 2, 2, 6), 2).values()
    offset[0, 0, 1, 3], offset[0, 1, 0, 20] = nan, inf
    out, *gradients = route(both_passes, input, offset, weight, *window)
    assert out.isnan().nonzero()[:, 1:].tolist() == [[0, 1, 0], [0, 1, 1], [0, 1, 2], [1, 0, 3], [1, 0, 4], [1, 0, 5]]
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("kernel_size", [1, 2, (3, 2)])
def test_only_a_kernel_with_a_centre_can_lose_it(kernel_size):
    with pytest.raises(ValueError, match="remove_center needs a kernel_size with odd sides"):
        deform_sample(**sampled_layer() | {"kernel_size": kernel_size, "remove_center": True})
