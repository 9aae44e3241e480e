"""CARAFE and masked convolution, which MMCV has only for GPUs, against definitions in torch."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from tests.support.routes import compiled_only, reference
from tests.support.table import entry_named, run
from tritonops._cases.deformable.carafe import upsampling
from tritonops._cases.deformable.masked_conv import convolution
from tritonops._cases.evaluation import evaluate
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

CARAFE = entry_named("carafe")


def carafe_by_unfolding(features, masks, kernel_size, group_size, scale_factor):
    patches = functional.unfold(features, kernel_size, padding=kernel_size // 2).unflatten(2, features.shape[2:])
    patches = patches.repeat_interleave(scale_factor, 2).repeat_interleave(scale_factor, 3)
    weights = masks.unflatten(1, (group_size, 1, -1))
    return (patches.unflatten(1, (group_size, -1, kernel_size**2)) * weights).sum(3).flatten(1, 2)


def masked_by_product(features, mask, weight, bias, padding):
    return functional.conv2d(features.double(), weight.double(), bias.double(), 1, padding) * (mask > 0)[:, None]


@pytest.mark.parametrize(("shape", "side", "groups", "scale"), [((1, 4, 3, 4), 3, 2, 2), ((1, 2, 1, 4), 5, 1, 1)])
def test_carafe_equals_its_definition(route, shape, side, groups, scale):
    arguments = upsampling(shape, side, groups, scale)
    assert_same(run(route, CARAFE, arguments), evaluate(CARAFE, arguments, carafe_by_unfolding))


def test_carafes_reference_with_several_blocks_of_planes():
    arguments = upsampling((2, 6, 3, 4), 3, 2, 2)
    with mock.patch("tritonops_reference.deformable.carafe.CACHED_VALUES", 100):
        assert_same(reference(mmcv.carafe, **arguments), carafe_by_unfolding(**arguments))


def test_the_carafe_pack_has_mmcvs_parameters_and_order_of_logits():
    pack, features = mmcv.CARAFEPack(4, 2, up_kernel=3, up_group=2, compressed_channels=5), feature_map(1, 4, 3, 4)
    assert {name: value.shape for name, value in pack.state_dict().items()} == {
        "channel_compressor.weight": (5, 4, 1, 1),
        "channel_compressor.bias": (5,),
        "content_encoder.weight": (72, 5, 3, 3),
        "content_encoder.bias": (72,),
    }
    pack.content_encoder.bias.data.view(2, 9, 4)[:, 4] = 100  # group, tap, position: all weight on the centre
    assert_same(pack(features), functional.interpolate(features, scale_factor=2))


def test_the_carafe_pack_shuffles_its_logits_and_trains_on_an_empty_batch():
    """A mask head gets one when no RoI is positive."""
    pack, logits = mmcv.CARAFEPack(4, 2, up_kernel=3, up_group=2), feature_map(1, 72, 3, 4)
    expected = functional.pixel_shuffle(logits, 2).unflatten(1, (2, 9)).softmax(2).flatten(1, 2)
    assert_same(pack.kernel_normalizer(logits), expected)
    pack(torch.ones(0, 4, 3, 4)).sum().backward()
    assert not pack.content_encoder.weight.grad.any()


@pytest.mark.parametrize(
    ("name", "value"), [("scale_factor", 0), ("up_kernel", 4), ("up_group", 3), ("encoder_kernel", 2)]
)
def test_the_carafe_pack_names_a_bad_option(name, value):
    with pytest.raises(ValueError, match=name):
        mmcv.CARAFEPack(**{"channels": 4, "scale_factor": 2, name: value})


def test_masked_conv2d_equals_its_definition(route):
    arguments = convolution((2, 35, 3, 4), 3, (3, 2), (1, 1))
    assert_same(route(mmcv.masked_conv2d, **arguments), masked_by_product(**arguments))


@compiled_only
def test_masked_conv2d_with_room_for_one_part(kernel):
    arguments = convolution((1, 200, 9, 15), 40, (3, 3), (1, 1))
    with mock.patch("tritonops.kernels.deformable.masked_conv.PART_VALUES", 1):
        assert_same(kernel(mmcv.masked_conv2d, **arguments), masked_by_product(**arguments))


def test_masked_conv2d_names_filters_that_are_too_large():
    with pytest.raises(ValueError, match="weight must fit in the padded map of 4 x 5"):
        mmcv.masked_conv2d(torch.ones(1, 1, 2, 3), torch.ones(1, 2, 3), torch.ones(1, 1, 7, 7), None, 1)


def test_the_masked_module_trains_only_without_a_mask():
    layer, features, mask = mmcv.MaskedConv2d(2, 3, 3, padding=1), feature_map(1, 2, 4, 5), feature_map(1, 4, 5) > 0
    assert_same(layer(features, mask), layer(features) * mask)
    layer(features).sum().backward()
    with pytest.raises(NotImplementedError, match="gradient of masked_conv2d"):
        layer(features, mask).sum().backward()
    with pytest.raises(NotImplementedError, match="dilation"):
        mmcv.MaskedConv2d(2, 3, 3, padding=2, dilation=2)(features, mask)


def test_rotated_feature_align_takes_flat_boxes_and_shows_a_faulty_one(route):
    features = torch.arange(4.0).view(1, 1, 2, 2)
    boxes = torch.tensor([[8.0, 0], [0, 4], [99, 0], [torch.nan, 0]])
    result = route(mmcv.rotated_feature_align, features, functional.pad(boxes, (0, 3)))
    assert_same(result, torch.tensor([0 + 2, 1 + 0.5, 2, torch.nan]).view(1, 1, 2, 2))
