"""PointRCNN's second stage."""

from tritonops._cases.points.roipoint_pool import sampling
from tritonops._cases.points.scenes import street
from tritonops._workloads.workload import Workload, alone


def _workload(model: str | None, clouds: int, points: int, boxes: int) -> Workload:
    size = f"{clouds} x {boxes} boxes in {points:,} points of 130 channels"
    return alone("roipoint_pool3d", model, size, lambda: sampling(street, clouds, points, boxes, 130, 512).values())


WORKLOADS = (
    _workload("PointRCNN in training", 2, 16_384, 128),
    _workload("PointRCNN in inference", 1, 16_384, 512),
    _workload(None, 2, 163_840, 128),
)
