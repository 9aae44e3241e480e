"""MMCV's spellings of our operators: its argument orders, defaults and rules."""

import pytest
import torch
import torchvision

import tritonops
from tritonops._cases.deformable.deform_conv import convolution
from tritonops._cases.roi.inputs import feature_map, seeded_rois
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

BOXES = torch.tensor([[0.0, 0, 4, 4], [2, 2, 4, 4]])
OTHERS = torch.tensor([[2.0, 0, 6, 4], [3, 3, 3, 3]])
# For each kind of greedy NMS, a box and one that is far from it.
APART = {
    "nms": [[0.1, 0, 4, 4.3], [9, 9, 12, 12]],
    "nms_rotated": [[0.1, 0, 4, 4.3, 0.7], [19, 19, 2, 2, 0]],
    "nms_quadri": [[0.1, 0, 4, 0.2, 4.3, 4, 0, 3], [9, 9, 12, 9, 12, 12, 9, 12]],
    "nms3d": [[0.1, 0, 0, 4, 4.3, 1, 0.7], [19, 19, 0, 2, 2, 1, 0]],
    "nms3d_normal": [[0.1, 0, 0, 4, 4.3, 1, 0.7], [19, 19, 0, 2, 2, 1, 0]],
}


@pytest.mark.parametrize(
    ("mode", "offset", "expected"),
    [
        ("iou", 0, [[8 / 24, 0], [4 / 16, 0]]),
        ("iof", 0, [[8 / 16, 0], [1, 0]]),
        ("iou", 1, [[15 / 35, 1 / 25], [9 / 25, 1 / 9]]),
        ("iof", 1, [[15 / 25, 1 / 25], [1, 1 / 9]]),
    ],
)
def test_bbox_overlaps(route, mode, offset, expected):
    expected = torch.tensor(expected)
    assert_same(route(mmcv.bbox_overlaps, BOXES, OTHERS, mode, False, offset), expected)
    assert_same(route(mmcv.bbox_overlaps, BOXES, OTHERS, mode, True, offset), expected.diag())


def test_bbox_overlaps_adds_the_offset_after_widening(route):
    box = torch.tensor([[2048, 2048, 2050, 2050]], dtype=torch.float16)
    assert_same(route(mmcv.bbox_overlaps, box, box + 2, offset=1), torch.tensor([[1 / 17]]))


def test_batched_nms_takes_a_function_as_its_type():
    arguments = torch.tensor([[0.0, 0, 4, 2, 1]] * 2), torch.tensor([1.0, 2]), torch.zeros(2)
    assert mmcv.batched_nms(*arguments, {"type": mmcv.nms_rotated, "iou_threshold": 0.5})[1].tolist() == [1]
    with pytest.raises(NotImplementedError, match="nms_match"):
        mmcv.batched_nms(*arguments, {"type": "nms_match", "iou_threshold": 0.5})


def test_no_boxes_may_have_any_shape():
    assert mmcv.nms_rotated(torch.zeros(0), torch.zeros(0), 0.1)[0].shape == (0, 6)
    assert mmcv.bbox_overlaps(torch.zeros(0, 5), BOXES).shape == (0, 2)
    empty = torch.tensor([])
    assert [mmcv.bbox_overlaps(*pair).shape for pair in ((empty, BOXES), (BOXES, empty))] == [(0, 2), (2, 0)]
    with pytest.raises(ValueError, match="bboxes2"):
        mmcv.bbox_overlaps(BOXES, BOXES[:1], aligned=True)


def test_roi_align_is_aligned_and_adaptive_by_default(route):
    features, rois = feature_map(1, 2, 6, 7), seeded_rois(2, 1, 12, 14)
    expected = torchvision.ops.roi_align(features, rois, 2, 0.5, -1, True)
    assert_same(route(mmcv.RoIAlign(2, 0.5), features, rois), expected)
    expected = torchvision.ops.roi_align(features, rois, 2, 0.5, 1, False)
    assert_same(route(mmcv.roi_align, features, rois, 2, 0.5, 1, "avg", False), expected)


