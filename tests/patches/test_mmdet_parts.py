"""Each fused route of `patch_mmcv` against MMDetection's own code, and where it steps aside."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonops
from tests.support import mm_models
from tests.support.routes import operators_run
from tritonops._cases.inputs import generator, grid_boxes
from tritonops._cases.roi.inputs import feature_map
from tritonops.diagnostics.agreement import assert_same

pytestmark = mm_models.installed


@pytest.fixture(scope="module")
def patch():
    with tritonops.patch_mmcv() as patch:
        yield patch


def both(patch, function):
    """Its result with the fused routes, which must be that without, and the operators that they ran."""
    with operators_run() as ran:
        result = function()
    with mm_models.unfused(patch):
        assert_same(result, function())
    return result, set(ran)


def instances(**fields):
    from mmengine.structures import InstanceData

    return InstanceData(**fields)


def assignment(assigner, *args):
    result = assigner.assign(*args)
    overlaps = [] if result.max_overlaps is None else [result.max_overlaps]
    return torch.tensor(result.num_gts), result.gt_inds, result.labels, *overlaps


def by_iou(patch, truths, anchors, seed, ignored=None, **options):
    from mmdet.models.task_modules import MaxIoUAssigner
    from mmdet.structures.bbox import HorizontalBoxes

    calculator = {"type": "mmdet.BboxOverlaps2D"}
    assigner = MaxIoUAssigner(**{"pos_iou_thr": 0.5, "neg_iou_thr": 0.25, "iou_calculator": calculator} | options)
    boxes = grid_boxes(truths, seed)
    gt = instances(bboxes=HorizontalBoxes(boxes) if seed % 2 else boxes, labels=torch.arange(truths) + 7)
    return both(patch, lambda: assignment(assigner, instances(priors=grid_boxes(anchors, seed + 1)), gt, ignored))[1]


@settings(max_examples=40)
@given(st.integers(0, 12), st.integers(0, 60), st.integers(0, 99), st.sampled_from([0.0, 0.1, 0.25]), st.booleans())
def test_max_iou_assigner(patch, truths, anchors, seed, least, low_quality):
    ran = by_iou(patch, truths, anchors, seed, min_pos_iou=least, match_low_quality=low_quality)
    assert ran == {"max_iou_assign"}


@given(st.integers(0, 12), st.integers(0, 60), st.integers(0, 99))
def test_max_iou_assigner_with_a_range_for_background(patch, truths, anchors, seed):
    assert by_iou(patch, truths, anchors, seed, neg_iou_thr=(0.125, 0.3)) == {"max_iou_assign"}


@pytest.mark.parametrize(
    "options",
    [
        {"gt_max_assign_all": False},
        {"neg_iou_thr": (0.1, 0.3), "gt_max_assign_all": False},
        {"neg_iou_thr": 1},
        {"ignore_iof_thr": 0.5},
    ],
    ids=str,
)
@settings(max_examples=15)
@given(st.integers(0, 12), st.integers(1, 60), st.integers(0, 99), st.sampled_from([0.0, 0.2]))
def test_max_iou_assigner_where_it_needs_the_matrix(patch, options, truths, anchors, seed, least):
    assert not by_iou(patch, truths, anchors, seed, instances(bboxes=grid_boxes(2, 5)), min_pos_iou=least, **options)


@pytest.mark.parametrize(("queries", "truths"), [(9, 4), (3, 5), (4, 0)])
def test_hungarian_assigner(patch, queries, truths):
    from mmdet.models.task_modules import HungarianAssigner

    assigner = HungarianAssigner([{"type": "mmdet.FocalLossCost"}, {"type": "mmdet.IoUCost"}])
    scores = torch.randn(queries, 6, generator=generator())
    sets = (
        instances(scores=scores, bboxes=grid_boxes(queries)),
        instances(labels=torch.arange(truths), bboxes=grid_boxes(truths, 1)),
    )
    assert both(patch, lambda: assignment(assigner, *sets))[1] == ({"linear_sum_assignment"} if truths else set())


@pytest.mark.parametrize("column", [[1, math.nan], [1, -math.inf], [math.inf, math.inf], [math.inf, 1]], ids=str)
def test_hungarian_assigner_refuses_the_costs_that_scipy_does(patch, column):
    from mmdet.models.task_modules import HungarianAssigner

    assigner = HungarianAssigner([{"type": "mmdet.IoUCost"}])
    assigner.match_costs = [lambda **_: torch.tensor([column, [0, 0.0]]).T]
    sets = instances(scores=torch.ones(2, 1)), instances(labels=torch.arange(2))
    if column == [math.inf, 1]:
        assert both(patch, lambda: assignment(assigner, *sets))[0][1].tolist() == [2, 1]
        return
    with pytest.raises(ValueError, match="the matching costs"):
        assigner.assign(*sets)
    with mm_models.unfused(patch), pytest.raises(ValueError, match="matrix"):
        assigner.assign(*sets)


def extractor(strides=(4, 8, 16), finest_scale=8, **layer):
    from mmdet.models.roi_heads import SingleRoIExtractor

    return SingleRoIExtractor({"type": "RoIAlign", "output_size": 2} | layer, 2, list(strides), finest_scale)


def extraction(module, **options):
    levels = [feature_map(2, 2, 64 // stride, 64 // stride).requires_grad_() for stride in module.featmap_strides]
    sides = torch.tensor([0, 3, 15.9, 16, 31.9, 32, 60])  # each side of each change of level
    rois = torch.stack([torch.arange(7) % 2, *[torch.ones(7)] * 2, *[1 + sides] * 2], 1)
    pooled = module(levels, rois, **options)
    return pooled, torch.autograd.grad(pooled.square().sum(), levels)


@pytest.mark.parametrize("options", [{}, {"aligned": False, "sampling_ratio": 2}, {"strides": (8, 16)}], ids=str)
def test_roi_extractor(patch, options):
    assert "pyramid_roi_align" in both(patch, lambda: extraction(extractor(**options)))[1]


def test_roi_extractor_steps_aside(patch):
    hooked = extractor()
    hooked.roi_layers[1].register_forward_hook(lambda module, inputs, output: output * 2)
    for function in (
        lambda: extraction(hooked),
        lambda: extraction(extractor(strides=(4, 16))),
        lambda: extraction(extractor(pool_mode="max")),
        lambda: extraction(extractor(), roi_scale_factor=1.3),
    ):
        assert "pyramid_roi_align" not in both(patch, function)[1]


def test_roi_extractor_spreads_one_channel_over_its_out_channels(patch):
    levels, rois = [feature_map(1, 1, 8, 8), feature_map(1, 1, 4, 4)], torch.tensor([[0, 1.0, 1, 9, 9]])
    assert both(patch, lambda: extractor(strides=(4, 8))(levels, rois))[0].shape == (1, 2, 2, 2)


def test_roi_extractor_refuses_an_inverted_roi_on_a_cpu(patch):
    with pytest.raises(ValueError, match="rois must have no negative width"):
        extractor(strides=(4, 8))([feature_map(1, 2, 8, 8)] * 2, torch.tensor([[0, 9.0, 9, 1, 1]]))


def test_roi_extractor_is_exported(patch):
    levels = [torch.ones(1, 2, 40, 40), torch.full((1, 2, 20, 20), 2.0)]
    rois = torch.tensor([[0, 0.0, 0, 142, 142], [0, 0, 0, 32, 32]])
    program = torch.export.export(extractor(strides=(4, 8), finest_scale=56), (levels, rois)).module()
    assert_same(program(levels, rois).mean((1, 2, 3)), torch.tensor([2.0, 1]))
    assert_same(program(levels, rois.flip(0)).mean((1, 2, 3)), torch.tensor([1.0, 2]))


def test_a_carafe_mask_head_takes_no_rois(patch):
    from mmdet.models.roi_heads import FCNMaskHead

    upsampling = {"type": "carafe", "scale_factor": 2, "compressed_channels": 2}
    loss = {"type": "mmdet.CrossEntropyLoss", "use_mask": True}
    head = FCNMaskHead(1, 14, 4, 3, 4, num_classes=3, upsample_cfg=upsampling, loss_mask=loss)
    masks = head(torch.zeros(0, 4, 14, 14))
    assert masks.shape == (0, 3, 28, 28)
    assert not any(gradient.any() for gradient in torch.autograd.grad(masks.sum(), list(head.parameters())))


@pytest.mark.filterwarnings("error:.*copy of DyHead")
def test_only_dyhead_and_its_like_have_a_finer_levels_offsets_read_as_mmcv_reads_them(patch):
    from mmdet.models.dense_heads.atss_vlfusion_head import Conv3x3Norm
    from mmdet.models.necks.dyhead import DyDCNv2

    images, predicted = feature_map(2, 2, 3, 4), feature_map(2, 27, 5, 7).requires_grad_()
    read = [part.as_strided((2, part.shape[1], 3, 4), (27 * 35, 12, 4, 1)) for part in predicted.split(18, 1)]
    offset, mask = predicted.split(18, 1)
    for layer in DyDCNv2(2, 3, norm_cfg=None), Conv3x3Norm(2, 3, 1, use_dcn=True):
        results = layer(images, offset=offset, mask=mask), layer.conv(images, *read)
        torch.testing.assert_close(*[(result, torch.autograd.grad(result.sum(), predicted)) for result in results])
        with pytest.raises(ValueError, match="offset must have shape"):
            layer(images, offset=offset[..., :2, :2], mask=mask[..., :2, :2])
        with pytest.warns(UserWarning, match="copy of DyHead"):
            torch.testing.assert_close(layer.conv(images, offset, mask), results[0])
        with pytest.raises(ValueError, match="offset must have shape"):
            layer.conv(images, offset[..., :4, :5], mask[..., :4, :5])


def test_a_forgotten_stride_is_not_taken_for_dyhead(patch):
    from mmcv.ops import ModulatedDeformConv2d

    layer, predicted = ModulatedDeformConv2d(2, 3, 3, stride=2, padding=1), feature_map(1, 27, 6, 8)
    with pytest.raises(ValueError, match="offset must have shape"):
        layer(feature_map(1, 2, 6, 8), *predicted.split(18, 1))


@pytest.mark.parametrize("label", [-1, 7])
def test_focal_loss_refuses_a_label_that_is_no_class(patch, label):
    from mmdet.models.losses import FocalLoss

    with pytest.raises(RuntimeError, match="Class values must be"):  # MMDetection's own error
        FocalLoss()(torch.zeros(2, 2), torch.tensor([0, label]))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_focal_loss(patch, reduction):
    from mmdet.models.losses import FocalLoss

    def function():
        logits = feature_map(6, 3).requires_grad_()
        loss = FocalLoss(loss_weight=2)(logits, torch.arange(6) % 4, torch.arange(6.0), reduction_override=reduction)
        (slope,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
        return loss, slope, torch.autograd.grad(slope.square().sum(), logits)

    assert "focal_loss" in both(patch, function)[1]


def test_mmcv_calls_a_patched_torchvision_as_it_does_the_original(patch):
    from mmcv.ops import RoIAlign

    layer, features = RoIAlign(2, use_torchvision=True), feature_map(1, 2, 8, 8)
    rois = torch.tensor([[0, 2, 2, 2.5, 2.5]])
    expected = layer(features, rois.clone())
    with tritonops.patch_torchvision():
        assert_same(layer(features, rois), expected)
    assert rois[0, 1] == 2
