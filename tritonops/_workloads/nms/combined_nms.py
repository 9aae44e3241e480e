"""TensorFlow's combined NMS beside a loop over torchvision's."""

from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._workloads.nms.nms import detections
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def combined_by_class(boxes: Tensor, scores: Tensor, per_class: int, total: int) -> Tensor:
    columns = scores[0].t()
    kept = [column[torchvision.ops.nms(boxes[0, :, 0], column, 0.5)[:per_class]] for column in columns]
    return torch.cat(kept).topk(total).values


def _combined() -> Race:
    def same_scores(ours: Any, best: Tensor) -> None:
        torch.testing.assert_close(ours.nmsed_scores[0], best, rtol=0, atol=0)

    boxes, scores = detections(1917)[0].view(1, -1, 1, 4), inputs.distinct_scores(1917 * 90).view(1, -1, 90)
    return Race(tritonops.combined_non_max_suppression, combined_by_class, (boxes, scores, 100, 100), agree=same_scores)


WORKLOADS = (Workload("combined_non_max_suppression", "SSD MobileNet 300", "1,917 boxes x 90 classes", _combined),)
