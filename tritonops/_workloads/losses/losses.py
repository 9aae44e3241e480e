"""The focal and box losses beside torchvision, at the sizes of RetinaNet and FCOS."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import clustered_boxes, generator, labels
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload, sweep
from tritonops.compat import mmcv

BOX_LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")


def _focal_loss(anchors: int, dtype: torch.dtype = torch.float32) -> Race:
    rng = generator()
    logits, targets = torch.randn(anchors, 80, generator=rng) - 4, torch.rand(anchors, 80, generator=rng) < 1e-3
    ours, peer = (partial(ops.sigmoid_focal_loss, reduction="sum") for ops in (tritonops, torchvision.ops))
    return Race(ours, peer, (logits.to(dtype), targets.to(dtype)), judge_in_float64=dtype != torch.float32)


def _box_loss(op: str) -> Race:
    truth = clustered_boxes(2000)
    args = truth + torch.rand(2000, 4, generator=generator()), truth, "sum"
    return Race(getattr(tritonops, op), getattr(torchvision.ops, op), args)


_Loss = partial(Workload, wrt=(0,), compiled=True)


def _labelled_focal_loss() -> Race:
    def peer(logits: Tensor, targets: Tensor) -> Tensor:
        positive = torch.nn.functional.one_hot(targets, 81)[:, :80].float()
        return torchvision.ops.sigmoid_focal_loss(logits, positive, reduction="sum") / len(logits)

    return Race(mmcv.sigmoid_focal_loss, peer, (feature_map(22_400, 80) - 4, labels(22_400, 8000).clamp(max=80)))


WORKLOADS = (
    _Loss("sigmoid_focal_loss", "RetinaNet R50-FPN", "201,600 anchors x 80 classes", partial(_focal_loss, 201_600)),
    _Loss(
        "sigmoid_focal_loss",
        "FCOS R50-FPN",
        "22,400 locations x 80 classes, bfloat16",
        partial(_focal_loss, 22_400, torch.bfloat16),
    ),
    *sweep(
        "sigmoid_focal_loss",
        "anchors of 80 classes",
        _focal_loss,
        [100, 1000, 10_000],
        [100_000, 400_000],
        compiled=True,
    ),
    *(_Loss(op, "FCOS R50-FPN", "2,000 foreground boxes", partial(_box_loss, op)) for op in BOX_LOSSES),
    Workload(
        "compat.mmcv.sigmoid_focal_loss",
        "FCOS R50-FPN",
        "22,400 locations x 80 classes",
        _labelled_focal_loss,
        wrt=(0,),
        compiled=True,
    ),
)
