"""The losses of keypoints. Each finds its rows once, where Ultralytics indexes several tensors by a mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritonops.patches.ultralytics._targets import by_image

MAX_ERROR = 100  # in predicted deviations


def padded(self: Any, batch: Mapping[str, Any], batch_size: int, imgsz: Tensor) -> Tensor:
    """`[B, G, K, 3]` as `(x, y, visibility)` in pixels."""
    points = batch["keypoints"].to(self.device).float()
    visibility = points[..., 2:] if points.shape[-1] > 2 else torch.ones_like(points[..., :1])
    points = torch.cat([points[..., :2] * imgsz.flip(0), visibility], -1)
    owners = batch["batch_idx"].flatten().to(self.device)
    return by_image(points.flatten(1), owners, batch_size)[0].unflatten(2, points.shape[1:])


def losses(
    with_flow: bool, self: Any, masks: Tensor, target_gt_idx: Tensor, keypoints: Tensor, stride_tensor: Tensor,
    target_bboxes: Tensor, pred_kpts: Tensor,
) -> tuple[Tensor | int, ...]:  # fmt: skip
    """Position, visibility and, `with_flow`, likelihood. Predicted are x, y, maybe a logit, maybe 2 deviations."""
    images, anchors = masks.nonzero().unbind(1)
    if not len(images):
        return (0, 0, 0) if with_flow else (0, 0)
    strides = stride_tensor.reshape(-1, 1)[anchors]
    predicted, boxes = pred_kpts[images, anchors], target_bboxes[images, anchors] / strides
    wanted = keypoints[images, target_gt_idx[images, anchors]] / pad(strides.expand(-1, 2), (0, 1), value=1)[:, None]
    visible, channels = wanted[..., 2] != 0, predicted.shape[-1]

    position = self.keypoint_loss(predicted, wanted, visible, (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True))
    has_logit = channels == 3 or (with_flow and channels == 5)
    visibility = self.bce_pose(predicted[..., 2], visible.float()) if has_logit else 0
    if not with_flow:
        return position, visibility
    has_deviations = self.rle_loss is not None and channels in (4, 5)
    return (
        position,
        visibility,
        self.calculate_rle_loss(predicted, wanted, visible).clamp(min=0) if has_deviations else 0,
    )


def likelihood(self: Any, pred_kpt: Tensor, gt_kpt: Tensor, kpt_mask: Tensor) -> Tensor:
    """The flow model's loss, over the visible keypoints whose error is finite."""
    deviations = pred_kpt[..., -2:].float().sigmoid().clamp(min=torch.finfo(pred_kpt.dtype).tiny)
    offsets = pred_kpt[..., :2] - gt_kpt[..., :2]
    finite = (offsets.detach() / (deviations.detach() + 1e-9)).isfinite().all(-1)
    chosen = (kpt_mask & finite).nonzero().unbind(1)
    if not len(chosen[0]):
        return self._rle_zero(pred_kpt)
    deviations = deviations[chosen]
    errors = (offsets[chosen] / (deviations + 1e-9)).clamp(-MAX_ERROR, MAX_ERROR)
    return self.rle_loss(deviations, self.flow_model.log_prob(errors), errors, self.target_weights[chosen[1]])
