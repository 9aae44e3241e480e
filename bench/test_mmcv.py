"""MMCV's spellings of our operators beside torchvision, at the sizes of MMDetection's models."""

import torch
from torch import Tensor

from bench.peers import torchvision
from bench.race import Race
from bench.test_roi_align import level, proposals
from bench.workloads import both_passes, workload
from tritonops._cases.deformable.deform_conv import convolution
from tritonops._cases.inputs import clustered_boxes, labels
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv


@workload("compat.mmcv.bbox_overlaps", model="Faster R-CNN R50-FPN", size="100 objects x 2,000 proposals")
@both_passes(0, 1)
def test_bbox_overlaps(race: Race, wrt: tuple[int, ...]) -> None:
    race(mmcv.bbox_overlaps, torchvision.ops.box_iou, *clustered_boxes(2100).split([100, 2000]), wrt=wrt, compiled=True)


@workload("compat.mmcv.roi_align", model="Cascade R-CNN R50-FPN", size="128 RoIs to 7 x 7, adaptive")
@both_passes(0)
def test_mmcv_roi_align(race: Race, wrt: tuple[int, ...]) -> None:
    def peer(features: Tensor, rois: Tensor, bins: int, scale: float) -> Tensor:
        return torchvision.ops.roi_align(features, rois, bins, scale, aligned=True)

    race(mmcv.roi_align, peer, level(16), proposals(128, 224, 1), 7, 1 / 16, wrt=wrt, judge_in_float64=True)


@workload("compat.mmcv.sigmoid_focal_loss", model="FCOS R50-FPN", size="22,400 locations x 80 classes")
@both_passes(0)
def test_mmcv_focal_loss(race: Race, wrt: tuple[int, ...]) -> None:
    def peer(logits: Tensor, targets: Tensor) -> Tensor:
        positive = torch.nn.functional.one_hot(targets, 81)[:, :80].float()
        return torchvision.ops.sigmoid_focal_loss(logits, positive, reduction="sum") / len(logits)

    arguments = feature_map(22_400, 80) - 4, labels(22_400, 8000).clamp(max=80)
    race(mmcv.sigmoid_focal_loss, peer, *arguments, wrt=wrt, compiled=True)


@workload("compat.mmcv.deform_conv2d", "compat.mmcv.modulated_deform_conv2d", model="DCN R50", size="512 x 25 x 42")
@both_passes(0, 1, 2)
def test_mmcv_deform_conv2d(race: Race, op: str, wrt: tuple[int, ...]) -> None:
    layer, modulated = convolution((1, 512, 25, 42), 512, (3, 3), padding=(1, 1)), "modulated" in op

    def ours(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        if modulated:
            return mmcv.modulated_deform_conv2d(input, offset, mask, weight, padding=1)
        return mmcv.deform_conv2d(input, offset, weight, padding=1)

    def peer(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, padding=1, mask=mask if modulated else None)

    race(ours, peer, *(layer[name] for name in ("input", "offset", "weight", "mask")), wrt=wrt)
