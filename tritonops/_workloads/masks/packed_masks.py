"""Packing beside what users write in torch, at the sizes of Mask2Former and YOLO."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import tritonops
from tritonops._cases.inputs import IMAGE_SIZE, clustered_boxes
from tritonops._cases.masks.inputs import logits
from tritonops._cases.masks.packed_masks import packed
from tritonops._workloads.workload import Race, Workload, alone


def dense_masks(count: int, seed: int = 0) -> Tensor:
    """bool [count, 800, 1344]."""
    with tritonops.backend("reference"):
        return tritonops.unpack_masks(tritonops.pack_masks(logits(count, 200, 336, seed), size=IMAGE_SIZE))


def _ours(size: tuple[int, int], masks: Tensor, boxes: Tensor | None = None) -> tritonops.PackedMasks:
    return tritonops.pack_masks(masks, size=size, boxes=boxes)


def _in_torch(size: tuple[int, int], masks: Tensor, boxes: Tensor | None = None) -> Tensor:
    dense = interpolate(masks[:, None], size, mode="bilinear")[:, 0] > 0
    if boxes is None:
        return dense
    x1, y1, x2, y2 = boxes.T[:, :, None, None]
    y, x = (torch.arange(side, device=masks.device) for side in size)
    return dense & ((x1 <= x) & (x < x2)) & ((y1 <= y[:, None]) & (y[:, None] < y2))


def same_pixels(ours: tritonops.PackedMasks, theirs: Tensor, but_for: float = 0) -> None:
    """A share `but_for` may differ."""
    differing = int(torch.count_nonzero(tritonops.unpack_masks(ours) != theirs))
    if differing > but_for * theirs.numel():
        raise AssertionError(f"{differing:,} pixels differ")


def _pack(cells: tuple[int, int], size: tuple[int, int], crops: bool) -> Race:
    boxes = (4 * clustered_boxes(100, per_object=3, size=cells),) * crops
    arguments = (logits(100, *cells), *boxes)
    return Race(partial(_ours, size), partial(_in_torch, size), arguments, agree=partial(same_pixels, but_for=1e-6))


WORKLOADS = (
    Workload(
        "pack_masks", "Mask2Former", "100 masks of 200 x 336 to 800 x 1,344",
        partial(_pack, (200, 336), IMAGE_SIZE, False), peer="torch",
    ),
    Workload(
        "pack_masks", "YOLO11-seg", "100 masks of 160 x 160 to 640 x 640, cropped",
        partial(_pack, (160, 160), (640, 640), True), peer="torch",
    ),
    alone("unpack_masks", "Mask2Former", "100 masks of 800 x 1,344", lambda: (packed(dense_masks(100)),)),
)  # fmt: skip
