"""MMDetection's RoI extractor, assigners and focal loss. The parameters keep its names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models.losses import focal_loss
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torch.nn.functional import pad

from tritonops._core.checks import check_values
from tritonops._core.torch_private import has_hooks
from tritonops.ops.linear_assignment import linear_sum_assignment
from tritonops.ops.matching import max_iou_assign
from tritonops.ops.multiscale import MAX_LEVELS, multiscale_roi_align
from tritonops.patches._engine import is_stock
from tritonops.patches.mmcv._habits import caller
from tritonops.patches.mmcv._inverted import are_refused
from tritonops.patches.mmcv._tracing import is_tracing


def extract(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: None = None) -> Tensor:
    first, scales = self.roi_layers[0], [layer.spatial_scale for layer in self.roi_layers][: len(feats)]
    return multiscale_roi_align(
        feats, rois, first.output_size, scales, first.sampling_ratio, first.aligned,
        canonical_scale=self.finest_scale, canonical_level=round(-math.log2(scales[0])),
    )  # fmt: skip


def is_pyramid(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> bool:
    layers = list(self.roi_layers)[: len(feats)]
    if roi_scale_factor is not None or is_tracing() or not 2 <= len(feats) == len(layers) <= MAX_LEVELS:
        return False
    if not all(map(_is_plain_average, layers)) or not _has_usual_shapes(feats, rois, self.out_channels):
        return False
    settings = [(at.output_size, at.sampling_ratio, at.aligned, at.spatial_scale * 2**k) for k, at in enumerate(layers)]
    return all(setting == settings[0] for setting in settings) and not are_refused(rois)


def _has_usual_shapes(feats: Sequence[Tensor], rois: Tensor, channels: int) -> bool:
    """The original also spreads one channel over all, and takes maps of different batches."""
    if not isinstance(feats, list | tuple) or rois.shape[1:] != (5,):
        return False
    wanted = feats[0].shape[0], channels
    return all(level.shape[:-2] == wanted for level in feats) and rois.device == feats[0].device


def _is_plain_average(layer: Any) -> bool:
    hooked = has_hooks(layer)
    return is_stock(layer, RoIAlign, "forward") and layer.pool_mode == "avg" and not hooked


def assign_by_iou(self: Any, pred_instances: Any, gt_instances: Any, *_args: Any, **_kwargs: Any) -> Any:
    truths, priors = get_box_tensor(gt_instances.bboxes), get_box_tensor(pred_instances.priors)
    thresholds = self.pos_iou_thr, self.neg_iou_thr, self.min_pos_iou
    gt_inds, overlaps = max_iou_assign(truths, priors, *thresholds, bool(self.match_low_quality))
    return _result(gt_inds, overlaps, gt_instances.labels)


def needs_no_matrix(
    self: Any, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any = None, **_: Any
) -> bool:
    ignores = self.ignore_iof_thr > 0 and gt_instances_ignore is not None and gt_instances_ignore.bboxes.numel() > 0
    boxes = get_box_tensor(gt_instances.bboxes), get_box_tensor(pred_instances.priors)
    return (
        is_stock(self.iou_calculator, BboxOverlaps2D, "__call__")
        and self.iou_calculator.dtype != "fp16"
        and isinstance(self.neg_iou_thr, float | tuple)
        and (self.gt_max_assign_all or not self.match_low_quality)
        and self.perm_repeat_gt_cfg is None
        and not ignores
        and all(tensor.shape[1:] == (4,) and not tensor.requires_grad for tensor in boxes)
    )


def assign_by_matrix(self: Any, overlaps: Tensor, gt_labels: Tensor) -> Any:
    """For any other measure of overlap, such as MMRotate's. The original waits for the device twice a ground truth."""
    best, match = overlaps.max(0)
    floor, ceiling = self.neg_iou_thr if isinstance(self.neg_iou_thr, tuple) else (0, self.neg_iou_thr)
    gt_inds = torch.where(best >= self.pos_iou_thr, match + 1, ((best >= floor) & (best < ceiling)).long() - 1)
    if self.match_low_quality:
        peaks, places = overlaps.detach().max(1)
        numbers = torch.arange(1, len(peaks) + 1, dtype=torch.int32, device=peaks.device) * (peaks >= self.min_pos_iou)
        if self.gt_max_assign_all:
            claimants = torch.where(overlaps == peaks[:, None], numbers[:, None], 0).amax(0)
        else:
            claimants = numbers.new_zeros(len(best)).scatter_reduce_(0, places, numbers, "amax")
        gt_inds = torch.where(claimants > 0, claimants, gt_inds)
    return _result(gt_inds, best, gt_labels, len(overlaps))


def has_overlaps(self: Any, overlaps: Tensor, gt_labels: Tensor) -> bool:
    return overlaps.numel() > 0 and isinstance(self.neg_iou_thr, float | tuple)


def assign_by_cost(self: Any, pred_instances: Any, gt_instances: Any, img_meta: Any = None, **_: Any) -> Any:
    terms = [
        term(pred_instances=pred_instances, gt_instances=gt_instances, img_meta=img_meta) for term in self.match_costs
    ]
    costs = torch.stack(terms).sum(0).detach()
    queries, truths = linear_sum_assignment(costs)
    solved = (costs.min() > -math.inf) & (queries.min() >= 0)  # SciPy's conditions
    check_values(solved, ValueError, "the matching costs must hold no NaN or -inf, and allow a matching of finite cost")
    # Until that assertion is met, a pair (-1, -1) lands in a spare first place.
    gt_inds = queries.new_zeros(len(pred_instances) + 1).scatter_(0, queries + 1, truths + 1)[1:]
    return _result(gt_inds.to(gt_instances.labels.device), None, gt_instances.labels)


def has_pairs(self: Any, pred_instances: Any, gt_instances: Any, *_args: Any, **_kwargs: Any) -> bool:
    return len(pred_instances) > 0 and len(gt_instances) > 0


def _result(gt_inds: Tensor, overlaps: Tensor | None, gt_labels: Tensor, truths: int | None = None) -> Any:
    labels = pad(gt_labels.long(), (2, 0), value=-1)[gt_inds + 1]
    return AssignResult(len(gt_labels) if truths is None else truths, gt_inds, overlaps, labels)


def focal(
    self: Any, pred: Tensor, target: Tensor, weight: Any = None, avg_factor: Any = None, reduction_override: Any = None
) -> Tensor:
    if not caller.is_known:  # off CUDA the original refuses -1, which only MMDetection3D's indoor heads rely on
        check_values(target >= 0, ValueError, "target must hold classes of pred, or for background their number")
    reduction = reduction_override or self.reduction
    loss = focal_loss.sigmoid_focal_loss(pred, target, weight, self.gamma, self.alpha, reduction, avg_factor)
    return self.loss_weight * loss


def has_labels_off_cuda(
    self: Any, pred: Tensor, target: Tensor, weight: Any = None, avg_factor: Any = None, reduction_override: Any = None
) -> bool:
    """On CUDA the original calls MMCV's operator itself."""
    plain = self.use_sigmoid and not self.activated and reduction_override in (None, "none", "mean", "sum")
    return plain and not pred.is_cuda and (pred.dim(), target.dim()) == (2, 1)
