"""Cases for the box loss of a dense head."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.dense_box import dense_box_loss


def dense_head(
    images: int, anchors: int, bins: int = 16, rotated: bool = False, share: float = 0.6, **options: Any
) -> dict[str, Any]:
    """About `share` of the anchors have a weight, in runs. Some targets miss their anchor or pass the last bin."""
    rng = generator()
    points = torch.stack([torch.arange(anchors) % 80, torch.arange(anchors) // 80], 1) + 0.5
    reach = max(bins, 4) * (0.2 + torch.rand(images, anchors, 4, generator=rng))
    reach[..., 0] -= 0.3 * max(bins, 4)
    sides = torch.stack([reach * (0.8 + 0.5 * torch.rand(images, anchors, 4, generator=rng)), reach])
    low, high = points - sides[..., :2], points + sides[..., 2:]
    angles = 3 * torch.rand(images, anchors, 1, generator=rng) + 0.4 * torch.rand(2, images, anchors, 1, generator=rng)
    boxes = torch.cat([(low + high) / 2, high - low, angles] if rotated else [low, high], -1)
    used = (torch.rand(images, anchors // 3 + 1, generator=rng) < share).repeat_interleave(3, 1)[:, :anchors]
    arguments = {"pred_bboxes": boxes[0].clone(), "target_bboxes": boxes[1].clone()}
    arguments["weights"] = used * torch.rand(images, anchors, generator=rng)
    if bins:
        arguments |= {"pred_dist": 2 * torch.randn(images, anchors, 4 * bins, generator=rng), "anchor_points": points}
    return arguments | options


def _non_finite(rotated: bool) -> dict[str, Any]:
    arguments = dense_head(1, 30, rotated=rotated)
    return {name: spoiled(tensor, 0.05) for name, tensor in arguments.items()}


ENTRIES = (
    Entry(
        dense_box_loss,
        (
            Sample("upright", partial(dense_head, 2, 7, 3)),
            Sample("rotated", partial(dense_head, 2, 33, rotated=True, min_variance=0.01), own_kernels=True),
            Sample("no distribution", partial(dense_head, 1, 9, 0)),
            Sample("many bins", partial(dense_head, 1, 9, 33)),
            Sample("no weights", partial(dense_head, 2, 35, 5, share=0)),
            Sample("non-finite", partial(_non_finite, False)),
            Sample("non-finite, rotated", partial(_non_finite, True)),
            Sample("YOLO", partial(dense_head, 4, 8400, share=0.01), large=True),
            Sample("no anchors", partial(dense_head, 2, 0), launches=False),
            Sample("no images", partial(dense_head, 0, 3), launches=False),
        ),
        (
            BadCall("pred_bboxes", torch.zeros(2, 7, 6)),
            BadCall("target_bboxes", torch.zeros(2, 7, 5)),
            BadCall("weights", torch.zeros(2, 7, 1)),
            BadCall("pred_dist", torch.zeros(2, 7, 4)),
            BadCall("pred_dist", torch.zeros(2, 7, 13)),
            BadCall("anchor_points", None, TypeError),
            BadCall("anchor_points", torch.zeros(6, 2)),
            BadCall("min_variance", -1.0),
            BadCall("eps", -1.0),
        ),
        differentiable=("pred_bboxes", "pred_dist"),
        gradcheck=None,  # complete IoU holds its alpha constant
    ),
)
