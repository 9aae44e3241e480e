"""NMS beside torchvision. 4,819 and 8,819 are Faster R-CNN's proposal counts in inference and in training."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes
from tritonops._cases.inputs import distinct_scores
from tritonops._workloads.boxes.rotated import TILE, their_iou
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload, sweep
from tritonops.compat import mmcv


def detections(count: int, seed: int = 0, per_object: int = 10) -> tuple[Tensor, Tensor]:
    # On quarter pixels, torchvision's class offsets and fused multiply-adds round nothing, so results must be equal.
    boxes = inputs.clustered_boxes(count, seed, per_object=per_object)
    return (boxes * 4).round() / 4, inputs.distinct_scores(count, seed)


def nms_of_each_image(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int) -> list[Tensor]:
    return [torchvision.ops.nms(*image, iou_threshold)[:max_output] for image in zip(boxes, scores, strict=True)]


def same_without_padding(padded: tuple[Tensor, Tensor], lists: list[Tensor]) -> None:
    unpadded = [row[:count].tolist() for row, count in zip(*padded, strict=True)]
    assert unpadded == [kept.tolist() for kept in lists], "the kept boxes differ"


def _nms(count: int, iou_threshold: float = 0.5, per_object: int = 10) -> Race:
    return Race(tritonops.nms, torchvision.ops.nms, (*detections(count, per_object=per_object), iou_threshold))


def _chain() -> Race:
    return Race(tritonops.nms, torchvision.ops.nms, (*inputs.chain(4096), 0.5))


def _batched(count: int, crowded: bool = False) -> Race:
    classes = (inputs.labels(count, 800, 1) - 720).clamp(min=0) if crowded else inputs.labels(count, 80, 1)
    return Race(tritonops.batched_nms, torchvision.ops.batched_nms, (*detections(count), classes, 0.5))


def _padded() -> Race:
    boxes, scores = map(torch.stack, zip(*(detections(4819, seed) for seed in range(16)), strict=True))
    return Race(tritonops.nms_padded, nms_of_each_image, (boxes, scores, 0.7, 300), agree=same_without_padding)


def kept_by_their_matrix(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's IoU matrix on the device, and a scan on the host, which is how MMCV divides the work."""
    order = scores.argsort(descending=True)
    ordered = in_degrees(boxes[order])
    spared = (their_iou(ordered, ordered) <= iou_threshold).numpy(force=True)
    alive = torch.ones(len(order), dtype=torch.bool)
    flags = alive.numpy()
    for rank, row in enumerate(spared):
        if flags[rank]:
            flags[rank + 1 :] &= row[rank + 1 :]
    return order[alive.to(order.device)]


def _rotated() -> Race:
    args = rotated_boxes(2000, size=TILE), distinct_scores(2000), 0.1
    return Race(lambda *args: mmcv.nms_rotated(*args)[1], kept_by_their_matrix, args)


def _mmcv_nms() -> Race:
    return Race(lambda *args: mmcv.nms(*args)[1], torchvision.ops.nms, (*detections(4819), 0.7))


def _mmcv_batched_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        return mmcv.batched_nms(boxes, scores, idxs, {"iou_threshold": iou_threshold})[1]

    return Race(ours, torchvision.ops.batched_nms, (*detections(5000), inputs.labels(5000, 80), 0.5))


WORKLOADS = (
    Workload("nms", "Faster R-CNN R50-FPN", "4,819 proposals", partial(_nms, 4819, 0.7)),
    Workload("nms", "Faster R-CNN R50-FPN", "8,819 proposals", partial(_nms, 8819, 0.7)),
    Workload("nms", "Faster R-CNN R50-FPN", "4,819 proposals, crowded on 5 objects", partial(_nms, 4819, 0.7, 964)),
    # Our checks and the bridge to NumPy alone take as long as torchvision's whole call.
    Workload("nms", "YOLOv8", "200 candidates", partial(_nms, 200, 0.45), cpu_bound=7),
    Workload("nms", None, "5,000 boxes", partial(_nms, 5000)),
    Workload("nms", None, "worst case: a chain of 4,096", _chain),
    *sweep("nms", "boxes", _nms, [100, 300, 1000, 3000, 10_000], [30_000, 100_000]),
    Workload("batched_nms", "RetinaNet R50-FPN", "5,000 boxes in 80 classes", partial(_batched, 5000)),
    Workload(
        "batched_nms", "RetinaNet R50-FPN", "5,000 boxes, crowded: 90% in one class", partial(_batched, 5000, True)
    ),
    Workload("batched_nms", "Faster R-CNN R50-FPN", "200 boxes in 80 classes", partial(_batched, 200)),
    *sweep("batched_nms", "boxes in 80 classes", _batched, [300, 1000, 5000, 20_000], [90_000]),
    Workload("nms_padded", "Faster R-CNN R50-FPN", "16 x 4,819 proposals to 300", _padded),
    Workload("nms_rotated", "Oriented R-CNN", "2,000 boxes", _rotated),
    Workload("compat.mmcv.nms", "Faster R-CNN R50-FPN", "4,819 proposals", _mmcv_nms),
    Workload("compat.mmcv.batched_nms", "RetinaNet R50-FPN", "5,000 boxes in 80 classes", _mmcv_batched_nms),
)
