"""Cases for CARAFE."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv


def upsampling(shape: tuple[int, ...], side: int, groups: int, scale: int, odd: float = 0.0) -> dict[str, Any]:
    masks = feature_map(shape[0], groups * side * side, shape[2] * scale, shape[3] * scale, seed=1) / side
    return {
        "features": feature_map(*shape),
        "masks": spoiled(masks, odd).nan_to_num(torch.nan, torch.nan, torch.nan).clamp(-9, 9),
        "kernel_size": side,
        "group_size": groups,
        "scale_factor": scale,
    }


ENTRIES = (
    Entry(
        mmcv.carafe,
        (
            Sample("ordinary", partial(upsampling, (1, 2, 2, 2), 3, 1, 2)),
            Sample("groups", partial(upsampling, (2, 4, 2, 3), 1, 2, 3)),
            Sample("masks with NaN", partial(upsampling, (1, 2, 1, 3), 3, 1, 1, 0.2)),
            Sample("several blocks", partial(upsampling, (2, 262, 9, 15), 5, 2, 3), large=True),
            Sample("no channels", partial(upsampling, (1, 0, 2, 2), 1, 1, 2)),
            Sample("no images", partial(upsampling, (0, 2, 2, 2), 3, 1, 2), launches=False),
        ),
        (
            BadCall("features", torch.ones(2, 2, 2)),
            BadCall("masks", torch.ones(1, 9, 4, 5)),
            BadCall("masks", torch.ones(1, 9, 4, 4, dtype=torch.int64), TypeError),
            BadCall("kernel_size", 2),
            BadCall("group_size", 3),
            BadCall("scale_factor", 0),
            BadCall("scale_factor", 2.0, TypeError),
        ),
        differentiable=("features", "masks"),
    ),
)
