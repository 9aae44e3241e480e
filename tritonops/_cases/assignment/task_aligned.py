"""Cases for task-aligned assignment."""

from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.task_aligned import task_aligned_assign


def anchor_points(side: int) -> Tensor:
    """Of a square image, at strides 8, 16 and 32."""
    axes = [(torch.arange(side // stride) + 0.5) * stride for stride in (8, 16, 32)]
    return torch.cat([torch.cartesian_prod(axis, axis).flip(1) for axis in axes])


def dense_head(
    images: int, side: int, objects: int, classes: int = 3, rotated: bool = False, **options: Any
) -> dict[str, Any]:
    """A YOLO's predictions, and objects that overlap. The last image's last object is padding."""
    rng, points = generator(), anchor_points(side)
    reach = 4 + 20 * torch.rand(images, len(points), 4, generator=rng)
    centres = side * (0.2 + 0.6 * torch.rand(images, objects, 2, generator=rng))
    halves = 3 * (side / 6) ** torch.rand(images, objects, 2, generator=rng)
    boxes = [
        torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2),
        torch.cat([centres - halves, centres + halves], 2),
    ]
    if rotated:
        angles = [3 * torch.rand(*box.shape[:2], 1, generator=rng) for box in boxes]
        boxes = [
            torch.cat([(box[..., :2] + box[..., 2:]) / 2, box[..., 2:] - box[..., :2], angle], 2)
            for box, angle in zip(boxes, angles, strict=True)
        ]
    mask = torch.ones(images, objects, 1, dtype=torch.bool)
    mask[-1:, -1:] = False
    return {
        "pd_scores": torch.randn(images, len(points), classes, generator=rng).sigmoid(),
        "pd_bboxes": boxes[0],
        "anc_points": points,
        "gt_labels": torch.randint(max(classes, 1), (images, objects, 1), generator=rng).float(),
        "gt_bboxes": boxes[1],
        "mask_gt": mask,
        **options,
    }


def _ties() -> dict[str, Any]:
    arguments = dense_head(1, 32, 3, topk=3)
    whole = torch.tensor([0.0, 0, 32, 32])
    same = {"pd_scores": torch.ones(1, 21, 3), "pd_bboxes": whole.repeat(1, 21, 1), "gt_bboxes": whole.repeat(1, 3, 1)}
    return arguments | same


def _non_finite(rotated: bool) -> dict[str, Any]:
    arguments = dense_head(1, 32, 6, rotated=rotated, topk=4)
    names = ("pd_scores", "pd_bboxes", "anc_points", "gt_labels", "gt_bboxes")
    return arguments | {name: spoiled(arguments[name], 0.08, seed) for seed, name in enumerate(names)}


ENTRIES = (
    Entry(
        task_aligned_assign,
        (
            Sample("upright", partial(dense_head, 2, 32, 2, topk=4)),
            Sample("rotated, and trimmed", partial(dense_head, 1, 32, 4, rotated=True, topk=5, topk2=2)),
            Sample("several blocks", partial(dense_head, 1, 128, 3, 17, alpha=1, beta=2, min_side=0)),
            Sample("only the smallest grow", partial(dense_head, 1, 32, 4, min_side=24, small_side=12)),
            Sample("ties", _ties),
            Sample("non-finite", partial(_non_finite, False)),
            Sample("non-finite, rotated", partial(_non_finite, True)),
            Sample("YOLO26", partial(dense_head, 2, 640, 40, 80, topk=7, topk2=1), large=True),
            Sample("no classes", partial(dense_head, 1, 32, 2, 0)),
            Sample("no objects", partial(dense_head, 2, 32, 0), launches=False),
            Sample("no images", partial(dense_head, 0, 32, 2), launches=False),
        ),
        (
            BadCall("pd_scores", torch.ones(2, 21, 3, dtype=torch.int64), TypeError),
            BadCall("pd_bboxes", torch.ones(2, 21, 6)),
            BadCall("anc_points", torch.ones(20, 2)),
            BadCall("gt_labels", torch.ones(2, 3, 1)),
            BadCall("gt_bboxes", torch.ones(2, 2, 5)),
            BadCall("mask_gt", torch.ones(2, 2)),
            BadCall("topk", 0),
            BadCall("topk2", 1025),
            BadCall("alpha", -1),
            BadCall("beta", nan),
            BadCall("min_side", -1),
            BadCall("small_side", nan),
        ),
    ),
)
