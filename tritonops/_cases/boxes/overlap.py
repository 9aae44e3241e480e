from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, grid_boxes
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops.compat import mmcv
from tritonops.ops.boxes import ROTATED_FORMATS


def _scene(shape1: tuple[int, ...], shape2: tuple[int, ...], **options: Any) -> Callable[[], dict[str, Any]]:
    """Two sets of boxes around the same objects, in an image small enough for int8."""

    def make() -> dict[str, Any]:
        counts = [torch.Size(shape).numel() for shape in (shape1, shape2)]
        first, second = clustered_boxes(sum(counts), 1, per_object=6, size=(100, 110)).split(counts)
        return {"boxes1": first.view(*shape1, 4).clone(), "boxes2": second.view(*shape2, 4).clone(), **options}

    return make


def _equal_edges() -> dict[str, Tensor]:
    """Low edges are even and high edges odd: no boxes touch, where torchvision's gradient depends on its version."""
    boxes = 2 * grid_boxes(12, cells=3) + torch.tensor([0, 0, 1, 1])
    return {"boxes1": boxes[:7].clone(), "boxes2": boxes[5:].clone()}


def _degenerate() -> dict[str, Tensor]:
    """A point, two lines, two inverted boxes, and two sound boxes that touch."""
    corners = [[5, 5, 5, 5], [1, 2, 1, 8], [2, 3, 7, 3], [4, 0, 0, 4], [9, 9, 2, 3], [0, 0, 4, 4], [4, 0, 6, 4]]
    return {name: torch.tensor(corners, dtype=torch.float32) for name in ("boxes1", "boxes2")}


def _with_nan() -> dict[str, Tensor]:
    arguments = _scene((4,), (3,))()
    arguments["boxes1"][1, 2] = torch.nan
    return arguments


def _rotated(fmt: str) -> dict[str, Any]:
    boxes = tritonops.box_convert(in_degrees(rotated_boxes(7, size=(100, 110))), "cxcywhr", fmt)
    return {"boxes1": boxes[:4].view(2, 2, -1).clone(), "boxes2": boxes[4:].clone(), "fmt": fmt}


_SAMPLES = (
    Sample("ordinary", _scene((3,), (4,))),
    Sample("broadcast", _scene((2, 1, 3), (2, 2))),
    Sample("equal_edges", _equal_edges),
    Sample("degenerate", _degenerate, peer_agrees=False),
    Sample("nan", _with_nan),
    Sample("no_rows", _scene((0,), (3,)), launches=False),
    Sample("no_columns", _scene((2, 3), (0,)), launches=False),
    Sample("no_images", _scene((0, 3), (2,)), launches=False),
)
_BAD_CALLS = (BadCall("boxes1", torch.ones(2, 5)), BadCall("boxes2", torch.ones(4)))
_LARGE_EPS = Sample("large_eps", _scene((3,), (4,), eps=0.3))
_BAD_EPS = (BadCall("eps", -1.0), BadCall("eps", "small", TypeError))


def _entry(function: Any, samples: tuple[Sample, ...], bad_calls: tuple[BadCall, ...], **options: Any) -> Entry:
    peer = f"torchvision.ops.{function.__name__}"
    options.setdefault("dtypes", (*FLOATS, torch.int64))
    return Entry(function, _SAMPLES + samples, _BAD_CALLS + bad_calls, peer, ("boxes1", "boxes2"), **options)


def _mmcv_sets(rows: int, columns: int, **options: Any) -> dict[str, Any]:
    first, second = clustered_boxes(rows + columns, per_object=100).split([rows, columns])
    return {"bboxes1": first.clone(), "bboxes2": second.clone(), **options}


def _odd_mmcv_boxes() -> dict[str, Any]:
    boxes = torch.cat([grid_boxes(4, cells=2), torch.tensor([[1.0, 1, 1, 1], [1, 0, 1, 4], [0, 0, torch.inf, 2]])])
    return {"bboxes1": boxes, "bboxes2": boxes[1:].clone(), "mode": "iof"}


ENTRIES = (
    _entry(tritonops.complete_box_iou, (_LARGE_EPS,), _BAD_EPS, gradcheck=None),
    _entry(tritonops.distance_box_iou, (_LARGE_EPS,), _BAD_EPS),
    _entry(tritonops.generalized_box_iou, (), ()),
    _entry(
        tritonops.box_iou,
        (
            Sample("xywh", _scene((3,), (4,), fmt="xywh")),
            Sample("cxcywh", _scene((3,), (4,), fmt="cxcywh")),
            Sample("several_tiles", _scene((11,), (270,))),
            # torchvision has no gradient for these.
            *(Sample(fmt, partial(_rotated, fmt), peer_agrees=False) for fmt in ROTATED_FORMATS),
        ),
        (BadCall("fmt", "yxyx"),),
        dtypes=FLOATS + INTEGERS,
    ),
    Entry(
        mmcv.bbox_overlaps,
        (
            Sample("iof", partial(_mmcv_sets, 2, 3, mode="iof")),
            Sample("aligned with offset", partial(_mmcv_sets, 3, 3, aligned=True, offset=1)),
            Sample("odd boxes", _odd_mmcv_boxes),
            Sample("no pairs", partial(_mmcv_sets, 0, 0, aligned=True), launches=False),
        ),
        (
            BadCall("bboxes1", torch.ones(2, 5)),
            BadCall("bboxes2", torch.ones(4)),
            BadCall("mode", "giou"),
            BadCall("aligned", "no", TypeError),
            BadCall("offset", 2),
        ),
        differentiable=("bboxes1", "bboxes2"),
        dtypes=(*FLOATS, torch.int64),
    ),
)
