"""Cases for MMCV's spellings of operators whose kernels have cases of their own. Those of NMS are with its family."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.deformable.deform_conv import convolution
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, grid_boxes
from tritonops._cases.roi.inputs import feature_map
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv


def _two_sets(rows: int, columns: int, **options: Any) -> dict[str, Any]:
    first, second = clustered_boxes(rows + columns, per_object=100).split([rows, columns])
    return {"bboxes1": first.clone(), "bboxes2": second.clone(), **options}


def _odd_boxes() -> dict[str, Any]:
    boxes = torch.cat([grid_boxes(4, cells=2), torch.tensor([[1.0, 1, 1, 1], [1, 0, 1, 4], [0, 0, torch.inf, 2]])])
    return {"bboxes1": boxes, "bboxes2": boxes[1:].clone(), "mode": "iof"}


def _labelled(rows: int = 4, **options: Any) -> dict[str, Any]:
    return {"input": feature_map(rows, 3), "target": torch.tensor([1, 3, 0, -1])[:rows], **options}


def _convolution(*names: str, **options: Any) -> dict[str, Any]:
    arguments = convolution((1, 2, 2, 3), 2, (1, 2), groups=2, offset_groups=2, spread=0.5)
    return {name: arguments[name] for name in names} | {"groups": 2, "deform_groups": 2, **options}


_BAD_GROUPS = (BadCall("groups", 1), BadCall("deform_groups", 1), BadCall("deform_groups", 2.0, TypeError))

ENTRIES = (
    Entry(
        mmcv.bbox_overlaps,
        (
            Sample("iof", partial(_two_sets, 2, 3, mode="iof")),
            Sample("aligned with offset", partial(_two_sets, 3, 3, aligned=True, offset=1)),
            Sample("odd boxes", _odd_boxes),
            Sample("no pairs", partial(_two_sets, 0, 0, aligned=True), launches=False),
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
    Entry(
        mmcv.sigmoid_focal_loss,
        (
            Sample("weighted", lambda: _labelled(weight=torch.tensor([0.5, 2, 3]))),
            Sample("sum", partial(_labelled, reduction="sum", gamma=1.5)),
            Sample("none", partial(_labelled, reduction="none", alpha=0.5)),
            Sample("no rows", partial(_labelled, 0), launches=False),
        ),
        (
            BadCall("input", torch.ones(4)),
            BadCall("target", torch.ones(4), TypeError),
            BadCall("target", torch.ones(4, 3, dtype=torch.int64)),
            BadCall("weight", torch.ones(4)),
            BadCall("alpha", -1),
            BadCall("gamma", -1),
            BadCall("reduction", "max"),
        ),
        differentiable=("input",),
    ),
    Entry(
        mmcv.deform_conv2d,
        (Sample("groups", partial(_convolution, "input", "offset", "weight")),),
        (*_BAD_GROUPS, BadCall("bias", True, NotImplementedError), BadCall("im2col_step", 0)),
        differentiable=("input", "offset", "weight"),
    ),
    Entry(
        mmcv.modulated_deform_conv2d,
        (Sample("groups", partial(_convolution, "input", "offset", "mask", "weight", "bias")),),
        (*_BAD_GROUPS, BadCall("mask", None, TypeError)),
        differentiable=("input", "offset", "mask", "weight", "bias"),
    ),
)
