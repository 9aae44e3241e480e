"""The operators that only MMCV has, at the sizes of MMDetection's and MMRotate's configs. Any peer is plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from bench.race import Race
from bench.test_roi_align import level, proposals
from bench.workloads import both_passes, workload
from tritonops._cases.boxes.quadrilaterals import quadrilaterals
from tritonops._cases.deformable.carafe import upsampling
from tritonops._cases.deformable.feature_align import refinement
from tritonops._cases.deformable.masked_conv import convolution
from tritonops._cases.deformable.rotated_filter import filters
from tritonops._cases.inputs import clustered_boxes, distinct_scores
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv

TILE = (1024, 1024)


@workload("compat.mmcv.roi_pool", model="Faster R-CNN R50-FPN", size="128 RoIs to 7 x 7")
@both_passes(0)
def test_mmcv_roi_pool(race: Race, wrt: tuple[int, ...]) -> None:
    race(mmcv.roi_pool, None, level(16), proposals(128, 224, 1), 7, 1 / 16, wrt=wrt)


@workload("compat.mmcv.roi_align", model="Faster R-CNN R50-FPN", size="128 RoIs to 7 x 7, max")
@both_passes(0)
def test_mmcv_roi_align_max(race: Race, wrt: tuple[int, ...]) -> None:
    race(mmcv.roi_align, None, level(16), proposals(128, 224, 1), 7, 1 / 16, 0, "max", wrt=wrt)


@workload("compat.mmcv.deform_roi_pool", model="Faster R-CNN R50-FPN DPool", size="128 RoIs to 7 x 7")
@both_passes(0, 2)
def test_deform_roi_pool(race: Race, wrt: tuple[int, ...]) -> None:
    offset = feature_map(128, 2, 7, 7) / 2
    race(mmcv.deform_roi_pool, None, level(16), proposals(128, 224, 1), offset, 7, 1 / 16, wrt=wrt)


@workload("compat.mmcv.carafe", model="Faster R-CNN R50 FPN-CARAFE", size="256 x 25 x 42, doubled by 5 x 5 masks")
@both_passes(0, 1)
def test_carafe(race: Race, wrt: tuple[int, ...]) -> None:
    def peer(features: Tensor, masks: Tensor, side: int, _groups: int, scale: int) -> Tensor:
        patches = functional.unfold(features, side, padding=side // 2).view(len(features), -1, side**2, 25, 42)
        weights = masks.view(len(masks), side**2, 25, scale, 42, scale)
        return torch.einsum("nckyx,nkyixj->ncyixj", patches, weights).flatten(4).flatten(2, 3)

    race(mmcv.carafe, peer, *upsampling((1, 256, 25, 42), 5, 1, 2).values(), wrt=wrt, peer_name="torch")


@workload("compat.mmcv.masked_conv2d", model="GA-RetinaNet R50-FPN", size="256 x 100 x 168 to 80, a tenth chosen")
def test_masked_conv2d(race: Race) -> None:
    def peer(features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        return functional.conv2d(features, weight, bias, padding=padding) * (mask > 0)

    arguments = convolution((1, 256, 100, 168), 80, (3, 3), (1, 1), 0.1).values()
    race(mmcv.masked_conv2d, peer, *arguments, peer_name="torch", judge_in_float64=True)


@workload("compat.mmcv.nms_match", model="PISA Faster R-CNN", size="1,000 boxes")
def test_nms_match(race: Race) -> None:
    race(mmcv.nms_match, None, torch.cat([clustered_boxes(1000), distinct_scores(1000)[:, None]], 1), 0.5)


@workload("compat.mmcv.rotated_feature_align", model="R3Det R50-FPN", size="256 x 64 x 64")
@both_passes(0)
def test_rotated_feature_align(race: Race, wrt: tuple[int, ...]) -> None:
    arguments = refinement((1, 256, 64, 64), 1)
    race(mmcv.rotated_feature_align, None, arguments["features"], arguments["best_rbboxes"], wrt=wrt)


@workload("compat.mmcv.active_rotated_filter", model="S2ANet R50-FPN", size="32 x 256 x 3 x 3 in 8 rotations")
@both_passes(0)
def test_active_rotated_filter(race: Race, wrt: tuple[int, ...]) -> None:
    race(mmcv.active_rotated_filter, None, *filters((32, 256, 1, 3, 3), 8).values(), wrt=wrt)


@workload("compat.mmcv.points_in_polygons", model="SASM RepPoints R50-FPN", size="21,824 points x 100 objects")
def test_points_in_polygons(race: Race) -> None:
    cells = [torch.arange(0.0, TILE[0], stride) for stride in (8, 16, 32, 64, 128)]
    points = torch.cat([torch.cartesian_prod(line, line).flip(1) for line in cells])
    race(mmcv.points_in_polygons, None, points, quadrilaterals(100, per_object=1, size=TILE))


@workload("compat.mmcv.box_iou_quadri", model="Gliding Vertex R50-FPN", size="100 objects x 2,000 detections")
def test_box_iou_quadri(race: Race) -> None:
    race(mmcv.box_iou_quadri, None, *quadrilaterals(2100, size=TILE).split([100, 2000]))


@workload("compat.mmcv.nms_quadri", model="Gliding Vertex R50-FPN", size="2,000 boxes")
def test_nms_quadri(race: Race) -> None:
    race(mmcv.nms_quadri, None, quadrilaterals(2000, size=TILE), distinct_scores(2000), 0.1)
