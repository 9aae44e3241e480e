"""YOLO's detections beside a loop over the images, and beside Ultralytics' own."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._cases.inputs import distinct_scores
from tritonops._cases.nms.yolo import oriented_head
from tritonops._workloads.nms.nms import detections
from tritonops._workloads.peers import Library, torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import ultralytics


def yolo_by_image(prediction: Tensor) -> list[Tensor]:
    results = []
    for image in prediction.mT:
        score, label = image[:, 4:].max(1, keepdim=True)
        rows = torch.cat([torchvision.ops.box_convert(image[:, :4], "cxcywh", "xyxy"), score, label], 1)
        rows = rows[score[:, 0] > 0.25]
        results.append(rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)[:300]])
    return results


def _yolo() -> Race:
    boxes = tritonops.box_convert(detections(8400)[0], "xyxy", "cxcywh").t().expand(16, 4, -1)
    # About 300 anchors of an image pass, with distinct scores.
    scores = (2 * torch.randn(16, 80, 8400, generator=inputs.generator()) - 7.75).sigmoid()
    return Race(ultralytics.non_max_suppression, yolo_by_image, (torch.cat([boxes, scores], 1),))


def _rotated_detections() -> Race:
    prediction = oriented_head(4, 21_504, 15)["prediction"]
    prediction[:, 4:19, 1000:] = 0
    prediction[:, 4:19, :1000] = distinct_scores(15_000).view(15, 1000)  # the peer orders ties arbitrarily
    ours, theirs = (
        partial(function, iou_thres=0.7, nc=15, rotated=True, max_time_img=60)
        for function in (ultralytics.non_max_suppression, Library("ultralytics.utils.nms").non_max_suppression)
    )
    return Race(ours, theirs, (prediction,))


WORKLOADS = (
    Workload("compat.ultralytics.non_max_suppression", "YOLOv8", "16 x 84 x 8,400", _yolo),
    Workload(
        "compat.ultralytics.non_max_suppression",
        "YOLOv8 OBB",
        "4 x 20 x 21,504, rotated",
        _rotated_detections,
        peer="Ultralytics",
    ),
)
