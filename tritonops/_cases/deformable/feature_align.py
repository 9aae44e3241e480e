"""Cases for R3Det's feature refinement."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv


def refinement(shape: tuple[int, ...], points: int, odd: float = 0.0, follows: float = 1.0) -> dict[str, Any]:
    """Boxes at a stride of 8, about a cell from their own. If none `follows` its cell, all are in one corner."""
    images, _, height, width = shape
    boxes = feature_map(images, height, width, 5, seed=1) * torch.tensor([8.0, 8, 6, 6, 1]) + torch.tensor(
        [0, 0, 20, 12, 0]
    )
    boxes[..., 0] += 8 * follows * torch.arange(height)[:, None]
    boxes[..., 1] += 8 * follows * torch.arange(width)
    return {"features": feature_map(*shape), "best_rbboxes": spoiled(boxes, odd), "points": points}


ENTRIES = (
    Entry(
        mmcv.rotated_feature_align,
        (
            Sample("centres", partial(refinement, (2, 2, 2, 3), 1)),
            Sample("corners", partial(refinement, (1, 3, 3, 4), 5)),
            Sample("odd boxes", partial(refinement, (1, 2, 3, 4), 1, 0.2)),
            Sample("crowded", partial(refinement, (2, 70, 9, 15), 5, follows=0), large=True),
            Sample("no cells", partial(refinement, (1, 2, 0, 4), 1), launches=False),
            Sample("no channels", partial(refinement, (1, 0, 2, 4), 5), launches=False),
        ),
        (
            BadCall("features", torch.ones(2, 2, 3)),
            BadCall("best_rbboxes", torch.ones(2, 2, 2, 5)),
            BadCall("best_rbboxes", torch.ones(2, 2, 3, 4)),
            BadCall("spatial_scale", -1),
            BadCall("points", 4),
        ),
        differentiable=("features",),
        stays_float32=("best_rbboxes",),
    ),
)
