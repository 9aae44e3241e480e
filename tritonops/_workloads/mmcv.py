"""MMCV's spellings of our operators beside torchvision, at the sizes of MMDetection's models."""

from functools import partial

import torch
from torch import Tensor

from tritonops._cases.deformable.deform_conv import convolution
from tritonops._cases.inputs import clustered_boxes, labels
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.peers import torchvision
from tritonops._workloads.roi_align import level, proposals
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _overlaps() -> Race:
    return Race(mmcv.bbox_overlaps, torchvision.ops.box_iou, clustered_boxes(2100).split([100, 2000]))


def _roi_align() -> Race:
    peer = partial(torchvision.ops.roi_align, aligned=True)
    return Race(mmcv.roi_align, peer, (level(16), proposals(128, 224, 1), 7, 1 / 16), judge_in_float64=True)


def _focal_loss() -> Race:
    def peer(logits: Tensor, targets: Tensor) -> Tensor:
        positive = torch.nn.functional.one_hot(targets, 81)[:, :80].float()
        return torchvision.ops.sigmoid_focal_loss(logits, positive, reduction="sum") / len(logits)

    return Race(mmcv.sigmoid_focal_loss, peer, (feature_map(22_400, 80) - 4, labels(22_400, 8000).clamp(max=80)))


def _deform_conv(modulated: bool) -> Race:
    def ours(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        if modulated:
            return mmcv.modulated_deform_conv2d(input, offset, mask, weight, padding=1)
        return mmcv.deform_conv2d(input, offset, weight, padding=1)

    def peer(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, padding=1, mask=mask if modulated else None)

    layer = convolution((1, 512, 25, 42), 512, (3, 3), padding=(1, 1))
    return Race(ours, peer, [layer[name] for name in ("input", "offset", "weight", "mask")])


WORKLOADS = (
    Workload(
        "compat.mmcv.bbox_overlaps",
        "Faster R-CNN R50-FPN",
        "100 objects x 2,000 proposals",
        _overlaps,
        wrt=(0, 1),
        compiled=True,
    ),
    Workload("compat.mmcv.roi_align", "Cascade R-CNN R50-FPN", "128 RoIs to 7 x 7, adaptive", _roi_align, wrt=(0,)),
    Workload(
        "compat.mmcv.sigmoid_focal_loss",
        "FCOS R50-FPN",
        "22,400 locations x 80 classes",
        _focal_loss,
        wrt=(0,),
        compiled=True,
    ),
    *(
        Workload(
            f"compat.mmcv.{op}", "DCN R50", "512 x 25 x 42", partial(_deform_conv, "modulated" in op), wrt=(0, 1, 2)
        )
        for op in ("deform_conv2d", "modulated_deform_conv2d")
    ),
)
