"""Rotated boxes, at the sizes of MMRotate's detectors on a 1024 x 1024 DOTA tile."""

import functools
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes
from tritonops._cases.inputs import distinct_scores, generator
from tritonops._cases.roi.inputs import feature_map
from tritonops._core.tensors import tensors_in
from tritonops.compat import mmcv

TILE = (1024, 1024)


def their_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return torchvision.ops.box_iou(boxes1, boxes2, fmt="cxcywhr")


def if_torchvision_rotates(peer: Any) -> Any:
    return peer if hasattr(torch.ops.torchvision, "box_iou_rotated") else None


def nearly_all_close(ours: Tensor, theirs: Tensor) -> None:
    """The peer is wrong for the odd pair whose edges nearly coincide."""
    assert ((ours - theirs).abs() > 1e-4).sum() <= 1e-4 * (ours > 0).sum() + 1


@workload("box_iou", model="{model}", size="rotated, {rows:,} x {columns:,}")
@pytest.mark.parametrize(
    ("model", "rows", "columns"),
    [("Oriented R-CNN", 1000, 1000), pytest.param("Rotated RetinaNet", 100, 196_416, marks=pytest.mark.slow_on_cpu)],
)
def test_rotated_iou(race: Race, model: str, rows: int, columns: int) -> None:
    boxes = in_degrees(rotated_boxes(rows + columns, size=TILE)).split([rows, columns])
    ours = functools.partial(tritonops.box_iou, fmt="cxcywhr")
    race(ours, if_torchvision_rotates(their_iou), *boxes, agree=nearly_all_close)


@workload("compat.mmcv.box_iou_rotated", model="Oriented R-CNN", size="100 objects x 2,000 proposals")
@both_passes(0, 1)
def test_box_iou_rotated(race: Race, wrt: tuple[int, ...]) -> None:
    peer = None if wrt else if_torchvision_rotates(lambda a, b: their_iou(in_degrees(a), in_degrees(b)))
    boxes = rotated_boxes(2100, size=TILE).split([100, 2000])
    race(mmcv.box_iou_rotated, peer, *boxes, wrt=wrt, agree=nearly_all_close)


@workload("compat.mmcv.diff_iou_rotated_2d", model="Rotated FCOS", size="4,000 positives")
@both_passes(0)
def test_diff_iou_rotated_2d(race: Race, wrt: tuple[int, ...]) -> None:
    targets = rotated_boxes(4000, size=TILE)[None]
    predicted = targets + torch.randn(targets.shape, generator=generator()) * torch.tensor([1, 1, 1, 1, 0.1])
    race(mmcv.diff_iou_rotated_2d, None, predicted, targets, wrt=wrt)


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


@workload("compat.mmcv.nms_rotated", model="Oriented R-CNN", size="2,000 boxes")
def test_nms_rotated(race: Race) -> None:
    arguments = rotated_boxes(2000, size=TILE), distinct_scores(2000), 0.1
    race(lambda *args: mmcv.nms_rotated(*args)[1], if_torchvision_rotates(kept_by_their_matrix), *arguments)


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


@workload("compat.mmcv.roi_align_rotated", model="Oriented R-CNN", size="512 RoIs x 256 channels")
@both_passes(0)
def test_roi_align_rotated(race: Race, wrt: tuple[int, ...]) -> None:
    low, extent = torch.tensor([0, 160, 160, 56, 56, -1.57]), torch.tensor([0, 704, 704, 150, 150, 3.14])
    arguments = feature_map(1, 256, 128, 128), low + extent * torch.rand(512, 6, generator=generator()), 7, 1 / 8, 2
    options: dict[str, Any] = {"peer_name": "grid_sample", "agree": same_but_for_normalised_positions}
    race(mmcv.roi_align_rotated, pooled_by_grid_sample, *arguments, wrt=wrt, compiled=True, **options)
