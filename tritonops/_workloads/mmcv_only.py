"""The operators that only MMCV has, at the sizes of MMDetection's and MMRotate's configs. Any peer is plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tritonops._cases.boxes.quadrilaterals import quadrilaterals
from tritonops._cases.deformable.carafe import upsampling
from tritonops._cases.deformable.feature_align import refinement
from tritonops._cases.deformable.masked_conv import convolution
from tritonops._cases.deformable.rotated_filter import filters
from tritonops._cases.inputs import clustered_boxes, distinct_scores
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.roi_align import level, proposals
from tritonops._workloads.workload import Race, Workload, mmcv_alone
from tritonops.compat import mmcv

TILE = (1024, 1024)


def _pooling(*offset: Tensor) -> tuple[Any, ...]:
    return level(16), proposals(128, 224, 1), *offset, 7, 1 / 16


def _carafe() -> Race:
    def peer(features: Tensor, masks: Tensor, side: int, _groups: int, scale: int) -> Tensor:
        images, channels, height, width = features.shape
        patches = functional.unfold(features, side, padding=side // 2).view(images, channels, -1, height, width)
        weights = masks.view(images, -1, height, scale, width, scale)
        return torch.einsum("nckyx,nkyixj->ncyixj", patches, weights).flatten(4).flatten(2, 3)

    return Race(mmcv.carafe, peer, tuple(upsampling((1, 256, 25, 42), 5, 1, 2).values()))


def _masked_conv() -> Race:
    def peer(features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        return functional.conv2d(features, weight, bias, padding=padding) * (mask > 0)

    arguments = tuple(convolution((1, 256, 100, 168), 80, (3, 3), (1, 1), 0.1).values())
    return Race(mmcv.masked_conv2d, peer, arguments, judge_in_float64=True)


def _detections() -> tuple[Any, ...]:
    return torch.cat([clustered_boxes(1000), distinct_scores(1000)[:, None]], 1), 0.5


def _refinement() -> tuple[Any, ...]:
    arguments = refinement((1, 256, 64, 64), 1)
    return arguments["features"], arguments["best_rbboxes"]


def _points_and_polygons() -> tuple[Any, ...]:
    lines = [torch.arange(0.0, TILE[0], stride) for stride in (8, 16, 32, 64, 128)]
    points = torch.cat([torch.cartesian_prod(line, line).flip(1) for line in lines])
    return points, quadrilaterals(100, per_object=1, size=TILE)


WORKLOADS = (
    mmcv_alone("roi_pool", "Faster R-CNN R50-FPN", "128 RoIs to 7 x 7", _pooling, (0,)),
    mmcv_alone("roi_align", "Faster R-CNN R50-FPN", "128 RoIs to 7 x 7, max", lambda: (*_pooling(), 0, "max"), (0,)),
    mmcv_alone(
        "deform_roi_pool",
        "Faster R-CNN DPool",
        "128 RoIs to 7 x 7",
        lambda: _pooling(feature_map(128, 2, 7, 7) / 2),
        (0, 2),
    ),
    Workload("compat.mmcv.carafe", "FPN-CARAFE", "256 x 25 x 42, doubled", _carafe, peer="torch", wrt=(0, 1)),
    Workload("compat.mmcv.masked_conv2d", "GA-RetinaNet", "a tenth of 256 x 100 x 168", _masked_conv, peer="torch"),
    mmcv_alone("nms_match", "PISA Faster R-CNN", "1,000 boxes", _detections),
    mmcv_alone("rotated_feature_align", "R3Det", "256 x 64 x 64", _refinement, (0,)),
    mmcv_alone(
        "active_rotated_filter",
        "S2ANet",
        "32 x 256 x 3 x 3, 8 rotations",
        lambda: filters((32, 256, 1, 3, 3), 8).values(),
        (0,),
    ),
    mmcv_alone("points_in_polygons", "SASM RepPoints", "21,824 points x 100 objects", _points_and_polygons),
    mmcv_alone(
        "box_iou_quadri",
        "Gliding Vertex",
        "100 objects x 2,000 detections",
        lambda: quadrilaterals(2100, size=TILE).split([100, 2000]),
    ),
    mmcv_alone(
        "nms_quadri",
        "Gliding Vertex",
        "2,000 boxes",
        lambda: (quadrilaterals(2000, size=TILE), distinct_scores(2000), 0.1),
    ),
)
