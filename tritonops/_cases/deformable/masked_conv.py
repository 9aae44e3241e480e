"""Cases for masked convolution."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv


def convolution(
    shape: tuple[int, ...], outputs: int, window: tuple[int, int], padding: tuple[int, int], share: float = 0.5
) -> dict[str, Any]:
    """About `share` of the positions are chosen."""
    size = (length + 2 * extra - side + 1 for length, extra, side in zip(shape[2:], padding, window, strict=True))
    return {
        "features": feature_map(*shape),
        "mask": share - torch.rand(shape[0], *size, generator=generator()),
        "weight": feature_map(outputs, shape[1], *window, seed=1),
        "bias": feature_map(outputs, seed=2),
        "padding": padding,
    }


def _as_in_mmdet() -> dict[str, Any]:
    arguments = convolution((1, 2, 3, 4), 2, (1, 1), (0, 0))
    return arguments | {"mask": arguments["mask"] > 0}


ENTRIES = (
    Entry(
        mmcv.masked_conv2d,
        (
            Sample("ordinary", partial(convolution, (2, 2, 3, 4), 3, (1, 3), (0, 1))),
            Sample("bool mask", _as_in_mmdet),
            Sample("no bias", lambda: convolution((1, 2, 3, 4), 2, (2, 1), (2, 0), 1) | {"bias": None}),
            Sample("none chosen", partial(convolution, (1, 2, 3, 4), 2, (1, 1), (0, 0), 0)),
            Sample("several blocks", partial(convolution, (2, 70, 9, 15), 35, (3, 3), (1, 1)), large=True),
            Sample("no channels", partial(convolution, (1, 0, 3, 4), 2, (1, 1), (0, 0))),
            Sample("no images", partial(convolution, (0, 2, 3, 4), 2, (1, 1), (0, 0)), launches=False),
        ),
        (
            BadCall("features", torch.ones(2, 3, 4)),
            BadCall("mask", torch.ones(2, 3, 5)),
            BadCall("weight", torch.ones(3, 1, 1, 3)),
            BadCall("bias", torch.ones(2)),
            BadCall("padding", -1),
            BadCall("stride", 2),
        ),
    ),
)
