"""Quadrilaterals, at the sizes of MMRotate's detectors."""

from typing import Any

import torch

from tritonops._cases.boxes.quadrilaterals import quadrilaterals
from tritonops._cases.inputs import distinct_scores
from tritonops._workloads.boxes.rotated import TILE
from tritonops._workloads.workload import alone


def _points_and_polygons() -> tuple[Any, ...]:
    lines = [torch.arange(0.0, TILE[0], stride) for stride in (8, 16, 32, 64, 128)]
    points = torch.cat([torch.cartesian_prod(line, line).flip(1) for line in lines])
    return points, quadrilaterals(100, per_object=1, size=TILE)


WORKLOADS = (
    alone("points_in_polygons", "SASM RepPoints", "21,824 points x 100 objects", _points_and_polygons),
    alone(
        "box_iou_quadri",
        "Gliding Vertex",
        "100 objects x 2,000 detections",
        lambda: quadrilaterals(2100, size=TILE).split([100, 2000]),
    ),
    alone(
        "nms_quadri",
        "Gliding Vertex",
        "2,000 boxes",
        lambda: (quadrilaterals(2000, size=TILE), distinct_scores(2000), 0.1),
    ),
)
