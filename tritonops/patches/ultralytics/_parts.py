"""What is replaced in Ultralytics. The fingerprints are those of 8.4.190."""

from functools import partial
from typing import Any

import torch

from tritonops.ops.yolo import non_max_suppression
from tritonops.patches._engine import Library, Part, twice_differentiable
from tritonops.patches._upload import may_upload
from tritonops.patches.ultralytics import (
    _anchors,
    _assigner,
    _box_loss,
    _detection,
    _keypoints,
    _masks,
    _rt_detr,
    _workers,
)

_TAL, _LOSS, _DETR = "utils.tal", "utils.loss", "models.utils.loss"


def _within(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())


def _assigner_part(kind: str, numbers: int, functions: str, known: str) -> Part:
    steps = (
        "_forward get_pos_mask get_box_metrics pair_overlaps iou_calculation select_topk_candidates get_targets "
        "select_candidates_in_gts select_highest_overlaps"
    )
    covers = (*_within(f"{_TAL}.{kind}", steps), *_within(_TAL, functions))
    applies = partial(_assigner.applies, numbers)
    return Part(f"{_TAL}.{kind}.forward", _assigner.forward, {known}, covers=covers, applies=applies)


def _box_loss_part(kind: str, numbers: int, functions: str, known: str) -> Part:
    return Part(
        f"{_LOSS}.{kind}.forward", _box_loss.forward, {known}, covers=_within(_LOSS, f"DFLoss.__call__ {functions}"),
        applies=partial(_box_loss.applies, numbers), takes_original=True,
    )  # fmt: skip


def _needs_no_gradient(prediction: Any, *_args: Any, **_kwargs: Any) -> bool:
    """Ultralytics' detections have one, which saliency maps use."""
    output = prediction[0] if isinstance(prediction, list | tuple) else prediction
    return not (torch.is_grad_enabled() and output.requires_grad)


PARTS = (
    # A subclass comes before its base, so that the `forward` it falls back on is Ultralytics' own.
    _assigner_part("RotatedTaskAlignedAssigner", 5, "probiou xywhr2xyxyxyxy", "b1cf44849648"),
    _assigner_part("TaskAlignedAssigner", 4, "bbox_iou xyxy2xywh xywh2xyxy", "3427766ce023"),
    Part(f"{_TAL}.make_anchors", _anchors.make_anchors, {"2d0e03bcfaf0"}, applies=_anchors.applies),
    _box_loss_part("RotatedBboxLoss", 5, "probiou rbox2dist", "872791317a8d"),
    _box_loss_part("BboxLoss", 4, "bbox_iou bbox2dist", "86ca461a4756"),
    Part(
        f"{_LOSS}.v8DetectionLoss.get_assigned_targets_and_loss",
        _detection.upright,
        {"75a731054e38"},
        covers=(f"{_LOSS}.v8DetectionLoss.preprocess",),
    ),
    Part(
        f"{_LOSS}.v8OBBLoss.loss",
        _detection.oriented,
        {"88abafb345d5"},
        covers=_within(f"{_LOSS}.v8OBBLoss", "preprocess calculate_angle_loss"),
        applies=_detection.has_stock_box_loss,
    ),
    Part(
        f"{_LOSS}.v8SegmentationLoss.calculate_segmentation_loss",
        _masks.loss,
        {"c10c685ea80d"},
        covers=_within(_LOSS, "v8SegmentationLoss.single_mask_loss crop_mask xyxy2xywh"),
    ),
    Part(f"{_LOSS}.v8PoseLoss._batch_keypoints", _keypoints.padded, {"06413a2a0048"}),
    Part(f"{_LOSS}.v8PoseLoss.calculate_keypoints_loss", partial(_keypoints.losses, False), {"014594c125d9"}),
    Part(f"{_LOSS}.PoseLoss26.calculate_keypoints_loss", partial(_keypoints.losses, True), {"b81a7c46d7d8"}),
    Part(f"{_LOSS}.PoseLoss26.calculate_rle_loss", _keypoints.likelihood, {"6ed05ee40541"}),
    Part(
        "utils.nms.non_max_suppression",
        non_max_suppression,
        {"435f6aa0e9d7"},
        covers=_within("utils.nms", "TorchNMS.nms TorchNMS.fast_nms batch_probiou xywh2xyxy"),
        applies=_needs_no_gradient,
    ),
    Part(
        f"{_DETR}.DETRLoss.forward",
        _rt_detr.forward,
        {"9f232295fb82"},
        covers=(
            *_within(f"{_DETR}.DETRLoss", "_get_loss _get_loss_aux _get_index"),
            *_within("models.utils.ops", "HungarianMatcher.forward bbox_iou linear_sum_assignment"),
        ),
        applies=_rt_detr.applies,
    ),
    Part(
        "nn.modules.utils.multi_scale_deformable_attn_pytorch",
        twice_differentiable(_rt_detr.attention),
        {"24b4a6afe671"},
        applies=may_upload,
        takes_original=True,
    ),
    Part("utils.dist.generate_ddp_file", _workers.write_script, {"8c786255029a"}, takes_original=True, retries=False),
)
UNSUPPORTED = {
    f"{_TAL}.SegTaskAlignedAssigner": "it also measures masks, which task_aligned_assign doesn't",
    f"{_TAL}.PoseTaskAlignedAssigner": "it measures keypoints, which task_aligned_assign doesn't",
}
LIBRARY = Library("ultralytics", PARTS, importers=("ultralytics",), unsupported=UNSUPPORTED)
