"""Cases for ProbIoU."""

from functools import partial
from math import inf, nan, pi
from typing import Any

import torch

from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._core.dtypes import FLOATS
from tritonops.ops.probiou import probiou


def _two_sets(first: tuple[int, ...], second: tuple[int, ...], **options: Any) -> dict[str, Any]:
    counts = [torch.Size(first).numel(), torch.Size(second).numel()]
    boxes1, boxes2 = rotated_boxes(sum(counts), 1, per_object=100).split(counts)
    return {"boxes1": boxes1.view(*first, 5).clone(), "boxes2": boxes2.view(*second, 5).clone(), **options}


def _thin() -> dict[str, Any]:
    boxes = torch.tensor([[0, 0, 1000, 0.01, pi / 4], [0, 0, 500, 0.01, pi / 4], [90, 90.004, 0.02, 800, -pi / 4]])
    return {"boxes1": boxes[:2].clone(), "boxes2": boxes[1:].clone(), "eps": 0.0}


def _odd(**options: Any) -> dict[str, Any]:
    """A point, a line, a negative side, a box far away, a huge angle, and three boxes that aren't finite."""
    boxes = torch.tensor([5.0, 5, 4, 2, 0.5]).repeat(8, 1)
    boxes[0, 2:4], boxes[1, 3], boxes[2, 2], boxes[3, 0], boxes[4, 4] = 0, 0, -4, 1e25, 3e38
    boxes[5, 0], boxes[6, 2], boxes[7, 4] = nan, inf, -inf
    return {"boxes1": boxes, "boxes2": torch.tensor([[6, 5, 7, 2, 0.4]]), **options}


ENTRIES = (
    Entry(
        probiou,
        (
            Sample("ordinary", partial(_two_sets, (2,), (3,))),
            Sample("aligned", partial(_two_sets, (3, 43), (43,), aligned=True), own_kernels=True),
            Sample("one pair", partial(_two_sets, (), (), aligned=True)),
            Sample("a batch of two tiles", partial(_two_sets, (2, 2), (33,))),
            Sample("thin", _thin),
            Sample("odd boxes", _odd),
            Sample("odd boxes, no eps", partial(_odd, aligned=True, eps=0.0)),
            Sample("many tiles", partial(_two_sets, (2, 1, 70), (3, 300)), large=True),
            Sample("no rows", partial(_two_sets, (0,), (3,)), launches=False),
            Sample("no columns", partial(_two_sets, (3,), (0,)), launches=False),
            Sample("no pairs", partial(_two_sets, (0,), (1,), aligned=True), launches=False),
        ),
        (
            BadCall("boxes1", torch.ones(2, 4)),
            BadCall("boxes2", torch.ones(5)),
            BadCall("aligned", "no", TypeError),
            BadCall("eps", -1.0),
        ),
        differentiable=("boxes1", "boxes2"),
        dtypes=(*FLOATS, torch.int64),
    ),
)
