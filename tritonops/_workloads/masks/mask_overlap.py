"""IoU and NMS of masks beside what libraries write in torch, which is a product of float matrices."""

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import distinct_scores
from tritonops._workloads.masks.packed_masks import dense_masks
from tritonops._workloads.workload import Race, Workload


def _iou_in_torch(masks1: Tensor, masks2: Tensor) -> Tensor:
    first, second = masks1.flatten(1).float(), masks2.flatten(1).float()
    shared = first @ second.T
    return shared / (first.sum(1)[:, None] + second.sum(1) - shared).clamp(min=1)


def _nms_in_torch(masks: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    too_much, kept = (_iou_in_torch(masks, masks) > iou_threshold).cpu().numpy(), list[int]()
    for mask in scores.argsort(descending=True).tolist():
        if not too_much[mask, kept].any():
            kept.append(mask)
    return torch.tensor(kept, device=masks.device)


def _iou() -> Race:
    masks = dense_masks(100)
    return Race(tritonops.mask_iou, _iou_in_torch, (masks, masks[:20].roll(5, 2)))


def _nms() -> Race:
    return Race(tritonops.mask_nms, _nms_in_torch, (dense_masks(100), distinct_scores(100), 0.5))


WORKLOADS = (
    Workload("mask_iou", "Mask2Former", "100 masks x 20 objects of 800 x 1,344", _iou, peer="torch"),
    Workload("mask_nms", "Mask2Former", "100 masks of 800 x 1,344", _nms, peer="torch"),
)
