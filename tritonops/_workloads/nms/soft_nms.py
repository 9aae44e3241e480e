"""Soft-NMS beside a loop in torch."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._workloads.nms.nms import detections
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def soft_nms_in_torch(boxes: Tensor, scores: Tensor, selections: int, sigma: float) -> Tensor:
    scores, selected = scores.clone(), []
    for _ in range(selections):
        best = scores.argmax(0, keepdim=True)
        selected.append(scores[best])
        scores *= torch.exp(-(torchvision.ops.box_iou(boxes[best], boxes)[0] ** 2) / sigma)
        scores[best] = 0
    return torch.cat(selected)


def _tensorflow_soft_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, selections: int, sigma: float) -> Tensor:
        return tritonops.non_max_suppression_with_scores(boxes, scores, selections, soft_nms_sigma=sigma / 2)[1]

    return Race(ours, soft_nms_in_torch, (*detections(5000), 100, 0.5))


def _mmcv_soft_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, _selections: int, sigma: float) -> Tensor:
        return mmcv.soft_nms(boxes, scores, sigma=sigma, min_score=0, method="gaussian")[0][:, 4]

    return Race(ours, soft_nms_in_torch, (*detections(1000), 1000, 0.5))


_Soft = partial(Workload, peer="torch loop")


WORKLOADS = (
    _Soft("non_max_suppression_with_scores", "EfficientDet-D0", "soft, 5,000 boxes to 100", _tensorflow_soft_nms),
    _Soft("soft_nms", "Faster R-CNN R50-FPN", "1,000 boxes", _mmcv_soft_nms),
)