def test_modules():
    assert mmcv.RoIAlign(7).output_size == mmcv.RoIAlignRotated(7, 1).output_size == (7, 7)  # extractors index it
    assert repr(mmcv.RoIAlignRotated(7, 0.25, 2)) == (
        "RoIAlignRotated(output_size=(7, 7), spatial_scale=0.25, sampling_ratio=2, aligned=True, clockwise=False)"
    )
    for module in mmcv.RoIAlign, mmcv.RoIAlignRotated:
        assert repr(module(spatial_scale=0.25, out_size=7, sample_num=2.0)) == repr(module(7, 0.25, 2))
        with pytest.raises(TypeError, match="out_size"):
            module(spatial_scale=0.25, out_size=7, output_size=7)
    with pytest.raises(ValueError, match="pool_mode"):
        mmcv.RoIAlign(7, pool_mode="sum")


@pytest.mark.parametrize("weight", [None, torch.tensor([2.0, 3, 5])])
def test_focal_loss_takes_labels_and_averages_over_rows(route, weight):
    logits, labels = feature_map(4, 3), torch.tensor([2, 3, 0, -1])
    positive = torch.tensor([[0.0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    losses = torchvision.ops.sigmoid_focal_loss(logits, positive, alpha=0.4, gamma=1.5)
    losses *= 1 if weight is None else torch.tensor([[5], [1], [2], [1]])
    for reduction, expected in ("none", losses), ("sum", losses.sum()), ("mean", losses.sum() / 4):
        assert_same(route(mmcv.sigmoid_focal_loss, logits, labels, 1.5, 0.4, weight, reduction), expected)


def test_deformable_convolutions(route):
    steps = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    input, offset, weight, bias, *steps, mask = convolution(
        (1, 4, 3, 4), 2, (2, 2), groups=2, offset_groups=4, **steps
    ).values()
    expected = torchvision.ops.deform_conv2d(input, offset, weight, None, *steps)
    assert_same(route(mmcv.deform_conv2d, input, offset, weight, *steps, 2, 4, False, 64), expected)
    expected = torchvision.ops.deform_conv2d(input, offset, weight, bias, *steps, mask)
    assert_same(route(mmcv.modulated_deform_conv2d, input, offset, mask, weight, bias, *steps, 2, 4), expected)
    assert route(mmcv.deform_conv2d, input, offset.half(), weight, *steps, 2, 4).dtype == torch.float16


@pytest.mark.parametrize("label", [-2, 4])
def test_focal_loss_refuses_a_label_that_is_no_class(route, label):
    logits, labels = feature_map(2, 3), torch.tensor([0, label])
    if route.device != "cpu":
        pytest.skip("a failed assertion ends the GPU's context")
    with pytest.raises(ValueError, match="target must hold classes"):
        route(mmcv.sigmoid_focal_loss, logits, labels)


def with_slope(function):
    def call(place, *others):
        place = place.clone().requires_grad_()
        result = function(place, *others)
        return result.item(), torch.autograd.grad(result, place)[0].flatten().tolist()

    return call


# A sample at (y, x) of the map [[3]]: MMCV's value and slopes, and torchvision's where it is finite.
SAMPLES = [
    ((-1, 0), (0, [0, 0]), (0, [3, 0])),
    ((-0.5, -1), (0, [0, 0]), (0, [0, 1.5])),
    ((-0.75, 0), (0.75, [3, -0.75]), (0.75, [3, -0.75])),
    ((0, 0), (3, [-3, -3]), (3, [-3, -3])),
    ((torch.inf, 0), (0, [0, 0]), None),
    ((0, torch.nan), (0, [0, 0]), None),
]


@pytest.mark.parametrize(("place", "by_mmcv", "by_torchvision"), SAMPLES, ids=str)
def test_each_convolution_keeps_its_librarys_rule_at_the_rim(route, place, by_mmcv, by_torchvision):
    tensors = torch.tensor(place).float().view(1, 2, 1, 1), torch.full((1, 1, 1, 1), 3.0), torch.ones(1, 1, 1, 1)
    for function, expected in (
        (lambda offset, image, one: mmcv.deform_conv2d(image, offset, one), by_mmcv),
        (lambda offset, image, one: mmcv.modulated_deform_conv2d(image, offset, one, one), by_mmcv),
        (lambda offset, image, one: tritonops.deform_conv2d(image, offset, one), by_torchvision),
    ):
        assert expected is None or route(with_slope(function), *tensors) == expected


@pytest.mark.parametrize(("place", "by_mmcv", "by_grid_sample"), SAMPLES, ids=str)
def test_each_attention_keeps_its_librarys_rule_at_the_rim(route, place, by_mmcv, by_grid_sample):
    def attending(function, *step):
        def call(place, value, shapes, starts, weights):
            return function(value, shapes, starts, (place.flip(0) + 0.5).view(1, 1, 1, 1, 1, 2), weights, *step)

        levels, value = (torch.tensor([[1, 1]]), torch.tensor([0])), torch.full((1, 1, 1, 1), 3.0)
        return route(with_slope(call), torch.tensor(place).float(), value, *levels, torch.ones(1, 1, 1, 1, 1))

    assert attending(mmcv.MultiScaleDeformableAttnFunction.apply, 64) == by_mmcv
    assert by_grid_sample is None or attending(tritonops.ms_deform_attn) == by_grid_sample


def test_batched_nms_needs_no_categories_where_it_ignores_them(route):
    scores, settings = torch.tensor([1.0, 2]), {"iou_threshold": 0.2}
    assert route(mmcv.batched_nms, BOXES, scores, None, settings, class_agnostic=True)[1].tolist() == [1]
    assert route(mmcv.batched_nms, BOXES, scores, None, settings | {"class_agnostic": True})[1].tolist() == [1]
    assert mmcv.batched_nms(BOXES, scores, None, None)[1].tolist() == [1, 0]
    with pytest.raises(TypeError, match="idxs"):
        mmcv.batched_nms(BOXES, scores, None, settings)


def test_boxes_in_space_may_carry_a_velocity(route):
    first, second = torch.tensor([[[[0.0, 0, 0, 4, 2, 2, 0, 5, 6]]], [[[1, 0, 0, 4, 2, 2, 0, 7, 8]]]])
    assert_same(route(mmcv.diff_iou_rotated_3d, first, second), torch.tensor([[0.6]]))


def twins_and_another(kind):
    return torch.tensor(APART[kind])[[0, 0, 1]]


@pytest.mark.parametrize("kind", APART)
@pytest.mark.parametrize(("threshold", "expected"), [(1.1, [1, 2, 0]), (float("inf"), [1, 2, 0]), (-0.1, [1])])
def test_greedy_nms_takes_any_threshold(route, kind, threshold, expected):
    kept = route(getattr(mmcv, kind), twins_and_another(kind), torch.tensor([0.1, 0.9, 0.5]), threshold)
    assert (kept if "3d" in kind else kept[1]).tolist() == expected


@pytest.mark.parametrize(("threshold", "groups"), [(1, [[1, 0], [2]]), (1.1, [[1], [2], [0]]), (-0.1, [[1, 2, 0]])])
def test_nms_that_acts_at_the_threshold_takes_any(route, threshold, groups):
    boxes, scores = twins_and_another("nms"), torch.tensor([0.1, 0.9, 0.5])
    matched = route(mmcv.nms_match, torch.cat([boxes, scores[:, None]], 1), threshold)
    assert [group.tolist() for group in matched] == groups
    options = {"type": "soft_nms", "method": "naive", "iou_threshold": threshold}
    assert route(mmcv.batched_nms, boxes, scores, torch.zeros(3), options)[1].tolist() == [group[0] for group in groups]


@pytest.mark.parametrize("kind", ["nms", "nms_rotated", "nms_quadri"])
def test_greedy_nms_takes_integer_scores(route, kind):
    dets, kept = route(getattr(mmcv, kind), twins_and_another(kind), torch.tensor([1, 9, 5]), 0.5)
    assert (kept.tolist(), dets[:, -1].tolist()) == ([1, 2], [9, 5])


def test_integer_scores_are_sorted_exactly_and_never_decayed():
    scores = torch.tensor([2**24, 2**24 + 1])
    assert mmcv.batched_nms(BOXES, scores, torch.zeros(2), None)[1].tolist() == [1, 0]
    with pytest.raises(TypeError, match="scores must have one of the types"):
        mmcv.soft_nms(BOXES, scores)
