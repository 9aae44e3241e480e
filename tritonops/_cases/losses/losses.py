"""Cases for the losses."""

from collections.abc import Callable
from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, generator, grid_boxes
from tritonops._cases.roi.inputs import feature_map
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv
from tritonops.ops import losses


def _logits(*shape: int, soft: bool = False, **options: Any) -> dict[str, Any]:
    rng = generator()
    inputs, targets = 3 * torch.randn(shape, generator=rng), torch.rand(shape, generator=rng)
    return {"inputs": inputs, "targets": targets if soft else targets.round(), **options}


def _pairs(*shape: int, boxes: Callable[..., torch.Tensor] = clustered_boxes, **options: Any) -> dict[str, Any]:
    count = torch.Size(shape).numel()
    first, second = boxes(2 * count).view(2, *shape, 4)
    return {"boxes1": first, "boxes2": second, **options}


def _inset(count: int) -> torch.Tensor:
    """Boxes of which none just touches another, and whose edges often coincide."""
    return grid_boxes(count, cells=3) - torch.tensor([0, 0, 0.25, 0.25])


_FOCAL = Entry(
    losses.sigmoid_focal_loss,
    (
        Sample("soft targets", partial(_logits, 3, 4, soft=True)),
        Sample("sum", partial(_logits, 1025, reduction="sum")),
        Sample("mean, no weights", partial(_logits, 2, 16, 32, alpha=-1, gamma=1.5, reduction="mean")),
        Sample("cross-entropy", partial(_logits, 7, alpha=1, gamma=0)),
        Sample("scalar", _logits),
        Sample("nothing", partial(_logits, 0, 3, reduction="sum"), launches=False),
    ),
    (
        BadCall("targets", torch.zeros(4)),
        BadCall("inputs", torch.zeros(3, 4, dtype=torch.int64), TypeError),
        *(BadCall("alpha", alpha) for alpha in (-0.5, 1.5, nan)),
        BadCall("gamma", -1),
        BadCall("reduction", "max"),
    ),
    peer="torchvision.ops.sigmoid_focal_loss",
    differentiable=("inputs", "targets"),
)

_BOX_LOSSES = tuple(
    Entry(
        function,
        (
            Sample("pairs", partial(_pairs, 4)),
            Sample("equal edges, sum", partial(_pairs, 3, 43, boxes=_inset, reduction="sum")),
            Sample("one pair, mean", partial(_pairs, reduction="mean")),
            # torchvision's complete loss passes `eps` only to its last term.
            Sample("large eps", partial(_pairs, 9, boxes=_inset, eps=0.5), peer_agrees=not holds_alpha),
            Sample("nothing", partial(_pairs, 0, reduction="mean"), launches=False),
        ),
        (
            BadCall("boxes1", torch.zeros(4, 5)),
            BadCall("boxes2", torch.zeros(3, 4)),
            BadCall("reduction", "max"),
            BadCall("eps", -1),
        ),
        peer=f"torchvision.ops.{function.__name__}",
        differentiable=("boxes1", "boxes2"),
        gradcheck=None if holds_alpha else {},
        dtypes=(*FLOATS, torch.int64),
    )
    for function, holds_alpha in (
        (losses.generalized_box_iou_loss, False),
        (losses.distance_box_iou_loss, False),
        (losses.complete_box_iou_loss, True),
    )
)


def _labelled(rows: int = 4, **options: Any) -> dict[str, Any]:
    return {"input": feature_map(rows, 3), "target": torch.tensor([1, 3, 0, -1])[:rows], **options}


ENTRIES = (
    _FOCAL,
    *_BOX_LOSSES,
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
)
