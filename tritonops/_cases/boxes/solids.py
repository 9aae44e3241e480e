"""Cases for MMCV's operators on boxes in space."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.boxes.rotated_inputs import rotated_boxes, rotated_grid_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import distinct_scores, generator, spoiled
from tritonops.compat import mmcv


def raised(footprints: Tensor, z: Tensor, dz: Tensor) -> Tensor:
    """[..., 5] as [..., 7]."""
    centres, sides, yaws = footprints.split(2, -1)
    return torch.cat([centres, z[..., None], sides, dz[..., None], yaws], -1)


def solids(count: int, seed: int = 0, *, per_object: int = 10) -> Tensor:
    """[count, 7], scattered around objects of up to 12 m on a square of 40 m."""
    z, dz = torch.rand(2, count, generator=generator(seed + 1))
    return raised(rotated_boxes(count, seed, per_object=per_object, size=(40, 40)), z - 1, dz + 1)


def points_near(boxes: Tensor, count: int, seed: int = 0) -> Tensor:
    """[count, 3], of which about one in eight is in the box that it was drawn for."""
    rng = generator(seed)
    own = boxes[torch.randint(len(boxes), (count,), generator=rng)]
    return own[:, :3] + own[:, 3:6] * (torch.rand(count, 3, generator=rng) - 0.4) * 1.5


def _stacked(count: int) -> Tensor:
    """Whole numbers, so that faces coincide."""
    z, dz = torch.randint(3, (2, count), generator=generator()).float()
    return raised(rotated_grid_boxes(count, cells=3), z, 2 * dz + 2)


def _odd() -> Tensor:
    """A flat box, negative sides, each number not finite in turn, and a sound box."""
    boxes = torch.tensor([5.0, 5, 0, 4, 2, 2, 0.5]).repeat(11, 1)
    boxes[0, 5], boxes[1, 5], boxes[2, 3] = 0, -2, -4
    boxes[3:10].diagonal().copy_(torch.tensor([nan, inf, nan, inf, nan, inf, -inf]))
    return boxes


def _sets(boxes: Tensor, rows: int) -> dict[str, Tensor]:
    return {"boxes_a": boxes[:rows].clone(), "boxes_b": boxes[rows:].clone()}


def _matrix_entry(function: Callable[..., Tensor]) -> Entry:
    samples = (
        Sample("ordinary", lambda: _sets(solids(5), 2)),
        Sample("four tiles", lambda: _sets(solids(67, per_object=3), 34)),
        Sample("equal faces", lambda: _sets(_stacked(9), 4)),
        Sample("odd boxes", lambda: _sets(torch.cat([_odd(), _odd()[[1, 10]] + 0.25]), 11)),
        Sample("no rows", lambda: _sets(solids(3), 0), launches=False),
        Sample("no columns", lambda: _sets(solids(3), 3), launches=False),
    )
    return Entry(function, samples, (BadCall("boxes_a", torch.ones(2, 5)), BadCall("boxes_b", torch.ones(1, 2, 7))))


def _partners(boxes: Tensor, clouds: int) -> dict[str, Tensor]:
    first, second = boxes.view(2, clouds, len(boxes) // (2 * clouds), 7)
    return {"box3d1": first.clone(), "box3d2": second.clone()}


_DIFF_IOU = Entry(
    mmcv.diff_iou_rotated_3d,
    (
        Sample("ordinary", lambda: _partners(solids(12, 2, per_object=1000), 2)),
        Sample("two programs", lambda: _partners(solids(258, 2, per_object=1000), 3)),
        Sample("equal faces", lambda: _partners(_stacked(60), 1)),
        Sample("odd boxes", lambda: _partners(torch.cat([_odd(), _odd()[[10] * 11] + 0.25]), 1)),
        Sample("no boxes", lambda: _partners(solids(0), 2), launches=False),
    ),
    (BadCall("box3d1", torch.ones(3, 7)), BadCall("box3d2", torch.ones(1, 3, 7))),
    differentiable=("box3d1", "box3d2"),
)


def _detections(boxes: Tensor) -> dict[str, Any]:
    return {"boxes": boxes, "scores": distinct_scores(len(boxes)), "iou_threshold": 0.25}


def _nms_entry(function: Callable[..., Tensor]) -> Entry:
    samples = (
        Sample("equal faces", lambda: _detections(_stacked(6))),
        Sample("objects", lambda: _detections(solids(20, per_object=3))),
        Sample("odd boxes", lambda: _detections(_odd())),
        Sample("no boxes", lambda: _detections(solids(0)), launches=False),
    )
    bad_calls = BadCall("boxes", torch.ones(6, 5)), BadCall("scores", torch.ones(7)), BadCall("iou_threshold", nan)
    return Entry(function, samples, bad_calls, syncs=1)


def scans(clouds: int, points: int, boxes: int) -> dict[str, Tensor]:
    objects = [solids(boxes or 1, cloud, per_object=2) for cloud in range(clouds)]
    near = torch.stack([points_near(own, points) for own in objects])
    return {"points": near, "boxes": torch.stack(objects)[:, :boxes].clone()}


def _on_faces() -> dict[str, Tensor]:
    points = torch.cartesian_prod(*[torch.arange(4.0)] * 3)
    return {"points": points[None], "boxes": (_stacked(5) * torch.tensor([1, 1, 1, 2, 2, 0.5, 0]))[None]}


def _odd_scan() -> dict[str, Tensor]:
    return {"points": spoiled(points_near(_odd()[10:], 60), 0.2)[None], "boxes": _odd()[None]}


def _containment_entry(function: Callable[..., Tensor]) -> Entry:
    samples = (
        Sample("ordinary", partial(scans, 2, 30, 3)),
        Sample("two blocks of each", partial(scans, 1, 65, 33)),
        Sample("on faces", _on_faces),
        Sample("not finite", _odd_scan),
        Sample("no points", partial(scans, 2, 0, 3), launches=False),
        Sample("no boxes", partial(scans, 2, 5, 0), launches=function is mmcv.points_in_boxes_part),
    )
    return Entry(function, samples, (BadCall("points", torch.ones(2, 30, 4)), BadCall("boxes", torch.ones(1, 3, 7))))


ENTRIES = (
    *map(_matrix_entry, (mmcv.boxes_iou3d, mmcv.boxes_overlap_bev)),
    _DIFF_IOU,
    *map(_nms_entry, (mmcv.nms3d, mmcv.nms3d_normal)),
    *map(_containment_entry, (mmcv.points_in_boxes_part, mmcv.points_in_boxes_all, mmcv.points_in_boxes_cpu)),
)
