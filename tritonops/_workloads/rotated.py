"""Rotated boxes, at the sizes of MMRotate's detectors on a 1024 x 1024 DOTA tile."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

import tritonops
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes
from tritonops._cases.inputs import distinct_scores, generator
from tritonops._cases.roi.inputs import feature_map
from tritonops._core.tensors import tensors_in
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv

TILE = (1024, 1024)


def their_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    iou = torchvision.ops.box_iou
    if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
        raise ImportError("this needs a torchvision with rotated boxes")
    return iou(boxes1, boxes2, fmt="cxcywhr")


def nearly_all_close(ours: Tensor, theirs: Tensor) -> None:
    """The peer is wrong for the odd pair whose edges nearly coincide."""
    assert ((ours - theirs).abs() > 1e-4).sum() <= 1e-4 * (ours > 0).sum() + 1, "too many pairs differ"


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


def pooled_by_grid_sample(features: Tensor, rois: Tensor, bins: int, scale: float, ratio: int) -> Tensor:
    """For one square map, and RoIs clear of its edges."""
    steps = (torch.arange(bins * ratio, device=rois.device) + 0.5) / (bins * ratio) - 0.5
    _, x, y, width, height, angle = rois.T[..., None, None]
    u, v = width * steps, height * steps[:, None]
    grid = torch.stack([x + u * angle.cos() + v * angle.sin(), y - u * angle.sin() + v * angle.cos()], -1)
    samples = grid_sample(features, grid.flatten(0, 1)[None] * (2 * scale / features.shape[3]) - 1, align_corners=False)
    return avg_pool2d(samples, ratio)[0].unflatten(1, (len(rois), bins)).transpose(0, 1)


def same_but_for_normalised_positions(ours: Any, theirs: Any) -> None:
    """`grid_sample` takes positions in [-1, 1], and rounding those moves a sample by up to 3e-5 cells on this map."""
    for got, want in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * float(want.abs().max()))


def _iou(rows: int, columns: int) -> Race:
    boxes = in_degrees(rotated_boxes(rows + columns, size=TILE)).split([rows, columns])
    return Race(partial(tritonops.box_iou, fmt="cxcywhr"), their_iou, boxes, agree=nearly_all_close)


def _mmcv_iou() -> Race:
    boxes = rotated_boxes(2100, size=TILE).split([100, 2000])
    return Race(
        mmcv.box_iou_rotated, lambda a, b: their_iou(in_degrees(a), in_degrees(b)), boxes, agree=nearly_all_close
    )


def _iou_of_partners() -> Race:
    targets = rotated_boxes(4000, size=TILE)[None]
    predicted = targets + torch.randn(targets.shape, generator=generator()) * torch.tensor([1, 1, 1, 1, 0.1])
    return Race(mmcv.diff_iou_rotated_2d, None, (predicted, targets))


def _nms() -> Race:
    args = rotated_boxes(2000, size=TILE), distinct_scores(2000), 0.1
    return Race(lambda *args: mmcv.nms_rotated(*args)[1], kept_by_their_matrix, args)


def _roi_align() -> Race:
    low, extent = torch.tensor([0, 160, 160, 56, 56, -1.57]), torch.tensor([0, 704, 704, 150, 150, 3.14])
    args = feature_map(1, 256, 128, 128), low + extent * torch.rand(512, 6, generator=generator()), 7, 1 / 8, 2
    return Race(mmcv.roi_align_rotated, pooled_by_grid_sample, args, agree=same_but_for_normalised_positions)


WORKLOADS = (
    Workload("box_iou", "Oriented R-CNN", "rotated, 1,000 x 1,000", partial(_iou, 1000, 1000)),
    Workload("box_iou", "Rotated RetinaNet", "rotated, 100 x 196,416", partial(_iou, 100, 196_416), slow=True),
    Workload(
        "compat.mmcv.box_iou_rotated",
        "Oriented R-CNN",
        "100 objects x 2,000 proposals",
        _mmcv_iou,
        wrt=(0, 1),
        peer_backward=False,
    ),
    Workload(
        "compat.mmcv.diff_iou_rotated_2d", "Rotated FCOS", "4,000 positives", _iou_of_partners, peer=None, wrt=(0,)
    ),
    Workload("compat.mmcv.nms_rotated", "Oriented R-CNN", "2,000 boxes", _nms),
    Workload(
        "compat.mmcv.roi_align_rotated",
        "Oriented R-CNN",
        "512 RoIs x 256 channels",
        _roi_align,
        peer="grid_sample",
        compiled=True,
        wrt=(0,),
    ),
)
